"""Building blocks: the bits of a float, exact sums and products, and polynomials."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from krn.backends.cpu.vecmath import coefficients
from krn.backends.cpu.vecmath.script import Operand, Term, fma, select
from krn.dsl.types import F32, F64, U32, U64, Scalar


@dataclass(frozen=True)
class Format:
    real: Scalar
    word: Scalar  # the unsigned type of the same width
    fraction_bits: int
    bias: int

    @property
    def exponent_mask(self) -> int:
        """Also the bits of infinity."""
        return (2 * self.bias + 1) << self.fraction_bits

    @property
    def fraction_mask(self) -> int:
        return (1 << self.fraction_bits) - 1

    @property
    def sign_mask(self) -> int:
        return 1 << (self.word.bits - 1)

    @property
    def min_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def shifter(self) -> float:
        """Adding this rounds a small number to an integer, and leaves that integer in the low bits of the sum."""
        return 1.5 * 2.0**self.fraction_bits


_FORMATS = {F32: Format(F32, U32, 23, 127), F64: Format(F64, U64, 52, 1023)}


def format_of(x: Term) -> Format:
    return _FORMATS[x.type]


def table(name: str, x: Term) -> tuple[float, ...]:
    """A polynomial's coefficients from the lowest power up, or a constant's parts from the largest down."""
    return coefficients.TABLES[x.type.name][name]


def bits(x: Term) -> Term:
    return x.bitcast(format_of(x).word)


def sign_bit(x: Term) -> Term:
    return bits(x) & format_of(x).sign_mask


def has_sign(x: Term) -> Term:
    """True also for -0.0."""
    return bits(x) >= format_of(x).sign_mask


def flip_sign(x: Term, sign: Term) -> Term:
    return (bits(x) ^ sign).bitcast(x.type)


def at_most(x: Term, limit: Operand) -> Term:
    """Unlike `min` this keeps a NaN in `x`, and is one instruction."""
    return select(x > limit, limit, x)


def at_least(x: Term, limit: Operand) -> Term:
    return select(x < limit, limit, x)


def ordered_sum(large: Operand, small: Term) -> tuple[Term, Term]:
    """The rounded sum and its exact error, where `large` is zero or no smaller in magnitude than `small`."""
    total = small + large
    return total, small - (total - large)


def exact_sum(a: Term, b: Term) -> tuple[Term, Term]:
    total = a + b
    part_of_b = total - a
    return total, (a - (total - part_of_b)) + (b - part_of_b)


def exact_product(a: Term, b: Term) -> tuple[Term, Term]:
    product = a * b
    return product, fma(a, b, -product)


def horner(x: Term, factors: Sequence[float]) -> Term:
    total = x.like(factors[-1])
    for factor in reversed(factors[:-1]):
        total = fma(total, x, factor)
    return total


def polynomial(name: str, x: Term) -> Term:
    factors = table(name, x)
    if len(factors) < 10:
        return horner(x, factors)
    # Two chains halve the latency. The first terms matter most, and stay in Horner's more accurate form.
    square = x * x
    rest = fma(horner(square, factors[3::2]), x, horner(square, factors[2::2]))
    return fma(fma(rest, x, factors[1]), x, factors[0])
