"""Saves arithmetic among a thread's many items, and keeps every bit.

Halves take half the time to load, so with them it is the instructions that bound a softmax or a norm.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from krn.backends.cfamily.entry import underlying
from krn.compiler import build, ir
from krn.compiler.nest.numbering import Numbering
from krn.compiler.traverse import (
    blocks_of,
    expressions_of,
    map_blocks,
    map_expressions,
    rewrite,
    subexpressions,
    variables_in,
)
from krn.compiler.writer import Writer
from krn.dsl.types import F32, U32

_BATCH = 8  # quotients that share one test
# Within these bounds no step of a quotient underflows. One that overflows gives NaN.
_MAX_DIVISOR, _MIN_DIVIDEND = 2.0**30, 2.0**-90


def without_common_work(kernel: ir.Kernel, block: ir.Block) -> ir.Block:
    """With `fast_math` a division is already cheap, and has other bits."""
    block = _with_functions_once(kernel, block)
    return block if kernel.fast_math else _by_reciprocals(block)


def _with_functions_once(kernel: ir.Kernel, block: ir.Block) -> ir.Block:
    """A compiler sinks a function under its mask, and so computes it again for a later loop over a held row."""

    def is_function(node: ir.Expr) -> bool:
        return isinstance(node, ir.Op) and node.name in ir.APPROXIMATE

    def on_buffers(access: ir.Statement) -> ir.Block:
        if isinstance(access, ir.Store):
            return (replace(access, place=replace(access.place, memory=underlying(access.place.memory))),)
        return (access,)

    numbering, numbers = Numbering(kernel, {}, {}), dict[int, dict[ir.Expr, int]]()
    for statement in _straight(block):
        exprs = () if blocks_of(statement) else expressions_of(statement)
        found = {own: numbering.of(own) for expr in exprs for own in subexpressions(expr) if is_function(own)}
        numbers[id(statement)] = found
        numbering.passes(*rewrite((statement,), on_buffers))
    uses, known = Counter(number for own in numbers.values() for number in set(own.values())), dict[int, ir.Var]()

    def shared(block: ir.Block) -> ir.Block:
        out, last = Writer(), _last_branch(block)
        for statement in block[:-1] if last else block:
            common = {}
            for node, number in numbers[id(statement)].items():
                if uses[number] > 1:
                    common[node] = known[number] = known.get(number) or out.let("common", node)
            out.emit(_replaced(statement, common))
        return (*out.draft.block, replace(last, then=shared(last.then))) if last else out.draft.block

    return shared(block)


def _last_branch(block: ir.Block) -> ir.If | None:
    return block[-1] if block and isinstance(block[-1], ir.If) and not block[-1].otherwise else None


def _straight(block: ir.Block) -> ir.Block:
    """Nothing follows a last branch, so its statements can count as the block's own."""
    return (*block[:-1], *_straight(last.then)) if (last := _last_branch(block)) else block


def _replaced(statement: ir.Statement, values: dict[ir.Expr, ir.Var]) -> ir.Statement:
    def visit(expr: ir.Expr) -> ir.Expr:
        if expr in values or not isinstance(expr, ir.Op):
            return values.get(expr, expr)
        return ir.Op(expr.name, tuple(map(visit, expr.args)), expr.type)

    return map_expressions(statement, visit) if values else statement


def _quotients(statement: ir.Statement) -> list[ir.Op]:
    nodes = subexpressions(statement.value) if isinstance(statement, ir.Let) else ()
    return [own for own in nodes if isinstance(own, ir.Op) and own.name == "div" and own.type == F32]


def _divisor(statement: ir.Statement) -> ir.Expr | None:
    found = set(_quotients(statement))
    return found.pop().args[1] if len(found) == 1 else None


def _by_reciprocals(block: ir.Block) -> ir.Block:
    """Unroll-and-jam leaves the items' copies of a statement side by side."""
    out = Writer()
    for divisor, run in groupby(block, _divisor):
        lets = list(run)
        if divisor is not None and len(lets) >= _BATCH and _are_independent(lets):
            _divide(out, divisor, lets)
        else:
            out.emit(*(map_blocks(statement, _by_reciprocals) for statement in lets))
    return out.draft.block


def _are_independent(lets: Sequence[ir.Statement]) -> bool:
    used = variables_in(*(expr for let in lets for expr in expressions_of(let)))
    return used.isdisjoint(let.var for let in lets if isinstance(let, ir.Let))


def _batches(lets: Sequence[ir.Statement]) -> Iterator[Sequence[ir.Statement]]:
    return (lets[at : at + _BATCH] for at in range(0, len(lets), _BATCH))


def _divide(out: Writer, divisor: ir.Expr, lets: Sequence[ir.Statement]) -> None:
    """After Markstein: given the rounded reciprocal, a product and two fused steps round a quotient correctly."""
    divisor = out.named("divisor", divisor)
    reciprocal = out.let("reciprocal", build.op("div", 1.0, divisor))
    bounds = build.op("ge", divisor, 1 / _MAX_DIVISOR), build.op("le", divisor, _MAX_DIVISOR)
    is_usual = out.let("usual", build.all_of(bounds))
    for batch in _batches(lets):
        nodes = [_quotients(let)[0] for let in batch]
        dividends = [out.named("dividend", node.args[0]) for node in nodes]
        quotients, least, holds = [], _size(build.const(_MIN_DIVIDEND, F32)), [is_usual]
        for dividend in dividends:
            guess = out.let("guess", build.mul(dividend, reciprocal))
            excess = build.op("fma", guess, divisor, build.op("neg", dividend))  # this way a zero keeps its sign
            quotients.append(out.let("quotient", build.op("fma", build.op("neg", excess), reciprocal, guess), True))
            holds.append(out.let("holds", build.op("ge", _size(dividend), least)))
        size: ir.Expr = build.op("abs", quotients[0])
        for quotient in quotients[1:]:
            size = build.add(size, build.op("abs", quotient))
        holds.append(out.let("holds", build.op("eq", (size := out.let("size", size)), size)))
        with out.when(build.negate(build.all_of(holds)), rare=True):
            for quotient, dividend in zip(quotients, dividends, strict=True):
                out.emit(ir.Assign(quotient, build.op("div", dividend, divisor)))
        for let, node, quotient in zip(batch, nodes, quotients, strict=True):
            out.emit(_replaced(let, {node: quotient}))


def _size(value: ir.Expr) -> ir.Expr:
    """A u32 in the order of magnitudes, but with the zeros last."""
    return build.sub(build.mul(build.bitcast(value, U32), 2), 1)
