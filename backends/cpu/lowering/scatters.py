"""The updates of a `reduce` whose order is free. Each launch takes the first of these ways that applies.

| | When |
|---|---|
| A copy for each thread | The launch is long enough to repay clearing and merging it |
| Plain updates under page locks | Some update goes along a row; see `llvm.locks` |
| Plain updates | There is one thread |
| Atomics | Else |
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from krn.backends.cpu.lowering.plan import THREADS, Lanes, Plan, index, let, thread_array
from krn.compiler import build, ir
from krn.compiler.binning import ADD_BINS
from krn.compiler.lowering.values import scalar_at, scalar_paths
from krn.compiler.nest.strides import Stride, Strides
from krn.compiler.reductions.accumulators import binned_sums_in
from krn.compiler.reductions.sites import reductions_in
from krn.compiler.traverse import rewrite, walk
from krn.dsl import arithmetic
from krn.dsl.layout import size_of
from krn.dsl.types import F64, SCALARS, Scalar

MAX_COPY_BYTES = 32 << 20
_ALWAYS_COPIED = 256  # elements
_LOCKED_ROW = 32  # the length at which a row's lock costs about as much as its updates
_WIDTH = 8


class OwnReduce(ir.Reduce):
    """No other thread touches the buffer."""


class LockedReduce(ir.Reduce):
    """Takes the lock of its page, and keeps it until it needs another or meets an `Unlock`."""


@dataclass(frozen=True)
class Unlock(ir.Allocate):
    pass


def with_scatters(plan: Plan, kernel: ir.Kernel) -> Plan:
    sums = {own.terms for own in binned_sums_in(kernel, plan.run)}
    ops = {memory: sites[0].op for memory, sites in reductions_in(plan.run).items() if memory not in sums}
    if not ops:
        return plan
    setup, finish, by_rows = list(plan.setup), list(plan.finish), _updated_by_rows(plan.run)
    copies: dict[ir.Memory, tuple[ir.Expr, ir.Memory]] = {}
    for buffer, op in ops.items():
        pays = _copy_pays(buffer, plan, buffer in by_rows)
        extents = (build.select(pays, buffer.extents[0], 0), *buffer.extents[1:]) if buffer.extents else ()
        copy = thread_array(buffer.name, buffer.element, *extents)
        copies[buffer] = pays if pays == ir.TRUE else let(setup, "private", pays), copy
        at = tuple(index("at") for _ in extents)
        parts = {
            ir.Place(copy, at, path): _neutral(op, scalar_at(copy.element, path)) for path in scalar_paths(copy.element)
        }
        setup += _for_each_element(copy, at, tuple(map(ir.Store, parts, parts.values())))
        merges = (_merge_scalar(op, part, neutral, buffer) for part, neutral in parts.items())
        finish += _for_each_element(copy, at, tuple(statement for merge in merges for statement in merge))

    def redirected(statement: ir.Statement) -> ir.Block:
        if isinstance(statement, Lanes):
            locked = [each.place.memory for each in walk(statement.body) if isinstance(each, LockedReduce)]
            return (statement, *map(Unlock, locked[:1]))
        if not isinstance(statement, ir.Reduce) or statement.place.memory not in copies:
            return (statement,)
        op, place, value = statement.op, statement.place, statement.value
        pays, copy = copies[place.memory]
        private = ir.Reduce(op, replace(place, memory=copy), value)
        shared: ir.Statement = LockedReduce(op, place, value)
        if place.memory not in by_rows:
            # Unmasked lanes are faster. The copy is padded, so it has a first element even if it is empty.
            indices = tuple(build.select(place.when, index, 0) for index in place.indices)
            private = ir.Reduce(
                op, ir.Place(copy, indices, place.path), build.select(place.when, value, _neutral(op, value.type))
            )
            shared = ir.If(build.op("eq", THREADS, 1), (OwnReduce(op, place, value),), (statement,))
        return (private if pays == ir.TRUE else ir.If(pays, (private,), (shared,)),)

    return replace(plan, setup=tuple(setup), run=rewrite(plan.run, redirected), finish=tuple(finish))


def _neutral(op: str, type_: Scalar) -> ir.Const:
    """Adding -0.0 changes nothing, while adding 0.0 changes -0.0."""
    return build.const(-0.0 if op in ("add", ADD_BINS) else arithmetic.identity(op, type_), type_)


def _updated_by_rows(block: ir.Block) -> set[ir.Memory]:
    found = set()
    for loop in (loop for loop in walk(block) if isinstance(loop, Lanes) and loop.width > 1):
        if updates := reductions_in(loop.body):
            strides = Strides(loop.body, loop.var)
            found |= {own for own, sites in updates.items() if any(strides.of(s.place) == Stride.UNIT for s in sites)}
    return found


def _copy_pays(buffer: ir.Memory, plan: Plan, by_rows: bool) -> ir.Expr:
    count: ir.Expr = build.const(1, F64)
    for extent in buffer.extents:
        count = build.mul(count, build.cast(extent, F64))
    cost = build.mul(count, build.cast(THREADS, F64))
    if by_rows and len(buffer.extents) > 1:
        cost = build.mul(cost, build.op("max", build.mul(build.cast(buffer.extents[-1], F64), 1 / _LOCKED_ROW), 1.0))
    is_small = build.op("le", count, MAX_COPY_BYTES // size_of(buffer.element))
    repays = build.all_of([build.op("gt", THREADS, 1), is_small, build.op("le", cost, plan.cost)])
    return ir.TRUE if build.op("le", count, _ALWAYS_COPIED) == ir.TRUE else repays


def _for_each_element(array: ir.Memory, at: tuple[ir.Var, ...], body: ir.Block) -> ir.Block:
    for var, extent in reversed(list(zip(at, array.extents, strict=True))):
        if var is at[-1]:
            body = (Lanes(var, build.ZERO, extent, body, lane=index("lane"), width=_WIDTH),)
        else:
            body = (ir.For(var, build.ZERO, extent, body),)
    return body


def _merge_scalar(op: str, own: ir.Place, neutral: ir.Const, buffer: ir.Memory) -> ir.Block:
    """Only what the thread changed is touched: a rank may hold less of a buffer than its extents say."""
    value = ir.Var(buffer.name, neutral.type)
    changed = build.op("ne", _bits(value), _bits(neutral))
    old, place = ir.Var("old", value.type), replace(own, memory=buffer)
    return (ir.Load(value, own), ir.If(changed, (ir.Load(old, place), ir.Store(place, build.combined(op, old, value)))))


def _bits(value: ir.Expr) -> ir.Expr:
    return build.bitcast(value, SCALARS[f"u{value.type.bits}"]) if value.type.is_float else value
