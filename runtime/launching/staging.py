"""Gives a kernel an array that is not a buffer: in place where the device can reach it, and else as a copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from krn.backends.device import Allocation, Device
from krn.compiler.boxes import whole, without
from krn.compiler.signature import AccessorParameter
from krn.dsl.layout import dtype_of, layout_of
from krn.runtime.arrays.host import Array, as_raw, dense_strides, host_zeros
from krn.runtime.compiled.geometry import Geometry
from krn.runtime.containers.operands import DeviceArray
from krn.runtime.devices import host
from krn.runtime.launching.runs import Address, dense_address
from krn.runtime.memory.plane import Plane


@dataclass(frozen=True)
class Staged:
    allocation: Allocation
    address: Address
    in_place: bool = False
    write_back: Callable[[], object] | None = None


def _address_in_place(array: Array, accessors: Sequence[AccessorParameter], dense_only: bool) -> Address | None:
    element = accessors[0].element
    if array.dtype != dtype_of(element) or array.ctypes.data % layout_of(element).alignment or not array.size:
        return None
    if array.flags.c_contiguous:
        return dense_address(array.shape)
    # Back ends reduce into private copies, whose size follows the strides.
    if dense_only or any(accessor.mode == "reduce" for accessor in accessors):
        return None
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        return None
    strides = tuple(stride // array.itemsize for stride in array.strides)
    elements = 1 + sum((extent - 1) * stride for extent, stride in zip(array.shape, strides, strict=True))
    packed = -1 - max(accessor.whole_axes for accessor in accessors)
    if strides[packed:] == dense_strides(array.shape)[packed:]:
        return Address("part", elements, (0,) * array.ndim, strides, array.shape)
    return Address("columns" if strides[0] == 1 else "strided", elements, strides=strides)


def is_reachable(array: DeviceArray, accessors: Sequence[AccessorParameter], device: Device, full: bool) -> bool:
    """Whether a kernel can use it in place."""
    return array.device is device and not array.region.offset and bool(_address_in_place(array.twin, accessors, full))


def stage(
    geometry: Geometry, array: Array | DeviceArray, accessors: Sequence[AccessorParameter], device: Device, full: bool
) -> Staged:
    """With `full`, scratch memory is indexed as the array is, so the array must be dense."""
    is_written = any(accessor.mode != "read" for accessor in accessors)
    if isinstance(array, DeviceArray):
        address = _address_in_place(array.twin, accessors, full)
        if address is not None and is_reachable(array, accessors, device, full):
            return Staged(array.region.allocation, address, in_place=True)
        data, copy = array.to_host()
        inner = stage(geometry, copy, accessors, device, full)

        def write_back() -> None:
            if inner.write_back is not None:
                inner.write_back()
            array.from_host(data)

        return Staged(inner.allocation, inner.address, write_back=write_back if is_written else None)

    address = _address_in_place(array, accessors, full)
    if address is not None and (borrowed := device.borrow(array)) is not None:
        return Staged(borrowed, address, in_place=True)
    dtype, box = dtype_of(accessors[0].element), whole(array.shape)
    plane = Plane.allocate(device, array.shape, box, dtype.itemsize)
    if array.size and (device is host() or not is_overwritten(geometry, accessors)):
        plane.write(box, as_raw(np.asarray(array, dtype)))
    copy_out = (lambda: _copy_out(plane, array, dtype)) if is_written and array.size else None
    return Staged(plane.allocation, dense_address(array.shape), write_back=copy_out)


def is_overwritten(geometry: Geometry, accessors: Sequence[AccessorParameter]) -> bool:
    name = accessors[0].name
    if [accessor.mode for accessor in accessors] != ["write"] or geometry.may_fault:
        return False
    return not without([whole(geometry.shapes[name])], geometry.whole_footprints[name].covered)


def _copy_out(plane: Plane, array: Array, dtype: np.dtype[Any]) -> None:
    # Field by field for a struct: the gaps of a view with some fields hold the other fields.
    if array.dtype == dtype and not dtype.names:
        plane.read(plane.box, as_raw(array))
    else:
        packed = host_zeros(array.shape, dtype)
        plane.read(plane.box, as_raw(packed))
        array[...] = packed
