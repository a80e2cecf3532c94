"""Private totals and private copies for `reduce` accessors."""

from __future__ import annotations

from dataclasses import dataclass, replace

from krn.backends.cpu.lowering.plan import FIRST, LAST, THREADS, Lanes, Plan, index, let, load, store, thread_array
from krn.compiler import build, ir
from krn.compiler.binning import Binning
from krn.compiler.reductions.accumulators import binned_sums_in, committed, merged
from krn.compiler.traverse import accesses_in, assigned_in, rewrite
from krn.compiler.writer import Writer
from krn.dsl import arithmetic
from krn.dsl.layout import size_of
from krn.dsl.types import F64, I64, SCALARS, U32, U64, Scalar

_MAX_COPY_BYTES = 32 << 20
_WIDTH = 8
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
    return with_binned_sums(with_private_copies(plan, kernel), kernel)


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


def with_private_copies(plan: Plan, kernel: ir.Kernel) -> Plan:
    """A thread reduces into its own copy of a buffer, unless the launch is too short to pay for clearing it."""
    ops = {
        access.place.memory: access.op
        for access in accesses_in(plan.run)
        if isinstance(access, ir.Reduce) and access.place.memory in kernel.buffers and not access.place.path
    }
    setup, finish = list(plan.setup), list(plan.finish)
    copies: dict[ir.Memory, tuple[ir.Expr, ir.Memory]] = {}
    for buffer, op in ops.items():
        pays = _copy_pays(buffer, plan)
        element = buffer.element if isinstance(buffer.element, Scalar) else U32
        extents = (build.select(pays, buffer.extents[0], 0), *buffer.extents[1:]) if buffer.extents else ()
        copy = thread_array(buffer.name, element, *extents)
        # Adding -0.0 changes nothing, while adding 0.0 changes -0.0.
        neutral = build.const(-0.0 if op == "add" and element.is_float else arithmetic.identity(op, element), element)
        copies[buffer] = let(setup, "private", pays), copy
        at = tuple(index("at") for _ in extents)
        setup += _for_each_element(copy, at, (store(copy, *at, value=neutral),))
        finish += _for_each_element(copy, at, _merge_element(op, copy, neutral, buffer, at))

    def redirected(statement: ir.Statement) -> ir.Block:
        if not isinstance(statement, ir.Reduce) or statement.place.memory not in copies:
            return (statement,)
        pays, copy = copies[statement.place.memory]
        return (ir.If(pays, (replace(statement, place=replace(statement.place, memory=copy)),), (statement,)),)

    return replace(plan, setup=tuple(setup), run=rewrite(plan.run, redirected), finish=tuple(finish)) if ops else plan


def _copy_pays(buffer: ir.Memory, plan: Plan) -> ir.Expr:
    count: ir.Expr = build.const(1, F64)
    for extent in buffer.extents:
        count = build.mul(count, build.cast(extent, F64))
    is_small = build.op("le", count, _MAX_COPY_BYTES // size_of(buffer.element))
    return build.op("and", is_small, build.op("le", build.mul(count, build.cast(THREADS, F64)), plan.cost))


def _for_each_element(array: ir.Memory, at: tuple[ir.Var, ...], body: ir.Block) -> ir.Block:
    for var, extent in reversed(list(zip(at, array.extents, strict=True))):
        if var is at[-1]:
            body = (Lanes(var, build.ZERO, extent, body, lane=index("lane"), width=_WIDTH),)
        else:
            body = (ir.For(var, build.ZERO, extent, body),)
    return body


def _merge_element(op: str, copy: ir.Memory, neutral: ir.Const, buffer: ir.Memory, at: tuple[ir.Var, ...]) -> ir.Block:
    """Only what the thread changed is touched: a rank may hold less of a buffer than its extents say."""
    block: list[ir.Statement] = []
    value = load(block, copy, *at)
    changed = build.op("ne", _bits(value), _bits(neutral))
    old, place = ir.Var("old", value.type), ir.Place(buffer, at)
    return (*block, ir.If(changed, (ir.Load(old, place), ir.Store(place, build.combined(op, old, value)))))


def _bits(value: ir.Expr) -> ir.Expr:
    return build.bitcast(value, SCALARS[f"u{value.type.bits}"]) if value.type.is_float else value
