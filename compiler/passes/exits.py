"""Turns early exits into plain branches where that copies nothing, and drops the scopes that are then unused."""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.traverse import exits_of, rewrite

_MAX_ADDED_DEPTH = 8


def remove_exits(block: ir.Block) -> ir.Block:
    def dissolved(statement: ir.Statement) -> ir.Block:
        if not isinstance(statement, ir.Scope):
            return (statement,)
        body = _without_exit(statement.body, statement.label, _MAX_ADDED_DEPTH)
        return (ir.Scope(statement.label, body),) if statement.label in exits_of(body) else body

    return rewrite(block, dissolved)


def _always_exits(block: ir.Block, label: ir.Label) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ir.If):
        return _always_exits(last.then, label) and _always_exits(last.otherwise, label)
    return isinstance(last, ir.Exit) and last.label is label


def _without_exit(block: ir.Block, label: ir.Label, depth: int) -> ir.Block:
    """For a block whose end is the end of the label's scope."""
    for at, statement in enumerate(block):
        if isinstance(statement, ir.Exit) and statement.label is label:
            return block[:at]
        if not isinstance(statement, ir.If):
            continue
        then, otherwise, rest = statement.then, statement.otherwise, block[at + 1 :]
        if rest and depth and _always_exits(then, label):
            otherwise += rest
        elif rest and depth and _always_exits(otherwise, label):
            then += rest
        elif rest:
            continue
        then, otherwise = (_without_exit(branch, label, depth - bool(rest)) for branch in (then, otherwise))
        if all(isinstance(inner, ir.Line) for inner in then):
            return (*block[:at], ir.If(build.negate(statement.condition), otherwise))
        return (*block[:at], replace(statement, then=then, otherwise=otherwise))
    return block
