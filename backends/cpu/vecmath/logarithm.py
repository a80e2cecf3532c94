"""Logarithms. Each writes x = 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2)."""

from __future__ import annotations

import math

from krn.backends.cpu.vecmath.floats import bits, format_of, polynomial, table
from krn.backends.cpu.vecmath.script import Term, fma, select
from krn.dsl.arithmetic import bitcast
from krn.dsl.types import F32


def decompose(x: Term) -> tuple[Term, Term]:
    """n and f. Where the logarithm is infinite or NaN, so is n, and f is still small."""
    form, script = format_of(x), x.script
    whole = 2.0**form.fraction_bits
    normal, offset = script.variable(x), script.variable(x.like(whole + form.bias))
    least = 1 << form.fraction_bits
    with script.rarely(bits(x) - least >= form.exponent_mask - least):
        script.assign(normal, x * whole)
        positive = select(x < 1.0, offset + form.fraction_bits, -x)
        script.assign(offset, select(x > 0.0, positive, select(x.equals(0.0), x.like(math.inf), math.nan)))

    root_half = int(bitcast(math.sqrt(0.5), form.real, form.word))
    moved = bits(normal) + ((form.bias << form.fraction_bits) - root_half)
    # The exponent becomes a float by standing in the low bits of one: AVX2 cannot convert 64-bit integers.
    exponent = (moved >> form.fraction_bits) | int(bitcast(whole, form.real, form.word))
    significand = (moved & form.fraction_mask) + root_half
    return exponent.bitcast(x.type) - offset, significand.bitcast(x.type) - 1.0


def _excess(f: Term) -> tuple[Term, Term]:
    """Two factors whose product is ln(1 + f) - f."""
    if f.type == F32:
        return f * f, polynomial("log", f)
    # In double precision, a division costs less than the dozen terms that it saves.
    s = f / (f + 2.0)
    square = s * s
    return s, fma(square, polynomial("log", square), -f)


def log(x: Term) -> Term:
    n, f = decompose(x)
    return fma(n, math.log(2), fma(*_excess(f), f))


def log2(x: Term) -> Term:
    n, f = decompose(x)
    high, low = table("log2_e", x)
    first, second = _excess(f)
    return n + fma(f, high, fma(first * second, high, f * low))


def log10(x: Term) -> Term:
    n, f = decompose(x)
    (high, low), (n_high, n_low) = table("log10_e", x), table("log10_2", x)
    first, second = _excess(f)
    small = fma(first * second, high, fma(f, low, n * n_low))
    return fma(n, n_high, fma(f, high, small))


def log1p(x: Term) -> Term:
    rounded = x + 1.0
    n, f = decompose(rounded)
    high, low = table("ln2", x)
    lost = (x - (rounded - 1.0)) / rounded
    small = fma(*_excess(f), fma(n, low, select(lost.is_nan(), 0.0, lost)))
    return fma(n, high, f + small).apply("copysign", x)
