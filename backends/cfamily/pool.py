"""Keeps released device memory for later allocations, since drivers are slow to give and take it."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from krn.dsl.layout import round_up

_EXACT_BYTES = 1 << 16  # up to here a block has just the size that was asked for
_CLASS_BITS = 3  # above, there are 8 sizes from one power of two to the next
_LARGER_CLASSES = 4  # that may serve, so a block is at most 1.5 times its class
_ALWAYS_IDLE_BYTES = 16 << 20


def _size_class(size: int) -> int:
    return size if size <= _EXACT_BYTES else round_up(size, 1 << (size.bit_length() - 1 - _CLASS_BITS))


@lru_cache(maxsize=1024)
def _rooms(size: int, max_bytes: int) -> tuple[int, ...]:
    """The sizes of the blocks that may serve. A new one gets the first."""
    rooms = [room if (room := _size_class(size)) <= max_bytes else size]
    for _ in range(_LARGER_CLASSES * (size > _EXACT_BYTES)):
        rooms.append(_size_class(rooms[-1] + 1))
    return tuple(rooms)


class Pool:
    """Work is ordered on the device, so a block may be handed out again while its last user is still running.

    What lies idle stays below `max_bytes`, and near twice the most that was ever in use at once.
    """

    def __init__(self, max_bytes: int, free: Callable[[list[Any]], None]) -> None:
        self._max_bytes, self._free = max_bytes, free
        self._idle: dict[int, list[Any]] = {}  # by size; the one that was last given back is last
        self._idle_bytes = self._used_bytes = self._peak_bytes = 0
        # The garbage collector may give a block back at any moment, so `give` never waits for the lock.
        self._given: deque[tuple[int, Any]] = deque()
        self._lock = threading.Lock()

    def room_for(self, size: int) -> int:
        """The size that a new block should have."""
        return _rooms(size, self._max_bytes)[0]

    def take(self, size: int) -> tuple[int, Any] | None:
        """A block with its size. If there is none, the pool makes way for a new one."""
        with self._lock:
            if self._given:
                self._sort_given()
            for room in _rooms(size, self._max_bytes):
                if room in self._idle:
                    self._used_bytes += room
                    return room, self._pop(room)
        self._shrink(min(self._max_bytes, max(_ALWAYS_IDLE_BYTES, 2 * self._peak_bytes)))
        return None

    def note_new(self, room: int) -> None:
        with self._lock:
            self._used_bytes += room
            self._peak_bytes = max(self._peak_bytes, self._used_bytes)

    def give(self, room: int, block: Any) -> None:
        self._given.append((room, block))
        if self._lock.acquire(blocking=False):
            try:
                self._sort_given()
                excess = self._excess(self._max_bytes)
            finally:
                self._lock.release()
            if excess:
                self._free(excess)

    def held_bytes(self) -> tuple[int, int]:
        """In use, and idle."""
        with self._lock:
            self._sort_given()
            return self._used_bytes, self._idle_bytes

    def empty(self) -> None:
        self._shrink(0)

    def _sort_given(self) -> None:
        while self._given:
            room, block = self._given.popleft()
            self._idle[room] = blocks = self._idle.pop(room, [])
            blocks.append(block)
            self._idle_bytes += room
            self._used_bytes -= room

    def _pop(self, room: int) -> Any:
        self._idle_bytes -= room
        return (self._idle[room] if len(self._idle[room]) > 1 else self._idle.pop(room)).pop()

    def _excess(self, limit: int) -> list[Any]:
        """Takes out the blocks that alone pass the limit, and then the sizes that have been idle longest."""
        blocks = []
        if self._idle_bytes > limit:
            for room in sorted(self._idle, key=lambda room: room <= limit):
                while room in self._idle and self._idle_bytes > limit:
                    blocks.append(self._pop(room))
        return blocks

    def _shrink(self, limit: int) -> None:
        with self._lock:
            self._sort_given()
            excess = self._excess(limit)
        self._free(excess)
