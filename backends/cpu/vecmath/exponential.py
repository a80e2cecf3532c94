"""The exponential and its relatives. Each writes x = n ln 2 + r, takes a polynomial in r, and scales by 2^n."""

from __future__ import annotations

import math

from krn.backends.cpu.vecmath.floats import at_least, at_most, bits, format_of, horner, polynomial, table
from krn.backends.cpu.vecmath.script import Operand, Term, fma, select

LN2 = math.log(2)


def nearest_integer(x: Term, factor: Operand, offset: int) -> tuple[Term, Term]:
    """The integer n nearest to `x * factor`, as a float, and a word whose low bits are `n + offset`."""
    shifter = format_of(x).shifter + offset
    shifted = fma(x, factor, shifter)
    return shifted - shifter, bits(shifted)


def scale(x: Term, exponent: Term) -> Term:
    """x 2^n, from a word with `n + 2 * bias` in its low bits. Two factors reach both the denormals and infinity."""
    form = format_of(x)
    first = (exponent << (form.fraction_bits - 1)) & form.exponent_mask
    second = (exponent << form.fraction_bits) - first
    return x * first.bitcast(x.type) * second.bitcast(x.type)


def saturation(x: Term) -> int:
    """Beyond ± this power of two, every result is zero or infinite."""
    form = format_of(x)
    return form.bias + form.fraction_bits + 2


def _clamp(x: Term, limit: float) -> Term:
    return at_least(at_most(x, limit), -limit)


def power_of_two(model: Term, biased_exponent: Term) -> Term:
    return (biased_exponent << format_of(model).fraction_bits).bitcast(model.type)


def reduced(x: Term, offset: int) -> tuple[Term, Term, Term]:
    """r, and n as `nearest_integer` gives it."""
    n, exponent = nearest_integer(x, 1 / LN2, offset)
    high, low = table("ln2", x)
    return fma(n, -low, fma(n, -high, x)), n, exponent


def exp(x: Term) -> Term:
    r, _, exponent = reduced(_clamp(x, saturation(x) * LN2), 2 * format_of(x).bias)
    return scale(fma(fma(polynomial("exp", r), r, 1.0), r, 1.0), exponent)


def exp2(x: Term) -> Term:
    x = _clamp(x, saturation(x))
    n, exponent = nearest_integer(x, 1.0, 2 * format_of(x).bias)
    r = x - n
    return scale(fma(polynomial("exp2", r), r, 1.0), exponent)


def _reduced_expm1(r: Term) -> Term:
    return fma(polynomial("expm1", r), r * r, r)


def expm1(x: Term) -> Term:
    form = format_of(x)
    bounded = at_least(at_most(x, (form.bias + 1.25) * LN2), -(form.fraction_bits + 3) * LN2)
    r, _, exponent = reduced(bounded, form.bias - 1)
    half = power_of_two(x, exponent)  # 2^n itself may be infinite
    result = fma(half, _reduced_expm1(r), half - 0.5) * 2.0
    return select(abs(x) < 2.0 ** -(form.fraction_bits + 2), x, result)


def _hyperbolic(x: Term, sign: float) -> Term:
    """(e^|x| + sign e^-|x|) / 2, from cosh r and sinh r, so that nothing cancels near zero."""
    form = format_of(x)
    r, n, exponent = reduced(at_most(abs(x), saturation(x) * LN2), 2 * form.bias - 1)
    square, factors = r * r, table("expm1", x)
    cosh_less_one = horner(square, factors[0::2]) * square
    sinh_r = fma(horner(square, factors[1::2]), square * r, r)
    _, mirrored = nearest_integer(at_most(n, form.fraction_bits), -2.0, form.bias)
    ratio = power_of_two(x, mirrored)  # 2^-2n, or too small to matter
    even, odd = fma(ratio, sign, 1.0), fma(ratio, -sign, 1.0)
    return scale(even + fma(odd, sinh_r, even * cosh_less_one), exponent)


def sinh(x: Term) -> Term:
    return _hyperbolic(x, -1.0).apply("copysign", x)


def cosh(x: Term) -> Term:
    return _hyperbolic(x, 1.0)


def tanh(x: Term) -> Term:
    form = format_of(x)
    r, _, exponent = reduced(at_most(abs(x) * 2.0, (form.fraction_bits + 4) * LN2), form.bias)
    power = power_of_two(x, exponent)
    grown = fma(power, _reduced_expm1(r), power - 1.0)
    return (grown / (grown + 2.0)).apply("copysign", x)


def erf(x: Term) -> Term:
    """1 - 2^(|x| P(|x|)): one formula for the whole range, which never passes 1 and keeps its digits near 0."""
    (limit,) = table("erf_limit", x)
    size = at_most(abs(x), limit)
    slope = polynomial("erf", size)
    n, exponent = nearest_integer(size, slope, format_of(x).bias)
    r = fma(size, slope, -n)
    power = power_of_two(x, exponent)
    return fma(-(power * r), polynomial("exp2", r), 1.0 - power).apply("copysign", x)
