"""The format of a binned sum (Demmel and Nguyen), whose value does not depend on the order of its terms.

The exponent range is cut into bins at fixed places. A term is split into a whole number of each bin's unit, and each
bin adds its numbers exactly. Only the few highest bins that any term reaches are kept.

A sum is some 64-bit words, all 0 at first. Bin `b` lies in word `b % bins`, as `(b // bins << TAG_SHIFT) + number`.
Two sums are merged word by word: equal tags add their numbers, and else the higher tag stays.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from krn.dsl.types import F32, F64, Scalar

TAG_SHIFT = 59
TAG_ROUNDING = 1 << TAG_SHIFT - 1  # a number may be negative
INFINITE = 31  # as the tag of word 0: a term was inf or NaN; of word 1: one was -inf or NaN
ADD_BINS = "add_bins"  # the merge of two words, as the operator of an `ir.Reduce`


@dataclass(frozen=True)
class Binning:
    type: Scalar
    width: int  # of a bin, in bits
    bins: int  # that are kept
    low_bits: int = 0  # if not 0, each number's bits below these lie in a second set of words, for more room

    @property
    def words(self) -> int:
        return self.bins * (2 if self.low_bits else 1)

    @property
    def mantissa_bits(self) -> int:
        return self.type.format.fraction_bits

    @property
    def bias(self) -> int:
        return self.type.format.bias

    @property
    def lowest_exponent(self) -> int:
        """Of bin 0's unit, which is the least denormal."""
        return 1 - self.bias - self.mantissa_bits


_BINNINGS = {
    (F32, "memory"): Binning(F32, 22, 3),
    (F64, "memory"): Binning(F64, 22, 4),
    (F32, "registers"): Binning(F32, 22, 3, 16),
    (F64, "registers"): Binning(F64, 36, 3, 26),
}


def binning_of(type_: Scalar, place: Literal["registers", "memory"]) -> Binning:
    """At least 44 bits below the largest f32 term count, and 66 below an f64.

    A sum in registers has room for 2^49 terms, and one in memory for 2^37.
    """
    return _BINNINGS[type_, place]
