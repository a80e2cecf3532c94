"""Complex arithmetic as formulas of real operations, without branches.

Literals, typed constants and kernels all use these, each with its own `Reals`. Branch cuts, signed zeros and infinities
are NumPy's. Products are not fused, so `z * w` is `w * z`, and `z * conj(z)` is real.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from math import inf, log, nan
from typing import Any, NamedTuple

from krn.dsl import arithmetic
from krn.dsl.types import Format

_MAX_MULTIPLIED_EXPONENT = 100


class Reals(ABC):
    """Some way to compute with floats of one format, and with bools."""

    format: Format

    @abstractmethod
    def apply(self, op: str, *operands: Any) -> Any:
        """An operation of the IR."""

    @abstractmethod
    def number(self, value: float) -> Any: ...

    @abstractmethod
    def constant(self, value: Any) -> float | None:
        """The value, if it is known now."""

    def vanishes(self, value: Any) -> bool:
        """True only for a zero or a NaN."""
        return self.constant(value) == 0

    def complex(self, re: Any, im: Any) -> Pair:
        return Pair(Real(self, re), Real(self, im))


def _operator(op: str) -> Callable[[Real, Real | float], Real]:
    return lambda self, other: self(op, other)


@dataclass(frozen=True, eq=False)
class Real:
    """A float or a bool. `x("max", y)` applies an operation that Python has no operator for."""

    reals: Reals
    value: Any

    def __call__(self, op: str, *others: Real | float) -> Real:
        operands = (own.value if isinstance(own, Real) else self.reals.number(own) for own in others)
        return Real(self.reals, self.reals.apply(op, self.value, *operands))

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "div"))
    __lt__, __gt__, __and__, __or__ = map(_operator, ("lt", "gt", "and", "or"))

    def __neg__(self) -> Real:
        return self("neg")

    def __abs__(self) -> Real:
        return self("abs")

    @property
    def constant(self) -> float | None:
        return self.reals.constant(self.value)


class Pair(NamedTuple):
    re: Real
    im: Real


def _where(condition: Real, then: Real | float, otherwise: Real | float) -> Real:
    return condition("select", then, otherwise)


def multiply(z: Pair, w: Pair) -> Pair:
    return Pair(z.re * w.re - z.im * w.im, z.re * w.im + z.im * w.re)


def divide(z: Pair, w: Pair) -> Pair:
    """Smith's algorithm, with all terms scaled by a power of two so that no sum overflows or is denormal."""
    (a, b), (c, d) = z, w
    if d.constant == 0:
        ratio = d * Real(d.reals, d.reals.number(1.0))("copysign", c)
        return Pair((a + b * ratio) / c, (b - a * ratio) / c)
    form, is_steep = a.reals.format, abs(c) < abs(d)
    is_large = _larger_part(z)("max", _larger_part(w)) > 2.0 ** (form.bias // 2)
    scale = _where(is_large, 0.5, 2.0 ** (form.fraction_bits + 2))
    ratio = _where(is_steep, c, d) / _where(is_steep, d, c) * scale
    u, v = _where(is_steep, ratio, scale), _where(is_steep, scale, ratio)
    is_zero = _is_zero(w)
    divisor = _where(is_zero, 0.0, c * u + d * v)
    return Pair(_where(is_zero, a, a * u + b * v) / divisor, _where(is_zero, b, b * u - a * v) / divisor)


def _larger_part(z: Pair) -> Real:
    return abs(z.re)("max", abs(z.im))


def _is_zero(z: Pair) -> Real:
    return z.re("eq", 0.0) & z.im("eq", 0.0)


def _is_infinite(z: Pair) -> Real:
    return z.re("isinf") | z.im("isinf")


def _rescaled(z: Pair) -> tuple[Pair, Callable[[Callable[[int], float]], Real]]:
    """`z * 2 ** k` for an even `k`, such that the parts can be squared; and a way to get any function of `k`."""
    form, larger = z.re.reals.format, _larger_part(z)
    half = (form.bias + 1) // 2
    is_large, is_small = larger > 2.0 ** (half - 4), larger < 2.0 ** (4 - half)
    down, up = -half - 6, half + (form.fraction_bits + 4) // 2 * 2

    def of_exponent(function: Callable[[int], float]) -> Real:
        return _where(is_large, function(down), _where(is_small, function(up), function(0)))

    scale = of_exponent(lambda k: 2.0**k)
    return Pair(z.re * scale, z.im * scale), of_exponent


def sqrt(z: Pair) -> Pair:
    (x, y), ((a, b), of_exponent) = z, _rescaled(z)
    magnitude = _where(_is_infinite(z), inf, a("fma", a, b * b)("sqrt"))
    larger = ((abs(a) + magnitude) * 0.5)("sqrt") * of_exponent(lambda k: 2.0 ** (-k // 2))
    smaller = _where(_is_zero(z), 0.0, abs(y) / (larger + larger))
    re, im = _where(x < 0.0, smaller, larger), _where(x < 0.0, larger, smaller)
    return Pair(_where(y("isinf"), inf, re), _where(y("isinf"), y, im("copysign", y)))


def exp(z: Pair) -> Pair:
    x, y = z
    cos, sin = y("cos"), y("sin")
    if x.reals.vanishes(x.value):  # as in `exp(1.0j * phase)`
        return Pair(cos * (x + 1.0), _where(y("eq", 0.0), y, sin * (x + 1.0)))
    # Where e^x overflows, its product with a small sine may not.
    is_large = x > x.reals.format.bias * 0.69
    first = _where(is_large, x * 0.5, x)("exp")
    second, is_lost = _where(is_large, first, 1.0), x("isinf") & cos("isnan")
    re, im = first * cos * second, first * sin * second
    return Pair(_where(is_lost, first, re), _where(y("eq", 0.0), y, _where(is_lost & (x < 0.0), 0.0, im)))


def logarithm(z: Pair) -> Pair:
    """The rounding errors of `|z| ** 2` are added back, since near 1 they are all of the result."""
    (a, b), of_exponent = _rescaled(z)
    first, second = a * a, b * b
    square = first + second
    lost = first("min", second) - (square - first("max", second)) + (a("fma", a, -first) + b("fma", b, -second))
    re = (square("log") + _where(square > 0.0, lost / square, 0.0)) * 0.5 + of_exponent(lambda k: -k * log(2))
    return Pair(_where(_is_infinite(z), inf, re), z.im("atan2", z.re))


def whole_power(z: Pair, exponent: int) -> Pair:
    one = z.re.reals.complex(*map(z.re.reals.number, (1.0, 0.0)))
    return arithmetic.whole_power(z if exponent > 0 else divide(one, z), abs(exponent), multiply) if exponent else one


def power(z: Pair, w: Pair) -> Pair:
    if w.im.constant == 0 and (exponent := w.re.constant) is not None:
        if exponent == 0.5:
            return sqrt(z)
        if exponent.is_integer() and abs(exponent) < _MAX_MULTIPLIED_EXPONENT:
            return whole_power(z, int(exponent))
    of_zero, general = _where(w.re > 0.0, 0.0, nan), exp(multiply(w, logarithm(z)))
    is_one, is_zero = _is_zero(w), _is_zero(z)
    re, im = (_where(is_zero, of_zero, part) for part in general)
    return Pair(_where(is_one, 1.0, re), _where(is_one, 0.0, im))


OPERATIONS: dict[str, Callable[..., Pair | Real]] = {
    "add": lambda z, w: Pair(z.re + w.re, z.im + w.im),
    "sub": lambda z, w: Pair(z.re - w.re, z.im - w.im),
    "mul": multiply,
    "div": divide,
    "neg": lambda z: Pair(-z.re, -z.im),
    "conj": lambda z: Pair(z.re, -z.im),
    "sqrt": sqrt,
    "exp": exp,
    "log": logarithm,
    "pow": power,
    "re": lambda z: z.re,
    "im": lambda z: z.im,
    "abs": lambda z: z.re("hypot", z.im),
    "arg": lambda z: z.im("atan2", z.re),
    "eq": lambda z, w: z.re("eq", w.re) & z.im("eq", w.im),
    "ne": lambda z, w: z.re("ne", w.re) | z.im("ne", w.im),
    "isnan": lambda z: z.re("isnan") | z.im("isnan"),
    "isinf": _is_infinite,
}


def plain(result: Pair | Real) -> Any:
    """As `Reals` has it; a complex number is a tuple."""
    return (result.re.value, result.im.value) if isinstance(result, Pair) else result.value
