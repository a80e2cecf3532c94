"""One side of a product in local memory, in the layout that NVIDIA's matrix instructions read without bank conflicts.

A batch is a list of *lines* of 128 bytes. A line holds all steps of one place. Where the places lie side by side in
memory, the side is *turned*: a line holds adjacent places of one step, and further places follow in further panels of
lines. The 16-byte chunks of a line are swizzled: each one's number is XORed with a key of the line.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from krn.backends.cfamily.entry import WARP, AddressOf, TileArray
from krn.backends.cfamily.lowering.staging import has_adjacent_places
from krn.backends.cfamily.lowering.tiles import Offsets, PhaseWriter
from krn.compiler import build, ir
from krn.compiler.linear import expression, linear
from krn.compiler.nest.model import Axis
from krn.compiler.nest.tensorizing import Factor
from krn.dsl.layout import size_of
from krn.dsl.types import I64, U32, Scalar

LINE, CHUNK = 128, 16  # bytes
ALIGNMENT = 8 * LINE  # warpgroups take the key from the address
FRAGMENT = 16  # the places that a warp loads at once


def depth_for(type_: Scalar) -> int:
    return LINE // size_of(type_)


def is_turned(factor: Factor, length: int, counters: Sequence[ir.Var]) -> bool:
    return length % depth_for(factor.type) == 0 and has_adjacent_places(factor.side, counters)


def bits(number: ir.Expr, first: int, count: int = 1) -> ir.Expr:
    return build.op("and", build.op("shr", number, first), (1 << count) - 1)


class Buffers:
    """The block's memory: for the batches of both sides, and after the last of them for the results."""

    def __init__(self, writer: PhaseWriter, element: Scalar, size: int) -> None:
        self.element, count = element, (build.const((size + ALIGNMENT) // size_of(element)),)
        self._memory = TileArray("staged", ir.Space.LOCAL, element, count, (build.ONE,))
        writer.emit(AddressOf(start := ir.Var("start", U32), ir.Place(self._memory, (build.ZERO,))))
        skipped = writer.let("skipped", build.op("and", build.op("neg", start), ALIGNMENT - CHUNK))
        self._start = writer.let("start", build.add(start, skipped))
        self._first = writer.let("first", build.cast(build.op("div", skipped, size_of(element)), I64))

    def address(self, offset: ir.Expr) -> ir.Expr:
        """Of a byte."""
        return build.add(self._start, build.cast(offset, U32))

    def place(self, index: ir.Expr) -> ir.Place:
        return ir.Place(self._memory, (expression(linear(build.add(self._first, index))),))


@dataclass(frozen=True)
class Room:
    """Where a side lies."""

    buffers: Buffers
    start: int  # in each buffer, in bytes
    stride: int  # from one buffer to the next


class Operand:
    """Offsets are in bytes. A position counts the elements along a line, and on through the panels."""

    def __init__(
        self, writer: PhaseWriter, factor: Factor, sizes: Mapping[Axis, int], counters: Sequence[ir.Var], room: Room
    ) -> None:
        self.writer, self.factor, self.room, self.values = writer, factor, room, factor.side.values
        self.sizes = {axis: sizes[axis] for axis in factor.side.axes}
        self.length, self.size, self.depth = prod(self.sizes.values()), size_of(factor.type), depth_for(factor.type)
        self.is_turned = is_turned(factor, self.length, counters)
        self.lines, self.panels = (self.depth, self.length // self.depth) if self.is_turned else (self.length, 1)
        # Only pairs of bytes can be transposed. So the halves of a fragment are then its even and its odd places.
        self.is_interleaved = self.is_turned and self.size == 1
        self.lane = build.cast(build.op("mod", writer.thread, WARP), I64)
        self.first: ir.Expr = build.ZERO  # of the warp's places
        self.own: ir.Expr = build.ZERO  # of the thread's
        self.distances: list[int] = []  # of all the thread's places from that one
        self.offsets: list[Offsets] = []

    def share_out(self, first: ir.Expr, count: int, is_rows: bool) -> None:
        """A warp takes `count` places. Of each 8, thread `4 * g + t` has row `g`, and columns `2 * t` and the next."""
        spacing, half = (2, 1) if self.is_interleaved else (1, FRAGMENT // 2)
        among_eight = bits(self.lane, 2, 3) if is_rows else build.mul(bits(self.lane, 0, 2), 2)
        self.first, self.own = first, self.writer.let("place", build.add(first, build.mul(among_eight, spacing)))
        within = [upper * half + next_ * spacing for upper in range(2) for next_ in range(1 if is_rows else 2)]
        self.distances = [start + distance for start in range(0, count, FRAGMENT) for distance in within]
        self.offsets = [self.offsets_of(build.add(self.own, distance)) for distance in self.distances]

    def offsets_of(self, place: ir.Expr) -> Offsets:
        return self.writer.offsets_in(place, self.sizes)

    def _key(self, line: ir.Expr) -> ir.Expr:
        """It differs among the lines that one access reads."""
        if self.size == 8:
            return build.mul(bits(line, 0, 2), 2)
        if self.is_interleaved:
            return build.op("or", bits(line, 0), build.mul(bits(line, 2, 2), 2))
        return bits(line, 0, 3)

    def offset(self, line: ir.Expr, position: ir.Expr) -> ir.Expr:
        panel = build.op("div", position, self.depth) if self.panels > 1 else build.ZERO
        byte = build.mul(build.op("mod", position, self.depth), self.size)
        swizzled = build.op("xor", byte, build.mul(self._key(line), CHUNK))
        return build.add(build.mul(build.add(build.mul(panel, self.lines), line), LINE), swizzled)

    def offset_at(self, place: ir.Expr, step: ir.Expr) -> ir.Expr:
        return self.offset(step, place) if self.is_turned else self.offset(place, step)

    @staticmethod
    def moved(offset: ir.Expr, by: ir.Expr) -> ir.Expr:
        """The offset of a sum of two lines and two positions, which have no bits in common. `by` is constant."""
        return build.add(build.op("xor", offset, build.op("mod", by, LINE)), build.op("and", by, -LINE))

    def start_of(self, buffer: ir.Expr) -> ir.Expr:
        return build.add(build.mul(buffer, self.room.stride), self.room.start)

    def element(self, offset: ir.Expr) -> ir.Place:
        """For a whole word or f64. Each term is divided alone, so that a constant stays one."""
        size, form = size_of(self.room.buffers.element), linear(offset)
        terms = (
            build.mul(term, factor // size) if factor % size == 0 else build.mul(build.op("div", term, size), factor)
            for term, factor in form.terms.items()
        )
        return self.room.buffers.place(build.add(build.total(terms), form.constant // size))

    def read(self, var: ir.Var, row: ir.Expr, into: Sequence[ir.Var]) -> ir.Block:
        start, step = self.start_of(build.op("div", row, self.depth)), build.op("mod", row, self.depth)
        offsets = (self.offset_at(build.add(self.own, distance), step) for distance in self.distances)
        return tuple(map(ir.Load, into, (self.element(build.add(start, offset)) for offset in offsets)))
