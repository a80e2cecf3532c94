"""The loops that one thread runs: folds in their fixed order, and unrolling."""

from __future__ import annotations

from dataclasses import replace

from krn.backends.cfamily.entry import Unrolled
from krn.backends.cfamily.lowering.addresses import cost
from krn.backends.cfamily.lowering.layout import loop_counts
from krn.compiler import build, ir
from krn.compiler.nest.effects import has_loop
from krn.compiler.nest.model import Stage
from krn.compiler.nest.order import without_folds
from krn.compiler.traverse import accesses_in, assigned_in, clone, exits_of, rewrite, variables_in
from krn.dsl.types import I64

_IN_FLIGHT = 8
_LIGHT_COST = 24


def in_one_thread(stage: Stage, body: ir.Block) -> ir.Block:
    """An innermost loop that mostly loads is unrolled unasked, so that several loads are in flight."""
    copies = loop_counts(stage, "unroll")

    def unrolled(loop: ir.Statement) -> ir.Block:
        if type(loop) is not ir.For or loop.var.type != I64 or has_loop(loop.body):
            return (loop,)
        return in_batches(
            loop, copies.get(loop.var.name) or (_IN_FLIGHT if stage.bindings and _mostly_loads(loop) else 1)
        )

    return rewrite(without_folds(body), unrolled)


def _mostly_loads(loop: ir.For) -> bool:
    accesses = list(accesses_in(loop.body))
    is_short = (build.integer_value(build.length(loop)) or _IN_FLIGHT + 1) <= _IN_FLIGHT
    only_loads = all(isinstance(each, ir.Load) and each.place.memory.space != ir.Space.PRIVATE for each in accesses)
    return bool(accesses) and only_loads and not is_short and cost(loop.body) <= _LIGHT_COST and not exits_of(loop.body)


def in_batches(loop: ir.For, size: int) -> ir.Block:
    """Only with a constant count do all compilers overlap the iterations."""
    if size == 1 or variables_in(loop.begin, loop.end) & assigned_in(loop.body):
        return (loop,)
    batch, offset, batches = (ir.Var(name, I64) for name in ("batch", "offset", "batches"))
    body = clone(loop.body, {loop.var: build.add(build.add(loop.begin, build.mul(batch, size)), offset)})
    return (
        ir.Let(batches, build.op("div", build.length(loop), size)),
        ir.For(batch, build.ZERO, batches, (Unrolled(offset, build.ZERO, build.const(size), body),)),
        replace(loop, begin=build.add(loop.begin, build.mul(batches, size))),
    )
