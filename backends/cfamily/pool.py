"""Keeps released device memory for the next allocation of its size, since drivers are slow to give and take it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any


class Pool:
    """Work is ordered on the device, so a block may be handed out again while its last user is still running."""

    def __init__(self, most_bytes: int, free: Callable[[list[Any]], None]) -> None:
        self._most_bytes = most_bytes
        self._free = free
        self._idle: dict[int, list[Any]] = {}
        self._idle_bytes = 0
        self._lock = threading.RLock()  # the garbage collector may give a block back at any moment

    def take(self, size: int) -> Any | None:
        with self._lock:
            blocks = self._idle.get(size)
            if not blocks:
                return None
            self._idle_bytes -= size
            return blocks.pop()

    def give(self, size: int, block: Any) -> None:
        if size > self._most_bytes:
            self._free([block])
            return
        if self._idle_bytes + size > self._most_bytes:
            self.empty()
        with self._lock:
            self._idle_bytes += size
            self._idle.setdefault(size, []).append(block)

    def empty(self) -> None:
        with self._lock:
            idle, self._idle, self._idle_bytes = self._idle, {}, 0
        self._free([block for blocks in idle.values() for block in blocks])
