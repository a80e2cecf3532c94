"""Finds the CUDA devices."""

from __future__ import annotations

import threading

from krn.backends.cuda.nvrtc import INSTALL
from krn.backends.device import Device
from krn.backends.errors import BackendError
from krn.backends.forks import close_in_children

_found: list[Device] = []
_lock = threading.Lock()
close_in_children(_found)


def devices() -> list[Device]:
    with _lock:
        if not _found:
            _found.extend(_find())
    return list(_found)


def _find() -> list[Device]:
    try:
        from pycuda import driver

        from krn.backends.cuda.gpu import CudaDevice
    except ImportError as error:
        remedy = "install NVIDIA's driver" if "libcuda" in str(error) else INSTALL
        raise BackendError(f"the cuda back end cannot be used ({error}): {remedy}") from error
    try:
        driver.init()
        found: list[Device] = [CudaDevice(ordinal) for ordinal in range(driver.Device.count())]
    except driver.Error as error:
        raise BackendError(
            f"no CUDA device can be used ({error}): check nvidia-smi and CUDA_VISIBLE_DEVICES"
        ) from error
    if not found:
        raise BackendError("there is no CUDA device: check nvidia-smi and CUDA_VISIBLE_DEVICES")
    return found
