"""Launches that are recorded once and replayed many times."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from krn.backends.errors import LaunchError
from krn.runtime.containers.base import checked_count
from krn.runtime.errors import UsageError
from krn.runtime.kernels.recorded_programs import program_of
from krn.runtime.process import LOCK, RECORDING, Step, recorded_steps

_WORTH_A_PROGRAM = 64  # steps that have been replayed


class Recording:
    """What `krn.record()` gives."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._rounds = 0
        self._program: Callable[[int], object] | None = None
        self._has_tried = False

    def __len__(self) -> int:
        return len(self._steps)

    def __repr__(self) -> str:
        return f"<krn.Recording of {len(self)} step{'s' * (len(self) != 1)}>"

    def replay(self, times: int = 1) -> None:
        """Run the steps this many times. Inside another recording, they become part of it."""
        count = checked_count("replay", "the count", times)
        outer = recorded_steps()
        if outer is self._steps:
            raise UsageError("replay: the recording has not ended; call this after its `with` block")
        if outer is not None:
            outer.append(Step(partial(self.replay, count), rounds=(count, self._steps)))
            return
        with LOCK:
            self._rounds += count
            if not self._has_tried and self._rounds > 1 and self._rounds * len(self) >= _WORTH_A_PROGRAM:
                self._program, self._has_tried = program_of(self._steps), True
            if count and not self._run_program(count):
                for _ in range(count):
                    for step in self._steps:
                        step.run()

    def _run_program(self, count: int) -> bool:
        """If it refuses what its arguments have become, the steps either take them or say what is wrong."""
        try:
            return self._program is not None and self._program(count) is None
        except LaunchError:
            self._rounds, self._has_tried, self._program = 0, False, None
            return False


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
