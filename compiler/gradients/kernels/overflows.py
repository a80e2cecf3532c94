"""Gives an operand that has overflowed no derivative, where the result is still finite, as in `1 / (1 + exp(-x))`.

The function is flat there, but the chain rule would multiply zero by infinity. Only operands with an exponential in
them pay for the test.
"""

from __future__ import annotations

from functools import partial
from math import inf

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.slopes import LINEARISED, linearised
from krn.compiler.traverse import rewrite_expressions, transform, walk

_EXPONENTIAL = frozenset({"exp", "exp2", "expm1", "sinh", "cosh", "pow"})
# Infinite where an operand is.
_GROWING = frozenset({"add", "sub", "neg", "mul", "fma", "cast", "abs", "sqrt", "log", "log1p", "log2", "log10"})


def _saturation(node: ir.Op) -> tuple[int, ir.Expr] | None:
    """The position of an operand, and the test for those of its infinities at which the node is finite."""
    match node.name, node.args:
        case ("div" | "rsqrt" | "tanh" | "atan" | "erf" | "erfc", (*others, operand)) if node.type.is_float:
            return len(others), build.op("isinf", operand)
        case "linearised", (_, slope, operand):  # as a power with a constant exponent is
            return 2, build.op("and", build.op("isinf", operand), build.op("eq", slope, 0))
        case "exp" | "exp2" | "expm1", (operand,):
            return 0, build.op("eq", operand, -inf)
    return None


def with_flat_overflows(body: ir.Block) -> ir.Block:
    named = set[ir.Expr]()

    def may_overflow(value: ir.Expr) -> bool:
        if not isinstance(value, ir.Op):
            return value in named
        if value.name == LINEARISED:
            return any(map(may_overflow, value.args[2::2]))
        is_exponential = value.name in _EXPONENTIAL and not isinstance(value.args[-1], ir.Const)
        return is_exponential or (value.name in _GROWING and any(map(may_overflow, value.args)))

    def guarded(node: ir.Expr) -> ir.Expr:
        if not isinstance(node, ir.Op) or not (found := _saturation(node)) or not may_overflow(node.args[found[0]]):
            return node
        (at, is_infinite), args = found, list(node.args)
        args[at] = build.select(is_infinite, linearised(args[at]), args[at])
        return ir.Op(node.name, tuple(args), node.type)

    for statement in walk(body):
        if isinstance(statement, ir.Let) and may_overflow(statement.value):
            named.add(statement.var)
    return rewrite_expressions(body, partial(transform, function=guarded))
