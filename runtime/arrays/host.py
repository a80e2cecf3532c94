"""NumPy arrays as the runtime uses them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from krn.backends.errors import BackendError
from krn.compiler.boxes import Shape, slices
from krn.compiler.signature import Box
from krn.runtime.arrays.halves import bf16_bits, has_bf16, is_bf16, widened

Array: TypeAlias = NDArray[Any]


@cache
def raw_dtype(itemsize: int) -> np.dtype[Any]:
    """Elements as bits, in the type that NumPy copies fastest."""
    return np.dtype(f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}")


def as_raw(array: Array) -> Array:
    return array.view(raw_dtype(array.itemsize))


@cache
def has_padding(dtype: np.dtype[Any]) -> bool:
    fields = [dtype[name] for name in dtype.names or ()]
    return bool(fields) and (
        sum(field.itemsize for field in fields) < dtype.itemsize or any(has_padding(field.base) for field in fields)
    )


def converted(array: Array, dtype: np.dtype[Any]) -> Array:
    """As `numpy.asarray`, which leaves old memory in the padding of the structs that it makes."""
    if array.dtype == dtype or not (has_padding(dtype) or has_bf16(dtype) or has_bf16(array.dtype)):
        return np.asarray(array, dtype)
    copy_into(result := host_zeros(array.shape, dtype), array)
    return result


def copy_into(target: Array, source: Array) -> None:
    """As `target[...] = source`, also where either has bf16."""
    if is_bf16(target.dtype):
        target.view(np.uint16)[...] = bf16_bits(source)
    elif target.dtype.names and source.dtype.names and (has_bf16(target.dtype) or has_bf16(source.dtype)):
        for own, other in zip(target.dtype.names, source.dtype.names, strict=True):
            copy_into(target[own], source[other])
    else:
        target[...] = widened(source) if is_bf16(source.dtype) else source


def dense_strides(shape: Shape) -> Shape:
    """In elements."""
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def view_of(array: Array, piece: Box, box: Box) -> Array:
    """A piece of an array that holds `box`. It is a view even with no axes."""
    index: tuple[Any, ...] = (*slices(piece, box), ...)
    return np.asarray(array[index])


def _host_array(make: Callable[..., Array], shape: Shape, dtype: np.dtype[Any]) -> Array:
    try:
        return make(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise BackendError(f"out of memory: the host has no room for shape {shape} of {dtype}") from error


host_zeros, host_empty = partial(_host_array, np.zeros), partial(_host_array, np.empty)
