"""Keeps other libraries' memory from being reused while krn's work on it may still run."""

from __future__ import annotations

import threading
from collections import deque
from typing import Any

from cuda.bindings import driver as bindings

from krn.backends.cuda.streams import DEFAULT, Streams
from krn.backends.device import Stream


class Keeper:
    """All methods need the context current. The garbage collector may call `hold` at any moment."""

    def __init__(self, streams: Streams, max_bytes: int) -> None:
        self._streams, self._context, self._max_bytes = streams, streams.context, max_bytes
        self._held: deque[tuple[Any, object, int]] = deque()  # the event that ends its use, the memory, its size
        self._until_idle: list[object] = []
        self._bytes = 0
        self._spare_events: list[Any] = []
        self._lock = threading.RLock()

    def hold(self, memory: object, size: int, stream: Stream) -> None:
        """Past the limit the host waits, or else it could run ahead until temporaries fill the device."""
        own = self._streams.stand_in(stream)
        with self._lock, self._context.beside_captures():
            if own == DEFAULT and not self._streams.is_default_usable():
                self._until_idle.append(memory)
                return
            if bindings.cuStreamQuery(own)[0]:
                event = self._spare_events.pop() if self._spare_events else self._context.new_event()
                self._context.call(bindings.cuEventRecord, event, own)
                self._held.append((event, memory, size))
                self._bytes += size
            self._drop_finished()

    def note_idle(self) -> None:
        with self._lock:
            self._until_idle = []
            self._drop_finished()

    def _drop_finished(self) -> None:
        while self._held:
            event, _, size = oldest = self._held.popleft()
            if self._bytes > self._max_bytes:
                bindings.cuEventSynchronize(event)
            elif bindings.cuEventQuery(event)[0]:
                self._held.appendleft(oldest)
                return
            self._bytes -= size
            self._spare_events.append(event)
