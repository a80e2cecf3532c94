"""Shares a one-rank buffer's memory with other libraries."""

from __future__ import annotations

from functools import partial
from operator import mul
from typing import TYPE_CHECKING, Any

from krn.backends.device import Device
from krn.runtime import options
from krn.runtime.arrays import dlpack
from krn.runtime.arrays.dlpack import Strided
from krn.runtime.arrays.host import dense_strides
from krn.runtime.arrays.libraries import stream_number
from krn.runtime.containers.base import host_call
from krn.runtime.devices import backend_of, choose, host, is_cuda
from krn.runtime.errors import ExportError
from krn.runtime.memory import access
from krn.runtime.memory.store import Store
from krn.runtime.process import LOCK

if TYPE_CHECKING:
    from krn.runtime.containers.buffer import Buffer


def device_for(store: Store) -> Device:
    """Where it is already shared, or else where it lives. DLPack cannot reach OpenCL's memory, so that is the host."""
    device = store.exported or (store.device if store.chunks else choose(options.resolve().backend))
    return device if is_cuda(device) else host()


def dlpack_device(device: Device) -> tuple[int, int]:
    return (dlpack.CUDA, int(device.name.partition(":")[2])) if is_cuda(device) else (dlpack.CPU, 0)


def layout_of(buffer: Buffer) -> Strided:
    store = buffer.store
    assert store.exported is not None
    plane = access.resident(store, store.exported, written=True)
    strides = tuple(stride * store.dtype.itemsize for stride in dense_strides(store.shape))
    begins, steps, shape = buffer.elements
    offset = sum(map(mul, begins, strides))
    strides = tuple(step * stride for step, stride in zip(steps, strides, strict=True) if step)
    if backend_of(store.exported) == "opencl":
        return Strided(dlpack.OPENCL_BASE + offset, shape, strides, store.dtype, True, plane.allocation, plane.handle)
    return Strided(plane.handle + offset, shape, strides, store.dtype, True, plane.allocation)


def share(buffer: Buffer, device: Device) -> Strided:
    """From now on this memory always shows the buffer's contents, and what others write there counts."""
    store = buffer.store
    buffer.require_unfreed()
    if store.communicator.size > 1:
        raise ExportError(
            f"a buffer that {store.communicator.size} ranks hold has no one address; use numpy() or local_parts()"
        )
    if store.exported is not None and store.exported is not device:
        raise ExportError(f"the buffer is already shared from {store.exported.name}; ask for a copy")
    with host_call(store.communicator, "sharing a buffer's memory", reads=True, suspect=store.suspect):
        store.untrack()
        access.resident(store, device, written=True)
        store.exported, store.placement = device, store.placement.but(exported=device.name)
        return layout_of(buffer)


def announce(store: Store) -> tuple[int, int]:
    store.is_announced = True
    return dlpack_device(device_for(store))


def capsule(buffer: Buffer, stream: Any, max_version: Any, wanted: Any, copy: bool | None) -> object:
    """NumPy takes only the host's memory, and never asks where a buffer is. One that is nowhere yet can go there."""
    if buffer.dtype.names:
        raise ExportError("DLPack has no structs; use numpy()")
    store = buffer.store
    is_free = not (store.chunks or store.exported or store.is_announced) and stream is None and wanted is None
    device = host() if is_free else device_for(store)
    own = dlpack_device(device)
    wanted = own if wanted is None else tuple(wanted)
    if wanted == (dlpack.CPU, 0) and (copy or (copy is None and wanted != own)):
        return dlpack.produce(buffer.numpy(), wanted, max_version)
    if copy or wanted != own:
        raise ExportError(f"the buffer is on {device.name}, and krn copies only to the host; copy the shared array")
    layout = share(buffer, device)
    _hand_over(device, stream)
    return dlpack.produce(layout.as_numpy(), own, max_version)


def _hand_over(device: Any, stream: int | None = None) -> None:
    """The consumer's work on this stream comes after krn's on any."""
    if is_cuda(device):
        with LOCK:
            device.hand_over(stream_number(stream or 0))


def opencl_array(buffer: Buffer) -> Any:
    device: Any = buffer.store.exported or buffer.store.device
    if backend_of(device) != "opencl":
        named = options.resolve().backend
        device = choose(named if named.startswith("opencl") else "opencl")
    from pyopencl.array import Array

    layout = share(buffer, device)
    # The memory goes back to a pool with its allocation. Views of the array refer to the allocator, so it holds that.
    allocator = partial(_allocate_beside, layout.owner, device.queue.context)
    place = {"offset": layout.address - dlpack.OPENCL_BASE, "strides": layout.strides} if buffer.slicing else {}
    return Array(device.queue, layout.shape, layout.dtype, allocator=allocator, data=layout.memory, **place)


def _allocate_beside(_: object, context: Any, size: int) -> Any:
    import pyopencl as cl

    return cl.Buffer(context, cl.mem_flags.READ_WRITE, size)


def cuda_interface(buffer: Buffer) -> dict[str, Any]:
    if buffer.communicator.size > 1 or not is_cuda(device := device_for(buffer.store)):
        raise AttributeError("__cuda_array_interface__: the buffer is not on one CUDA device")
    layout = share(buffer, device)
    _hand_over(device)
    return {
        "version": 3,
        "shape": layout.shape,
        "typestr": layout.dtype.str,
        "descr": layout.dtype.descr,
        "data": (layout.address if buffer.size else 0, False),
        "strides": layout.strides if buffer.slicing else None,
        "stream": dlpack.LEGACY_STREAM,
    }
