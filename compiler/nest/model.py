"""A nest says in which order a launch does its work, as a tree of tiled loops around stages.

A `Loop` cuts its axes into tiles, and runs its children in turn on each. A `Stage` runs its body once for each point of
its own axes in the current tile, in any order. The roots are the launch's phases: one ends before the next begins.

    loop i (tiles of 64), j (tiles of 64)
        stage norm over i:      norm[i] = sum(a[i, k] * a[i, k] for k)
        stage body over i, j:   c[i, j] = sum(a[i, k] * b[j, k] for k) / norm[i]

The unscheduled nest is one loop over the domain, around one stage. Every step keeps each result's bits, and the fault.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from krn.compiler import build, ir
from krn.compiler.interval_arithmetic import Interval
from krn.compiler.intervals import interval, launch_limits
from krn.compiler.signature import Sizes
from krn.compiler.traverse import accesses_in, used_in
from krn.dsl.types import I64, Scalar

Bounds: TypeAlias = tuple[ir.Expr, ir.Expr]  # begin and end
Role: TypeAlias = Literal["vector", "unroll", "thread"]
WHOLE = 0  # as a tile's size: the axis is not cut


class Refused(Exception):
    """A step is not legal here. The text says why, in a user's terms."""


def _tile_bounds() -> tuple[ir.Var, ir.Var]:
    return ir.Var("tile_begin", I64), ir.Var("tile_end", I64)


@dataclass(frozen=True, eq=False)
class Axis:
    """The bounds use only the kernel's scalars, and `end` is not below `begin`."""

    var: ir.Var
    begin: ir.Expr  # of what this launch runs
    end: ir.Expr
    domain: Bounds  # of what all ranks run together
    sources: tuple[int, ...] = ()  # the kernel's axes whose part decides `begin` and `end`
    ordered: bool = False  # its tiles must run one after another
    tile: tuple[ir.Var, ir.Var] = field(default_factory=_tile_bounds)  # a back end defines these; never empty

    @property
    def name(self) -> str:
        return self.var.name

    @property
    def length(self) -> ir.Expr:
        return build.sub(self.end, self.begin)

    @property
    def fixed_length(self) -> int | None:
        """Of the domain, if no launch can change it."""
        return build.integer_value(build.sub(self.domain[1], self.domain[0]))


@dataclass(frozen=True, eq=False, kw_only=True)
class Temporary(ir.Memory):
    """A value that one stage leaves for others. It is indexed by its axes' variables; `allocation` gives it room."""

    axes: tuple[Axis, ...]

    @property
    def place(self) -> ir.Place:
        return ir.Place(self, tuple(axis.var for axis in self.axes))

    def at(self, axis: Axis, index: ir.Expr) -> ir.Place:
        """For a stage that has a loop where others have that axis."""
        return ir.Place(self, tuple(index if own is axis else own.var for own in self.axes))


def temporary(name: str, type_: Scalar, axes: Sequence[Axis]) -> Temporary:
    extents = tuple(axis.length for axis in axes)
    return Temporary(name, ir.Space.LOCAL, type_, extents, build.dense_strides(extents), axes=tuple(axes))


@dataclass(frozen=True)
class Binding:
    axis: str  # one of the stage's, or a loop in its body
    role: Role
    count: int  # of lanes, copies or threads; 0 leaves it to the back end


@dataclass(frozen=True)
class Staging:
    """A loop's operands are computed once for a tile, `depth` iterations at a time; see `operands`."""

    loop: str
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    depth: int
    units: Literal["matrix", "dot-product"] | None = None  # the instructions that multiply; see `tensorizing`
    buffers: int = 2  # how many batches a GPU holds at a time


@dataclass(frozen=True)
class Interior:
    """A cheaper body, with the same effect for the points in a box that may be empty or reach past the domain."""

    bounds: tuple[Bounds, ...]  # for each of the stage's axes, from the kernel's scalars
    body: ir.Block  # may define the same variables as the stage's
    along: str = ""  # an axis whose bounds may use the others too, and which alone can then have lanes


@dataclass(frozen=True)
class Stage:
    """The body defines all that it uses, but for the kernel's scalars and accumulators, its axes and their tiles.

    Different stages may define the same variables.
    """

    name: str
    axes: tuple[Axis, ...]  # some of the enclosing loops', in their order; all of the parallel ones if it has effects
    body: ir.Block
    interior: Interior | None = None
    bindings: tuple[Binding, ...] = ()
    staging: Staging | None = None
    transposes: bool = False  # loads that are contiguous along another axis than the lanes' pass through a tile
    broadcasts: bool = False  # what all points load in a loop is fetched once for a tile
    lengths: tuple[tuple[str, int], ...] = ()  # the most iterations that some of its loops have

    @property
    def usual_body(self) -> ir.Block:
        return self.interior.body if self.interior else self.body

    def axis(self, name: str) -> Axis:
        if (found := next((axis for axis in self.axes if axis.name == name), None)) is None:
            raise Refused(f"stage {self.name} has no axis {name}")
        return found

    def bound(self, role: Role) -> list[Binding]:
        return [binding for binding in self.bindings if binding.role == role]

    def temporaries(self, kind: type[ir.Load | ir.Store]) -> list[Temporary]:
        memories = (access.place.memory for access in accesses_in(self.body) if isinstance(access, kind))
        return list(dict.fromkeys(memory for memory in memories if isinstance(memory, Temporary)))


@dataclass(frozen=True)
class Loop:
    """An inner loop has one axis, or several parallel ones."""

    axes: tuple[Axis, ...]
    children: tuple[Node, ...]
    tiles: tuple[tuple[str, int], ...] = ()  # an axis that is not named here has tiles of 1
    replays: bool = False  # a phase that runs only if a check has failed; see `faults`

    def tile(self, axis: Axis) -> int:
        return dict(self.tiles).get(axis.name, 1)


Node: TypeAlias = Loop | Stage


def stages_in(*nodes: Node) -> Iterator[Stage]:
    for node in nodes:
        yield from [node] if isinstance(node, Stage) else stages_in(*node.children)


def loops_of(*nodes: Node) -> Iterator[Loop]:
    for node in nodes:
        yield from [] if isinstance(node, Stage) else [node, *loops_of(*node.children)]


def used_axes(axes: Iterable[Axis], block: ir.Block) -> tuple[Axis, ...]:
    used = used_in(block)
    return tuple(axis for axis in axes if axis.var in used)


@dataclass(frozen=True)
class Nest:
    kernel: ir.Kernel  # for its scalars, buffers and accumulators; its body is the unscheduled one
    phases: tuple[Loop, ...]
    sizes: Sizes | None = None  # while a schedule is being chosen: what its steps may assume

    @property
    def limits(self) -> dict[ir.Var, Interval]:
        """What a launch guarantees of the scalars, the axes and their tiles."""
        known = launch_limits(self.kernel)
        for axis in (axis for loop in loops_of(*self.phases) for axis in loop.axes):
            begin, end = interval(axis.begin, known)[0], interval(axis.end, known)[1]
            known[axis.var] = known[axis.tile[0]] = (begin, max(begin, end - 1))
            known[axis.tile[1]] = (begin, max(begin, end))
        return known

    @property
    def stages(self) -> list[Stage]:
        return list(stages_in(*self.phases))

    def stage(self, name: str) -> Stage:
        if (found := next((stage for stage in self.stages if stage.name == name), None)) is None:
            raise Refused(f"there is no stage {name}")
        return found

    def has_groups(self, phase: Loop) -> bool:
        """Whether it runs the kernel's work-groups. The stages before and after those have axes of their own."""
        return bool(self.kernel.group) and [axis.var for axis in phase.axes] == [axis.var for axis in self.kernel.axes]

    def around(self, name: str) -> list[Loop]:
        """The loops that enclose a stage, from its phase inwards."""
        self.stage(name)
        loops: list[Loop] = []
        nodes: Sequence[Node] = self.phases
        while isinstance(node := next(node for node in nodes if _holds(node, name)), Loop):
            loops.append(node)
            nodes = node.children
        return loops

    def replaced(self, old: Node, *new: Node) -> Nest:
        def visit(nodes: Sequence[Node]) -> Iterator[Node]:
            for node in nodes:
                if node is old:
                    yield from new
                elif isinstance(node, Stage):
                    yield node
                elif children := tuple(visit(node.children)):
                    yield replace(node, children=children)

        return replace(self, phases=tuple(node for node in visit(self.phases) if isinstance(node, Loop)))

    def with_bodies(self, function: Callable[[ir.Block], ir.Block]) -> Nest:
        """Applies a pass to each stage's body and interior."""

        def visit(loop: Loop) -> Loop:
            children = (visit(node) if isinstance(node, Loop) else with_body(node, function) for node in loop.children)
            return replace(loop, children=tuple(children))

        return replace(self, phases=tuple(map(visit, self.phases)))


def with_body(stage: Stage, function: Callable[[ir.Block], ir.Block]) -> Stage:
    interior = stage.interior and replace(stage.interior, body=function(stage.interior.body))
    return replace(stage, body=function(stage.body), interior=interior)


def _holds(node: Node, name: str) -> bool:
    return any(stage.name == name for stage in stages_in(node))


def domain_axes(kernel: ir.Kernel) -> tuple[Axis, ...]:
    return tuple(
        Axis(axis.var, axis.part_begin, axis.part_end, (axis.begin, axis.end), sources=(number,))
        for number, axis in enumerate(kernel.axes)
    )


def merged_inwards(loop: Loop) -> Loop:
    """A loop around nothing but a parallel loop takes over its axes, so that they give tasks too."""
    match loop.children:
        case [Loop() as inner] if not any(axis.ordered for axis in (*loop.axes, *inner.axes)):
            return merged_inwards(replace(inner, axes=loop.axes + inner.axes, tiles=loop.tiles + inner.tiles))
    return loop


def unannotated(stage: Stage) -> Stage:
    """For the steps that change a body, which must come before those that say how it runs."""
    if stage.interior or stage.bindings or stage.staging or stage.transposes or stage.broadcasts or stage.lengths:
        raise Refused(f"stage {stage.name} is already laid out")
    return stage
