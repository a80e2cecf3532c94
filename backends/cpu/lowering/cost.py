"""Guesses at how long code takes, in cycles for one vector."""

from __future__ import annotations

from collections.abc import Set

from krn.backends.cpu.lowering.plan import Lanes
from krn.compiler import build, ir
from krn.compiler.nest.effects import has_loop
from krn.compiler.traverse import blocks_of, expressions_of, is_seldom, subexpressions, variables_in, walk
from krn.dsl.types import F64

_SLOW = {"div": 5, "mod": 5, "sqrt": 5}
# A loop of unknown length may be very long, and a thread too many costs less than one too few.
_WHILE_TRIPS, _FOR_TRIPS, _RUN_TRIPS = 256.0, 32.0, 512.0


def _statement_cost(statement: ir.Statement) -> int:
    nodes = (node for expr in expressions_of(statement) for node in subexpressions(expr))
    operations = sum(_SLOW.get(node.name, 1) for node in nodes if isinstance(node, ir.Op))
    if isinstance(statement, ir.Atomic | ir.Reduce):
        return operations + 16
    return operations + isinstance(statement, ir.Load | ir.Store)


def own_cost(block: ir.Block) -> int:
    """With each statement run once."""
    return sum(map(_statement_cost, walk(block)))


def block_cost(kernel: ir.Kernel, block: ir.Block) -> ir.Expr:
    """As an f64, with the loop counts that follow from the kernel's scalars."""
    return _launch_cost(block, set(kernel.scalars))


def _launch_cost(block: ir.Block, scalars: Set[ir.Var]) -> ir.Expr:
    fixed, loops = _split_cost(block, scalars)
    terms = [build.const(fixed + 1, F64), *loops]
    while len(terms) > 1:  # in pairs, to keep the expression shallow
        terms = [build.add(*terms[at : at + 2]) if at + 1 < len(terms) else terms[at] for at in range(0, len(terms), 2)]
    return terms[0]


def _split_cost(block: ir.Block, scalars: Set[ir.Var]) -> tuple[int, list[ir.Expr]]:
    fixed, loops = 0, []
    for statement in block:
        fixed += _statement_cost(statement)
        if isinstance(statement, ir.For | ir.Loop):
            vectors = build.mul(
                _trips(statement, scalars), 1 / min(statement.width, 8) if isinstance(statement, Lanes) else 1
            )
            loops.append(build.mul(vectors, _launch_cost(statement.body, scalars)))
        elif not is_seldom(statement):
            # Of two ways to run a loop, the second is the usual one. Too high a guess would make claims too small.
            arms = blocks_of(statement)
            for inner in arms[1:] if len(arms) > 1 and all(map(has_loop, arms)) else arms:
                inner_fixed, inner_loops = _split_cost(inner, scalars)
                fixed, loops = fixed + inner_fixed, loops + inner_loops
    return fixed, loops


def _trips(loop: ir.For | ir.Loop, scalars: Set[ir.Var]) -> ir.Expr:
    if isinstance(loop, ir.Loop):
        return build.const(_WHILE_TRIPS, F64)
    if variables_in(loop.begin, loop.end) <= scalars:
        return build.op("max", build.sub(build.cast(loop.end, F64), build.cast(loop.begin, F64)), 0.0)
    # A loop over a tile counts once: its phase multiplies by the length of the axis.
    is_tile = any(var.name == "tile_begin" for var in variables_in(loop.begin))
    is_run = any(var.name == "run_begin" for var in variables_in(loop.begin))
    return build.const(1.0 if is_tile else _RUN_TRIPS if is_run else _FOR_TRIPS, F64)
