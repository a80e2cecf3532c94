"""The schedule of a contraction. Each total still takes its steps in order, so blocking changes no bit.

A task is a tile of totals. For a batch of steps, the columns' operands are packed into panels that stay in the second
cache, and a few rows' operands into the first. Those rows times one panel are a block of totals in registers.
"""

from __future__ import annotations

from dataclasses import replace

from krn.backends.cpu.schedule.contractions import Contraction, Operands
from krn.backends.cpu.schedule.cost import own_cost
from krn.backends.cpu.schedule.indexing import Indexing, Pattern, buffer_accesses
from krn.backends.cpu.schedule.plan import Lanes, Plan, Tiling, index, let, pieces, store, thread_array
from krn.backends.cpu.schedule.reductions import Totals
from krn.backends.cpu.schedule.widths import MAX_WIDTH, choose_widths
from krn.backends.cpu.target import Target
from krn.compiler import build, ir
from krn.compiler.passes.dead_code import remove_dead_code
from krn.compiler.traverse import clone
from krn.dsl.layout import size_of
from krn.dsl.types import F64

_TILE_ROWS = 120
_TILE_ROW_BYTES = 1024
_PANELS_BYTES = 192 << 10
_MAX_BLOCK_ROWS = 12


def plan_blocks(kernel: ir.Kernel, contraction: Contraction, target: Target) -> Plan:
    return _Blocking(kernel, contraction, target).plan()


class _Blocking:
    def __init__(self, kernel: ir.Kernel, found: Contraction, target: Target) -> None:
        self.kernel, self.found, self.target = kernel, found, target
        self.size = max(size_of(total.type) for total in found.totals)
        self.register = min(target.vector_bytes // self.size, MAX_WIDTH // 2)
        self.width = 2 * self.register
        spare = 4 if own_cost(found.update) <= len(found.totals) * len(found.of_column.values) else 6
        self.rows = max(1, min((target.vector_registers - spare) // (2 * len(found.totals)), _MAX_BLOCK_ROWS))
        height, length = _TILE_ROWS // self.rows * self.rows, _TILE_ROW_BYTES // max(self.size, 4)
        self.batch = max(16, _PANELS_BYTES // length // sum(size_of(each.type) for each in found.of_column.values))
        self.tiling = Tiling(kernel, {found.row.var: height, found.column.var: length})
        self.top, self.bottom = self.tiling.bounds[found.row.var]
        self.left, self.right = self.tiling.bounds[found.column.var]
        self.panels = pieces(build.sub(self.right, self.left), self.width)
        self.blocks = pieces(build.sub(self.bottom, self.top), self.rows)
        self.tiles = [thread_array(total.name, total.type, height, length + self.width) for total in found.totals]
        self.packed = {var: thread_array("rows", var.type, self.rows, self.batch) for var in found.of_row.values}
        for var in found.of_column.values:
            self.packed[var] = thread_array("panels", var.type, length // self.width, self.batch, self.width)

    def plan(self) -> Plan:
        found, number = self.found, index("batch")
        batch: list[ir.Statement] = []
        first = let(batch, "first", build.mul(number, self.batch))
        count = let(batch, "count", build.op("min", build.sub(found.steps, first), self.batch))
        block, panel = index("block"), index("panel")
        products = ir.For(panel, build.ZERO, self.panels, (self.multiply(block, panel, count),))
        batch.append(self.pack_columns(first, count))
        batch.append(ir.For(block, build.ZERO, self.blocks, (self.pack_rows(block, first, count), products)))
        totals, end = self.end()
        tile = (self.start(), ir.For(number, build.ZERO, pieces(found.steps, self.batch), tuple(batch)), end)
        work = build.mul(build.cast(found.steps, F64), own_cost(found.update))
        per_item = build.mul(build.add(work, build.const(own_cost(self.kernel.body), F64)), 1 / self.register)
        return totals.added_to(self.tiling.plan(tile, per_item))

    def lanes(self, var: ir.Var, count: ir.Expr, body: ir.Block, width: int, whole: bool = False) -> Lanes:
        return Lanes(
            var, build.ZERO, count, body, lane=index("lane"), width=width, whole=whole, mask_bits=8 * self.size
        )

    def or_zeros(self, exists: ir.Expr, operands: Operands, places: list[ir.Place]) -> ir.Block:
        """Stores values, and zeros past the tile's edge, where old bytes could be slow denormals."""
        kept = [ir.Var(var.name, var.type, mutable=True) for var in operands.values]
        zeros = (ir.Let(var, build.const(0, var.type)) for var in kept)
        computed = ir.If(exists, (*operands.body, *map(ir.Assign, kept, operands.values)))
        return (*zeros, computed, *map(ir.Store, places, kept))

    def start(self) -> ir.Statement:
        found, row, column = self.found, index("row"), index("column")
        at = (ir.Let(found.row.var, build.add(self.top, row)), ir.Let(found.column.var, build.add(self.left, column)))
        exists = build.op(
            "and", build.op("lt", found.row.var, self.bottom), build.op("lt", found.column.var, self.right)
        )
        initial = Operands(remove_dead_code(found.before, found.totals), found.totals)
        body = (*at, *self.or_zeros(exists, initial, [ir.Place(tile, (row, column)) for tile in self.tiles]))
        columns = self.lanes(column, build.mul(self.panels, self.width), body, self.register, whole=True)
        return ir.For(row, build.ZERO, build.mul(self.blocks, self.rows), (columns,))

    def pack_columns(self, first: ir.Var, count: ir.Var) -> ir.Statement:
        found, panel, step, column = self.found, index("panel"), index("step"), index("column")
        var, operands = found.column.var, found.of_column
        at = ir.Let(var, build.add(build.add(self.left, build.mul(panel, self.width)), column))
        places = [ir.Place(self.packed[value], (panel, step, column)) for value in operands.values]
        body = (
            at,
            ir.Let(found.step, build.add(first, step)),
            *self.or_zeros(build.op("lt", var, self.right), operands, places),
        )
        loop: ir.Statement = self.lanes(column, build.const(self.width), body, self.register, whole=True)
        # The inner loop is the one that goes on in memory.
        indexing = Indexing(operands.body, var)
        crosses = any(indexing.pattern(load.place) == Pattern.ROWS for load, _ in buffer_accesses(operands.body))
        for counter, end in [(panel, self.panels), (step, count)][:: -1 if crosses else 1]:
            loop = ir.For(counter, build.ZERO, end, (loop,))
        return loop

    def pack_rows(self, block: ir.Var, first: ir.Var, count: ir.Var) -> ir.Statement:
        found, row, step = self.found, index("row"), index("step")
        number = build.add(self.top, build.add(build.mul(block, self.rows), row))
        stores = (store(self.packed[value], row, step, value=value) for value in found.of_row.values)
        body = (ir.Let(found.step, build.add(first, step)), *found.of_row.body, *stores)
        at = ir.Let(found.row.var, build.op("min", number, build.sub(self.bottom, 1)))
        return ir.For(row, build.ZERO, build.const(self.rows), (at, self.lanes(step, count, body, self.register)))

    def multiply(self, block: ir.Var, panel: ir.Var, count: ir.Var) -> ir.Statement:
        found, step, column = self.found, index("step"), index("column")
        places: dict[ir.Var, ir.Place] = {}
        body: list[ir.Statement] = [
            ir.Load(var, ir.Place(self.packed[var], (panel, step, column))) for var in found.of_column.values
        ]
        for row in map(build.const, range(self.rows)):
            own = [replace(total) for total in found.totals]
            at = build.add(build.mul(block, self.rows), row), build.add(build.mul(panel, self.width), column)
            places |= {total: ir.Place(tile, at) for total, tile in zip(own, self.tiles, strict=True)}
            loads = tuple(ir.Load(var, ir.Place(self.packed[var], (row, step))) for var in found.of_row.values)
            body += clone(loads + found.update, dict(zip(found.totals, own, strict=True)))
        loop = ir.For(step, build.ZERO, count, tuple(body))
        whole: ir.Block = (*map(ir.Load, places, places.values()), loop, *map(ir.Store, places.values(), places))
        return self.lanes(column, build.const(self.width), whole, self.width, whole=True)

    def end(self) -> tuple[Totals, ir.Statement]:
        found, row, column = self.found, self.found.row.var, self.found.column.var
        body = list(found.before)
        for total, tile in zip(found.totals, self.tiles, strict=True):
            result = ir.Var(total.name, total.type)
            body += (
                ir.Load(result, ir.Place(tile, (build.sub(row, self.top), build.sub(column, self.left)))),
                ir.Assign(total, result),
            )
        block = (*body, *found.after)
        widths = choose_widths(block, column, self.target)
        totals = Totals(self.kernel.accumulators, index("lane"), widths.masked)
        block = totals.around(block)
        lanes = Lanes(
            column, self.left, self.right, block, lane=totals.lane, width=widths.masked, mask_bits=widths.bits
        )
        return totals, ir.For(row, self.top, self.bottom, (lanes,))
