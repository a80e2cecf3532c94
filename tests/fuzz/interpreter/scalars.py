"""The language's table of arithmetic on Python numbers. It shares nothing with krn's own constant folding."""

import math
import operator
from ctypes import c_float
from fractions import Fraction

import numpy as np

from krn.dsl.layout import dtype_of
from krn.dsl.types import BF16, F16, F32, Complex, stored_as

COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
# The binary digits, the exponent of the least denormal, and the greatest number.
_HALVES = {F16: (11, -24, 65504), BF16: (8, -133, 255 * 2**120)}
_COMMON = {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")}
_INTEGER = _COMMON | {
    "div": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "round_up": lambda a, b: -(-a // b) * b if b else 0,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "sign": lambda a: (a > 0) - (a < 0),
    "min": min,
    "max": max,
}
_FLOAT = _COMMON | {
    "div": np.divide,
    "min": lambda a, b: min(a, b, key=lambda x: (math.isnan(x), x, math.copysign(1, x))),
    "max": lambda a, b: max(a, b, key=lambda x: (not math.isnan(x), x, math.copysign(1, x))),
    "round": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": math.erf,
    "erfc": math.erfc,
    "lgamma": lambda x: math.inf if x > 2.5e305 or (x <= 0 and x % 1 == 0) else math.lgamma(x),
}


def wrap(value, type_):
    if type_.kind == "bool":
        return bool(value & 1)
    value &= (1 << type_.bits) - 1
    return value - (1 << type_.bits) if type_.kind == "signed" and value >> type_.bits - 1 else value


def rounded(value, type_):
    """For + - * / and sqrt, rounding to f64 and then to f32 is the same as rounding once."""
    if type_ in _HALVES:
        return _to_half(value, *_HALVES[type_])
    return c_float(value).value if type_ == F32 else float(value)


def wide(type_):
    """In which an operation is done."""
    return F32 if type_ in _HALVES else type_


def _to_half(value, digits, least_exponent, greatest):
    if not math.isfinite(value):
        return float(value)
    unit = Fraction(2) ** max(math.frexp(value)[1] - digits, least_exponent)
    size = round(abs(Fraction(value)) / unit) * unit
    return math.copysign(math.inf if size > greatest else size, value)


def _nearest(exact, type_):
    if abs(exact) >= 2**1024 - 2**970:
        return math.inf if exact > 0 else -math.inf
    double = float(exact)
    if type_.bits < 64 and double != exact and not np.float64(double).view(np.uint64) & 1:
        double = math.nextafter(double, math.inf if exact > double else -math.inf)  # odd, so not a false tie
    return rounded(double, type_)


def cast(value, target):
    if isinstance(target, Complex):
        return complex(cast(value.real, target.part), cast(value.imag, target.part))
    target = stored_as(target)
    if target.kind == "bool":
        return value != 0
    if target.is_float:
        return rounded(value, target) if isinstance(value, float) else _nearest(int(value), target)
    if isinstance(value, float):
        return 0 if math.isnan(value) else int(min(max(value, target.lowest), target.highest))
    return wrap(value, target)


def bitcast(value, source, target):
    return np.array(value, dtype_of(source)).view(dtype_of(target)).item()


def stop_gradient(value):
    return value


def identity(op, type_):
    return cast({"add": 0, "mul": 1, "or": 0, "and": 1, "min": math.inf, "max": -math.inf}[op], type_)


def whole_power(base, type_, exponent):
    if type_ in _HALVES:
        return rounded(whole_power(base, F32, exponent), type_)
    if exponent <= 0:
        return whole_power(apply("div", type_, 1.0, base), type_, -exponent) if exponent else cast(1, type_)
    if exponent == 1:
        return base
    if exponent % 2:
        return apply("mul", type_, whole_power(base, type_, exponent - 1), base)
    return apply("mul", type_, *[whole_power(base, type_, exponent // 2)] * 2)


def apply(op, type_, *operands):
    """`type_` is that of the operands, or of a shift's left one."""
    if op in COMPARISONS:
        return COMPARISONS[op](*operands)
    if isinstance(type_, Complex):
        return _complex(op, type_, *map(complex, operands))
    if type_ in _HALVES:
        result = apply(op, F32, *operands)
        return result if isinstance(result, bool) else rounded(result, type_)
    if op == "clamp":
        return apply("min", type_, apply("max", type_, *operands[:2]), operands[2])
    if type_.kind == "float":
        return _float(op, type_, operands)
    if op in _INTEGER:
        return wrap(_INTEGER[op](*map(int, operands)), type_)
    first, last = operands[0], operands[-1]
    match op:
        case "shl":
            return wrap(first << last, type_) if 0 <= last < type_.bits else 0
        case "shr":
            return first >> last if 0 <= last < type_.bits else -(first < 0)
        case "mulhi":
            return first * last >> type_.bits
    digits = format(first % (1 << type_.bits), f"0{type_.bits}b")
    return {"popcount": digits.count("1"), "clz": (digits + "1").index("1")}[op]


def _complex(op, type_, z, w=None):
    if op == "mul":
        ac, bd, ad, bc = (
            rounded(x, type_.part) for x in (z.real * w.real, z.imag * w.imag, z.real * w.imag, z.imag * w.real)
        )
        return cast(complex(ac - bd, ad + bc), type_)
    name = {"re": "real", "im": "imag", "arg": "angle", "sub": "subtract", "div": "divide", "neg": "negative"}.get(
        op, op
    )
    with np.errstate(all="ignore"):
        result = getattr(np, name)(*(np.complex128(own) for own in (z, w) if own is not None)).item()
    return result if isinstance(result, bool) else cast(result, type_ if isinstance(result, complex) else type_.part)


def _float(op, type_, operands):
    if op in _COMMON:
        return rounded(_COMMON[op](*operands), type_)
    if op in ("isnan", "isinf"):
        return getattr(math, op)(*operands)
    if op == "mix":
        a, b, t = operands
        return _fma(t, b, _fma(-t, a, a, type_), type_)
    if op == "fma":
        return _fma(*operands, type_)
    with np.errstate(all="ignore"):
        return rounded((_FLOAT.get(op) or getattr(np, op))(*operands), type_)


def _fma(a, b, c, type_):
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    return _nearest(exact, type_) if exact else a * b + c
