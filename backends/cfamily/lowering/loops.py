"""The loops that one thread runs: folds in their fixed order, and unrolling."""

from __future__ import annotations

from dataclasses import replace

from krn.backends.cfamily.entry import WARP, Rolled, Unrolled
from krn.backends.cfamily.lowering.addresses import cost
from krn.backends.cfamily.lowering.early_loads import loads_first
from krn.backends.cfamily.lowering.layout import loop_counts
from krn.compiler import build, ir
from krn.compiler.nest.effects import has_loop, writes_in
from krn.compiler.nest.model import Stage
from krn.compiler.nest.order import MAX_UNROLLED, without_folds
from krn.compiler.nest.speculation import with_loads_ahead
from krn.compiler.traverse import MemoryAccess, assigned_in, clone, exits_of, rewrite, usual_statements, variables_in
from krn.dsl.types import I64

_IN_FLIGHT = 8
_MAX_LANE_STATEMENTS = 12 * WARP  # past this, a fold's lanes lie in an array
_LIGHT_COST = 32


def in_one_thread(stage: Stage, body: ir.Block) -> ir.Block:
    """An innermost loop that mostly loads is unrolled unasked, so that several loads are in flight."""
    copies = loop_counts(stage, "unroll")

    def unrolled(loop: ir.Statement) -> ir.Block:
        if type(loop) is not ir.For or loop.var.type != I64 or has_loop(loop.body):
            return (loop,)
        if stage.bindings and not writes_in(loop.body):
            loop = replace(loop, body=loads_first(with_loads_ahead(loop.body), aliased=False))
        return in_batches(
            loop, copies.get(loop.var.name) or (_IN_FLIGHT if stage.bindings and _mostly_loads(loop) else 1)
        )

    return rewrite(without_folds(body, _MAX_LANE_STATEMENTS if stage.bindings else MAX_UNROLLED), unrolled)


def rolled_if_rare(branch: ir.Statement) -> ir.Block:
    """Unrolled loops on a fault's path would take registers from all of the kernel."""

    def rolled(loop: ir.Statement) -> ir.Block:
        return (Rolled(loop.var, loop.begin, loop.end, loop.body) if isinstance(loop, ir.For) else loop,)

    is_rare = isinstance(branch, ir.If) and branch.rare
    return (replace(branch, then=rewrite(branch.then, rolled)) if isinstance(branch, ir.If) and is_rare else branch,)


def _mostly_loads(loop: ir.For) -> bool:
    accesses = [each for each in usual_statements(loop.body) if isinstance(each, MemoryAccess)]
    is_short = (build.integer_value(build.length(loop)) or _IN_FLIGHT + 1) <= _IN_FLIGHT
    only_loads = all(isinstance(each, ir.Load) and each.place.memory.space != ir.Space.PRIVATE for each in accesses)
    return bool(accesses) and only_loads and not is_short and cost(loop.body) <= _LIGHT_COST and not exits_of(loop.body)


def in_batches(loop: ir.For, size: int) -> ir.Block:
    """Only with a constant count do all compilers overlap the iterations."""
    if size == 1 or variables_in(loop.begin, loop.end) & assigned_in(loop.body):
        return (loop,)
    batch, offset, batches = (ir.Var(name, I64) for name in ("batch", "offset", "batches"))
    body = clone(loop.body, {loop.var: build.add(build.add(loop.begin, build.mul(batch, size)), offset)})
    rest = replace(loop, begin=build.add(loop.begin, build.mul(batches, size)))
    return (
        ir.Let(batches, build.op("div", build.length(loop), size)),
        ir.For(batch, build.ZERO, batches, (Unrolled(offset, build.ZERO, build.const(size), body),)),
        *in_batches(rest, _IN_FLIGHT if size > 2 * _IN_FLIGHT else 4 if size > 4 else 1),
    )
