"""One side of a product in local memory: two batches of steps, by the places of the side's axes in row-major order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import gcd, prod

from krn.backends.cfamily.lowering.layout import Layout
from krn.backends.cfamily.lowering.tiles import Offsets, PhaseWriter
from krn.backends.cfamily.lowering.vectors import VECTOR_BYTES, adjacent_loads
from krn.compiler import build, ir
from krn.compiler.nest.operands import Side
from krn.compiler.nest.order import without_folds
from krn.compiler.nest.strides import Stride, Strides, buffer_accesses
from krn.compiler.traverse import clone
from krn.dsl.layout import size_of
from krn.dsl.types import I64

_MIN_PADDING = 4  # elements
_MAX_ADJACENT_STEPS = 64  # bytes; more threads along them would store to the same banks
_MIN_ADJACENT = 32  # threads that fetch along a side whose places lie side by side


def _pitch(side: Side, layout: Layout, var: ir.Var) -> int:
    """The padding spreads one place's steps over the banks, and keeps rows aligned."""
    lanes = VECTOR_BYTES // size_of(var.type)
    return -(-prod(layout.sizes[axis] for axis in side.axes) // lanes) * lanes + max(lanes, _MIN_PADDING)


def staged_bytes(side: Side, layout: Layout) -> int:
    """For one step."""
    return sum(_pitch(side, layout, var) * size_of(var.type) for var in side.values)


def has_adjacent_places(side: Side, counters: Sequence[ir.Var]) -> bool:
    """Whether its loads lie side by side along its last axis, and not just from step to step."""
    steps = [Strides(side.body, counter) for counter in counters]
    places = [load.place for load, _ in buffer_accesses(side.body)]
    moving = [place for place in places if any(own.of(place) != Stride.ZERO for own in steps)]
    along = Strides(side.body, side.axes[-1].var)
    return not moving or any(along.of(place) in (Stride.UNIT, Stride.NEAR) for place in moving)


class Staged:
    def __init__(
        self, writer: PhaseWriter, side: Side, layout: Layout, depth: int, position: ir.Expr, counters: Sequence[ir.Var]
    ) -> None:
        """`position` is the thread's, among those along this side."""
        self.writer, self.side, self.depth, self.position = writer, side, depth, position
        self.values = side.values
        self.sizes = {axis: layout.sizes[axis] for axis in side.axes}
        self.length, self.threads = prod(self.sizes.values()), prod(layout.threads[axis] for axis in side.axes)
        self.tiles = {}
        for var in side.values:
            extents = (build.const(2 * depth), build.const(_pitch(side, layout, var)))
            self.tiles[var] = ir.Memory("staged", ir.Space.LOCAL, var.type, extents, build.dense_strides(extents))
        count = self.length // self.threads
        # A thread's places come in runs that one access reads.
        self.run = gcd(count, VECTOR_BYTES // max(4, *(size_of(var.type) for var in side.values)))
        self.places = [self.place(build.const(number)) for number in range(count)]
        self.offsets = list(map(self.offsets_of, self.places))
        self._share_fetches(counters)

    def place(self, number: ir.Expr) -> ir.Expr:
        """One of the thread's own."""
        skipped = build.mul(build.op("div", number, self.run), self.run * self.threads)
        return build.add(build.mul(self.position, self.run), build.add(skipped, build.op("mod", number, self.run)))

    def offsets_of(self, place: ir.Expr) -> Offsets:
        return self.writer.offsets_in(place, self.sizes)

    def _share_fetches(self, counters: Sequence[ir.Var]) -> None:
        """Adjacent threads take what is adjacent in memory."""
        writer, threads = self.writer, self.writer.threads
        adjacent = _MIN_ADJACENT if len(counters) == 1 else _MIN_ADJACENT // 4  # each step then costs more
        if has_adjacent_places(self.side, counters):
            across = min(self.length, threads, max(adjacent, threads // self.depth))
            down = min(self.depth, threads // across)
            step, place = build.op("div", writer.thread, across), build.op("mod", writer.thread, across)
        else:
            widest = max(size_of(var.type) for var in self.side.values)
            down = min(self.depth, threads, max(_MAX_ADJACENT_STEPS // widest, threads // self.length))
            across = min(self.length, threads // down)
            step, place = build.op("mod", writer.thread, down), build.op("div", writer.thread, down)
        self._fetches = ir.TRUE if across * down == threads else build.op("lt", writer.thread, across * down)
        self._steps = self._spread("step", step, down, self.depth)
        self.steps = [step for step, _ in self._steps]  # of each batch, that this thread fetches
        spread = self._spread("place", place, across, self.length)
        self._places = [(place, exists, writer.nearest(self.offsets_of(place))) for place, exists in spread]

    def _spread(self, name: str, first: ir.Expr, count: int, total: int) -> list[tuple[ir.Expr, ir.Expr]]:
        """Every `count`th number below `total`, with whether it exists. One that does not is the last again."""
        own = self.writer.named(name, build.cast(build.op("min", first, count - 1), I64))
        return [
            (build.add(own, at), ir.TRUE)
            if at + count <= total
            else (build.op("min", build.add(own, at), total - 1), build.op("lt", own, total - at))
            for at in range(0, total, count)
        ]

    def fetch(self, first_row: ir.Expr, at_steps: Sequence[Mapping[ir.Var, ir.Expr]]) -> ir.Block:
        """Computes the thread's share of a batch, from the counters at `steps`. Gives the statements that store it."""
        stores: list[ir.Statement] = []
        body = without_folds(self.side.body)
        for (step, has_step), counters in zip(self._steps, at_steps, strict=True):
            for place, has_place, values in self._places:
                at, when = (build.add(first_row, step), place), build.all_of([self._fetches, has_step, has_place])
                keep = tuple(ir.Store(ir.Place(tile, at, when=when), var) for var, tile in self.tiles.items())
                block = clone(body + keep, {**values, **counters})
                self.writer.emit(*block[: -len(keep)])
                stores += block[-len(keep) :]
        return tuple(stores)

    def read(self, var: ir.Var, row: ir.Expr, into: Sequence[ir.Var]) -> ir.Block:
        """An operand at the thread's own places."""
        firsts = range(0, len(self.places), self.run)
        places = (ir.Place(self.tiles[var], (row, self.places[at])) for at in firsts)
        return tuple(
            load
            for place, at in zip(places, firsts, strict=True)
            for load in adjacent_loads(place, into[at : at + self.run])
        )
