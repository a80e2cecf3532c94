"""A pipeline is stencil stages that pass fields on, run in overlapped tiles. It serves chains and time tiling.

With whole arrays for its fields, a launch means this, where a stage runs for each position in its box:

    before                      fills the carried fields from buffers
    for turn in 0..turns
        stages                  each stores to fields, or else to buffers
        each carry's field = its `next`, all at once
    after                       stores carried fields, as the last turn left them, to buffers

A back end cuts the launch's part into tiles of any shape, and runs all that for each tile, in any order and with no
exchange between tiles. A stage that stores to buffers (a sink) runs on exactly the tile, within its box. Any other runs
on at least the tile widened by its margin, within its box, and never past the part widened by that margin: a rank holds
no more of the buffers. No buffer's element is both stored by a sink and touched by any other point or stage, except
that in a loop without margins `after` may store what `before` has loaded at the same position.

The kernel's `body` is empty, and its axes are the pipeline's. Their domain holds every box, and all positions are
within ±2^30. On a periodic axis positions run on past both ends of the domain: there only a sink has a box, and a
body wraps its own position where it needs an index. So a back end needs to know nothing of borders.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from krn.compiler import build, ir
from krn.compiler.nest.listings import Listing
from krn.compiler.outline import Outline, Reach
from krn.dsl.types import Scalar

Bounds: TypeAlias = tuple[ir.Expr, ir.Expr]  # begin and end, from the kernel's scalars; the end may be below the begin


@dataclass(frozen=True, eq=False)
class Field(ir.Memory):
    """A scalar for each position, indexed by positions. It has no room until a back end gives it some.

    One stage stores to it; a carried field's is in `before`. Its extents and strides mean nothing.
    """


def field(name: str, type_: Scalar, axes: int) -> Field:
    return Field(name, ir.Space.LOCAL, type_, (build.ZERO,) * axes, (build.ZERO,) * axes)


@dataclass(frozen=True, eq=False)
class Visit:
    """Runs after a stage's body, wherever that does, once for each of the listing's entries at the position.

    It is like a body, but it also has the entry's `key`, and may load and store the stage's `writes` at the position.
    """

    listing: Listing
    key: ir.Var
    body: ir.Block


@dataclass(frozen=True, eq=False)
class Stage:
    """A body uses the kernel's scalars, its axes' variables as the position, and in `Pipeline.stages` the `turn`.

    It has no checks, folds, atomics, reductions or barriers. It stores each of `writes` once, at its own position, in
    its last statements and under no condition. Where its `when` holds, a load of a field lies within `reads`,
    and where that field has a value. Different stages, and a stage's two bodies, may define the same variables.
    """

    name: str
    box: tuple[Bounds | None, ...]  # None on a periodic axis, unless it is a sink
    body: ir.Block  # right at every position in the box
    reads: tuple[tuple[Field, Reach], ...]  # of earlier stages in this turn, or carried
    writes: tuple[Field, ...]  # none for a sink
    # A cheaper body with the same effect in `interior`, which may be empty or reach past the box. Each index of its
    # loads of fields is that axis's variable plus a constant; see `offsets`. `specialize` fills these in.
    interior: tuple[Bounds, ...] = ()
    interior_body: ir.Block = ()
    visits: tuple[Visit, ...] = ()  # a sink with any has no body

    @property
    def code(self) -> ir.Block:
        """Of its body and its visits."""
        return (*self.body, *(statement for visit in self.visits for statement in visit.body))

    @property
    def is_sink(self) -> bool:
        return not self.writes


@dataclass(frozen=True)
class Carry:
    field: Field  # has a value in the whole domain
    next: Field  # likewise; it may be a carried field, this one included, and two carries may share it


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A chain has only `stages`, and one turn."""

    periodic: tuple[bool, ...]  # for each of 1 to 3 axes; buffers are contiguous along the last
    before: tuple[Stage, ...]  # they read no fields
    stages: tuple[Stage, ...]
    after: tuple[Stage, ...]  # sinks, which read carried fields at their own position only
    carries: tuple[Carry, ...]
    turn: ir.Var  # an i64 from 0, which a back end defines
    turns: ir.Expr  # an i64 scalar of the kernel, from 1 to `Tiling.depth`; the constant 1 in a chain
    outline: Outline
    depth: int = 0  # the host's, perhaps from another device's `Tiling`; with 0 a back end takes its own

    @property
    def all_stages(self) -> tuple[Stage, ...]:
        return *self.before, *self.stages, *self.after

    @property
    def fields(self) -> tuple[Field, ...]:
        return tuple(written for stage in self.all_stages for written in stage.writes)

    @property
    def is_in_place(self) -> bool:
        """Whether `after` may store to the buffers that `before` loads."""
        return bool(self.carries) and not any(low or high for low, high in self.outline.reach)

    @cached_property
    def margins(self) -> dict[Stage | Field, Reach]:
        """How far past a tile each stage runs, and each field is needed, in the last turn.

        With `n` more turns to come, add `n` times `outline.reach`, except for a sink. `before` runs as far as `turns`
        times that reach.
        """
        return margins_of(self.stages, len(self.periodic))

    def with_stages(self, function: Callable[[Stage], Stage]) -> Pipeline:
        before, stages, after = (tuple(map(function, group)) for group in (self.before, self.stages, self.after))
        return replace(self, before=before, stages=stages, after=after)

    def with_bodies(self, function: Callable[[ir.Block], ir.Block]) -> Pipeline:
        def mapped(stage: Stage) -> Stage:
            visits = tuple(replace(visit, body=function(visit.body)) for visit in stage.visits)
            return replace(stage, body=function(stage.body), interior_body=function(stage.interior_body), visits=visits)

        return self.with_stages(mapped)


def hull(reaches: Iterable[Reach], axes: int) -> Reach:
    """The least that holds these and the position itself."""
    columns = zip(((0, 0),) * axes, *reaches, strict=True)
    return tuple((min(low for low, _ in column), max(high for _, high in column)) for column in columns)


def widened(reach: Reach, other: Reach, times: int = 1) -> Reach:
    return tuple((a + c * times, b + d * times) for (a, b), (c, d) in zip(reach, other, strict=True))


def margins_of(stages: tuple[Stage, ...], axes: int) -> dict[Stage | Field, Reach]:
    found: dict[Stage | Field, Reach] = {}
    for stage in reversed(stages):
        found[stage] = hull((found[written] for written in stage.writes if written in found), axes)
        found |= dict.fromkeys(stage.writes, found[stage])
        for read, reach in stage.reads:
            found[read] = hull((widened(found[stage], reach), found.get(read, found[stage])), axes)
    return found


def offsets(place: ir.Place) -> tuple[int, ...]:
    """Of a load of a field in an interior body, from the position."""
    return tuple(
        int(index.args[1].value) * (1 if index.name == "add" else -1)
        if isinstance(index, ir.Op) and isinstance(index.args[1], ir.Const)
        else 0
        for index in place.indices
    )
