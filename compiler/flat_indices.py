"""Sees two axes in one that is only taken apart again, as in `a[n / W, n % W]`."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, replace

from krn.compiler import build, ir
from krn.compiler.linear import expression, linear
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import (
    expressions_of,
    rewrite_expressions,
    subexpressions,
    substitute,
    transform,
    variables_in,
    walk,
)
from krn.dsl.types import I64


@dataclass(frozen=True)
class Unflattened:
    """`body` does for `outer` and `inner` what the original does for `outer * length + inner`, if `length > 0`."""

    outer: ir.Var
    inner: ir.Var
    length: ir.Expr
    body: ir.Block


def unflattened(body: ir.Block, var: ir.Var, scalars: Set[ir.Var]) -> Unflattened | None:
    """By the first divisor of the variable that the launch fixes."""
    fixed: dict[ir.Var, ir.Expr] = {}
    length = None
    for statement in walk(body):
        for node in (node for expr in expressions_of(statement) for node in subexpressions(expr)):
            if not length and isinstance(node, ir.Op) and node.name in ("div", "mod") and node.args[0] is var:
                divisor = substitute(node.args[1], fixed)
                length = divisor if variables_in(divisor) <= scalars else None
        if isinstance(statement, ir.Let) and statement.var.type == I64 and not statement.var.mutable:
            value = substitute(statement.value, fixed)
            fixed |= {statement.var: value} if variables_in(value) <= scalars and len(fixed) < 64 else {}
    if length is None:
        return None
    outer, inner = replace(var, name=f"{var.name}.outer"), replace(var, name=f"{var.name}.inner")

    def taken_apart(expr: ir.Expr) -> ir.Expr:
        match expr:
            case ir.Op("div" | "mod" as op, (dividend, divisor)) if dividend is var:
                return {"div": outer, "mod": inner}[op] if substitute(divisor, fixed) == length else expr
        return expr

    def cancelled(expr: ir.Expr) -> ir.Expr:
        """`n - n / W * W` is `n % W`."""
        is_difference = isinstance(expr, ir.Op) and expr.name == "sub" and expr.type == I64
        return expression(linear(substitute(expr, fixed))) if is_difference and inner in variables_in(expr) else expr

    whole = {var: build.add(build.mul(outer, length), inner)}
    body = simplify_block(rewrite_expressions(body, lambda expr: transform(expr, taken_apart)))
    body = rewrite_expressions(body, lambda expr: transform(substitute(expr, whole), cancelled))
    return Unflattened(outer, inner, length, simplify_block(body))
