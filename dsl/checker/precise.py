"""The irrational built-ins, to so many digits that rounding the result to f64 is rounding it once."""

from __future__ import annotations

from collections.abc import Callable
from decimal import Context, Decimal, DecimalException, localcontext
from fractions import Fraction
from functools import cache
from math import comb

_DIGITS = 90
_KEPT = Context(prec=_DIGITS - 25)  # Dropping the noise makes sqrt(2.25) and log2(8.0) exact.
_TINY = Decimal("1e-20")  # Below this, a series takes the place of a difference that would cancel.


def _series(first: Decimal, ratio: Callable[[int], Decimal]) -> Decimal:
    """The sum of terms that each are `ratio(k)` times the one before."""
    total, term, k = Decimal(0), first, 0
    while total + term != total:
        total, k = total + term, k + 1
        term *= ratio(k)
    return total


@cache
def _pi(digits: int) -> Decimal:
    with localcontext(Context(prec=digits + 5)):
        return 4 * _atan(Decimal(1))


def _atan(x: Decimal) -> Decimal:
    for _ in range(3):
        x /= 1 + (1 + x * x).sqrt()
    return 8 * _series(x, lambda k: -x * x * (2 * k - 1) / (2 * k + 1))


def _atan2(y: Decimal, x: Decimal) -> Decimal:
    half_turn = _pi(_DIGITS).copy_sign(y)
    return half_turn / 2 if x == 0 else _atan(y / x) + (half_turn if x < 0 else 0)


def _sin(x: Decimal, quarter_turns: int = 0) -> Decimal:
    digits = _DIGITS * (1 + max(0, x.adjusted() + _DIGITS - 1) // _DIGITS)
    with localcontext(Context(prec=digits)):
        turns = round(2 * x / _pi(digits))
        rest = x - turns * _pi(digits) / 2
    if turns and abs(turns) < 10**12 and abs(rest) < Decimal("1e-50"):
        rest = Decimal(0)  # a multiple of `pi`, as far as its digits go
    turns += quarter_turns
    odd = turns % 2
    value = _series(Decimal(1) if odd else +rest, lambda k: -rest * rest / ((2 * k - odd) * (2 * k + 1 - odd)))
    return -value if turns % 4 > 1 else value


def _expm1(x: Decimal) -> Decimal:
    return _series(x, lambda k: x / (k + 1)) if abs(x) < _TINY else x.exp() - 1


def _erf(x: Decimal) -> Decimal:
    if abs(x) > 12:
        return Decimal(1).copy_sign(x)
    return 2 * (-x * x).exp() * _series(x, lambda k: 2 * x * x / (2 * k + 1)) / _pi(_DIGITS).sqrt()


def _erfc(x: Decimal) -> Decimal:
    if x < 3:
        return 1 - _erf(x)
    fraction = x  # Laplace's continued one
    for k in range(1000, 0, -1):
        fraction = x + k / (2 * fraction)
    return (-x * x).exp() / (fraction * _pi(_DIGITS).sqrt())


@cache
def _bernoulli(n: int) -> Fraction:
    return -sum((comb(n + 1, k) * _bernoulli(k) for k in range(n)), Fraction(0)) / (n + 1) if n else Fraction(1)


def _lgamma(x: Decimal) -> Decimal:
    """Stirling's series, from far enough up for 20 terms. Below zero, by Euler's reflection."""
    if x in (1, 2):
        return Decimal(0)
    if x <= 0:
        return (_pi(_DIGITS) / abs(x * _sin(_pi(_DIGITS) * (x - round(x))))).ln() - _lgamma(-x)
    product = Decimal(1)
    while x < 200:
        product, x = product * x, x + 1
    factors = (_bernoulli(2 * k) / (2 * k * (2 * k - 1)) for k in range(1, 21))
    series = sum(own.numerator * (1 / x) ** (2 * k + 1) / own.denominator for k, own in enumerate(factors))
    return (x - Decimal("0.5")) * x.ln() - x + (2 * _pi(_DIGITS)).ln() / 2 + series - product.ln()


_FUNCTIONS: dict[str, Callable[..., Decimal]] = {
    "pi": lambda: _pi(_DIGITS),
    "sqrt": lambda x: x.sqrt(),
    "rsqrt": lambda x: 1 / x.sqrt(),
    "exp": lambda x: x.exp(),
    "exp2": lambda x: 2**x,
    "expm1": _expm1,
    "log": lambda x: x.ln(),
    "log2": lambda x: x.ln() / Decimal(2).ln(),
    "log10": lambda x: x.log10(),
    "log1p": lambda x: _series(x, lambda k: -x * k / (k + 1)) if abs(x) < _TINY else (1 + x).ln(),
    "pow": lambda x, y: x**y,
    "sin": _sin,
    "cos": lambda x: _sin(x, 1),
    "tan": lambda x: _sin(x) / _sin(x, 1),
    "asin": lambda x: _atan2(x, (1 - x * x).sqrt()),
    "acos": lambda x: _atan2((1 - x * x).sqrt(), x),
    "atan": _atan,
    "atan2": _atan2,
    "sinh": lambda x: (_expm1(x) - _expm1(-x)) / 2,
    "cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "tanh": lambda x: _expm1(2 * x) / (_expm1(2 * x) + 2),
    "erf": _erf,
    "erfc": _erfc,
    "lgamma": _lgamma,
    "cbrt": lambda x: (abs(x).ln() / 3).exp().copy_sign(x),
    "hypot": lambda x, y: (x * x + y * y).sqrt(),
}
NAMES = frozenset(_FUNCTIONS)


def evaluate(name: str, *operands: Fraction) -> Fraction | None:
    """None where the result is no finite number, or far outside the range of f64."""
    with localcontext(Context(prec=_DIGITS, Emax=5000, Emin=-5000)):
        # A typed operand may have hundreds of digits, and `sin` needs them all.
        wide = Context(prec=4 * _DIGITS)
        try:
            result = _FUNCTIONS[name](*[wide.divide(x.numerator, x.denominator) for x in operands])
        except DecimalException:
            return None
    return Fraction(_KEPT.plus(result)) if result.is_finite() else None
