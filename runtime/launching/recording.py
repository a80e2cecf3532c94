"""Launches that are recorded once and replayed many times."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from krn.runtime.containers.base import checked_count
from krn.runtime.errors import UsageError
from krn.runtime.process import LOCK, RECORDING, recorded_steps


class Recording:
    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def __len__(self) -> int:
        return len(self._steps)

    def replay(self, times: int = 1) -> None:
        """Run the steps this many times. Inside another recording, they become part of it."""
        count = checked_count("replay", "the count", times)
        outer = recorded_steps()
        if outer is self._steps:
            raise UsageError("replay: the recording has not ended; call this after its `with` block")
        if outer is not None:
            outer.append(lambda: self.replay(count))
            return
        with LOCK:
            for _ in range(count):
                for step in self._steps:
                    step()


@contextmanager
def record() -> Iterator[Recording]:
    """Inside the block, this thread's launches on buffers, `fill` and `clear` are recorded and do not run."""
    if recorded_steps() is not None:
        raise UsageError("krn.record() is already recording")
    recording = Recording()
    RECORDING[threading.get_ident()] = recording._steps
    try:
        yield recording
    finally:
        del RECORDING[threading.get_ident()]
