"""What all of the runtime shares in one process: its lock, its counters, and which threads are recording."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass
from typing import Any

from krn.runtime.errors import UsageError

# Launches and host accesses take turns. One launch already fills the processor, and a device's queue is one line.
LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


@dataclass(slots=True)
class Counters:
    launches: int = 0
    compiles: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    bytes_to_device: int = 0
    bytes_from_device: int = 0


COUNTERS = Counters()

# While a thread is inside `krn.record()`: the list that takes its steps in place of running them.
RECORDING: dict[int, list[Any]] = {}


def recorded_steps() -> list[Any] | None:
    return RECORDING.get(threading.get_ident())


def refuse_while_recording(call: str) -> None:
    if recorded_steps() is not None:
        raise UsageError(f"{call} cannot be recorded; only launches on buffers, fill and clear can")
