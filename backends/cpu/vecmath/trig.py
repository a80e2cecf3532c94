"""Sine, cosine and tangent. Each writes |x| = n pi/2 + r, with r between -pi/4 and pi/4."""

from __future__ import annotations

import math

from krn.backends.cpu.vecmath import coefficients
from krn.backends.cpu.vecmath.exponential import nearest_integer
from krn.backends.cpu.vecmath.floats import (
    bits,
    exact_product,
    exact_sum,
    flip_sign,
    format_of,
    polynomial,
    sign_bit,
    table,
)
from krn.backends.cpu.vecmath.script import Term, fma, select
from krn.compiler import ir
from krn.dsl.types import F32, F64, I64, U64

# Below these, three floats hold enough of pi/2.
_HUGE = {F32: 2.0**17, F64: 2.0**45}
# How many 32-bit digits of 2/pi cover the argument's bits, the most that can cancel, and the result's bits.
_DIGITS_NEEDED = {F32: 4, F64: 7}
_DIGITS = ir.Memory(
    "two_over_pi",
    ir.Space.TABLE,
    F64,
    extents=(ir.Const(len(coefficients.TWO_OVER_PI), I64),),
    strides=(ir.Const(1, I64),),
    writable=False,
    values=tuple(map(float, coefficients.TWO_OVER_PI)),
)


def _reduce(x: Term) -> tuple[Term, Term]:
    """r, and a word whose low two bits are those of n."""
    script, size = x.script, abs(x)
    n, word = nearest_integer(size, 2 / math.pi, 0)
    r = size
    for part in table("half_pi", x):
        r = fma(n, -part, r)
    r, quadrant = script.variable(r), script.variable(word)
    with script.rarely(size > _HUGE[x.type]):
        long_r, long_quadrant = _reduce_huge(size)
        script.assign(r, long_r.cast(x.type))
        script.assign(quadrant, long_quadrant.cast(quadrant.type))
    return r, quadrant


def _reduce_huge(size: Term) -> tuple[Term, Term]:
    """Payne and Hanek's method: multiply by just those digits of 2/pi that matter modulo 4."""
    form, script = format_of(size), size.script
    last_bit = (bits(size) >> form.fraction_bits).cast(I64) - (form.bias + form.fraction_bits)
    skipped = (last_bit - 2).apply("max", 0) >> 5
    wide = size.cast(F64)
    weight = ((format_of(wide).bias - (skipped << 5)).cast(U64) << format_of(wide).fraction_bits).bitcast(F64)
    scaled = script.variable(wide * weight)
    turns, high, low = (script.variable(wide.like(0.0)) for _ in range(3))
    with script.repeat(_DIGITS_NEEDED[size.type]) as position:
        script.assign(scaled, scaled * 2.0**-32)
        total, error = high, low
        for term in exact_product(scaled, script.load(_DIGITS, skipped + position)):
            total, lost = exact_sum(total, fma((term * 0.25).apply("round"), -4.0, term))
            error = error + lost
        whole = total.apply("round")
        total, error = exact_sum(total - whole, error)
        script.assign(turns, turns + whole)
        script.assign(high, total)
        script.assign(low, error)
    first, second, _ = table("half_pi", wide)
    return fma(high, first, fma(high, second, low * first)), bits(turns + format_of(wide).shifter)


def sine_and_cosine(r: Term) -> tuple[Term, Term]:
    square = r * r
    return fma(polynomial("sin", square), square * r, r), fma(polynomial("cos", square), square, 1.0)


def _sine_in_quadrant(r: Term, quadrant: Term) -> Term:
    value = select((quadrant & 1).equals(0), *sine_and_cosine(r))
    return flip_sign(value, (quadrant << (quadrant.type.bits - 2)) & format_of(r).sign_mask)


def sin(x: Term) -> Term:
    return flip_sign(_sine_in_quadrant(*_reduce(x)), sign_bit(x))


def cos(x: Term) -> Term:
    r, quadrant = _reduce(x)
    return _sine_in_quadrant(r, quadrant + 1)


def tan(x: Term) -> Term:
    r, quadrant = _reduce(x)
    sine, cosine = sine_and_cosine(r)
    even = (quadrant & 1).equals(0)
    return flip_sign(select(even, sine, -cosine) / select(even, cosine, sine), sign_bit(x))
