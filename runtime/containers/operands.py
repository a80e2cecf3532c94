"""What may be passed for an accessor, and how other libraries' arrays become that."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from krn.backends.cpu.device import borrow_threads
from krn.backends.device import Allocation, Device, Region, Stream, whole_region
from krn.compiler.boxes import Shape
from krn.runtime.arrays import dlpack, libraries
from krn.runtime.arrays.dlpack import Strided
from krn.runtime.arrays.dtypes import native
from krn.runtime.arrays.halves import is_bf16
from krn.runtime.arrays.host import Array, dense_strides, host_empty
from krn.runtime.arrays.values import MismatchError
from krn.runtime.containers.base import Container
from krn.runtime.devices import choose, devices_of


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """Another library's array in a GPU's memory."""

    device: Device
    layout: Strided
    source: Any = None  # the library's own object
    stream: int | None = None  # on CUDA, the one that has the work before and after ours; 0 is the default stream

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.layout.dtype

    @cached_property
    def twin(self) -> Array:
        """A NumPy array at the same addresses, to reason about its layout. Its elements must not be touched."""
        return self.layout.as_numpy()

    @cached_property
    def region(self) -> Region:
        """From its lowest byte to its highest."""
        (low, high), memory = np.lib.array_utils.byte_bounds(self.twin), self.layout.memory
        if memory is None:
            return whole_region(Allocation(low, high - low, self.layout.owner), high - low)
        return Region(Allocation(memory, memory.size, self.layout.owner), low - dlpack.OPENCL_BASE, (high - low,))

    def to_host(self) -> tuple[Array, Array]:
        """A copy of the region's bytes, and the array within them."""
        data = host_empty(self.region.shape, np.dtype(np.uint8))
        if not self.twin.size:
            return data, np.empty(self.shape, self.dtype)
        self.device.wait()
        self.device.download(self.region, data)
        offset = self.layout.address - np.lib.array_utils.byte_bounds(self.twin)[0]
        return data, np.ndarray(self.shape, self.dtype, data, offset, self.layout.strides)

    def from_host(self, data: Array) -> None:
        if self.twin.size:
            self.device.upload(self.region, data)
            self.device.wait()  # its library may go on in any stream


Operand: TypeAlias = Array | DeviceArray | Container


def as_operand(given: Any, stream: Stream = None) -> Operand | None:
    """None if it is no array. A library without a current stream is asked to make `stream` wait for the array."""
    if isinstance(given, np.ndarray):
        if type(given) is not np.ndarray and isinstance(given, np.ma.MaskedArray):  # np.ma is slow to load
            raise MismatchError("a kernel would ignore the mask of a masked array; pass its .filled() or its .data")
        return np.asarray(given)
    if isinstance(given, Container | DeviceArray):
        return given
    try:
        return _foreign(given, stream)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise MismatchError(f"this {type(given).__name__} does not share its memory: {error}") from error


def _foreign(given: Any, stream: Stream) -> Operand | None:
    if isinstance(given, getattr(sys.modules.get("pyopencl.array"), "Array", ())):
        return _from_pyopencl(given)
    if libraries.is_tensor(given):
        given = libraries.plain_tensor(given)
        if given.is_cpu:
            borrow_threads(sys.modules["torch._C"].__file__ or "")
    if libraries.is_cupy(given) and is_bf16(given.dtype):  # not every version's DLPack has it
        bits = _foreign(given.view(np.uint16), stream)
        assert isinstance(bits, DeviceArray)
        return replace(bits, layout=replace(bits.layout, dtype=given.dtype), source=given)
    if hasattr(given, "__dlpack__"):
        kind, number = given.__dlpack_device__()
        if kind in (dlpack.CPU, dlpack.CUDA_HOST):
            return dlpack.consume(given).as_numpy()
        if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            raise MismatchError(f"krn cannot reach the memory of DLPack device type {int(kind)}")
        device, current = choose(f"cuda:{number}"), libraries.current_stream(given, number)
        if current is not None:
            return DeviceArray(device, dlpack.consume(given, stream=dlpack.NO_STREAM), given, current)
        return DeviceArray(device, dlpack.consume(given, stream=stream or dlpack.LEGACY_STREAM), given, stream or 0)
    interface = getattr(given, "__cuda_array_interface__", None)
    return None if interface is None else _from_cuda_interface(given, interface)


def _from_pyopencl(array: Any) -> DeviceArray:
    from krn.backends.opencl.device import device_on

    if array.queue is None:
        raise MismatchError("this pyopencl array has no queue; pass its .with_queue(queue)")
    array.finish()  # its events may come from other queues
    address = dlpack.OPENCL_BASE + array.offset
    layout = Strided(address, array.shape, array.strides, array.dtype, True, array, array.base_data)
    return DeviceArray(device_on(array.queue), layout)


def _from_cuda_interface(given: object, interface: dict[str, Any]) -> DeviceArray:
    if interface.get("mask") is not None:
        raise MismatchError("a kernel would ignore the array's mask")
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V" and any(name for name, *_ in interface.get("descr", ())):
        dtype = np.lib.format.descr_to_dtype(interface["descr"])
    dtype = native(dtype) if is_bf16(dtype) else dtype
    shape, (address, read_only) = tuple(interface["shape"]), interface["data"]
    strides = interface.get("strides") or [stride * dtype.itemsize for stride in dense_strides(shape)]
    gpus: list[Any] = devices_of("cuda")
    holders = (gpu for gpu in gpus if len(gpus) > 1 and address and gpu.holds(address))
    device: Device = next(holders, None) or choose("cuda")
    stream = None if interface.get("stream") is None else libraries.stream_number(interface["stream"])
    return DeviceArray(device, Strided(address, shape, tuple(strides), dtype, not read_only, given), given, stream)
