"""A tensorized product on NVIDIA's matrix units.

A block holds several batches of steps in local memory (`operands`). While it multiplies one (`instructions`), later
ones are on their way (`fetches`). The same memory then passes the sums to the rest of the stage (`epilogue`).
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

from krn.backends.cfamily.entry import WARP, Instruction, Rolled
from krn.backends.cfamily.grid import MatrixUnits
from krn.backends.cfamily.lowering.accumulation import Accumulation
from krn.backends.cfamily.lowering.layout import Layout
from krn.backends.cfamily.lowering.matrices.epilogue import PADDING, Epilogue
from krn.backends.cfamily.lowering.matrices.fetches import Fetcher
from krn.backends.cfamily.lowering.matrices.instructions import GROUP_WARPS, Warpgroups, Warps, pointer
from krn.backends.cfamily.lowering.matrices.operands import (
    ALIGNMENT,
    FRAGMENT,
    LINE,
    Buffers,
    Operand,
    Room,
    depth_for,
    is_turned,
)
from krn.backends.cfamily.lowering.tiles import PhaseWriter
from krn.compiler import build, ir
from krn.compiler.nest.model import Axis, Refused, Stage
from krn.compiler.nest.operands import Product
from krn.compiler.nest.order import is_exact
from krn.compiler.nest.tensorizing import Factor, factors_of
from krn.dsl.layout import size_of
from krn.dsl.types import F64, I8, I64, U8

INTEGERS = (I8, U8)
_REGISTERS, _MAX_SUMS = 1 << 16, 128  # of a multiprocessor; of a thread's, for its sums
_SPARE_REGISTERS, _FRAGMENT_REGISTERS = 64, 40  # of a thread
_RESERVED_BYTES = 1 << 10  # of local memory, that the driver takes for each block


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    warps: int
    buffers: int

    def local_bytes(self, found: Product) -> int:
        results = self.rows * (self.columns + PADDING) * size_of(found.accumulators[0].type)
        return max(self.buffers * (self.rows + self.columns) * LINE, results) + ALIGNMENT

    def suits_warpgroups(self, units: MatrixUnits, found: Product, factors: tuple[Factor, Factor]) -> bool:
        """They take no f64, and cannot transpose bytes."""
        counters, size = [loop.var for loop in found.ranges], size_of(factors[0].type)
        turned = (is_turned(*pair, counters) for pair in zip(factors, (self.rows, self.columns), strict=True))
        fits = self.warps % GROUP_WARPS == 0 and self.rows == self.warps * FRAGMENT and self.columns <= 2 * _MAX_SUMS
        return units.has_warpgroups and fits and (size == 2 or (size == 1 and not any(turned)))

    @property
    def of_warp(self) -> tuple[int, int]:
        """Without warpgroups. A square loads the fewest fragments."""
        rows, columns = self.rows, self.columns
        while max(rows, columns) > FRAGMENT and self.rows * self.columns < self.warps * rows * columns:
            rows, columns = (rows, columns // 2) if columns >= rows else (rows // 2, columns)
        return rows, columns

    def sum_registers(self, found: Product) -> int:
        return self.rows * self.columns * size_of(found.accumulators[0].type) // (4 * self.warps * WARP)

    def resident(self, units: MatrixUnits, found: Product, factors: tuple[Factor, Factor]) -> int:
        """How many blocks a multiprocessor should hold. 0 if it cannot hold one."""
        registers = self.sum_registers(found) + _SPARE_REGISTERS
        registers += 0 if self.suits_warpgroups(units, found, factors) else _FRAGMENT_REGISTERS
        by_memory = (units.local_bytes + _RESERVED_BYTES) // (self.local_bytes(found) + _RESERVED_BYTES)
        fits = self.sum_registers(found) <= _MAX_SUMS
        return fits * min(_REGISTERS // (registers * self.warps * WARP), by_memory, 8)


def lower_matrices(writer: PhaseWriter, stage: Stage) -> bool:
    """False if the stage is not tensorized, or in a way that this machine's units cannot take."""
    assert stage.staging
    units = writer.machine.matrices
    if stage.staging.units != "matrix" or not units:
        return False
    found, sizes = Product(writer.kernel, stage, stage.staging), Layout.of(stage, writer.threads).sizes
    try:
        factors = factors_of(found, INTEGERS)
    except Refused:
        return False
    rows, columns = (prod(sizes[axis] for axis in side.axes) for side in (found.rows, found.columns))
    tiles = (Tile(rows, columns, writer.threads // WARP, count) for count in range(stage.staging.buffers, 1, -1))
    tile = next((own for own in tiles if own.local_bytes(found) <= writer.local_bytes + writer.matrix_bytes), None)
    runs = found.fold.order.runs[:1] if found.fold and not is_exact(found.fold) else ()
    if (
        not tile
        or any(count.bit_count() != 1 for count in (rows, columns, writer.threads))
        or min(rows, columns, writer.threads // 2) < FRAGMENT
        or any(run % depth_for(factors[0].type) for run in runs)
        or (factors[0].type == F64 and not writer.machine.f64_matrices)
    ):
        return False
    spare = min(writer.matrix_bytes, tile.local_bytes(found))
    writer.matrix_bytes -= spare
    writer.local_bytes -= tile.local_bytes(found) - spare
    tiled, min_blocks = {*found.rows.axes, *found.columns.axes}, tile.resident(units, found, factors)
    with writer.cut({axis: size if axis in tiled else 1 for axis, size in sizes.items()}):
        _Matrices(writer, stage, found, factors, tile, sizes).emit()
    writer.min_blocks = max(1, min_blocks)
    return True


class _Matrices(Accumulation):
    def __init__(
        self,
        writer: PhaseWriter,
        stage: Stage,
        found: Product,
        factors: tuple[Factor, Factor],
        tile: Tile,
        sizes: Mapping[Axis, int],
    ) -> None:
        assert writer.machine.matrices
        self.tile, self.in_groups = tile, tile.suits_warpgroups(writer.machine.matrices, found, factors)
        self.type, counters = found.accumulators[0].type, [loop.var for loop in found.ranges]
        buffers, stride = (
            Buffers(writer, self.type, tile.local_bytes(found) - ALIGNMENT),
            (tile.rows + tile.columns) * LINE,
        )
        self.rows = Operand(writer, factors[0], sizes, counters, Room(buffers, 0, stride))
        self.columns = Operand(writer, factors[1], sizes, counters, Room(buffers, tile.rows * LINE, stride))
        height, width = (FRAGMENT, tile.columns) if self.in_groups else tile.of_warp
        down, across, warp = (
            tile.rows // height,
            tile.columns // width,
            build.cast(build.op("div", writer.thread, WARP), I64),
        )
        self.has_points = ir.TRUE if down * across == tile.warps else build.op("lt", warp, down * across)
        row, column = build.op("mod", build.op("div", warp, across), down), build.op("mod", warp, across)
        self.rows.share_out(writer.named("row", build.mul(row, height)), height, is_rows=True)
        self.columns.share_out(writer.named("column", build.mul(column, width)), width, is_rows=False)
        super().__init__(writer, stage, found, (self.rows, self.columns), self.rows.depth)

    def emit(self) -> None:
        writer, epilogue = self.writer, Epilogue(self.stage, self.found, self.rows, self.columns)
        repeats = writer.repeats
        self.accumulate()
        with writer.when(self.has_points):
            epilogue.keep(self.totals)
        writer.barrier()
        epilogue.finish([total for (total,) in self.totals.values()])
        if repeats:
            writer.barrier()

    def buffer(self, batch: ir.Expr) -> ir.Expr:
        return build.op("mod", batch, self.tile.buffers)

    def first_row(self, batch: ir.Expr) -> ir.Expr:
        return build.mul(self.buffer(batch), self.depth)

    def loop(self, first: ir.Expr, last: ir.Expr) -> None:
        """A batch's barrier says that it has arrived, and that an earlier one's buffer is free."""
        writer, batch = self.writer, ir.Var("batch", I64)
        running = int(self.in_groups and self.tile.buffers > 3)  # batches that are still multiplied at that barrier
        ahead = self.tile.buffers - 1 - running
        odometer = self.odometer(build.ZERO) if len(self.ranges) > 1 else None
        fetchers = [Fetcher(self, side, odometer) for side in (self.rows, self.columns)]
        units = (Warpgroups if self.in_groups else Warps)(self.rows, self.columns)

        def fetch(number: ir.Expr) -> None:
            number = writer.named("batch", number)
            with writer.when(build.op("le", number, last)):
                buffer = writer.named("buffer", self.buffer(number))
                for fetcher in fetchers:
                    fetcher.fetch(number, buffer)
                if odometer:
                    odometer.next()
            writer.emit(Instruction.of("commit_copies"))

        with writer.into() as opening:
            fetch(build.add(first, early := ir.Var("early", I64)))
        writer.emit(Rolled(early, build.ZERO, build.const(ahead), opening.block))
        with writer.into() as each:
            writer.emit(Instruction.of("await_copies", pending=ahead - 1, fenced=self.in_groups))
            writer.barrier()
            if self.in_groups:
                self.multiply(units, batch, running)
                fetch(build.add(batch, ahead))
                writer.emit(Instruction.of("await_group", pending=running))
            else:
                fetch(build.add(batch, ahead))
                self.multiply(units, batch, running)
        with writer.into() as closing:
            if self.in_groups:
                with self.in_an_array() as sums:
                    writer.emit(Instruction.of("await_group", pending=0))
                    writer.emit(
                        Instruction.of("settle", pointer(writer, sums, 0), total=self.type, count=len(self.totals))
                    )
        levels = self.by_runs(Rolled(batch, first, build.add(last, 1), each.block), last, closing.block)
        if levels:
            levels.finish()
        writer.barrier()

    def multiply(self, units: Warps | Warpgroups, batch: ir.Expr, running: int) -> None:
        """In f64, the steps of a batch that is cut short or masked are taken singly."""
        writer, is_plain = self.writer, ir.TRUE
        if self.type == F64:
            is_whole = build.op("le", build.mul(build.add(batch, 1), self.depth), self.end)
            is_plain = build.all_of([is_whole, self.is_begun(batch), self.all_count(batch)])  # type: ignore[assignment]
        with writer.into() as plain, self.in_an_array() as sums:
            units.multiply(sums, writer.named("buffer", self.buffer(batch)))
        with writer.into() as singly:
            if self.type == F64:
                self.some_steps(batch)
        skipping = (Instruction.of("commit_group"),) * running  # so that the wait still ends the batch before
        counts = build.op("and", self.has_points, self.may_count(batch))
        writer.emit(ir.If(counts, (ir.If(is_plain, plain.block, singly.block),), skipping))

    @contextmanager
    def in_an_array(self) -> Iterator[ir.Memory]:
        """The sums in the instructions' order. They stay in their registers."""
        (sums,) = self.arrays()
        totals = [self.totals[at][0] for at in sorted(self.totals, key=lambda at: (at[0] // 2, at[1] // 2, *at))]
        places = [ir.Place(sums, (build.const(number),)) for number in range(len(totals))]
        self.writer.emit(*map(ir.Store, places, totals))
        yield sums
        for place, total in zip(places, totals, strict=True):
            self.writer.emit(ir.Assign(total, self.writer.load("sum", self.type, place)))
