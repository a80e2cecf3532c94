"""Finds assignments in loops that need not spare the idle lanes, so that the arithmetic does not wait for the mask."""

from __future__ import annotations

from collections.abc import Iterator, Set
from dataclasses import dataclass, replace

from krn.compiler import ir
from krn.compiler.traverse import used_in


@dataclass(frozen=True)
class Overwrite(ir.Assign):
    """No idle lane will read the variable again."""


def with_overwrites(block: ir.Block) -> Iterator[ir.Statement]:
    """For the floats that are defined before a loop of this block, and never read after it."""
    defined: set[ir.Var] = set()
    for position, statement in enumerate(block):
        if isinstance(statement, ir.Let) and statement.var.mutable and statement.var.type.is_float:
            defined.add(statement.var)
        elif defined and _is_loop(statement):
            statement = _overwriting(statement, defined - used_in(block[position + 1 :]))
        yield statement


def _is_loop(statement: ir.Statement) -> bool:
    if isinstance(statement, ir.Scope):
        inside = [each for each in statement.body if not isinstance(each, ir.Line)]
        return len(inside) == 1 and _is_loop(inside[0])
    return type(statement) in (ir.Loop, ir.For)


def _overwriting(loop: ir.Statement, dead: Set[ir.Var]) -> ir.Statement:
    """Directly in a loop's body, a lane is idle only if it has left the loop or never entered."""
    if isinstance(loop, ir.Scope):
        return replace(loop, body=tuple(_overwriting(each, dead) for each in loop.body))
    if not isinstance(loop, ir.Loop | ir.For):
        return loop
    body = (
        Overwrite(each.var, each.value) if isinstance(each, ir.Assign) and each.var in dead else each
        for each in loop.body
    )
    return replace(loop, body=tuple(body))
