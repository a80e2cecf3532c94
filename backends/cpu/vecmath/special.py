"""The cube root, the complementary error function and the logarithm of the gamma function."""

from __future__ import annotations

import math

from krn.backends.cpu.vecmath.exponential import nearest_integer, power_of_two, reduced, scale
from krn.backends.cpu.vecmath.floats import at_most, exact_product, format_of, polynomial, table
from krn.backends.cpu.vecmath.logarithm import decompose, log
from krn.backends.cpu.vecmath.script import Term, fma, select
from krn.backends.cpu.vecmath.trig import sine_and_cosine

_STIRLING_FROM = 3.5


def cbrt(x: Term) -> Term:
    """With |x| = 2^(3q + r) (1 + f): half the digits from a polynomial, and the rest by one step of Newton's method."""
    n, f = decompose(abs(x))
    q, exponent = nearest_integer(n, 1 / 3, format_of(x).bias)
    r = fma(q, -3.0, n)

    def by_remainder(factor: float) -> Term:
        return select(r > 0.0, x.like(factor), select(r < 0.0, x.like(1 / factor), 1.0))

    guess = polynomial("cbrt", f) * by_remainder(2 ** (1 / 3))
    square, lost = exact_product(guess, guess)
    excess = fma(lost, guess, fma(square, guess, -((f + 1.0) * by_remainder(2.0))))
    root = (guess - excess / (square * 3.0)) * power_of_two(x, exponent)
    return select(abs(n) < math.inf, root.apply("copysign", x), x)


def erfc(x: Term) -> Term:
    """e^(-a^2) P((a - k) / (a + k)) / (a + k) for a = |x|, after Shepherd and Laframboise."""
    form, (limit, k) = format_of(x), table("erfc_limit_and_pivot", x)
    size = at_most(abs(x), limit)
    inverse = 1.0 / (size + k)
    scaled = polynomial("erfc", (size - k) * inverse) * inverse
    square, lost = exact_product(size, size)
    r, _, exponent = reduced(-square, 2 * form.bias)
    r = r - lost
    tail = scale(fma(fma(polynomial("exp", r), r, 1.0) * r, scaled, scaled), exponent)
    return select(size < 2.0 ** -(form.fraction_bits + 2), 1.0, select(x < 0.0, 2.0 - tail, tail))


def lgamma(x: Term) -> Term:
    """Below zero by Euler's reflection, which cancels near the function's zeros there."""
    script, size = x.script, abs(x)
    result = script.variable(_positive_lgamma(size))
    with script.rarely(x < -(2.0 ** -(format_of(x).fraction_bits + 2))):
        turns = abs(size - size.apply("round"))
        is_near = turns < 0.25
        sine = select(is_near, *sine_and_cosine(select(is_near, turns, 0.5 - turns) * math.pi))
        script.assign(result, select(turns > 0.0, -log(size * sine * (1 / math.pi)) - result, math.inf))
    return result


def _positive_lgamma(x: Term) -> Term:
    """Stirling's series, or else w P(w) = lgamma(2 + w) for w = x - round(x), and the recurrence. They share a log."""
    whole, is_small = x.apply("round"), x < _STIRLING_FROM
    w, is_above = x - whole, whole > 1.0
    factors = select(is_above, select(whole > 2.0, x - 1.0, 1.0), select(whole > 0.0, x, fma(x, x, x)))
    logarithm = log(select(is_small, factors, x))
    small = fma(w, polynomial("lgamma", w), select(is_above, logarithm, -logarithm))
    inverse = 1.0 / x
    series = fma(polynomial("stirling", inverse * inverse), inverse, (math.log(2 * math.pi) - 1) / 2)
    return select(is_small, small, fma(x - 0.5, logarithm - 1.0, series))
