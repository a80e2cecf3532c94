"""A stage with staged operands. Each accumulator still takes its steps in order, so tiling changes no bit.

A block stages a batch of steps of its rows' and its columns' operands in local memory, while it works on the batch
before (double buffering). Each thread keeps a rectangle of accumulators in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import prod
from operator import mod

from krn.backends.cfamily.entry import WARP, Rolled
from krn.backends.cfamily.lowering import matrices
from krn.backends.cfamily.lowering.addresses import buffer_accesses, cost
from krn.backends.cfamily.lowering.layout import Layout
from krn.backends.cfamily.lowering.loops import in_one_thread
from krn.backends.cfamily.lowering.odometer import Odometer
from krn.backends.cfamily.lowering.staging import Staged, staged_bytes
from krn.backends.cfamily.lowering.tiles import Offsets, PhaseWriter
from krn.compiler import build, ir
from krn.compiler.intervals import interval
from krn.compiler.nest.effects import has_loop
from krn.compiler.nest.model import Stage
from krn.compiler.nest.operands import Product
from krn.compiler.nest.order import fresh, is_exact, merged, origin_of, starts, unravel
from krn.compiler.traverse import clone, substitute, used_in
from krn.dsl.layout import size_of
from krn.dsl.types import I64

_MAX_COST = 6000  # of what follows the loop, for all of a thread's points; more runs as a loop
_WARP_COLUMNS = 8
_REGISTER_BYTES = 256 << 10  # of a multiprocessor
_ODOMETER_BYTES = 96  # more, for several ranges; larger blocks cannot afford them
_SPARE_REGISTER_BYTES = 128  # a thread's, beside its accumulators and operands

Follower = Callable[[ir.Expr], Mapping[ir.Var, ir.Expr]]  # from each batch's number, in turn, to counters


def lower_product(writer: PhaseWriter, stage: Stage) -> bool:
    """False if its operands do not fit in local memory."""
    assert stage.staging
    found, layout = Product(writer.kernel, stage, stage.staging), Layout.of(stage, writer.threads)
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


class _Products:
    def __init__(self, writer: PhaseWriter, stage: Stage, found: Product, layout: Layout, depth: int) -> None:
        self.writer, self.stage, self.found, self.depth = writer, stage, found, depth
        self.outer = writer.at({})
        height, width = (prod(layout.threads[axis] for axis in side.axes) for side in (found.rows, found.columns))
        self.has_points = ir.TRUE if height * width == writer.threads else build.op("lt", writer.thread, height * width)
        items = [prod(layout.items[axis] for axis in side.axes) for side in (found.rows, found.columns)]
        counts = height, width, depth, *items, height * width
        multiples = matrices.WARP_ROWS, matrices.WARP_COLUMNS, matrices.STEPS, 2, 2, writer.threads
        self.has_matrices = matrices.suits_matrix_units(found, writer.machine) and not any(map(mod, counts, multiples))
        row, column = _position(writer, height, width, self.has_matrices)
        counters = [loop.var for loop in found.ranges]
        self.rows = Staged(writer, found.rows, layout, depth, row, counters)
        self.columns = Staged(writer, found.columns, layout, depth, column, counters)
        points = product(range(len(self.rows.places)), range(len(self.columns.places)))
        self.totals = {point: fresh(found.accumulators) for point in points}
        self.fold = found.fold
        self.runs = () if not self.fold or is_exact(self.fold) else self.fold.order.runs
        self._number_steps()
        held = len(self.totals) + 2 * len(self.rows.places) + 2 * len(self.columns.places)
        registers = held * sum(max(4, size_of(var.type)) for var in found.accumulators) + _SPARE_REGISTER_BYTES
        registers += _ODOMETER_BYTES * (len(self.ranges) > 1 and writer.threads <= 4 * WARP)
        writer.min_blocks = max(1, min(_REGISTER_BYTES // (registers * writer.threads), 1024 // writer.threads, 16))

    def _number_steps(self) -> None:
        """Steps count from where run 0 begins. Those from `skipped` up to `end` exist."""
        writer = self.writer
        self.ranges = [
            replace(
                own,
                begin=writer.named("begin", substitute(own.begin, self.outer)),
                end=writer.named("end", substitute(own.end, self.outer)),
            )
            for own in self.found.ranges
        ]
        self.lengths = [writer.named("length", build.length(own)) for own in self.ranges]
        first = self.ranges[0]
        self.origin = writer.named("origin", origin_of(first)) if self.runs and len(self.ranges) == 1 else first.begin
        self.skipped: ir.Expr = build.ZERO
        if self.origin != first.begin:
            self.skipped = writer.within("skipped", build.sub(first.begin, self.origin), (0, prod(self.runs)))
        self.steps = writer.named("steps", build.product(self.lengths))
        self.end = writer.named("end", build.add(self.skipped, self.steps))

    def counters(self, step: ir.Expr) -> dict[ir.Var, ir.Expr]:
        if len(self.ranges) == 1:
            return {self.ranges[0].var: self.writer.named(self.ranges[0].var.name, build.add(self.origin, step))}
        block: list[ir.Statement] = []
        offsets = unravel(block, self.writer.named("step", step), self.lengths)
        self.writer.emit(*block)
        pairs = zip(self.ranges, offsets, strict=True)
        return {own.var: self.writer.let(own.var.name, build.add(own.begin, offset)) for own, offset in pairs}

    def follower(self, step: ir.Expr) -> Follower:
        """For one step of each batch. Where that does not exist, it gives the counters of one that does."""
        if len(self.ranges) > 1:
            longest = [interval(build.length(own), self.writer.limits)[1] for own in self.found.ranges]
            odometer = Odometer(self.writer, self.ranges, longest, step, self.depth)
            return lambda _: odometer.next()

        def nearest(batch: ir.Expr) -> dict[ir.Var, ir.Expr]:
            own = build.add(build.mul(batch, self.depth), step)
            own = own if self.skipped == build.ZERO else build.op("max", own, self.skipped)
            return self.counters(build.op("min", own, build.sub(self.end, 1)))

        return nearest

    def offsets(self, row: int, column: int) -> Offsets:
        return {**self.rows.offsets[row], **self.columns.offsets[column]}

    def emit(self) -> None:
        writer, found = self.writer, self.found
        for point, own in self.totals.items():
            if self.fold:
                writer.emit(*map(ir.Let, own, starts(self.fold)))
                continue
            writer.emit(*(ir.Let(total, build.const(0, total.type)) for total in own))
            initial = found.initially(lambda values, own=own: tuple(map(ir.Assign, own, values)))  # type: ignore[misc]
            writer.emit(*clone(in_one_thread(self.stage, initial), writer.nearest(self.offsets(*point))))
        with writer.when(build.op("and", substitute(found.may_run, self.outer), build.op("gt", self.steps, 0))):
            self.loop()
        with writer.when(self.has_points):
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

    def arrays(self) -> list[ir.Memory]:
        """Room for all of a thread's accumulators. Only a loop that stays rolled keeps it out of the registers."""
        count = (build.const(len(self.totals)),)
        arrays = [ir.Memory("sums", ir.Space.PRIVATE, var.type, count, (build.ONE,)) for var in self.found.accumulators]
        self.writer.emit(*map(ir.Allocate, arrays))
        return arrays

    def loaded(self, arrays: Sequence[ir.Memory], at: ir.Expr) -> list[ir.Var]:
        pairs = zip(arrays, self.found.accumulators, strict=True)
        return [self.writer.load("sum", var.type, ir.Place(array, (at,))) for array, var in pairs]

    def loop(self) -> None:
        writer, depth, batch = self.writer, self.depth, ir.Var("batch", I64)
        first = writer.named("first_batch", build.op("div", self.skipped, depth))
        last = writer.let("last_batch", build.op("div", build.op("max", build.sub(self.end, 1), 0), depth))
        followers = {side: list(map(self.follower, side.steps)) for side in (self.rows, self.columns)}

        def fetch(number: ir.Expr) -> list[ir.Statement]:
            counters = {side: [follow(number) for follow in own] for side, own in followers.items()}
            return [store for side, own in counters.items() for store in side.fetch(self.half(number), own)]

        writer.emit(*fetch(first))
        with writer.into() as each:
            stores = fetch(build.add(batch, 1))
            writer.barrier()  # here, it also keeps the compiler from delaying the loads until their stores
            self.whole_batch(batch)
            writer.emit(*stores)
        levels = _Levels(self) if self.runs else None
        if levels is None:
            writer.emit(ir.For(batch, first, last, each.block))
        else:
            run, batches = ir.Var("run", I64), self.runs[0] // depth
            end = build.mul(build.add(run, 1), batches)
            with writer.into() as each_run:
                begin = build.op("max", build.mul(run, batches), first)
                writer.emit(ir.For(batch, begin, build.op("min", end, last), each.block))
                with writer.when(build.op("le", end, last)):
                    levels.carry(run)
            runs = build.op("div", first, batches), build.add(build.op("div", last, batches), 1)
            writer.emit(ir.For(run, *runs, each_run.block))
        writer.barrier()
        self.some_steps(last)
        if levels:
            levels.finish()
        writer.barrier()

    def half(self, batch: ir.Expr) -> ir.Expr:
        """The first row of the half of a tile that holds a batch."""
        return build.mul(build.op("and", batch, 1), self.depth)

    def whole_batch(self, batch: ir.Expr) -> None:
        """One that reaches no further than the steps do."""
        writer, first = self.writer, build.mul(batch, self.depth)
        begin, end = self.ranges[0].begin, self.ranges[0].end
        if len(self.ranges) == 1:
            begin, end = build.add(self.origin, first), build.add(build.add(self.origin, first), self.depth)
        is_plain = substitute(self.found.all_count((begin, end)), self.outer)
        if self.skipped != build.ZERO:
            is_plain = build.op("and", is_plain, build.op("ge", first, self.skipped))
        with writer.into() as plain:
            for step in range(0, self.depth, matrices.STEPS if self.has_matrices else 1):
                row = build.add(self.half(batch), step)
                if self.has_matrices:
                    matrices.matrix_steps(writer, self.rows, self.columns, self.totals, row)
                else:
                    self.update(row, None)
        with writer.into() as masked:
            if is_plain != ir.TRUE:
                with writer.when(substitute(self.found.may_count((begin, end)), self.outer)):
                    self.some_steps(batch)
        writer.emit(ir.If(is_plain, plain.block, masked.block))

    def some_steps(self, batch: ir.Expr) -> None:
        writer, first, step = self.writer, build.mul(batch, self.depth), ir.Var("step", I64)
        begin, end = (
            build.clamp(build.sub(bound, first), 0, build.const(self.depth)) for bound in (self.skipped, self.end)
        )
        with writer.into() as each:
            counters = None if self.found.mask == ir.TRUE else self.counters(build.add(first, step))
            self.update(build.add(self.half(batch), step), counters)
        writer.emit(Rolled(step, build.ZERO if self.skipped == build.ZERO else begin, end, each.block))

    def update(self, row: ir.Expr, counters: Mapping[ir.Var, ir.Expr] | None) -> None:
        """One step of all the thread's accumulators, from a row of the tiles. With `counters`, under the mask."""
        writer, found = self.writer, self.found
        held = {var: fresh([var] * len(side.places), False) for side in (self.rows, self.columns) for var in side.tiles}
        copies = []
        for (y, x), own in self.totals.items():
            values = {var: held[var][y] for var in self.rows.tiles} | {var: held[var][x] for var in self.columns.tiles}
            copy = clone(found.update, values | dict(zip(found.accumulators, own, strict=True)))
            if counters is not None:
                copy = (ir.If(substitute(found.mask, {**writer.at(self.offsets(y, x)), **counters}), copy),)
            copies.append(copy)
        # Each operand is loaded where it is first needed, so that few are held at a time.
        for statements in zip(*copies, strict=True):
            used = used_in(statements)
            for side in (self.rows, self.columns):
                for var in (var for var in side.tiles if var in held and not used.isdisjoint(held[var])):
                    writer.emit(*side.read(var, row, held.pop(var)))
            writer.emit(*statements)


class _Levels:
    """The accumulators above a run's; see `order.Cascade`. They are seldom touched, and so lie in memory."""

    def __init__(self, products: _Products) -> None:
        assert products.fold
        self.products, self.fold, self.writer = products, products.fold, products.writer
        self.group, self.top = products.arrays(), products.arrays()
        self.has_top = self.writer.let("has_top", ir.FALSE, mutable=True)  # few sums are long enough
        self._for_each_point(lambda at: self._store(self.group, at, starts(self.fold)))

    def _for_each_point(self, write: Callable[[ir.Expr], None]) -> None:
        at = ir.Var("point", I64)
        with self.writer.into() as each:
            write(at)
        self.writer.emit(Rolled(at, build.ZERO, build.const(len(self.products.totals)), each.block))

    def _store(self, arrays: Sequence[ir.Memory], at: ir.Expr, values: Sequence[ir.Expr]) -> None:
        self.writer.emit(*map(ir.Store, (ir.Place(array, (at,)) for array in arrays), values))

    def _taken_in(self, arrays: Sequence[ir.Memory], at: ir.Expr, values: Sequence[ir.Expr]) -> list[ir.Var]:
        upper = [self.writer.let("sum", value, mutable=True) for value in self.products.loaded(arrays, at)]
        self.writer.emit(*merged(self.fold, upper, values))
        return upper

    def _end_group(self, at: ir.Expr) -> None:
        with self.writer.when(build.negate(self.has_top)):
            self._store(self.top, at, starts(self.fold))
        self._store(self.top, at, self._taken_in(self.top, at, self.products.loaded(self.group, at)))
        self._store(self.group, at, starts(self.fold))

    def carry(self, run: ir.Expr) -> None:
        """Ends a run that is not the last."""
        for number, own in enumerate(self.products.totals.values()):
            self._store(self.group, build.const(number), self._taken_in(self.group, build.const(number), own))
            self.writer.emit(*map(ir.Assign, own, starts(self.fold)))
        for length in self.products.runs[1:]:
            with self.writer.when(build.op("eq", build.op("mod", build.add(run, 1), length), 0)):
                self._for_each_point(self._end_group)
                self.writer.emit(ir.Assign(self.has_top, ir.TRUE))

    def finish(self) -> None:
        for arrays, exists in ((self.group, ir.TRUE), (self.top, self.has_top)):
            with self.writer.when(exists):
                for number, own in enumerate(self.products.totals.values()):
                    self.writer.emit(*map(ir.Assign, own, self._taken_in(arrays, build.const(number), own)))


def _position(writer: PhaseWriter, height: int, width: int, has_matrices: bool) -> tuple[ir.Expr, ir.Expr]:
    """A thread's row and column. A warp that is nearly square reads the fewest operands."""
    number = writer.thread if height * width == writer.threads else build.op("mod", writer.thread, height * width)
    row, column = build.op("div", number, width), build.op("mod", number, width)
    across = matrices.WARP_COLUMNS if has_matrices else _WARP_COLUMNS
    if width % across == 0 and height % (down := WARP // across) == 0:
        warp, lane = build.op("div", number, WARP), build.op("mod", number, WARP)
        row, column = build.op("div", lane, across), build.op("mod", lane, across)
        row = build.add(build.mul(build.op("div", warp, width // across), down), row)
        column = build.add(build.mul(build.op("mod", warp, width // across), across), column)
    return (
        writer.within("row", build.cast(row, I64), (0, height - 1)),
        writer.within("column", build.cast(column, I64), (0, width - 1)),
    )
