"""Multiplies one batch into a private array of sums, which has four for each 16 rows and 8 columns of a warp.

A warp first loads its fragments into registers (`mma`). Four of Hopper's read local memory themselves (`wgmma`).
"""

from __future__ import annotations

from krn.backends.cfamily.entry import AddressOf, Instruction
from krn.backends.cfamily.lowering.matrices.operands import ALIGNMENT, CHUNK, FRAGMENT, LINE, Operand, bits
from krn.backends.cfamily.lowering.tiles import PhaseWriter
from krn.compiler import build, ir
from krn.dsl.types import F64, U32, U64

GROUP_WARPS = 4
_STEP_BYTES = 2 * CHUNK  # that one instruction takes of each place; in f64 twice that
_SWIZZLED_LINES = 1 << 62  # in a descriptor


def pointer(writer: PhaseWriter, array: ir.Memory, index: int) -> ir.Var:
    writer.emit(AddressOf(var := ir.Var(array.name, U64), ir.Place(array, (build.const(index),))))
    return var


class _Fragments:
    """Each has four registers: for two halves of its places, and two of its steps.

    An instruction takes all four of the rows', in which the places' half changes first, and two of the columns'.
    """

    def __init__(self, side: Operand, is_rows: bool) -> None:
        self.side, self.is_rows, self.writer = side, is_rows, side.writer
        self.count = len(side.distances) // (2 if is_rows else 4)
        self.steps = 8 if side.size == 8 else _STEP_BYTES // side.size
        self.own = side.writer.let("fragment", side.offset_at(*self._own_start()))

    def _own_start(self) -> tuple[ir.Expr, ir.Expr]:
        """The place and step of the thread's own f64, or else of the row of a square for which it gives the address."""
        side, lane = self.side, self.side.lane
        if side.size == 8:
            return build.add(side.first, bits(lane, 2, 3)), bits(lane, 0, 2)
        row, (upper, later) = bits(lane, 0, 3), (bits(lane, 3), bits(lane, 4))[:: 1 if self.is_rows else -1]
        place, step = build.add(side.first, build.mul(upper, FRAGMENT // 2)), build.mul(later, self.steps // 2)
        if side.is_interleaved:  # a thread then gets two of its four steps from each square, for two places
            pair = build.add(build.mul(bits(lane, 1, 2), 2), upper)
            return side.first, build.add(step, build.add(build.mul(pair, 2), bits(lane, 0)))
        return (place, build.add(step, row)) if side.is_turned else (build.add(place, row), step)

    def load(self, buffer: ir.Expr, first_step: int) -> ir.Memory:
        side, writer, count = self.side, self.writer, (build.const(4 * self.count),)
        array = ir.Memory("fragments", ir.Space.PRIVATE, F64 if side.size == 8 else U32, count, (build.ONE,))
        writer.emit(ir.Allocate(array))
        upper, later = (1, 2) if self.is_rows else (2, 1)

        def offset(place: int, step: int) -> ir.Expr:
            by = side.offset_at(build.const(place), build.const(first_step + step))
            return build.add(side.start_of(buffer), side.moved(self.own, by))

        for number in range(self.count):
            if side.size == 8:
                for half, step in ((0, 0), (0, 1), (1, 0), (1, 1)):
                    place = side.element(offset(number * FRAGMENT + half * FRAGMENT // 2, step * self.steps // 2))
                    register = build.const(4 * number + half * upper + step * later)
                    writer.emit(ir.Store(ir.Place(array, (register,)), writer.load("factor", F64, place)))
                continue
            words, address = pointer(writer, array, 4 * number), side.room.buffers.address(offset(number * FRAGMENT, 0))
            writer.emit(Instruction.of("load_fragment", words, address, transposed=side.is_turned))
            for at in (4 * number, 4 * number + later) if side.is_interleaved else ():
                writer.emit(
                    Instruction.of("part_bytes", pointer(writer, array, at), pointer(writer, array, at + upper))
                )
        return array


class Warps:
    def __init__(self, rows: Operand, columns: Operand) -> None:
        self.writer, self.rows, self.columns = rows.writer, _Fragments(rows, True), _Fragments(columns, False)
        self.types = {"rows": rows.factor.type, "columns": columns.factor.type}

    def multiply(self, sums: ir.Memory, buffer: ir.Expr) -> None:
        writer, across = self.writer, 2 * self.columns.count
        for step in range(0, self.rows.side.depth, self.rows.steps):
            a, b = self.rows.load(buffer, step), self.columns.load(buffer, step)
            for number in range(self.rows.count * across):
                at = (sums, 4 * number), (a, number // across * 4), (b, number % across * 2)
                operands = [pointer(writer, *own) for own in at]
                writer.emit(Instruction.of("multiply", *operands, result=None, total=sums.element, **self.types))


class Warpgroups:
    """Each warp has 16 rows, and all columns. The sums are not ready until `await_group`."""

    def __init__(self, rows: Operand, columns: Operand) -> None:
        self.writer, self.rows, self.columns = rows.writer, rows, columns
        first = build.op("and", rows.first, -GROUP_WARPS * FRAGMENT)
        self.starts = {rows: self._start(rows, first), columns: self._start(columns, build.ZERO)}

    def _start(self, side: Operand, place: ir.Expr) -> ir.Expr:
        """A descriptor's low word counts in chunks: the address, and the distance between panels."""
        address = side.room.buffers.address(build.add(side.start_of(build.ZERO), side.offset_at(place, build.ZERO)))
        distance = side.lines * LINE // CHUNK if side.is_turned else 1
        start = self.writer.let("descriptor", build.op("or", bits(address, 4, 14), distance << 16))
        self.writer.emit(shared := Instruction.of("uniform", start, result=ir.Var("descriptor", U32)))
        return shared.var

    def _descriptor(self, side: Operand, buffer: ir.Expr, step: int) -> ir.Expr:
        """Its high word has the distance between groups of eight lines."""
        further = build.mul(build.cast(buffer, U32), side.room.stride // CHUNK)
        low = build.add(build.add(self.starts[side], further), step * (LINE if side.is_turned else side.size) // CHUNK)
        return build.op("or", build.cast(low, U64), _SWIZZLED_LINES | ALIGNMENT // CHUNK << 32)

    def multiply(self, sums: ir.Memory, buffer: ir.Expr) -> None:
        writer, rows, columns = self.writer, self.rows, self.columns
        writer.emit(Instruction.of("open_group"))
        for step in range(0, rows.depth, _STEP_BYTES // rows.size):
            instruction = Instruction.of(
                "multiply_group",
                pointer(writer, sums, 0),
                *(self._descriptor(side, buffer, step) for side in (rows, columns)),
                total=sums.element,
                rows=rows.factor.type,
                columns=columns.factor.type,
                width=columns.length,
                turned_rows=rows.is_turned,
                turned_columns=columns.is_turned,
            )
            writer.emit(instruction)
        writer.emit(Instruction.of("commit_group"))
