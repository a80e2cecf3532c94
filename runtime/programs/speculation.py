"""Branch prediction for loops whose conditions come from the device, so that the host need not wait in each turn.

The host takes each condition to be what it was last time, and gives the device several turns. A small kernel checks
each prediction there, and closes a gate if it was wrong. The loop's kernels do nothing behind a closed gate. The host
then goes back to the first of those turns, follows them again without launching as far as its predictions held, and
goes on with the true condition.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import isqrt
from typing import Any, NoReturn

import numpy as np

from krn.backends.device import Device, whole_region
from krn.backends.errors import LaunchError
from krn.compiler.program import host
from krn.runtime.launching.helpers import launch_helper
from krn.runtime.process import COUNTERS
from krn.runtime.programs.frames import Frame, Queue
from krn.runtime.programs.linking import Link, Variables
from krn.runtime.programs.memories import Memory
from krn.runtime.ranks.communicator import Communicator

_TRUSTED_FROM = 3  # turns with the same conditions
_MIN_TURNS, _MAX_TURNS = 4, 256  # at a time
_TURNS_FOR_A_WAIT = 8  # so many behind a closed gate take about as long as one wait
_GATE_BYTES = 16


@dataclass(frozen=True)
class _Helper:
    """Stands in a queue as a site does."""

    kernel: str
    device: Device

    def launch(self, _: bytes, values: tuple[int, ...], handles: tuple[Any, ...], *__: object) -> None:
        launch_helper(self.kernel, self.device, handles, *values)


class Gate:
    def __init__(self, device: Device, communicator: Communicator) -> None:
        self._device, self._communicator = device, communicator
        self._words = whole_region(allocation := device.allocate(_GATE_BYTES), _GATE_BYTES)
        self.handle = allocation.handle
        self.check, self.fill = _Helper("check_prediction", device), _Helper("fill_cell", device)
        self.is_unread, self._held = True, 0

    def opened(self) -> Any:
        """Its handle."""
        if self.is_unread:
            self._device.fill(self._words, bytes(8))
            self.is_unread, self._held = False, 0
        return self.handle

    def read(self) -> tuple[bool, int]:
        """Whether it had closed, and how many predictions held since it was last read. It is then open."""
        self._communicator.settle()
        self._device.download(self._words, words := np.empty(2, np.uint64))
        (is_closed, held), before = words.tolist(), self._held
        self.is_unread, self._held = bool(is_closed), held
        self.opened()
        return bool(is_closed), held - before


class _Unsure(Exception):
    """What a turn must do next depends on whether the predictions held."""


class _Watching(Queue):
    """Passes all on, and notes the conditions."""

    def __init__(self, inner: Queue) -> None:
        self.inner, self.turn, self.flush = inner, inner.turn, inner.flush  # type: ignore[method-assign]
        self.conditions: dict[str, int] = {}
        self.has_changed = False
        self.silent = -1  # launches are dropped until so many conditions have been predicted, and one more is asked for

    def launch(self, link: Link | None, arguments: tuple[Any, ...], where: Any) -> None:
        if self.silent < 0:
            self.inner.launch(link, arguments, where)
        else:
            COUNTERS.launches += 1

    def fill(self, memory: Memory[Any], name: str, shape: tuple[int, ...], pattern: bytes) -> None:
        if self.silent < 0:
            self.inner.fill(memory, name, shape, pattern)

    def fetch(self, memory: Memory[Any], cell: str) -> int:
        self.silent = max(-1, self.silent - 1)
        if self.silent < 0 and (value := self.inner.fetch(memory, cell)) != self.conditions.get(cell):
            self.conditions[cell], self.has_changed = value, True
        return self.conditions[cell]


class _Predicting(Queue):
    def __init__(self, inner: Queue, gate: Gate, conditions: dict[str, int]) -> None:
        self.launch, self.turn, self.flush = inner.launch, inner.turn, inner.flush  # type: ignore[method-assign]
        self._gate, self._conditions = gate, conditions

    def fill(self, memory: Memory[Any], name: str, shape: tuple[int, ...], pattern: bytes) -> None:
        values = (1 << len(pattern)) - 1, int.from_bytes(pattern, "little")
        self.launch(None, (self._gate.fill, b"", values, (self._gate.handle, memory.operands[name])), None)

    def fetch(self, memory: Memory[Any], cell: str) -> int:
        if (value := self._conditions.get(cell)) is None:
            raise _Unsure
        self.launch(None, (self._gate.check, b"", (value,), (self._gate.handle, memory.operands[cell])), None)
        return value


def _unsure(guard: host.Guard, variables: Variables) -> NoReturn:
    raise _Unsure


def _turns_ahead(alike: int) -> int:
    """Weighs the waits against the turns that are lost at the end. Powers of two give few graphs."""
    best = min(alike, isqrt(2 * _TURNS_FOR_A_WAIT * alike))
    return min(max(_MIN_TURNS, 1 << best.bit_length() >> 1), _MAX_TURNS)


class Speculation:
    """One run of a loop. `make_turns` takes values of its variable, and gives the kind of a jump out of it."""

    def __init__(self, gate: Gate, frame: Frame, make_turns: Callable[[range], str | None]) -> None:
        self._gate, self._frame, self._make_turns = gate, frame, make_turns
        self._watching = _Watching(frame.queue)

    def run(self, values: range) -> str | None:
        frame, watching, alike = self._frame, self._watching, 0
        fail = frame.fail
        try:
            while values:
                count = 1
                if alike >= _TRUSTED_FROM:
                    count = _turns_ahead(alike)
                    frame.fail = _unsure
                    has_held, jump = self._ahead(values[:count])
                    frame.fail = fail
                if count == 1 or not has_held:
                    frame.queue = watching
                    jump = self._make_turns(values[:count])
                if jump:
                    return jump
                alike = 0 if watching.has_changed else alike + count
                values, watching.has_changed = values[count:], False
            return None
        finally:
            frame.queue, frame.fail = watching.inner, fail

    def _ahead(self, values: range) -> tuple[bool, str | None]:
        """Whether the predictions held, and the jump. If they did not, the frame is ready for these turns again."""
        frame, watching = self._frame, self._watching
        frame.queue.flush()
        states = frame.variables, frame.memory.held, frame.memory.operands
        before, launches = list(map(dict, states)), COUNTERS.launches
        frame.queue = predicting = _Predicting(watching.inner, self._gate, watching.conditions)
        self._gate.is_unread, jump, problem = True, None, None
        try:
            try:
                jump = self._make_turns(values)
            finally:
                predicting.flush()
        except (_Unsure, LaunchError) as error:
            problem = error
        is_closed, held = self._gate.read()
        if not is_closed and not isinstance(problem, _Unsure):
            if problem is not None:
                raise problem
            return True, jump
        for state, old in zip(states, before, strict=True):
            state.clear()
            state.update(old)
        COUNTERS.launches, watching.silent = launches, held
        return False, None
