"""The language's arithmetic on typed values, for folding constants exactly as a back end would compute them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np

from krn.dsl import halves
from krn.dsl.layout import dtype_of
from krn.dsl.types import BOOL, U16, Complex, Number, Numeric, Scalar, Value

Factor = TypeVar("Factor")

COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}

_INTEGER: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "neg": operator.neg,
    "not": operator.invert,
    "abs": abs,
    "sign": lambda a: (a > 0) - (a < 0),
    "min": min,
    "max": max,
}


def least(a: Any, b: Any) -> Any:
    """`numpy.fmin`, but with -0.0 below 0.0."""
    return np.where(a == b, np.where(np.signbit(a), a, b), np.fmin(a, b))


def greatest(a: Any, b: Any) -> Any:
    return np.where(a == b, np.where(np.signbit(a), b, a), np.fmax(a, b))


# Only those with one right answer: the others may differ between back ends in the last bits.
_FLOAT: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "mod": np.mod,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "min": least,
    "max": greatest,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "trunc": np.trunc,
    "sqrt": np.sqrt,
    "copysign": np.copysign,
    "isnan": np.isnan,
    "isinf": np.isinf,
}


def wrap(value: int, type_: Scalar) -> int:
    if type_ == BOOL:
        return bool(value & 1)
    return (value - type_.lowest) % (1 << type_.bits) + type_.lowest


def nearest(value: int | Fraction, type_: Scalar) -> float:
    """Round an exact number to a float type, once."""
    if value == 0:
        return 0.0
    form = type_.format
    magnitude = abs(Fraction(value))
    exponent = magnitude.numerator.bit_length() - magnitude.denominator.bit_length()
    exponent -= magnitude < Fraction(2) ** exponent
    spacing = Fraction(2) ** (max(exponent, form.min_exponent) - form.fraction_bits)
    rounded = round(magnitude / spacing) * spacing
    result = math.inf if rounded >= 2 << form.bias else float(rounded)
    return -result if value < 0 else result


def convert(value: Number, target: Scalar) -> Number:
    """A cast."""
    if target == BOOL:
        return value != 0
    if target.is_float:
        if not isinstance(value, float):
            return nearest(value, target)
        if target.is_half:
            return halves.rounded(value, target)
        with np.errstate(over="ignore"):
            return float(dtype_of(target).type(value))
    if isinstance(value, float):
        return 0 if math.isnan(value) else int(max(target.lowest, min(target.highest, value)))
    return wrap(int(value), target)


def bitcast(value: Number, source: Scalar, target: Scalar) -> Number:
    if source.is_half:
        return bitcast(halves.to_bits(value, source), U16, target)
    if target.is_half:
        return halves.from_bits(wrap(int(value), U16), target)
    result: Number = np.array(value, dtype_of(source)).view(dtype_of(target)).item()
    return result


def identity(op: str, type_: Scalar) -> Number:
    """The value that `add mul and or xor min max` leave another unchanged with."""
    if op in ("min", "max"):
        lowest, highest = (-math.inf, math.inf) if type_.is_float else (type_.lowest, type_.highest)
        return convert(highest if op == "min" else lowest, type_)
    return convert({"mul": 1, "and": -1}.get(op, 0), type_)


def element_identity(op: str, element: Numeric) -> Value:
    return (identity(op, element.part), 0.0) if isinstance(element, Complex) else identity(op, element)


def whole_power(base: Factor, exponent: int, multiply: Callable[[Factor, Factor], Factor]) -> Factor:
    """By squaring, for a positive exponent. A negative one applies to the reciprocal, so nothing overflows early."""
    result = base
    for digit in f"{exponent:b}"[1:]:
        result = multiply(result, result)
        result = multiply(result, base) if digit == "1" else result
    return result


def fold(op: str, type_: Scalar, operands: Sequence[Number]) -> Number | None:
    """Apply `op` to operands of `type_`. None if the result is left to the back end. Division by zero gives 0."""
    if op in COMPARISONS:
        return COMPARISONS[op](*operands)
    if type_.is_half:
        result = _fold_float(op, type_.computed_in, operands)
        return halves.rounded(result, type_) if isinstance(result, float) else result
    if type_.is_float:
        return _fold_float(op, type_, operands)
    first, last = int(operands[0]), int(operands[-1])
    unsigned = first % (1 << type_.bits)
    count = last if 0 <= last < type_.bits else type_.bits
    match op:
        case "shl":
            return wrap(first << count, type_)
        case "shr":
            return first >> count
        case "popcount":
            return unsigned.bit_count()
        case "clz":
            return type_.bits - unsigned.bit_length()
        case "mulhi":
            return first * last >> type_.bits
    return wrap(_INTEGER[op](*map(int, operands)), type_) if op in _INTEGER else None


def _fold_float(op: str, type_: Scalar, operands: Sequence[Number]) -> Number | None:
    if op == "fma" and all(map(math.isfinite, operands)):
        a, b, c = map(Fraction, operands)
        return nearest(a * b + c, type_) if a * b + c else None  # an exact zero has a sign that fractions lose
    if op not in _FLOAT:
        return None
    with np.errstate(all="ignore"):
        result: Number = _FLOAT[op](*map(dtype_of(type_).type, operands)).item()
    return result
