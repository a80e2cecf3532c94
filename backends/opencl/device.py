"""Finds the OpenCL devices."""

from __future__ import annotations

import threading
from typing import Any

from krn.backends.device import Device
from krn.backends.errors import BackendError
from krn.backends.forks import close_in_children
from krn.backends.opencl.pocl import own_cache

_NO_DEVICE = "there is no OpenCL device: install your GPU's OpenCL driver, or PoCL (apt install pocl-opencl-icd)"
_found: list[Device] = []
_guests: dict[Any, Device] = {}
_lock = threading.Lock()
close_in_children(_found)
close_in_children(_guests.values())


def devices() -> list[Device]:
    """GPUs come first."""
    with _lock:
        if not _found:
            _found.extend(_find())
    return list(_found)


def device_on(queue: Any) -> Device:
    """For another library's arrays: OpenCL's memory belongs to a context, and its order to a queue."""
    import pyopencl as cl

    from krn.backends.opencl.queue import OpenCLDevice

    if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        raise BackendError("a pyopencl array's queue must run its work in order; pass its .with_queue(other)")
    with _lock:
        if queue not in _guests:
            _guests[queue] = OpenCLDevice(f"opencl:queue{len(_guests)}", queue.device, queue)
            _guests[queue].is_inherited = any(device.is_inherited for device in _found)
        return _guests[queue]


def _find() -> list[Device]:
    try:
        import pyopencl as cl

        from krn.backends.opencl.queue import OpenCLDevice
    except ImportError as error:
        raise BackendError(f"the opencl back end cannot be used ({error}): pip install 'krn[opencl]'") from error
    try:
        with own_cache():
            found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error as error:
        raise BackendError(f"{_NO_DEVICE} ({error})") from error
    found = [device for device in found if device.available and device.compiler_available and device.endian_little]
    if not found:
        raise BackendError(_NO_DEVICE)
    found.sort(key=lambda device: not device.type & cl.device_type.GPU)
    return [OpenCLDevice(f"opencl:{number}", device) for number, device in enumerate(found)]
