"""Arrays of bf16 on the host, by their bits.

Their dtype is that of ml_dtypes, or two plain bytes: `numpy.load` gives those, and krn uses them without that package.
NumPy can compute with neither by itself, and ml_dtypes rounds an f64 twice.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from krn.dsl.types import BF16

_SURPLUS_BITS = 11  # of a 64-bit integer over an f64


def is_bf16(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "V" and dtype.itemsize == 2 and dtype.names is None and dtype.subdtype is None


def has_bf16(dtype: np.dtype[Any]) -> bool:
    return is_bf16(dtype.base) or any(has_bf16(dtype.base[name]) for name in dtype.base.names or ())


def is_half(dtype: np.dtype[Any]) -> bool:
    return kind_of(dtype) == "f" and dtype.itemsize == 2


def kind_of(dtype: np.dtype[Any]) -> str:
    """As NumPy's `kind`, but bf16 is a float."""
    return "f" if is_bf16(dtype) else dtype.kind


def computed_in(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float32) if is_half(dtype) else dtype


def widened(array: NDArray[Any] | np.generic) -> NDArray[Any]:
    """Halves as f32s, and all else as it is."""
    array = np.asarray(array)
    if is_bf16(array.dtype):
        return np.asarray(array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.asarray(array, computed_in(array.dtype))


def bf16_bits(array: NDArray[Any]) -> NDArray[np.uint16]:
    """Of any real numbers, each rounded once."""
    if is_bf16(array.dtype):
        return array.view(np.uint16)
    values = _rounded_to_odd(array.reshape(-1))
    bits = values.view(np.uint32)
    rounded = np.where(np.isnan(values), BF16.format.quiet_nan, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return rounded.astype(np.uint16).reshape(array.shape)


def _rounded_to_odd(values: NDArray[Any]) -> NDArray[np.float32]:
    """Toward zero, with the last bit set if any were lost, so that a second rounding still sees them."""
    if np.can_cast(values.dtype, np.float32):
        return values.astype(np.float32)
    if values.dtype.kind != "f":
        size = np.abs(values).astype(np.uint64)
        lost = size & (1 << _SURPLUS_BITS) - 1
        shortened = size - lost | (lost != 0).astype(np.uint64) << _SURPLUS_BITS
        values = np.copysign(np.where(size >> 64 - _SURPLUS_BITS, shortened, size).astype(np.float64), values)
    with np.errstate(all="ignore"):
        nearest = values.astype(np.float32)
    bits: NDArray[np.uint32] = nearest.view(np.uint32) - (abs(nearest) > abs(values)) | (nearest != values)
    return bits.view(np.float32)
