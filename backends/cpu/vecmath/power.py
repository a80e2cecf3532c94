"""x^y as e^(y ln |x|). The exponential magnifies the logarithm's error, so that is kept in two floats."""

from __future__ import annotations

import math

from krn.backends.cpu.vecmath.exponential import LN2, exp2, nearest_integer, saturation, scale
from krn.backends.cpu.vecmath.floats import exact_product, format_of, has_sign, ordered_sum, polynomial, table
from krn.backends.cpu.vecmath.logarithm import decompose, log2
from krn.backends.cpu.vecmath.script import Term, fma, select
from krn.compiler import ir


def power(x: Term, y: Term) -> Term:
    if isinstance(y.expr, ir.Const) and y.expr.value in (2, 3, 4):
        product = x
        for _ in range(int(y.expr.value) - 1):
            product = product * x
        return product

    script = x.script
    result = script.variable(exp2(y * log2(abs(x))) if script.fast_math else _positive_power(abs(x), y))
    with script.rarely(has_sign(x) | result.is_nan()):
        script.assign(result, _special_cases(x, y, result))
    return result


def _positive_power(x: Term, y: Term) -> Term:
    log_high, log_low = _long_log(x)
    high, low = exact_product(y, log_high)
    limit = saturation(x) * LN2
    saturated = abs(high) > limit
    high = select(saturated, x.like(limit).apply("copysign", high), high)
    return _long_exp(high, select(saturated, 0.0, fma(y, log_low, low)))


def _long_log(x: Term) -> tuple[Term, Term]:
    """n ln 2 + 2 s + s^3 (2/3 + s^2 P(s^2)), where s = f / (2 + f)."""
    n, f = decompose(x)
    inverse = 1.0 / (f + 2.0)
    s = f * inverse
    s_low = fma(-s, f, fma(s, -2.0, f)) * inverse
    square, square_low = exact_product(s, s)
    cube, cube_low = exact_product(square, s)
    cube_low = fma(square_low, s, cube_low)

    third_high, third_low = table("two_thirds", x)
    series, series_low = ordered_sum(third_high, fma(square, polynomial("long_log", square), third_low))
    tail, low = exact_product(cube, series)
    low = fma(cube, series_low, fma(cube_low, series, low))
    low = fma(s_low * 2.0, fma(square, square + 1.0, 1.0), low)  # the series' derivative is 2 / (1 - s^2)

    ln2_high, ln2_low = table("ln2", x)
    head, first_error = ordered_sum(n * ln2_high, s * 2.0)
    high, second_error = ordered_sum(head, tail)
    return high, fma(n, ln2_low, low + (first_error + second_error))


def _long_exp(high: Term, low: Term) -> Term:
    """Close enough before its last rounding that a power which is a float comes out exactly."""
    n, exponent = nearest_integer(high, 1 / LN2, 2 * format_of(high).bias)
    ln2_high, ln2_low = table("ln2", high)
    r_high, r_low = fma(n, -ln2_high, high), fma(n, -ln2_low, low)
    r = r_high + r_low
    head, error = ordered_sum(1.0, r_high)
    return scale(head + fma(r * r, polynomial("expm1", r), error + r_low), exponent)


def _special_cases(x: Term, y: Term, magnitude: Term) -> Term:
    """C's rules for negative bases, and for the powers that are 1 whatever the other operand is."""
    whole = y.apply("trunc").equals(y)
    half = y * 0.5
    odd = whole & ~half.apply("trunc").equals(half)
    result = select(odd, magnitude.apply("copysign", x), magnitude)
    result = select((x < 0.0) & (x > -math.inf) & ~whole, math.nan, result)
    is_one = y.equals(0.0) | x.equals(1.0) | (x.equals(-1.0) & abs(y).equals(math.inf))
    return select(is_one, 1.0, result)
