"""The schedule of a contraction. Each total still takes its steps in order, so tiling changes no bit.

A block stages a batch of steps of its rows' and its columns' operands in local memory, while it works on the batch
before. Each thread keeps a square of totals in registers.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product

from krn.backends.cfamily.entry import THREAD, Entry
from krn.backends.cfamily.passes.addresses import Addresses, buffer_accesses, cost
from krn.backends.cfamily.passes.tiles import Tiling, square_grid
from krn.backends.cfamily.passes.vectors import adjacent_loads
from krn.backends.cpu.schedule.contractions import Contraction, Operands
from krn.compiler import build, ir
from krn.compiler.passes.dead_code import remove_dead_code
from krn.compiler.traverse import clone
from krn.dsl.layout import size_of
from krn.dsl.types import I64

_THREADS_ON_A_SIDE = 16
_THREADS = _THREADS_ON_A_SIDE**2
_RUN = 4  # adjacent rows or columns of a thread
_BATCH = 8
_REGISTER_BYTES = 256  # for a thread's totals
_LOCAL_BYTES = 20 << 10
_MOST_COST = 6000  # of a batch's updates, and of what comes before and after the loop


def tiled_products(kernel: ir.Kernel, found: Contraction, most_blocks: int, least_tiles: int) -> list[Entry]:
    """The larger tiles first."""
    total_bytes = sum(max(4, size_of(total.type)) for total in found.totals)
    operand_bytes = sum(size_of(var.type) for var in (*found.of_row.values, *found.of_column.values))
    weight = max(_BATCH * cost(found.update), cost(found.before + found.after))
    return [
        _Products(kernel, found, count, most_blocks, least_tiles if count > _RUN else min(least_tiles, 1)).entry()
        for count in (2 * _RUN, _RUN)
        if count**2 * total_bytes <= _REGISTER_BYTES and count**2 * weight <= _MOST_COST
        if 2 * _BATCH * (count * _THREADS_ON_A_SIDE + _RUN) * operand_bytes <= _LOCAL_BYTES
    ]


@dataclass(frozen=True)
class _Side:
    axis: ir.Axis
    operands: Operands
    tiles: Mapping[ir.Var, ir.Memory]  # for each operand: two batches of steps, by the places along the axis
    offsets: list[ir.Expr]  # of the thread's own places
    fetched: list[tuple[ir.Expr, ir.Expr]]  # the steps and the places whose operands the thread stages


class _Products:
    def __init__(self, kernel: ir.Kernel, found: Contraction, count: int, most_blocks: int, least_tiles: int) -> None:
        """A thread has `count` rows and as many columns."""
        self.found, self.count, self.length = found, count, count * _THREADS_ON_A_SIDE
        grid = square_grid(kernel, (found.row, found.column), self.length, _THREADS, most_blocks, least_tiles)
        self.tiling = Tiling(kernel, grid)
        self.corner = self.tiling.corner()
        self.steps = self.tiling.let("steps", found.steps)
        self.rows = self.side(found.row, found.of_row, self.of_thread("div", _THREADS_ON_A_SIDE))
        self.columns = self.side(found.column, found.of_column, self.of_thread("mod", _THREADS_ON_A_SIDE))
        self.totals = {place: list(map(replace, found.totals)) for place in product(range(count), repeat=2)}

    def of_thread(self, op: str, divisor: int) -> ir.Expr:
        return self.tiling.let("place", build.cast(build.op(op, THREAD, divisor), I64))

    def side(self, axis: ir.Axis, operands: Operands, position: ir.Expr) -> _Side:
        # The padding spreads one place's steps over the banks, and keeps rows aligned.
        extents = (build.const(2 * _BATCH), build.const(self.length + _RUN))
        strides = build.dense_strides(extents)
        tiles = {var: ir.Memory("staged", ir.Space.LOCAL, var.type, extents, strides) for var in operands.values}
        first = build.mul(position, _RUN)
        offsets = [build.add(first, k // _RUN * _RUN * _THREADS_ON_A_SIDE + k % _RUN) for k in range(self.count)]
        addresses = Addresses(operands.body)
        turns = range(self.length * _BATCH // _THREADS)
        # Adjacent threads take what is adjacent in memory.
        if any(addresses.runs_along(load.place, axis.var) for load in buffer_accesses(operands.body)):
            step, place = self.of_thread("div", 32), self.of_thread("mod", 32)
        else:
            step, place = self.of_thread("mod", _BATCH), self.of_thread("div", _BATCH)
        return _Side(axis, operands, tiles, offsets, [(step, build.add(place, 32 * turn)) for turn in turns])

    def at(self, row: int, column: int) -> dict[ir.Axis, ir.Expr]:
        return {self.rows.axis: self.rows.offsets[row], self.columns.axis: self.columns.offsets[column]}

    def entry(self) -> Entry:
        found, tiling = self.found, self.tiling
        initial = remove_dead_code(found.before, found.totals)
        for place, own in self.totals.items():
            tiling.statements += (ir.Let(total, build.const(0, total.type)) for total in own)
            given = [replace(total) for total in own]
            values = tiling.nearest(self.corner, self.at(*place)) | dict(zip(given, own, strict=True))
            tiling.statements += clone((*initial, *map(ir.Assign, given, found.totals)), values)
        tiling.statements.append(ir.If(build.op("gt", self.steps, 0), self.loop()))
        for place, own in self.totals.items():
            values = tiling.moved(self.corner, self.at(*place))
            body = (*found.before, *map(ir.Assign, found.totals, own), *found.after)
            tiling.statements.append(ir.If(tiling.in_part(values), clone(body, values)))
        return tiling.entry(f"tiles{self.length}", least_blocks=2)

    def loop(self) -> ir.Block:
        batch, step, last = ir.Var("batch", I64), ir.Var("step", I64), ir.Var("last_batch", I64)
        fetches, stores = self.staged(build.add(batch, 1))
        updates = (each for k in range(_BATCH) for each in self.update(build.add(_half(batch), k)))
        left = build.sub(self.steps, build.mul(last, _BATCH))
        return (
            *(statement for block in self.staged(build.ZERO) for statement in block),
            ir.Barrier(),
            ir.Let(last, build.op("div", build.op("max", build.sub(self.steps, 1), 0), _BATCH)),
            ir.For(batch, build.ZERO, last, (*fetches, *updates, *stores, ir.Barrier())),
            ir.For(step, build.ZERO, left, self.update(build.add(_half(last), step))),
            ir.Barrier(),
        )

    def staged(self, batch: ir.Expr) -> tuple[ir.Block, ir.Block]:
        """Computes a batch's operands, and stores them. Past an edge, the last step or place stands in."""
        fetches, stores = list[ir.Statement](), list[ir.Statement]()
        for side in (self.rows, self.columns):
            for step, place in side.fetched:
                values = self.tiling.nearest(self.corner, {side.axis: place})
                values[self.found.step] = build.op(
                    "min", build.add(build.mul(batch, _BATCH), step), build.sub(self.steps, 1)
                )
                at = (build.add(_half(batch), step), place)
                keep = tuple(ir.Store(ir.Place(tile, at), var) for var, tile in side.tiles.items())
                block = clone(side.operands.body + keep, values)
                fetches += block[: -len(keep)]
                stores += block[-len(keep) :]
        return tuple(fetches), tuple(stores)

    def update(self, row: ir.Expr) -> ir.Block:
        """One step of all the thread's totals, from a row of the tiles."""
        block: list[ir.Statement] = []
        held: dict[ir.Var, list[ir.Var]] = {}
        for side in (self.rows, self.columns):
            for var, tile in side.tiles.items():
                held[var] = [replace(var) for _ in side.offsets]
                for k in range(0, self.count, _RUN):
                    block += adjacent_loads(ir.Place(tile, (row, side.offsets[k])), held[var][k : k + _RUN])
        for (y, x), own in self.totals.items():
            values = {var: held[var][y] for var in self.rows.tiles} | {var: held[var][x] for var in self.columns.tiles}
            block += clone(self.found.update, values | dict(zip(self.found.totals, own, strict=True)))
        return tuple(block)


def _half(batch: ir.Expr) -> ir.Expr:
    """The first row of the half of a tile that holds a batch."""
    return build.mul(build.op("and", batch, 1), _BATCH)
