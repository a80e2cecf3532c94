"""Private totals and private copies for `reduce` accessors."""

from __future__ import annotations

from dataclasses import replace

from krn.backends.cpu.lowering.plan import THREADS, Lanes, Plan, index, let, load, store, thread_array
from krn.compiler import build, ir
from krn.compiler.traverse import accesses_in, assigned_in, clone, rewrite
from krn.dsl import arithmetic
from krn.dsl.layout import size_of
from krn.dsl.types import F64, SCALARS, U32, Scalar

_MAX_COPY_BYTES = 32 << 20
_WIDTH = 8


class Totals:
    """Each lane's totals run through one claim of tasks, then join the thread's. That bounds a float sum's error."""

    def __init__(self, accumulators: tuple[ir.Accumulator, ...], lane: ir.Var, width: int) -> None:
        self._accumulators = accumulators
        self.lane = lane
        self._width = width
        totals = [total for accumulator in accumulators for total in accumulator.totals]
        self._of_lanes = {total: thread_array(total.name, total.type, width) for total in totals}
        self._of_thread = {total: replace(total) for total in totals}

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
            own = [self._of_thread[total] for total in accumulator.totals]
            arrays = [self._of_lanes[total] for total in accumulator.totals]
            setup += map(ir.Let, own, accumulator.identity)
            resets += [store(array, self.lane, value=v) for array, v in zip(arrays, accumulator.identity, strict=True)]
            folds += _merged(accumulator, own, [ir.Place(array, (self.lane,)) for array in arrays])
            finish += _merged(accumulator, own, list(accumulator.places))
            finish += map(ir.Store, accumulator.places, own)
        count = build.const(self._width)
        reset = Lanes(index("lane"), build.ZERO, count, tuple(resets), lane=self.lane, width=self._width, whole=True)
        run = (reset, *plan.run, ir.For(self.lane, build.ZERO, count, tuple(folds)))
        return replace(plan, setup=tuple(setup), run=run, finish=tuple(finish))


def _merged(accumulator: ir.Accumulator, totals: list[ir.Var], others: list[ir.Place]) -> list[ir.Statement]:
    loads = tuple(map(ir.Load, accumulator.others, others))
    return list(clone(loads + accumulator.merge, dict(zip(accumulator.totals, totals, strict=True))))


def with_private_copies(plan: Plan) -> Plan:
    """A thread reduces into its own copy of a buffer, unless the launch is too short to pay for clearing it."""
    ops = {
        access.place.memory: access.op
        for access in accesses_in(plan.run)
        if isinstance(access, ir.Reduce) and access.place.memory.space == ir.Space.BUFFER and not access.place.path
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
    return (*block, ir.If(changed, (ir.Load(old, place), ir.Store(place, build.op(op, old, value)))))


def _bits(value: ir.Expr) -> ir.Expr:
    return build.bitcast(value, SCALARS[f"u{value.type.bits}"]) if value.type.is_float else value
