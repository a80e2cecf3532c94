"""Keeps a program's large temporaries for its next call. A new page costs as much as ten sweeps of it, or more.

Spare blocks go after a few seconds, and Linux may take the larger ones' pages at any time. They never hold more than is
free beside them. A new block pushes out as many bytes of them, so that the process's peak hardly grows.
"""

from __future__ import annotations

import os
import threading
from time import monotonic
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from krn.backends.cpu.memory import free_bytes, let_system_reclaim

Block: TypeAlias = NDArray[np.uint8]

MIN_BYTES = 1 << 16  # `malloc` keeps smaller ones itself
_FEW_BYTES = 32 << 20  # so many are kept without a question
_SECONDS, _ANSWER_SECONDS = 5.0, 0.5


class Spares:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._blocks: list[tuple[Block, float]] = []  # each with when it came, the oldest first
        self._lock = threading.RLock()  # a signal's handler may run a program
        self._is_timed, self._free = False, (-_ANSWER_SECONDS, 0)

    @property
    def bytes(self) -> int:
        return sum(block.size for block, _ in self._blocks)

    def take(self, size: int) -> Block | None:
        """One of that size or a little more. If there is none, others make way."""
        with self._lock:
            for at in reversed(range(len(self._blocks))):
                if size <= self._blocks[at][0].size <= size + size // 8:
                    return self._blocks.pop(at)[0]
            self.shrink(max(_FEW_BYTES, self.bytes - size))
        return None

    def give(self, block: Block) -> None:
        """Nothing else uses it."""
        with self._lock:
            if (held := self.bytes + block.size) > _FEW_BYTES:
                if monotonic() - self._free[0] > _ANSWER_SECONDS:
                    self._free = monotonic(), free_bytes()
                if held > self._free[1]:
                    return
                let_system_reclaim(block)
            self._blocks.append((block, monotonic()))
            if not self._is_timed:
                self._expire()

    def shrink(self, limit: int) -> None:
        with self._lock:
            while self.bytes > limit:
                del self._blocks[0]

    def _expire(self) -> None:
        with self._lock:
            self._blocks = [own for own in self._blocks if monotonic() - own[1] < _SECONDS]
            self._is_timed = bool(self._blocks)
            if self._is_timed:
                timer = threading.Timer(self._blocks[0][1] + _SECONDS - monotonic(), self._expire)
                timer.daemon = True
                try:
                    timer.start()
                except RuntimeError:  # at exit, or past a limit on threads
                    self._blocks, self._is_timed = [], False
