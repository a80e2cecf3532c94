"""Work on streams that other libraries own, ordered with the rest of krn's work."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from cuda.bindings import driver as bindings

from krn.backends.cuda.context import Context
from krn.backends.device import Stream

DEFAULT = 0
_MOST_TWINS = 64


@dataclass(eq=False)
class _Twin:
    """pycuda launches only on streams of its own. This one takes turns with a user's, and outlives it."""

    stream: Any
    addresses: set[int] = field(default_factory=set)  # that it has used since the default stream last waited for it


class Streams:
    """Users' streams run side by side unless their work shares memory. All methods need the context current.

    Work on the default stream comes after all earlier work of krn's, and before all later work. So memory may go from
    one stream to another, or back to the pool, without the host waiting.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self.current: Stream = None  # takes the launches, fills and copies that name no stream
        self.captured: Any = None  # the pycuda stream that stands in for a user's which is being captured
        self.own: Any = None  # the pycuda stream that takes the default one's work, while krn captures that
        self._busy: set[_Twin] = set()  # those that the default stream has not waited for
        self._default_used = True  # since the last mark, so `join` is needless until there is a twin
        self.twins: dict[int, _Twin] = {}
        self._spare_twins: list[_Twin] = []
        self._lock = threading.RLock()

    @cached_property
    def _baton(self) -> Any:
        return self.context.new_event()

    @cached_property
    def _mark(self) -> Any:
        """Follows krn's work on the default stream."""
        return self.context.new_event()

    @cached_property
    def _diversion(self) -> Any:
        return self.context.new_stream()

    @contextmanager
    def diverted(self) -> Iterator[int]:
        """The default stream cannot be captured. Inside the block, its launches and fills go to one that can."""
        self.own = self._diversion
        try:
            yield self.own.handle
        finally:
            self.own = None

    def order(self, first: int, then: int) -> None:
        with self._lock:
            self.context.call(bindings.cuEventRecord, self._baton, first)
            self.context.call(bindings.cuStreamWaitEvent, then, self._baton, 0)

    def join(self) -> None:
        """Before work on the default stream."""
        self._default_used = True
        if self._busy:
            with self._lock:
                while self._busy:
                    twin = self._busy.pop()
                    twin.addresses.clear()
                    self.order(twin.stream.handle, DEFAULT)

    def is_default_usable(self) -> bool:
        """It is not while a stream that would wait for it is being captured."""
        return not bindings.cuStreamIsCapturing(DEFAULT)[0]

    def finish(self) -> None:
        """Wait for krn's work alone, which is allowed during a capture."""
        if self.is_default_usable():
            self.join()
            self.context.call(bindings.cuStreamSynchronize, DEFAULT)

    def stand_in(self, stream: Stream) -> int:
        """A stream of krn's whose work ends no sooner than what krn has given to this one."""
        twin = self.twins.get(stream or DEFAULT)
        return DEFAULT if twin is None else int(twin.stream.handle)

    @contextmanager
    def turn(self, stream: Stream, addresses: Iterable[int]) -> Iterator[Any]:
        """A pycuda stream, whose work inside the block takes its place in the order of `stream`."""
        if not stream:
            self.join()
            yield self.own
            return
        with self._lock:
            # A graph cannot depend on work outside it.
            own = self.captured or self._after_earlier_work(stream, set(addresses)).stream
            self.order(stream, own.handle)
            try:
                yield own
            finally:
                self.order(own.handle, stream)

    def _after_earlier_work(self, stream: int, addresses: set[int]) -> _Twin:
        twin = self.twins.get(stream) or self._new_twin(stream)
        if self._default_used:
            self._default_used = False
            self.context.call(bindings.cuEventRecord, self._mark, DEFAULT)
        self.context.call(bindings.cuStreamWaitEvent, twin.stream.handle, self._mark, 0)
        for other in self._busy:
            if other is not twin and not addresses.isdisjoint(other.addresses):
                self.order(other.stream.handle, twin.stream.handle)
        self._busy.add(twin)
        twin.addresses |= addresses
        return twin

    def _new_twin(self, stream: int) -> _Twin:
        if len(self.twins) >= _MOST_TWINS:  # there is no telling which of the users' streams still exist
            self.join()
            self._spare_twins += self.twins.values()
            self.twins.clear()
        self.twins[stream] = self._spare_twins.pop() if self._spare_twins else _Twin(self.context.new_stream())
        return self.twins[stream]
