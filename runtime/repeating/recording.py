"""Launches that are recorded once and replayed many times."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from krn.runtime.containers.base import checked_count
from krn.runtime.containers.buffer import Buffer
from krn.runtime.errors import UsageError
from krn.runtime.process import LOCK, RECORDING, Step, recorded_steps
from krn.runtime.repeating.tapes import Action, Tape, actions_of, state_of


class Recording:
    """What `krn.record()` gives."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._tape: Tape | None = None
        self._rounds_without_tape = 0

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
            outer.append(Step(partial(self.replay, count)))
            return
        with LOCK:
            for left in range(count, 0, -1):
                if self._tape is not None and self._tape.is_current():
                    self._rounds_without_tape = 0
                    self._tape.play(left)
                    return
                self._run_round()

    def _run_round(self) -> None:
        """Buffers settle in the first round. Where taping fails, it is tried ever more seldom."""
        self._rounds_without_tape += 1
        is_due = self._rounds_without_tape > 1 and self._rounds_without_tape.bit_count() == 1
        if is_due and all(step.containers is not None for step in self._steps):
            self._tape = self._run_and_tape()
        else:
            for step in self._steps:
                step.run()

    def _run_and_tape(self) -> Tape | None:
        containers = list(dict.fromkeys(own for step in self._steps for own in step.containers or ()))
        before = state_of(containers)
        launches, actions, is_complete = [], list[Action](), True
        for step in self._steps:
            if step.observe is None:
                step.run()
                is_complete &= not any(own.store.exported for own in step.containers or () if isinstance(own, Buffer))
            elif (launched := step.observe()) is not None and (own := actions_of(launched)) is not None:
                launches.append(launched)
                actions += own
            else:
                is_complete = False
        devices = {launched.execution.setting.device for launched in launches}
        teams = {own.team.size for own in containers if own.team is not None}
        if is_complete and len(devices) == 1 and teams <= {1} and state_of(containers) == before:
            return Tape(containers, launches, actions)
        return None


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
