"""Line buffers for a pipeline's fields, and how far each stage trails the front that slides along the first axis.

At front `f`, `before` runs row `f`, a stage of turn `t` runs row `f - lag - t * skew`, and `after` runs row
`f - turns * skew`. A row is a plane in 3-D. In 1-D nothing slides, and there is one row.

A carried field is an earlier turn's value of the field that it follows, so carrying moves nothing. Turns take a ring's
few levels in rotation, and so store to lines that have just been read.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from krn.backends.cpu.lowering.plan import thread_array
from krn.backends.cpu.target import CACHE_LINE
from krn.compiler import build, ir
from krn.compiler.nest.pipelines import Carry, Field, Pipeline, Stage, field, hull, widened
from krn.compiler.outline import Reach
from krn.dsl.layout import size_of
from krn.dsl.types import I64, U32, Scalar

# Rows lie this many lines apart in a page, so that a load seldom shares its low address bits with a recent store.
_PAGE_LINES, _STAGGER = 64, 25
_BIAS = 3 << 29  # makes any position positive


class Ring:
    """Its memory has two indices, which add up: one that is fixed in a segment, and one that moves along it."""

    def __init__(self, source: Field, levels: int, rows: int, room: Sequence[int], width: ir.Expr) -> None:
        """`room` has the most positions of a row along each axis, and `width` those along the last in this launch."""
        self._levels, self._rows = levels, rows
        per_line = CACHE_LINE // size_of(source.element)
        lines = -(-room[-1] // per_line) * prod(room[:-1])
        lines += (_STAGGER - lines) % _PAGE_LINES if lines > _PAGE_LINES // 2 else 0
        self._row_size = lines * per_line
        self.memory = thread_array(source.name, source.element, levels * rows * self._row_size, 1)
        # The lines of a plane have no gaps between them, which would stop the processor's prefetcher.
        self._pitch = build.op("and", build.add(width, per_line - 1), -per_line)

    def start(self, turn: ir.Expr, row: ir.Expr = build.ZERO, line: ir.Expr = build.ZERO) -> ir.Expr:
        slot = build.add(build.mul(_modulo(row, self._rows), self._levels), _modulo(turn, self._levels))
        return build.add(build.mul(slot, self._row_size), build.mul(line, self._pitch))


def _modulo(value: ir.Expr, count: int) -> ir.Expr:
    return build.cast(build.op("mod", build.cast(build.add(value, _BIAS), U32), count), I64)


class Wavefront:
    """`pipeline` has each field followed by at most one other, and none in a circle but one that follows itself."""

    def __init__(self, kernel: ir.Kernel, depth: int) -> None:
        assert kernel.pipeline
        self.pipeline = pipeline = _with_plain_carries(kernel, kernel.pipeline)
        self.depth, self.axes = depth, len(kernel.axes)
        following = {carry.field: carry.next for carry in pipeline.carries if carry.next is not carry.field}
        # The field whose ring holds each, and how many turns earlier that was stored.
        self.sources: dict[Field, tuple[Field, int]] = {}
        for member in pipeline.fields:
            source, age = member, 0
            while source in following:
                source, age = following[source], age + 1
            self.sources[member] = source, age
        self.lags: dict[Stage | Field, int] = {carry.field: 0 for carry in pipeline.carries}
        for stage in pipeline.stages:
            lag = max((self.lags[read] + self._rows(reach)[1] for read, reach in stage.reads), default=0)
            self.lags |= dict.fromkeys((stage, *stage.writes), lag)
        self.skew = max([1, *(self.lags[carry.next] for carry in pipeline.carries)])
        none = hull((), self.axes)
        self.turn_reach = pipeline.outline.reach if pipeline.carries else none
        widest = widened(hull(pipeline.margins.values(), self.axes), self.turn_reach, depth - 1)
        self.halo = hull((widest, widened(none, self.turn_reach, depth)), self.axes)

    def _rows(self, reach: Reach) -> tuple[int, int]:
        return hull((reach,), self.axes)[0] if self.axes > 1 else (0, 0)

    def shape(self, source: Field) -> tuple[int, int]:
        """The levels and rows of a ring."""
        pipeline, skew = self.pipeline, self.skew
        ages = {member: age for member, (own, age) in self.sources.items() if own is source}
        reads = [
            (self.lags[stage] - self._rows(reach)[0], ages[read])
            for stage in pipeline.stages
            for read, reach in stage.reads
            if read in ages
        ]
        is_carried = any(carry.field in ages for carry in pipeline.carries)
        reads += [(skew, 0)] * is_carried  # by `after`
        # For how many fronts a row is needed after it is stored.
        life = max((delay + age * skew - self.lags[source] for delay, age in reads), default=0)
        is_constant, oldest = any(carry.field is source for carry in pipeline.carries), max(ages.values())
        levels = 1 + oldest
        if self.axes == 1:
            return levels, 1
        if not is_constant:
            levels = max(levels, min(-(-life // skew), self.depth + oldest))
        if not is_carried:
            return (levels, (self.depth - 1) * skew + life + 1) if life else (1, 1)
        return levels, (self.depth - 1) * skew + max(delay for delay, _ in reads) + 1

    def rings(self, room: Sequence[int], width: ir.Expr) -> dict[Field, Ring]:
        """By source."""
        return {own: Ring(own, *self.shape(own), room, width) for own, age in self.sources.values() if not age}

    def bytes_per_position(self) -> int:
        """Of all rings, for one position of a row."""
        sources = {source for source, _ in self.sources.values()}
        return sum(levels * rows * size_of(own.element) for own in sources for levels, rows in [self.shape(own)])


def _with_plain_carries(kernel: ir.Kernel, pipeline: Pipeline) -> Pipeline:
    """Adds a stage that copies a field wherever two follow it, or the carries form a circle."""
    following = {carry.field: carry.field for carry in pipeline.carries if carry.next is carry.field}
    stages, position = list(pipeline.stages), tuple(axis.var for axis in kernel.axes)
    box = tuple(None if wraps else (a.begin, a.end) for a, wraps in zip(kernel.axes, pipeline.periodic, strict=True))
    for carry in (carry for carry in pipeline.carries if carry.next is not carry.field):
        last = followed = carry.next
        while following.get(last, last) is not last:
            last = following[last]
        if followed in following.values() or last is carry.field:
            assert isinstance(followed.element, Scalar)
            value = ir.Var("value", followed.element)
            followed = field(followed.name, followed.element, len(position))
            body = ir.Load(value, ir.Place(carry.next, position)), ir.Store(ir.Place(followed, position), value)
            stages.append(Stage("copy", box, body, ((carry.next, hull((), len(position))),), (followed,)))
        following[carry.field] = followed
    return replace(pipeline, stages=tuple(stages), carries=tuple(Carry(*pair) for pair in following.items()))
