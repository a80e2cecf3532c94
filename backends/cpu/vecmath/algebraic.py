"""The reciprocal square root, the hypotenuse and the remainder."""

from __future__ import annotations

import math

from krn.backends.cpu.vecmath.floats import at_least, bits, format_of, horner
from krn.backends.cpu.vecmath.script import Term, fma, select
from krn.dsl.types import F32, F64

# 1 / sqrt(x) within 2^-14 for every x, denormals included, and exact for zeros, infinity and NaN: AVX-512's vrsqrt14.
RSQRT_ESTIMATE = "rsqrt_estimate"
# The series of ((1 - e)^(-1/2) - 1) / e, as far as it matters for such an estimate.
_RSQRT_SERIES = {F32: (1 / 2,), F64: (1 / 2, 3 / 8, 5 / 16, 35 / 128)}


def rsqrt(x: Term) -> Term:
    if not x.script.has_estimate:
        return 1.0 / x.apply("sqrt")
    estimate = x.apply(RSQRT_ESTIMATE)
    error = fma(-(x * estimate), estimate, 1.0)
    error = select(error < 1.0, error, 1.0)  # it is NaN for zero and infinity, whose estimates must stay
    return fma(estimate * horner(error, _RSQRT_SERIES[x.type]), error, estimate)


def hypot(x: Term, y: Term) -> Term:
    form, script = format_of(x), x.script
    square = fma(x, x, y * y)
    result = script.variable(square.apply("sqrt"))
    if script.fast_math:
        return result
    with script.rarely(~((square >= form.min_normal * 4) & (square < math.inf))):
        step = 2.0 ** (form.bias * 3 // 4)
        factor = select(square < 1.0, x.like(step), 1 / step)
        a, b = x * factor, y * factor
        infinite = abs(x).equals(math.inf) | abs(y).equals(math.inf)
        script.assign(result, select(infinite, math.inf, fma(a, a, b * b).apply("sqrt") / factor))
    return result


def mod(x: Term, y: Term) -> Term:
    """As `numpy.mod`: the exact remainder of the magnitudes, then one rounding to give it the sign of `y`."""
    script, size, divisor = x.script, abs(x), abs(y)
    quotient = size / divisor
    rest = script.variable(_remainder(size, divisor, quotient))
    with script.rarely(~(quotient < 2.0 ** format_of(x).fraction_bits) | divisor.equals(math.inf)):
        script.assign(rest, _long_remainder(size, divisor))
    opposed = ((x < 0.0) ^ (y < 0.0)) & (rest > 0.0)
    return select(opposed, divisor - rest, rest).apply("copysign", y)


def _remainder(size: Term, divisor: Term, quotient: Term) -> Term:
    """Exact while floats can count to the quotient. That was rounded, so it may be one too large."""
    rest = fma(-quotient.apply("trunc"), divisor, size)
    return select(rest < 0.0, rest + divisor, rest)


def _long_remainder(size: Term, divisor: Term) -> Term:
    """Long division, by the divisor times a power of two that keeps each quotient countable."""
    form, script = format_of(size), size.script
    normal = select(divisor < form.min_normal, divisor * 2.0**form.fraction_bits, divisor)
    small_exponent = (form.bias - form.fraction_bits + 2) << form.fraction_bits
    significand = ((bits(normal) & form.fraction_mask) | small_exponent).bitcast(size.type)
    rest = script.variable(size)
    with script.loop() as done:
        script.leave(done, when=(rest < divisor) | rest.is_nan())
        multiple = at_least(divisor, significand * (bits(rest) & form.exponent_mask).bitcast(size.type))
        script.assign(rest, _remainder(rest, multiple, rest / multiple))
    return rest
