"""Launches on streams that other libraries own, ordered with the rest of krn's work."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from cuda.bindings import driver as bindings
from pycuda import driver

from krn.backends.cuda.context import Context

_DEFAULT = 0


@dataclass(eq=False)
class _Twin:
    """pycuda launches only on streams of its own. This one takes turns with a user's."""

    stream: Any
    addresses: set[int] = field(default_factory=set)  # that it has used since the default stream last waited for it


class Streams:
    """Users' streams run side by side unless their launches share memory. All methods need the context current."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.busy: set[_Twin] = set()  # those that the default stream has not waited for
        self.own: Any = None  # the pycuda stream that takes the default one's work, while that is being captured
        self.default_used = False  # since the last mark
        self._twins: dict[int, _Twin] = {}
        self._held: deque[tuple[Any, object]] = deque()
        self._spare_events: list[Any] = []
        self._lock = threading.RLock()

    def _new_event(self) -> Any:
        return self.context.call(bindings.cuEventCreate, bindings.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)

    @cached_property
    def _baton(self) -> Any:
        return self._new_event()

    @cached_property
    def _mark(self) -> Any:
        """Follows krn's work on the default stream."""
        return self._new_event()

    @cached_property
    def _capturing(self) -> Any:
        return self._new_stream()

    def _new_stream(self) -> Any:
        return self.context.keep(driver.Stream(bindings.CUstream_flags.CU_STREAM_NON_BLOCKING.value))

    @contextmanager
    def diverted(self) -> Iterator[int]:
        """The default stream cannot be captured. Inside the block, its launches and fills go to one that can."""
        self.own = self._capturing
        try:
            yield self.own.handle
        finally:
            self.own = None

    def _order(self, first: int, then: int) -> None:
        self.context.call(bindings.cuEventRecord, self._baton, first)
        self.context.call(bindings.cuStreamWaitEvent, then, self._baton, 0)

    def join(self) -> None:
        """Before work on the default stream."""
        self.default_used = True
        if self.busy:
            with self._lock:
                while self.busy:
                    twin = self.busy.pop()
                    twin.addresses.clear()
                    self._order(twin.stream.handle, _DEFAULT)

    @contextmanager
    def on(self, stream: int, addresses: Iterable[int]) -> Iterator[Any]:
        """A pycuda stream, whose work inside the block takes its place in the order of `stream`."""
        with self._lock:
            if stream not in self._twins:
                self._twins[stream] = _Twin(self._new_stream())
            twin, used = self._twins[stream], set(addresses)
            if self.default_used:
                self.default_used = False
                self.context.call(bindings.cuEventRecord, self._mark, _DEFAULT)
            self.context.call(bindings.cuStreamWaitEvent, twin.stream.handle, self._mark, 0)
            for other in self.busy - {twin}:
                if used & other.addresses:
                    self._order(other.stream.handle, twin.stream.handle)
            self._order(stream, twin.stream.handle)
            self.busy.add(twin)
            twin.addresses |= used
            yield twin.stream
            self._order(twin.stream.handle, stream)

    def hold(self, objects: object, stream: int) -> None:
        with self._lock:
            self.drop_finished()
            event = self._spare_events.pop() if self._spare_events else self._new_event()
            self.context.call(bindings.cuEventRecord, event, stream)
            self._held.append((event, objects))

    def drop_finished(self) -> None:
        with self._lock:
            while self._held and not bindings.cuEventQuery(self._held[0][0])[0]:
                self._spare_events.append(self._held.popleft()[0])
