"""Accumulators for each lane, and binned sums for each thread."""

from __future__ import annotations

from dataclasses import dataclass, replace

from krn.backends.cpu.lowering.plan import FIRST, LAST, Lanes, Plan, index, thread_array
from krn.backends.cpu.lowering.scatters import with_scatters
from krn.compiler import build, ir
from krn.compiler.binning import Binning
from krn.compiler.reductions.accumulators import binned_sums_in, committed, merged
from krn.compiler.traverse import assigned_in
from krn.compiler.writer import Writer
from krn.dsl.types import I64, U64

# Zeroed words that the threads of one launch have in common. Only a plan's `finish` may touch them.
SHARED = thread_array("shared", U64, 1 << 20)


@dataclass(frozen=True)
class StartSum(ir.Allocate):
    """From here on, a `Reduce` into the memory adds to a binned sum of the thread's own."""

    form: Binning
    words: ir.Memory  # zeroed, with one more for the sum's own use


class SettleSum(ir.Allocate):
    """Brings the sum's words up to date."""


class Totals:
    """Each lane's totals run through one claim of tasks, then join the thread's. That bounds a float result's error."""

    def __init__(self, accumulators: tuple[ir.Accumulator, ...], lane: ir.Var, width: int) -> None:
        self._accumulators = [each for each in accumulators if not isinstance(each, ir.BinnedSum)]
        self.lane = lane
        self._width = width
        totals = [total for accumulator in self._accumulators for total in accumulator.totals]
        self._of_lanes = {total: thread_array(total.name, total.type, width) for total in totals}

    def around(self, body: ir.Block) -> ir.Block:
        """The body of a `Lanes` loop, with the totals that it updates."""
        assigned = assigned_in(body) if self._of_lanes else set()
        places = {total: ir.Place(array, (self.lane,)) for total, array in self._of_lanes.items() if total in assigned}
        loads = (ir.Load(total, place) for total, place in places.items())
        return (*loads, *body, *(ir.Store(place, total) for total, place in places.items()))

    def added_to(self, plan: Plan) -> Plan:
        if not self._accumulators:
            return plan
        setup, finish = list(plan.setup), list(plan.finish)
        resets: list[ir.Statement] = []
        folds: list[ir.Statement] = []
        for accumulator in self._accumulators:
            own = list(map(replace, accumulator.totals))
            places = [ir.Place(self._of_lanes[total], (self.lane,)) for total in accumulator.totals]
            setup += map(ir.Let, own, accumulator.identity)
            resets += map(ir.Store, places, accumulator.identity)
            folds += _merged(accumulator, own, places)
            finish += committed(accumulator, own)
        count = build.const(self._width)
        reset = Lanes(index("lane"), build.ZERO, count, tuple(resets), lane=self.lane, width=self._width, whole=True)
        run = (reset, *plan.run, ir.For(self.lane, build.ZERO, count, tuple(folds)))
        return replace(plan, setup=tuple(setup), run=run, finish=tuple(finish))


def with_reductions(plan: Plan, kernel: ir.Kernel) -> Plan:
    return with_binned_sums(with_scatters(plan, kernel), kernel)


def with_binned_sums(plan: Plan, kernel: ir.Kernel) -> Plan:
    """A sum runs through all of a thread's claims. The thread that ends the last task adds it to its element."""
    if not (sums := binned_sums_in(kernel, plan.run)):
        return plan
    done, out, setup = ir.Var("done", I64, mutable=True), Writer(), list[ir.Statement]()
    count = 1 + sum(len(binned.totals) for binned in sums)  # the first counts the tasks that have ended
    shared = (ir.Place(SHARED, (build.const(at),)) for at in range(count))
    counter = next(shared)
    all_done = out.let("all_done", build.add(out.load("done", U64, counter), build.cast(done, U64)))
    out.emit(ir.Store(counter, all_done))
    for binned in sums:
        words = thread_array("words", U64, binned.form.words + 1)
        own = [ir.Place(words, (build.const(at),)) for at in range(binned.form.words + 1)]
        setup += (*(ir.Store(place, build.const(0, U64)) for place in own), StartSum(binned.terms, binned.form, words))
        totals, places = list(map(replace, binned.totals)), [next(shared) for _ in binned.totals]
        out.emit(SettleSum(binned.terms), *map(ir.Load, totals, places), *_merged(binned, totals, own[:-1]))
        out.emit(*map(ir.Store, places, totals))
        out.emit(ir.If(build.op("eq", all_done, build.cast(plan.tasks, U64)), committed(binned, totals)))
    return replace(
        plan,
        setup=(*plan.setup, *setup, ir.Let(done, build.ZERO)),
        run=(*plan.run, ir.Assign(done, build.add(done, build.sub(LAST, FIRST)))),
        finish=(*plan.finish, ir.If(build.op("gt", done, 0), out.draft.block)),
        shared_words=count,
    )


def _merged(accumulator: ir.Accumulator, totals: list[ir.Var], places: list[ir.Place]) -> ir.Block:
    others = list(map(replace, accumulator.others))
    return (*map(ir.Load, others, places), *merged(accumulator, totals, others))
