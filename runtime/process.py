"""What all of the runtime shares in one process: its lock, its counters, and which threads are recording."""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from krn.runtime.errors import UsageError

if TYPE_CHECKING:
    from krn.backends.device import Device

# Launches and host accesses take turns. One launch already fills the processor, and a device's queue is one line.
LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


_AT_EXIT: list[Callable[[], None]] = []


def at_exit(function: Callable[[], None]) -> Callable[[], None]:
    """Runs at exit, if `watch_exit` was ever called."""
    _AT_EXIT.append(function)
    return function


def watch_exit() -> None:
    """Call this once a driver has loaded: `atexit` runs the latest function first, and so before the driver's own."""
    for function in _AT_EXIT:
        atexit.unregister(function)
        atexit.register(function)


def fail_at_exit() -> None:
    """Make the exit status 1. An `atexit` function cannot, and `os._exit` would lose what files have buffered."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)


@dataclass(slots=True)
class Counters:
    launches: int = 0
    compiles: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    bytes_to_device: int = 0
    bytes_from_device: int = 0


COUNTERS = Counters()


@dataclass(frozen=True)
class Step:
    """Of a recording."""

    run: Callable[[], object]
    # What it does, if a program can do that too:
    launch: tuple[Any, dict[str, Any]] | None = None  # a kernel, and all its arguments
    fill: tuple[Any, bytes] | None = None  # a buffer, and an element
    rounds: tuple[int, list[Step]] | None = None  # of another recording


# While a thread is inside `krn.record()`: the list that takes its steps in place of running them.
RECORDING: dict[int, list[Step]] = {}


# The devices on which a launch went into another library's graph, until that capture is seen to have ended.
CAPTURING: set[Device] = set()


def is_capturing() -> bool:
    CAPTURING.difference_update([device for device in CAPTURING if not device.is_capturing])
    return bool(CAPTURING)


def recorded_steps() -> list[Step] | None:
    return RECORDING.get(threading.get_ident())


def refuse_while_recording(call: str) -> None:
    if recorded_steps() is not None:
        raise UsageError(f"{call} cannot be recorded; only launches on buffers, fill and clear can")
