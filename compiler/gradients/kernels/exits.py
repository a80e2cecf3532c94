"""Exits become flags, so that a block can run backwards and a dead `while` is dead code; and they come back at the end.

scope done { loop { if x > 9 { exit done }  x *= 2 } }

var done = false;  for trip in 0..FOREVER { if !done { if x > 9 { done = true }  if !done { x *= 2 } } }
"""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.model import FOREVER, guard_of
from krn.compiler.traverse import accesses_in, defined_by, rewrite, used_in, walk
from krn.dsl.types import BOOL, I64

_Flags = dict[ir.Var, None]  # that may be set


def with_flags(block: ir.Block) -> ir.Block:
    labels = (each.label for each in walk(block) if isinstance(each, ir.Scope))
    return _converted(block, {label: ir.Var(label.name, BOOL, mutable=True) for label in labels})[0]


def _unless(flags: _Flags, block: ir.Block) -> ir.Block:
    return (ir.If(build.negate(build.any_of(flags)), block),) if flags and block else block


def _converted(block: ir.Block, flags: dict[ir.Label, ir.Var]) -> tuple[ir.Block, _Flags]:
    """What follows an exit is nested only as deep as its variables demand."""
    runs: list[tuple[_Flags, list[ir.Statement]]] = [({}, [])]
    for statement in block:
        before, run = runs[-1]
        new, raised = _statement(statement, flags)
        run += new
        runs += [(before | raised, [])] * bool(raised)
    rest, used = ir.Block(), set[object]()
    for before, run in reversed(runs):
        own = {each.memory if isinstance(each, ir.Allocate) else defined_by(each) for each in run}
        rest = (*_unless(before, tuple(run)), *rest) if used.isdisjoint(own) else _unless(before, (*run, *rest))
        used |= used_in(tuple(run)) | {each.place.memory for each in accesses_in(tuple(run))}
    return rest, runs[-1][0]


def _statement(statement: ir.Statement, flags: dict[ir.Label, ir.Var]) -> tuple[ir.Block, _Flags]:
    match statement:
        case ir.Exit(label):
            return (ir.Assign(flags[label], ir.TRUE),), {flags[label]: None}
        case ir.Scope(label, body):
            body, raised = _converted(body, flags)
            return (ir.Let(flags[label], ir.FALSE), *body), {own: None for own in raised if own is not flags[label]}
        case ir.If():
            (then, first), (otherwise, second) = (
                _converted(own, flags) for own in (statement.then, statement.otherwise)
            )
            return (replace(statement, then=then, otherwise=otherwise),), first | second
        case ir.For() | ir.Loop():
            body, raised = _converted(statement.body, flags)
            loop = statement if isinstance(statement, ir.For) else ir.For(ir.Var("trip", I64), build.ZERO, FOREVER, ())
            return (replace(loop, body=_unless(raised, body), fold=None if raised else loop.fold),), raised
    return (statement,), {}


def with_exits(block: ir.Block) -> ir.Block:
    """Guarded loops end when their guard fails."""

    def restored(loop: ir.Statement) -> ir.Block:
        if not isinstance(loop, ir.For) or not ((guard := guard_of(loop)) or loop.end == FOREVER):
            return (loop,)
        label = ir.Label("loop_end")
        body = (ir.If(build.negate(guard.condition), (ir.Exit(label),)), *guard.then) if guard else loop.body
        if loop.end != FOREVER:
            return (ir.Scope(label, (replace(loop, body=body),)),)
        count = replace(loop.var, mutable=True)
        body = (ir.Let(loop.var, count), *body, ir.Assign(count, build.add(count, 1)))
        return ir.Let(count, loop.begin), ir.Scope(label, (ir.Loop(body),))

    return rewrite(block, restored)
