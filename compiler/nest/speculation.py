"""Moves loads out of a branch, under its condition, so that they can be made before it is reached.

if c { let x = a[i]; s += x; }          let x = c ? a[i] : 0;  if c { s += x; }
"""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.nest.effects import has_loop, writes_in
from krn.compiler.traverse import (
    assigned_in,
    defined_in,
    exits_of,
    expressions_of,
    has_barrier,
    is_seldom,
    variables_in,
)
from krn.dsl.types import BOOL


def with_loads_ahead(block: ir.Block) -> ir.Block:
    """For the block's own branches, and those nested in them, but for any with a loop, and the seldom ones."""
    result: list[ir.Statement] = []
    for branch in block:
        if not isinstance(branch, ir.If) or is_seldom(branch) or has_loop((branch,)):
            result.append(branch)
            continue
        taken = ir.Var("taken", BOOL)
        ahead: list[ir.Statement] = [ir.Let(taken, branch.condition)]
        then = _rest_of(with_loads_ahead(branch.then), taken, ahead)
        otherwise = _rest_of(with_loads_ahead(branch.otherwise), build.negate(taken), ahead)
        has_loads = any(isinstance(each, ir.Load) for each in ahead)
        result += (*ahead, ir.If(taken, then, otherwise)) if has_loads else (branch,)
    return tuple(result)


def _rest_of(arm: ir.Block, condition: ir.Expr, ahead: list[ir.Statement]) -> ir.Block:
    rest, unknown = list[ir.Statement](), assigned_in(arm)
    for position, each in enumerate(arm):
        if writes_in((each,)) or exits_of((each,)) or has_barrier((each,)):
            return (*rest, *arm[position:])
        is_load = isinstance(each, ir.Load) and each.place.memory.space != ir.Space.PRIVATE
        is_pure = is_load or (isinstance(each, ir.Let) and not each.var.type.is_float)
        if not is_pure or not unknown.isdisjoint(defined_in((each,)) | variables_in(*expressions_of(each))):
            rest.append(each)
            unknown |= defined_in((each,))
        elif isinstance(each, ir.Load):
            ahead.append(replace(each, place=replace(each.place, when=build.op("and", condition, each.place.when))))
        else:
            ahead.append(each)
    return tuple(rest)
