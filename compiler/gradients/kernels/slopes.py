"""The partial derivatives of the IR's operations.

A slope is a linear map between two scalars, and so its own transpose: both modes use one table.

One more operation exists only here. `linearised(value, s1, x1, s2, x2, ...)` is `value`, with the tangent
`s1 * dx1 + s2 * dx2 + ...`. It stands for `stop_gradient`, and for all whose code is no guide to its derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import reduce
from math import isfinite, log, pi, sqrt
from typing import NamedTuple, TypeAlias

from krn.compiler import build, ir
from krn.compiler.build import add, mul, op, select, sub
from krn.compiler.traverse import transform
from krn.dsl.types import Scalar

LINEARISED = "linearised"
FLAT = frozenset({"floor", "ceil", "round", "trunc", *build.PREDICATES})  # no derivative flows through these
Namer: TypeAlias = Callable[[ir.Expr], ir.Expr]  # makes a value cheap to use twice


class Derivative(NamedTuple):
    """A tangent or a cotangent. That of a half is an f32."""

    value: ir.Expr
    is_gated: bool = False  # a choice may have made it zero, and it must then stay zero beside an infinity or a NaN


@dataclass(frozen=True)
class Slope:
    factor: ir.Expr | None = None
    divisor: ir.Expr | None = None
    is_negated: bool = False
    when: ir.Expr = ir.TRUE  # elsewhere it is zero
    has_pole: bool = False  # it is infinite at some finite operand, where a zero must stay zero

    def of(self, given: Derivative, type_: Scalar, named: Namer) -> Derivative:
        """In the type that `type_` is computed in."""
        scales = [own for own in (self.factor, self.divisor) if own is not None]
        is_guarded = (given.is_gated or self.has_pole) and not all(map(_is_ordinary, scales))
        value = source = build.cast(given.value, scales[0].type) if scales else given.value
        if is_guarded:
            value = source = named(source)
        if self.is_negated:
            value = op("neg", value)
        if self.factor is not None:
            value = mul(value, self.factor)
        if self.divisor is not None:
            value = op("div", value, self.divisor)
        when = op("and", self.when, op("ne", source, 0)) if is_guarded else self.when
        return Derivative(build.cast(select(when, value, 0), type_.computed_in), given.is_gated or self.when != ir.TRUE)


def _is_ordinary(value: ir.Expr) -> bool:
    return isinstance(value, ir.Const) and isfinite(value.value) and value.value != 0


def plus(first: Derivative | None, second: Derivative) -> Derivative:
    """A product is fused."""
    if first is None:
        return second
    is_gated = first.is_gated and second.is_gated
    match first.value, second.value:
        case (rest, ir.Op("mul", (a, b))) | (ir.Op("mul", (a, b)), rest):
            return Derivative(op("fma", a, b, rest), is_gated)
        case rest, ir.Op("neg", (term,)):
            return Derivative(sub(rest, term), is_gated)
    return Derivative(add(first.value, second.value), is_gated)


def linearised(value: ir.Expr, terms: Iterable[tuple[ir.Expr | float, ir.Expr]] = ()) -> ir.Expr:
    """`terms` has each slope with its operand."""
    if not (pairs := [(s if isinstance(s, ir.Expr) else build.const(s, x.type.computed_in), x) for s, x in terms]):
        return value if isinstance(value, ir.Const) else ir.Op(LINEARISED, (value,), value.type)
    return ir.Op(LINEARISED, (value, *(own for pair in pairs for own in pair)), value.type)


def is_flat(expr: ir.Expr) -> bool:
    """Whether it is plainly without a derivative."""
    return isinstance(expr, ir.Const) or (isinstance(expr, ir.Op) and expr.name == LINEARISED and len(expr.args) == 1)


def plain(expr: ir.Expr) -> ir.Expr:
    """Without `linearised`."""
    return transform(expr, lambda node: node.args[0] if isinstance(node, ir.Op) and node.name == LINEARISED else node)


def flowing(node: ir.Op) -> range:
    """The positions of the operands whose derivatives, or bits, can reach the result."""
    if node.name in FLAT or (node.name == "cast" and node.args[0].type.is_float and not node.type.is_float):
        return range(0)
    if node.name == LINEARISED:
        return range(2, len(node.args), 2)
    return range(node.name == "select", 1 if node.name == "copysign" else len(node.args))


def slope(node: ir.Op, position: int, result: ir.Expr, named: Namer) -> Slope:
    """By one of the `flowing` operands. All of those, and the result, are cheap to use twice."""
    a, b = node.args[0], node.args[-1]
    match node.name:
        case "add" | "cast":
            return Slope()
        case "sub" | "neg":
            return Slope(is_negated=position == len(node.args) - 1)
        case "mul" | "fma":
            return Slope() if position == 2 else Slope(node.args[1 - position])
        case "div":
            return Slope(result, b, is_negated=True, has_pole=True) if position else Slope(None, b, has_pole=True)
        case "mod":
            return Slope(op("round", op("div", sub(result, a), b))) if position else Slope()
        case "select":
            return Slope(when=a if position == 1 else build.negate(a))
        case "min" | "max":
            is_first = op("le" if node.name == "min" else "ge", a, b)
            is_first = (
                is_first if isinstance(b, ir.Const) and b.value == b.value else op("or", is_first, op("isnan", b))
            )
            return Slope(when=build.negate(is_first) if position else is_first)
        case "abs" | "copysign":
            sign = op("copysign", 1, a)
            return Slope(sign if node.name == "abs" else mul(sign, op("copysign", 1, b)), when=op("ne", a, 0))
        case "pow":
            return _of_power(a, b, result, by_exponent=bool(position))
        case "hypot":
            return Slope(op("div", node.args[position], result), when=op("ne", result, 0))
        case "atan2":
            length = named(op("hypot", a, b))
            along = Slope(op("div", node.args[1 - position], length), length, when=op("ne", length, 0))
            return replace(along, is_negated=bool(position))
        case "lgamma":
            return Slope(_digamma(a, named), has_pole=True)
        case "linearised":
            factor = node.args[position - 1]
            return Slope() if isinstance(factor, ir.Const) and factor.value == 1 else Slope(factor, has_pole=True)
    if node.name in _FACTORS:
        return Slope(_FACTORS[node.name](a, result), has_pole=node.name == "rsqrt")
    return Slope(divisor=_DIVISORS[node.name](a, result), is_negated=node.name == "acos", has_pole=True)


def _bell(x: ir.Expr, sign: int) -> ir.Expr:
    return mul(op("exp", op("neg", mul(x, x))), sign * 2 / sqrt(pi))


def _cosine_of_arc(x: ir.Expr) -> ir.Expr:
    return op("sqrt", op("fma", op("neg", x), x, 1))


# From the operand and the result.
_FACTORS: dict[str, Callable[[ir.Expr, ir.Expr], ir.Expr]] = {
    "rsqrt": lambda x, y: mul(mul(y, y), mul(y, -0.5)),
    "exp": lambda x, y: y,
    "exp2": lambda x, y: mul(y, log(2)),
    "expm1": lambda x, y: op("exp", x),
    "sin": lambda x, y: op("cos", x),
    "cos": lambda x, y: op("neg", op("sin", x)),
    "tan": lambda x, y: op("fma", y, y, 1),
    "sinh": lambda x, y: op("cosh", x),
    "cosh": lambda x, y: op("sinh", x),
    "tanh": lambda x, y: op("fma", op("neg", y), y, 1),
    "erf": lambda x, y: _bell(x, 1),
    "erfc": lambda x, y: _bell(x, -1),
}
_DIVISORS: dict[str, Callable[[ir.Expr, ir.Expr], ir.Expr]] = {
    "sqrt": lambda x, y: add(y, y),
    "cbrt": lambda x, y: mul(mul(y, y), 3),
    "log": lambda x, y: x,
    "log2": lambda x, y: mul(x, log(2)),
    "log10": lambda x, y: mul(x, log(10)),
    "log1p": lambda x, y: add(x, 1),
    "asin": lambda x, y: _cosine_of_arc(x),
    "acos": lambda x, y: _cosine_of_arc(x),
    "atan": lambda x, y: op("fma", x, x, 1),
}


def _of_power(base: ir.Expr, exponent: ir.Expr, result: ir.Expr, by_exponent: bool) -> Slope:
    """`0 ** y` and `x ** 0` are constant."""
    if by_exponent:
        moves = op("or", op("ne", base, 0), op("lt", exponent, 0))
        return Slope(mul(result, op("log", base)), when=moves, has_pole=True)
    return Slope(mul(op("pow", base, sub(exponent, 1)), exponent), when=op("ne", exponent, 0), has_pole=True)


_BERNOULLI = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)  # B(2k) / 2k


def _digamma(x: ir.Expr, named: Namer) -> ir.Expr:
    """Reflects what is below 1/2, steps up by `psi(y + 1) = psi(y) + 1 / y`, and takes the asymptotic series."""
    steps, terms = (10, 7) if x.type.bits == 64 else (4, 4)
    is_low = named(op("lt", x, 0.5))
    y = named(select(is_low, op("sub", 1, x), x))
    inverse = named(op("div", 1, far := named(add(y, steps))))
    square = named(mul(inverse, inverse))
    series: ir.Expr = build.const(_BERNOULLI[terms - 1], x.type)
    for coefficient in reversed(_BERNOULLI[: terms - 1]):
        series = op("fma", series, square, coefficient)
    passed = named(reduce(add, (op("div", 1, op("add", y, k)) for k in reversed(range(steps)))))
    value = named(sub(sub(op("log", far), op("fma", series, square, mul(inverse, 0.5))), passed))
    return select(is_low, sub(value, op("div", pi, op("tan", mul(sub(x, op("round", x)), pi)))), value)
