"""A stage with staged operands. Each accumulator still takes its steps in order, so tiling changes no bit.

A block stages a batch of steps of its rows' and its columns' operands in local memory, while it works on the batch
before (double buffering). Each thread keeps a rectangle of accumulators in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import prod

from krn.backends.cfamily.entry import WARP, Rolled
from krn.backends.cfamily.lowering.accumulation import Accumulation
from krn.backends.cfamily.lowering.addresses import buffer_accesses, cost
from krn.backends.cfamily.lowering.layout import Layout
from krn.backends.cfamily.lowering.loops import in_one_thread
from krn.backends.cfamily.lowering.staging import Staged, staged_bytes
from krn.backends.cfamily.lowering.tiles import Offsets, PhaseWriter
from krn.compiler import build, ir
from krn.compiler.nest.effects import has_loop
from krn.compiler.nest.model import Stage
from krn.compiler.nest.operands import Product
from krn.compiler.nest.order import fresh
from krn.compiler.traverse import clone
from krn.dsl.layout import size_of
from krn.dsl.types import I64

_MAX_COST = 6000  # of what follows the loop, for all of a thread's points; more runs as a loop
_WARP_COLUMNS = 8
_REGISTER_BYTES = 256 << 10  # of a multiprocessor
_ODOMETER_BYTES = 96  # more, for several ranges; larger blocks cannot afford them
_SPARE_REGISTER_BYTES = 128  # a thread's, beside its accumulators and operands

Follower = Callable[[ir.Expr], Mapping[ir.Var, ir.Expr]]  # from each batch's number, in turn, to counters


def lower_product(writer: PhaseWriter, stage: Stage) -> bool:
    """False if its operands do not fit in local memory, or only matrix units can add its terms in tiles."""
    assert stage.staging
    found, layout = Product(writer.kernel, stage, stage.staging), Layout.of(stage, writer.threads)
    if found.fold and found.fold.order.block:
        return False
    depth = min([stage.staging.depth, *(found.fold.order.runs[:1] if found.fold else ())])
    while (
        size := 2 * depth * sum(staged_bytes(side, layout) for side in (found.rows, found.columns))
    ) > writer.local_bytes:
        if (depth := depth // 2) == 0:
            return False
    writer.local_bytes -= size
    writer.prefetched |= {load.place.memory for load in buffer_accesses(found.rows.body + found.columns.body)}
    tiled = {*found.rows.axes, *found.columns.axes}
    with writer.cut({axis: size if axis in tiled else 1 for axis, size in layout.sizes.items()}):
        _Products(writer, stage, found, layout, depth).emit()
    return True


class _Products(Accumulation):
    def __init__(self, writer: PhaseWriter, stage: Stage, found: Product, layout: Layout, depth: int) -> None:
        height, width = (prod(layout.threads[axis] for axis in side.axes) for side in (found.rows, found.columns))
        self.has_points = ir.TRUE if height * width == writer.threads else build.op("lt", writer.thread, height * width)
        row, column = _position(writer, height, width)
        counters = [loop.var for loop in found.ranges]
        self.rows = Staged(writer, found.rows, layout, depth, row, counters)
        self.columns = Staged(writer, found.columns, layout, depth, column, counters)
        super().__init__(writer, stage, found, (self.rows, self.columns), depth)
        held = len(self.totals) + 2 * len(self.rows.places) + 2 * len(self.columns.places)
        registers = held * sum(max(4, size_of(var.type)) for var in found.accumulators) + _SPARE_REGISTER_BYTES
        registers += _ODOMETER_BYTES * (len(self.ranges) > 1 and writer.threads <= 4 * WARP)
        writer.min_blocks = max(1, min(_REGISTER_BYTES // (registers * writer.threads), 1024 // writer.threads, 16))

    def follower(self, step: ir.Expr) -> Follower:
        """For one step of each batch. Where that does not exist, it gives the counters of one that does."""
        if len(self.ranges) > 1:
            odometer = self.odometer(step)
            return lambda _: odometer.next()
        return lambda batch: self.nearest(build.add(build.mul(batch, self.depth), step))

    def emit(self) -> None:
        self.accumulate()
        with self.writer.when(self.has_points):
            self.finish()

    def finish(self) -> None:
        writer, results = self.writer, fresh(self.found.accumulators, mutable=False)
        body = in_one_thread(self.stage, self.found.finished((), results))

        def at_point(offsets: Offsets, values: Sequence[ir.Expr]) -> None:
            known = writer.at(offsets) | dict(zip(results, values, strict=True))
            writer.emit(ir.If(writer.holds(offsets), clone(body, known)))

        if len(self.totals) * cost(body) <= _MAX_COST and not has_loop(body):
            for point, own in self.totals.items():
                at_point(self.offsets(*point), own)
            return
        arrays, number, width = self.arrays(), ir.Var("point", I64), len(self.columns.places)
        for at, own in enumerate(self.totals.values()):
            writer.emit(*(ir.Store(ir.Place(a, (build.const(at),)), var) for a, var in zip(arrays, own, strict=True)))
        with writer.into() as each:
            row, column = (
                self.rows.place(build.op("div", number, width)),
                self.columns.place(build.op("mod", number, width)),
            )
            at_point({**self.rows.offsets_of(row), **self.columns.offsets_of(column)}, self.loaded(arrays, number))
        writer.emit(Rolled(number, build.ZERO, build.const(len(self.totals)), each.block))

    def loop(self, first: ir.Expr, last: ir.Expr) -> None:
        writer, batch = self.writer, ir.Var("batch", I64)
        followers = {side: list(map(self.follower, side.steps)) for side in (self.rows, self.columns)}

        def fetch(number: ir.Expr) -> list[ir.Statement]:
            counters = {side: [follow(number) for follow in own] for side, own in followers.items()}
            return [store for side, own in counters.items() for store in side.fetch(self.first_row(number), own)]

        writer.emit(*fetch(first))
        with writer.into() as each:
            stores = fetch(build.add(batch, 1))
            writer.barrier()  # here, it also keeps the compiler from delaying the loads until their stores
            self.whole_batch(batch)
            writer.emit(*stores)
        levels = self.by_runs(ir.For(batch, first, last, each.block), last)
        writer.barrier()
        self.some_steps(last)
        if levels:
            levels.finish()
        writer.barrier()

    def first_row(self, batch: ir.Expr) -> ir.Expr:
        return build.mul(build.op("and", batch, 1), self.depth)

    def whole_batch(self, batch: ir.Expr) -> None:
        """One that reaches no further than the steps do."""
        writer, is_plain = self.writer, build.op("and", self.all_count(batch), self.is_begun(batch))
        with writer.into() as plain:
            for step in range(self.depth):
                self.update(build.add(self.first_row(batch), step), None)
        with writer.into() as masked:
            if is_plain != ir.TRUE:
                with writer.when(self.may_count(batch)):
                    self.some_steps(batch)
        writer.emit(ir.If(is_plain, plain.block, masked.block))


def _position(writer: PhaseWriter, height: int, width: int) -> tuple[ir.Expr, ir.Expr]:
    """A thread's row and column. A warp that is nearly square reads the fewest operands."""
    number = writer.thread if height * width == writer.threads else build.op("mod", writer.thread, height * width)
    row, column = build.op("div", number, width), build.op("mod", number, width)
    across = _WARP_COLUMNS
    if width % across == 0 and height % (down := WARP // across) == 0:
        warp, lane = build.op("div", number, WARP), build.op("mod", number, WARP)
        row, column = build.op("div", lane, across), build.op("mod", lane, across)
        row = build.add(build.mul(build.op("div", warp, width // across), down), row)
        column = build.add(build.mul(build.op("mod", warp, width // across), across), column)
    return (
        writer.within("row", build.cast(row, I64), (0, height - 1)),
        writer.within("column", build.cast(column, I64), (0, width - 1)),
    )
