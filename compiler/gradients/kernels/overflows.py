"""Gives a divisor that has overflowed no derivative, as that of `1 / (1 + exp(-x))` does for a very negative `x`.

The quotient is then zero, and so is its derivative, but the chain rule would multiply zero by infinity. Only divisors
with an exponential in them pay for the test.
"""

from __future__ import annotations

from functools import partial

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.slopes import linearised
from krn.compiler.traverse import rewrite_expressions, transform, walk

_EXPONENTIAL = frozenset({"exp", "exp2", "expm1", "sinh", "cosh", "pow"})
_GROWING = frozenset({"add", "sub", "neg", "mul", "fma", "cast", "abs", "sqrt"})  # infinite where an operand is


def with_flat_overflows(body: ir.Block) -> ir.Block:
    named = set[ir.Expr]()

    def may_overflow(value: ir.Expr) -> bool:
        if not isinstance(value, ir.Op):
            return value in named
        is_exponential = value.name in _EXPONENTIAL and not isinstance(value.args[-1], ir.Const)
        return is_exponential or (value.name in _GROWING and any(map(may_overflow, value.args)))

    def guarded(node: ir.Expr) -> ir.Expr:
        if not (isinstance(node, ir.Op) and node.name == "div" and node.type.is_float and may_overflow(node.args[1])):
            return node
        dividend, divisor = node.args
        return build.op("div", dividend, build.select(build.op("isinf", divisor), linearised(divisor), divisor))

    for statement in walk(body):
        if isinstance(statement, ir.Let) and may_overflow(statement.value):
            named.add(statement.var)
    return rewrite_expressions(body, partial(transform, function=guarded))
