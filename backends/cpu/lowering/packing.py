"""Packs a product's operands for a batch of steps, with lanes along whichever way their loads are contiguous.

A side's points in the tile are numbered in row-major order, and so are the steps of several ranges.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from krn.backends.cpu.lowering.plan import Lanes, index, let
from krn.backends.cpu.lowering.prefetching import with_later_step
from krn.compiler import build, ir
from krn.compiler.nest.collapsing import joined_ranges
from krn.compiler.nest.model import Axis, Bounds
from krn.compiler.nest.operands import Side
from krn.compiler.nest.order import unravel
from krn.compiler.nest.strides import Stride, Strides
from krn.compiler.traverse import accesses_in

_COST = {Stride.ZERO: 0, Stride.UNIT: 1, Stride.NEAR: 3, Stride.CONSTANT: 8, Stride.ROW: 8, Stride.UNKNOWN: 8}
_STEPS_AHEAD = 4
MAX_SHORT_RANGE = 8  # too short to put lanes along
Destination = Callable[[ir.Var, ir.Expr, ir.Expr], ir.Place]  # of a value, for a point and a step of the batch


def tile_length(axis: Axis) -> ir.Expr:
    return build.sub(axis.tile[1], axis.tile[0])


def at_point(axes: Sequence[Axis], number: ir.Expr) -> ir.Block:
    """Defines the axes' variables."""
    block: list[ir.Statement] = []
    offsets = unravel(block, number, list(map(tile_length, axes)))
    return (*block, *(ir.Let(axis.var, build.add(axis.tile[0], by)) for axis, by in zip(axes, offsets, strict=True)))


def number_of(axes: Sequence[Axis]) -> ir.Expr:
    return build.row_major([build.sub(axis.var, axis.tile[0]) for axis in axes], list(map(tile_length, axes)))


def step_bounds(ranges: Sequence[ir.For]) -> Bounds:
    """One range keeps its own numbers."""
    return (
        (ranges[0].begin, ranges[0].end) if len(ranges) == 1 else (build.ZERO, build.product(map(build.length, ranges)))
    )


def at_step(ranges: Sequence[ir.For], step: ir.Expr, *, from_zero: bool = False) -> ir.Block:
    """Defines the ranges' counters."""
    if len(ranges) == 1 and not from_zero:
        return (ir.Let(ranges[0].var, step),)
    block: list[ir.Statement] = []
    for own, by in zip(ranges, unravel(block, step, list(map(build.length, ranges))), strict=True):
        # The clamp changes nothing, but shows that a border's tests fit in 32 bits.
        block.append(ir.Let(own.var, build.op("min", build.op("max", build.add(own.begin, by), own.begin), own.end)))
    return tuple(block)


def _cost(body: ir.Block, var: ir.Var) -> int:
    strides = Strides(body, var)
    return sum(_COST[strides.of(access.place)] for access in accesses_in(body) if isinstance(access, ir.Load))


class Packer:
    """For one side, whose body is lowered."""

    def __init__(
        self,
        kernel: ir.Kernel,
        side: Side,
        ranges: Sequence[ir.For],
        batch: Bounds,
        width: int,
        lengths: Mapping[str, int],
    ) -> None:
        """`lengths` has the most steps of some ranges, by name."""
        self.side, self._ranges, self._batch, self._width = side, ranges, batch, width
        self._joined, self._joined_body = joined_ranges(kernel, ranges, side.body, side.values)
        last = self._joined[-1]
        length = build.integer_value(build.length(last)) or (lengths.get(last.var.name) if last is ranges[-1] else None)
        is_long = length is None or length > MAX_SHORT_RANGE
        self.is_along_steps = is_long and _cost(self._joined_body, last.var) <= _cost(side.body, side.axes[-1].var)

    def lanes(self, var: ir.Var, begin: ir.Expr, end: ir.Expr, body: ir.Block) -> Lanes:
        return Lanes(var, begin, end, body, lane=index("lane"), width=self._width, peels=True)

    def _stores(self, destination: Destination, point: ir.Expr, step: ir.Expr) -> ir.Block:
        return tuple(ir.Store(destination(value, point, step), value) for value in self.side.values)

    def along_steps(self, point: ir.Expr, slot: ir.Expr, destination: Destination) -> ir.Block:
        """One point's values for the whole batch, which go where `destination` says for `slot`."""
        (first, last), (*outer, inner) = self._batch, self._joined
        block = list(at_point(self.side.axes, point))
        if len(self._ranges) == 1:
            stores = self._stores(destination, slot, build.sub(inner.var, first))
            return (*block, self.lanes(inner.var, first, last, self._joined_body + stores))
        number, length = index("range"), let(block, "length", build.length(inner))
        body = list(at_step(outer, number, from_zero=True)) if outer else []
        # A step's number is the inner counter plus this.
        shift = let(body, "shift", build.sub(build.mul(number, length), inner.begin))
        begin, end = (
            build.op("max", inner.begin, build.sub(first, shift)),
            build.op("min", inner.end, build.sub(last, shift)),
        )
        stores = self._stores(destination, slot, build.add(inner.var, build.sub(shift, first)))
        body.append(self.lanes(inner.var, begin, end, self._joined_body + stores))
        return (*block, ir.For(number, build.quotient(first, length), build.pieces(last, length), tuple(body)))

    def for_each_step(self, body: Callable[[ir.Expr], ir.Block]) -> ir.For:
        """`body` gets the step's place in the batch."""
        step = index("step")
        return ir.For(step, *self._batch, (*at_step(self._ranges, step), *body(build.sub(step, self._batch[0]))))

    @property
    def fetching_body(self) -> ir.Block:
        return with_later_step(self.side.body, self.side.axes[-1].var, self._ranges[0].var, _STEPS_AHEAD)

    def along_points(self, step: ir.Expr, destination: Destination) -> ir.Block:
        """One step's values for the whole tile."""
        *outer, last = self.side.axes
        stores = self._stores(destination, number_of(self.side.axes), step)
        block: ir.Block = (self.lanes(last.var, *last.tile, self.fetching_body + stores),)
        for axis in reversed(outer):
            block = (ir.For(axis.var, *axis.tile, block),)
        return block
