"""Arithmetic on literals, which is exact."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from krn.dsl import arithmetic
from krn.dsl.checker import precise
from krn.dsl.limits import MAX_LITERAL_BITS
from krn.dsl.mistakes import mistake
from krn.dsl.source import Span
from krn.dsl.types import F64

# An integer is an int. A float is a Fraction, or a Python float where that says more: a zero, an infinity or NaN.
Exact: TypeAlias = int | Fraction | float

_RATIONAL: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "mod", "neg", "abs")},
    "min": min,
    "max": max,
    "sign": lambda x: (x > 0) - (x < 0),
}
_INTEGER: dict[str, Callable[..., int]] = {
    **_RATIONAL,
    "div": operator.floordiv,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": lambda value, count: value << min(count, MAX_LITERAL_BITS + 1) if count >= 0 else 0,
    "shr": lambda value, count: value >> (count if 0 <= count <= MAX_LITERAL_BITS else MAX_LITERAL_BITS + 1),
    "round_up": lambda value, multiple: -(-value // multiple) * multiple,
}
_FRACTION: dict[str, Callable[..., Any]] = {
    **_RATIONAL,
    "div": operator.truediv,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "fma": lambda a, b, c: a * b + c,
}
_NUMPY_NAMES = {"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative", "round": "rint"}
_IEEE: dict[str, Callable[..., Any]] = {
    "min": arithmetic.least,
    "max": arithmetic.greatest,
    "erf": math.erf,
    "erfc": math.erfc,
    "lgamma": lambda x: 0.0 if x in (1, 2) else x if math.isnan(x) else math.inf,  # `precise` has all finite results
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fma": lambda a, b, c: a * b + c,
}


def as_float(value: Exact) -> Fraction | float:
    if isinstance(value, float) and (value == 0 or not math.isfinite(value)):
        return value
    return Fraction(value) if value else 0.0


def integer(op: str, operands: Sequence[int], span: Span) -> int:
    try:
        result = _INTEGER[op](*operands)
    except ZeroDivisionError:
        raise mistake("division by zero", span) from None
    if result.bit_length() > MAX_LITERAL_BITS:
        raise mistake("this number does not fit any type", span)
    return result


def real(op: str, operands: Sequence[Exact]) -> Fraction | float:
    if op == "copysign":
        first, second = (math.copysign(1, _approximate(x)) for x in operands)
        return as_float(operands[0]) if first == second else -as_float(operands[0])
    result = None
    if all(not isinstance(x, float) or math.isfinite(x) for x in operands):
        result = _finite(op, [Fraction(x) for x in operands])
    if result:
        return _bounded(result)
    # IEEE arithmetic knows the special cases, and the sign of a zero.
    with np.errstate(all="ignore"):
        function = _IEEE.get(op) or getattr(np, _NUMPY_NAMES.get(op, op))
        special = float(function(*[np.float64(_approximate(x)) for x in operands]))
    if result is not None:
        return special if special == 0 else 0.0
    return next((as_float(x) for x in operands if special and _approximate(x) == special), as_float(special))


def _finite(op: str, operands: list[Fraction]) -> Fraction | None:
    if op == "atan2" and operands[0] == 0:
        return None  # It depends on the signs of the zeros.
    if op in precise.NAMES:
        return precise.evaluate(op, *operands)
    try:
        return Fraction(_FRACTION[op](*operands))
    except ZeroDivisionError:
        return None


def _approximate(value: Exact) -> float:
    return value if isinstance(value, float) else arithmetic.nearest(value, F64)


def _bounded(value: Fraction) -> Fraction | float:
    """Keep the cost of each step of a long chain the same."""
    numerator, denominator = value.numerator.bit_length(), value.denominator.bit_length()
    if max(numerator, denominator) <= 2 * MAX_LITERAL_BITS:
        return value
    if abs(numerator - denominator) > MAX_LITERAL_BITS:
        return _approximate(value)
    unit = Fraction(2) ** (numerator - denominator - 512)
    return round(value / unit) * unit
