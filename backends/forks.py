"""A driver's threads and connections do not survive `fork`, so a child cannot use one that its parent has started."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable

from krn.backends.device import Device
from krn.backends.errors import BackendError


def close_in_children(devices: Iterable[Device]) -> None:
    """`devices` is read at each fork."""

    def close() -> None:
        for device in devices:
            device.is_inherited = True
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))  # NVIDIA's OpenCL crashes if a child frees a context

    os.register_at_fork(after_in_child=close)


def inherited(name: str) -> BackendError:
    return BackendError(
        f"{name} cannot be used in a forked child, because its driver was started before the fork. "
        'Start the process with multiprocessing\'s "spawn" method, or use backend="cpu" in it.'
    )
