"""What the ranks' private copies of a `reduce` buffer hold, and how the host combines them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from krn.compiler.binning import INFINITE, TAG_ROUNDING, TAG_SHIFT, Binning
from krn.compiler.signature import AccessorParameter
from krn.dsl import arithmetic
from krn.dsl.layout import dtype_of, size_of
from krn.runtime.binding.values import pack
from krn.runtime.memory.plane import Array

_OPERATORS: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add, "mul": np.multiply, "min": arithmetic.least, "max": arithmetic.greatest,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip


@dataclass(frozen=True)
class Partials:
    dtype: np.dtype[Any]  # of a copy's elements
    merge: Callable[[Array, Sequence[Array]], None]  # folds some copies, in order, into one of their shape
    commit: Callable[[Array, Array], None] | None = None  # adds the merged copies to the buffer, if they differ from it


def identity_of(accessor: AccessorParameter) -> bytes:
    """One element of a fresh copy."""
    return bytes(size_of(accessor.binning.element)) if accessor.binning else pack(accessor.identity, accessor.element)


def partials_of(accessor: AccessorParameter, with_function: Callable[[Array, Sequence[Array]], None]) -> Partials:
    if form := accessor.binning:
        return Partials(dtype_of(form.element), _merge_bins, partial(_commit_bins, form))
    merge = with_function if accessor.reduce_op == "function" else partial(_merge, str(accessor.reduce_op))
    return Partials(dtype_of(accessor.element), merge)


def _merge(op: str, total: Array, parts: Sequence[Array]) -> None:
    with np.errstate(all="ignore"):
        for part in parts:
            total[...] = _OPERATORS[op](total, part)


def _tags(words: Array) -> Array:
    return (words + TAG_ROUNDING) >> TAG_SHIFT  # type: ignore[no-any-return]


def _merge_bins(total: Array, parts: Sequence[Array]) -> None:
    words = np.array([total["words"], *(part["words"] for part in parts)])
    tags = _tags(words)
    highest = tags.max(axis=0)
    numbers = (words - (tags << TAG_SHIFT)).sum(axis=0, where=tags == highest)
    total["words"] = (highest << TAG_SHIFT) + numbers


def _commit_bins(form: Binning, sums: Array, buffer: Array) -> None:
    """To the bit as `compiler.reductions.bins.value_of`."""
    words = sums["words"].reshape(-1, form.words // form.bins, form.bins)
    tags = _tags(words[:, 0]).astype(np.int64)
    top = (tags * form.bins + np.arange(form.bins)).max(axis=1)
    kept = top[:, None] + np.arange(1 - form.bins, 1)
    rows, positions = np.arange(len(words))[:, None], kept % form.bins
    numbers = words.view(np.int64)[rows, :, positions] << 64 - TAG_SHIFT >> 64 - TAG_SHIFT
    numbers[tags[rows, positions] != kept // form.bins] = 0
    real, above = buffer.dtype.type, form.width - form.low_bits
    value, carry = np.zeros(len(words), real), np.zeros(len(words), np.int64)
    with np.errstate(all="ignore"):
        for high, *lows in numbers.transpose(1, 2, 0):
            low = sum(lows, carry)
            high = high + (low >> form.low_bits)
            carry = (high + (1 << above - 1)) >> above
            digit = ((high - (carry << above)) << form.low_bits) + (low & (1 << form.low_bits) - 1)
            value = digit.astype(real) + value * real(2.0**-form.width)
        value = np.ldexp(carry.astype(real) * real(2.0**form.width) + value, top * form.width + form.lowest_exponent)
        has_high, has_low = (tags[:, :2] == INFINITE).T
        value[has_high], value[has_low], value[has_high & has_low] = np.inf, -np.inf, np.nan
        value = value.reshape(buffer.shape)
        np.add(buffer, value, out=buffer, where=value != 0)
