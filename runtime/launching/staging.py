"""Gives a kernel an array that is not a buffer: in place where the device can reach it, and else as a copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from krn.backends.device import Allocation, Device
from krn.compiler.boxes import Shape, whole
from krn.compiler.signature import AccessorParameter, Addressing
from krn.dsl.layout import buffer_alignment, dtype_of
from krn.runtime.arrays.host import Array, as_raw, converted, copy_into, dense_strides, host_zeros
from krn.runtime.containers.operands import DeviceArray
from krn.runtime.devices import host
from krn.runtime.memory.plane import Plane


class Strides(NamedTuple):
    addressing: Addressing
    elements: Shape = ()  # for each axis, unless it is dense


@dataclass(frozen=True)
class Staged:
    allocation: Allocation
    strides: Strides = Strides("dense")  # noqa: RUF009
    in_place: bool = False
    write_back: Callable[[], object] = lambda: None


@lru_cache(maxsize=1024)
def strides_of(shape: Shape, in_bytes: Shape, itemsize: int, whole_axes: int) -> Strides | None:
    """Of an array that is not dense, if a kernel can follow them."""
    if any(stride < 0 or stride % itemsize for stride in in_bytes):
        return None
    strides, packed = tuple(stride // itemsize for stride in in_bytes), -1 - whole_axes
    if strides[packed:] == dense_strides(shape)[packed:]:
        return Strides("part", strides)
    return Strides("columns" if strides[0] == 1 else "strided", strides)


def _strides_in_place(array: Array, accessors: Sequence[AccessorParameter], dense_only: bool) -> Strides | None:
    element = accessors[0].element
    if array.dtype != dtype_of(element) or array.ctypes.data % buffer_alignment(element) or not array.size:
        return None
    if array.flags.c_contiguous:
        return Strides("dense")
    # Back ends reduce into private copies, whose size follows the strides.
    if dense_only or any(accessor.mode == "reduce" for accessor in accessors):
        return None
    return strides_of(array.shape, array.strides, array.itemsize, max(own.whole_axes for own in accessors))


def is_reachable(array: DeviceArray, accessors: Sequence[AccessorParameter], device: Device, dense_only: bool) -> bool:
    """Whether a kernel can use it in place."""
    is_there = array.device is device and not array.region.offset
    return is_there and _strides_in_place(array.twin, accessors, dense_only) is not None


def stage(
    array: Array | DeviceArray,
    accessors: Sequence[AccessorParameter],
    device: Device,
    dense_only: bool = False,
    is_overwritten: Callable[[], bool] = lambda: False,
) -> Staged:
    is_written = any(accessor.mode != "read" for accessor in accessors)
    if isinstance(array, DeviceArray):
        strides = _strides_in_place(array.twin, accessors, dense_only)
        if strides is not None and is_reachable(array, accessors, device, dense_only):
            return Staged(array.region.allocation, strides, in_place=True)
        data, copy = array.to_host()
        inner = stage(copy, accessors, device, dense_only, is_overwritten)

        def write_back() -> None:
            if is_written:
                inner.write_back()
                array.from_host(data)

        return Staged(inner.allocation, inner.strides, write_back=write_back)

    strides = _strides_in_place(array, accessors, dense_only)
    if strides is not None and (borrowed := device.borrow(array)) is not None:
        return Staged(borrowed, strides, in_place=True)
    dtype, box = dtype_of(accessors[0].element), whole(array.shape)
    plane = Plane.allocate(device, array.shape, box, dtype.itemsize)
    if array.size and (device is host() or not is_overwritten()):
        plane.write(box, as_raw(converted(array, dtype)))
    if is_written and array.size:
        return Staged(plane.allocation, write_back=partial(_copy_out, plane, array, dtype))
    return Staged(plane.allocation)


def _copy_out(plane: Plane, array: Array, dtype: np.dtype[Any]) -> None:
    # Field by field for a struct: the gaps of a view with some fields hold the other fields.
    if array.dtype == dtype and not dtype.names:
        plane.read(plane.box, as_raw(array))
    else:
        packed = host_zeros(array.shape, dtype)
        plane.read(plane.box, as_raw(packed))
        copy_into(array, packed)
