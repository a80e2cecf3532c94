"""What both ways of running a product share: its steps in batches, a thread's accumulators, and a fold's runs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import prod
from typing import Protocol

from krn.backends.cfamily.entry import Rolled
from krn.backends.cfamily.lowering.loops import in_one_thread
from krn.backends.cfamily.lowering.odometer import Odometer
from krn.backends.cfamily.lowering.tiles import Offsets, PhaseWriter
from krn.compiler import build, ir
from krn.compiler.intervals import interval
from krn.compiler.nest.model import Bounds, Stage
from krn.compiler.nest.operands import Product
from krn.compiler.nest.order import fresh, is_exact, merged, origin_of, starts, unravel
from krn.compiler.traverse import clone, substitute, used_in
from krn.dsl.types import I64


class Operands(Protocol):
    """One side in local memory, as a thread sees it."""

    offsets: list[Offsets]  # of the thread's own places

    @property
    def values(self) -> Collection[ir.Var]: ...

    def read(self, var: ir.Var, row: ir.Expr, into: Sequence[ir.Var]) -> ir.Block:
        """An operand at the thread's own places. Each buffer has a row for each step of a batch."""


class Accumulation(ABC):
    def __init__(
        self, writer: PhaseWriter, stage: Stage, found: Product, sides: tuple[Operands, Operands], depth: int
    ) -> None:
        self.writer, self.stage, self.found, self.sides, self.depth = writer, stage, found, sides, depth
        self.outer = writer.at({})
        points = product(*(range(len(side.offsets)) for side in sides))
        self.totals = {point: fresh(found.accumulators) for point in points}
        self.fold = found.fold
        self.runs = () if not self.fold or is_exact(self.fold) else self.fold.order.runs
        self._number_steps()

    @abstractmethod
    def loop(self, first: ir.Expr, last: ir.Expr) -> None:
        """Takes the batches from `first` to `last`, and that one too."""

    @abstractmethod
    def first_row(self, batch: ir.Expr) -> ir.Expr:
        """Of the buffer that holds a batch."""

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

    def nearest(self, step: ir.Expr) -> dict[ir.Var, ir.Expr]:
        """The counters of a step, or where that does not exist, of one that does."""
        step = step if self.skipped == build.ZERO else build.op("max", step, self.skipped)
        return self.counters(build.op("min", step, build.sub(self.end, 1)))

    def odometer(self, step: ir.Expr) -> Odometer:
        """For one step of each batch, where there are several ranges."""
        longest = [interval(build.length(own), self.writer.limits)[1] for own in self.found.ranges]
        return Odometer(self.writer, self.ranges, longest, step, self.depth)

    def _span_of(self, batch: ir.Expr) -> Bounds:
        """Of the first range's counter."""
        if len(self.ranges) > 1:
            return self.ranges[0].begin, self.ranges[0].end
        begin = build.add(self.origin, build.mul(batch, self.depth))
        return begin, build.add(begin, self.depth)

    def is_begun(self, batch: ir.Expr) -> ir.Expr:
        """Whether none of its steps is skipped."""
        return ir.TRUE if self.skipped == build.ZERO else build.op("ge", build.mul(batch, self.depth), self.skipped)

    def all_count(self, batch: ir.Expr) -> ir.Expr:
        return substitute(self.found.all_count(self._span_of(batch)), self.outer)

    def may_count(self, batch: ir.Expr) -> ir.Expr:
        return substitute(self.found.may_count(self._span_of(batch)), self.outer)

    def offsets(self, row: int, column: int) -> Offsets:
        return {**self.sides[0].offsets[row], **self.sides[1].offsets[column]}

    def accumulate(self) -> None:
        """Leaves the results in `totals`."""
        writer, found = self.writer, self.found
        for point, own in self.totals.items():
            if self.fold:
                writer.emit(*map(ir.Let, own, starts(self.fold)))
                continue
            writer.emit(*(ir.Let(total, build.const(0, total.type)) for total in own))
            initial = found.initially(lambda values, own=own: tuple(map(ir.Assign, own, values)))  # type: ignore[misc]
            writer.emit(*clone(in_one_thread(self.stage, initial), writer.nearest(self.offsets(*point))))
        with writer.when(build.op("and", substitute(found.may_run, self.outer), build.op("gt", self.steps, 0))):
            first = writer.named("first_batch", build.op("div", self.skipped, self.depth))
            last = writer.let("last_batch", build.op("div", build.op("max", build.sub(self.end, 1), 0), self.depth))
            self.loop(first, last)

    def by_runs(self, batches: ir.For, last: ir.Expr, closing: ir.Block = ()) -> Levels | None:
        """Writes a loop over batches, with `closing` wherever the accumulators are needed. The last run stays open."""
        writer = self.writer
        if not self.runs:
            writer.emit(batches, *closing)
            return None
        levels, run, count = Levels(self), ir.Var("run", I64), self.runs[0] // self.depth
        end = build.mul(build.add(run, 1), count)
        with writer.into() as each_run:
            begin = build.op("max", build.mul(run, count), batches.begin)
            writer.emit(replace(batches, begin=begin, end=build.op("min", end, batches.end)), *closing)
            with writer.when(build.op("le", end, last)):
                levels.carry(run)
        runs = build.op("div", batches.begin, count), build.add(build.op("div", last, count), 1)
        writer.emit(ir.For(run, *runs, each_run.block))
        return levels

    def arrays(self) -> list[ir.Memory]:
        """Room for all of a thread's accumulators. Only a loop that stays rolled keeps it out of the registers."""
        count = (build.const(len(self.totals)),)
        arrays = [ir.Memory("sums", ir.Space.PRIVATE, var.type, count, (build.ONE,)) for var in self.found.accumulators]
        self.writer.emit(*map(ir.Allocate, arrays))
        return arrays

    def loaded(self, arrays: Sequence[ir.Memory], at: ir.Expr) -> list[ir.Var]:
        pairs = zip(arrays, self.found.accumulators, strict=True)
        return [self.writer.load("sum", var.type, ir.Place(array, (at,))) for array, var in pairs]

    def some_steps(self, batch: ir.Expr) -> None:
        writer, first, step = self.writer, build.mul(batch, self.depth), ir.Var("step", I64)
        begin, end = (
            build.clamp(build.sub(bound, first), 0, build.const(self.depth)) for bound in (self.skipped, self.end)
        )
        with writer.into() as each:
            counters = None if self.found.mask == ir.TRUE else self.counters(build.add(first, step))
            self.update(build.add(self.first_row(batch), step), counters)
        writer.emit(Rolled(step, build.ZERO if self.skipped == build.ZERO else begin, end, each.block))

    def update(self, row: ir.Expr, counters: Mapping[ir.Var, ir.Expr] | None) -> None:
        """One step of all the thread's accumulators, from a row of the tiles. With `counters`, under the mask."""
        writer, found = self.writer, self.found
        held = {var: fresh([var] * len(side.offsets), False) for side in self.sides for var in side.values}
        rows, columns = self.sides
        copies = []
        for (y, x), own in self.totals.items():
            values = {var: held[var][y] for var in rows.values} | {var: held[var][x] for var in columns.values}
            copy = clone(found.update, values | dict(zip(found.accumulators, own, strict=True)))
            if counters is not None:
                copy = (ir.If(substitute(found.mask, {**writer.at(self.offsets(y, x)), **counters}), copy),)
            copies.append(copy)
        # Each operand is loaded where it is first needed, so that few are held at a time.
        for statements in zip(*copies, strict=True):
            used = used_in(statements)
            for side in self.sides:
                for var in (var for var in side.values if var in held and not used.isdisjoint(held[var])):
                    writer.emit(*side.read(var, row, held.pop(var)))
            writer.emit(*statements)


class Levels:
    """The accumulators above a run's; see `order.Cascade`. They are seldom touched, and so lie in memory."""

    def __init__(self, products: Accumulation) -> None:
        assert products.fold
        self.products, self.fold, self.writer = products, products.fold, products.writer
        self.group, self.top = products.arrays(), products.arrays()
        self.has_group, self.has_top = (self.writer.let(name, ir.FALSE, True) for name in ("has_group", "has_top"))
        # After a store to an unknown element, a compiler does not keep copies of them all in registers.
        self._store(self.group, build.op("mod", products.end, len(products.totals)), starts(self.fold))

    def _take_in(self, level: Sequence[ir.Memory], exists: ir.Expr) -> None:
        """Into the accumulators. Skipping an empty level can change only a zero's sign, until the last merge."""
        with self.writer.when(exists):
            for number, own in enumerate(self.products.totals.values()):
                upper = [self.writer.let("sum", old, True) for old in self.products.loaded(level, build.const(number))]
                self.writer.emit(*merged(self.fold, upper, own), *map(ir.Assign, own, upper))

    def _store(self, level: Sequence[ir.Memory], at: ir.Expr, values: Sequence[ir.Expr]) -> None:
        self.writer.emit(*map(ir.Store, (ir.Place(array, (at,)) for array in level), values))

    def _end_group(self) -> None:
        writer, at, count = self.writer, ir.Var("point", I64), build.const(len(self.products.totals))
        with writer.into() as each:
            with writer.when(build.negate(self.has_top)):
                self._store(self.top, at, starts(self.fold))
            upper = [writer.let("sum", old, mutable=True) for old in self.products.loaded(self.top, at)]
            writer.emit(*merged(self.fold, upper, self.products.loaded(self.group, at)))
            self._store(self.top, at, upper)
        writer.emit(Rolled(at, build.ZERO, count, each.block))
        writer.emit(ir.Assign(self.has_group, ir.FALSE), ir.Assign(self.has_top, ir.TRUE))

    def carry(self, run: ir.Expr) -> None:
        """Ends a run that is not the last."""
        writer = self.writer
        self._take_in(self.group, self.has_group)
        for number, own in enumerate(self.products.totals.values()):
            self._store(self.group, build.const(number), own)
            writer.emit(*map(ir.Assign, own, starts(self.fold)))
        writer.emit(ir.Assign(self.has_group, ir.TRUE))
        for length in self.products.runs[1:]:
            with writer.when(build.op("eq", build.op("mod", build.add(run, 1), length), 0)):
                self._end_group()

    def finish(self) -> None:
        self._take_in(self.group, self.has_group)
        self._take_in(self.top, self.has_top)
