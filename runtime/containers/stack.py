"""A list that kernels append to. Each rank has its own slots."""

from __future__ import annotations

import struct
from itertools import accumulate
from typing import Any

import numpy as np

from krn.backends.device import Device, MemoryKind
from krn.compiler import records
from krn.compiler.boxes import Shape, whole
from krn.runtime.arrays.dtypes import type_name
from krn.runtime.arrays.host import Array
from krn.runtime.containers.base import Container, checked_count, checked_dtype, checked_memory, host_call
from krn.runtime.memory import access
from krn.runtime.memory.plane import Plane
from krn.runtime.memory.store import Store
from krn.runtime.planning.placement import Block
from krn.runtime.process import LOCK, Step, recorded_steps
from krn.runtime.ranks.communicator import Communicator
from krn.runtime.ranks.world import SOLO, communicator_of

_COUNTS = struct.Struct("qq")  # a rank's size, and the slots that it refused


def _counters(size: int = 0, dropped: int = 0) -> bytes:
    counters = np.zeros(records.STACK_WORDS, np.int64)
    counters[records.STACK_CURSOR], counters[records.STACK_DROPPED] = size, dropped
    counters[records.STACK_REFUSED_AT] = records.NONE_REFUSED
    return counters.tobytes()


class Stack(Container):
    """`capacity` is for each rank; `size`, `dropped` and `numpy()` cover all ranks. All of it is collective."""

    communicator: Communicator

    def __init__(
        self, dtype: Any, capacity: int, *, name: str | None = None, comm: Any = None, memory: str = "device"
    ) -> None:
        self.dtype, self.name = checked_dtype("krn.Stack", dtype), name
        self.capacity = checked_count("krn.Stack", "the capacity", capacity)
        kind = checked_memory("krn.Stack", memory)
        with LOCK:
            self.communicator = communicator_of(comm)
            self.communicator.note(f"krn.Stack({type_name(self.dtype)}, {self.capacity})")
            self.communicator.users.add(self)
            self.number = self.communicator.next_store_number()
            self.slots = Store((self.capacity,), self.dtype, SOLO, kind)
            self.counters = Store((), np.dtype(f"V{len(_counters())}"), SOLO, counted=False)
            self._clear()

    @property
    def shape(self) -> Shape:
        """As a `read` accessor sees it."""
        return (self.size,)

    def _clear(self) -> None:
        with LOCK:
            self.communicator.note(f"stack {self.number}.clear()")
            access.fill(self.counters, _counters())
            self._counts: list[tuple[int, ...]] | None = [(0, 0)] * self.communicator.size
            self.may_have_refused = False  # in the last launch; the counters must then be settled before the next

    def clear(self) -> None:
        """Empty it, and set `dropped` to 0."""
        if (steps := recorded_steps()) is None:
            self._clear()
        else:
            steps.append(Step(self._clear))

    def note_push(self) -> None:
        self._counts, self.may_have_refused = None, True
        self.slots.version += 1

    def _read_counts(self) -> list[tuple[int, ...]]:
        if self._counts is None:
            self.communicator.note(f"reading the size of stack {self.number}")
            words = np.frombuffer(access.read_local(self.counters, ()).tobytes(), np.int64).tolist()
            self.may_have_refused = words[records.STACK_REFUSED_AT] != records.NONE_REFUSED
            size = min(words[records.STACK_CURSOR], words[records.STACK_REFUSED_AT])
            self._counts = list(
                map(_COUNTS.unpack, self.communicator.share(_COUNTS.pack(size, words[records.STACK_DROPPED])))
            )
        return self._counts

    def sizes(self) -> list[int]:
        """Of each rank."""
        return [size for size, _ in self._read_counts()]

    @property
    def size(self) -> int:
        with host_call(self.communicator, f"stack {self.number}.size", reads=True):
            return sum(self.sizes())

    @property
    def dropped(self) -> int:
        """The slots that were refused since it was last cleared."""
        with host_call(self.communicator, f"stack {self.number}.dropped", reads=True):
            return sum(dropped for _, dropped in self._read_counts())

    def __len__(self) -> int:
        return self.size

    def numpy(self) -> Array:
        """A copy of all ranks' items."""
        with host_call(self.communicator, f"stack {self.number}.numpy()", reads=True):
            items = self.as_store(self.slots.device, written=False)
            return access.read_everywhere(items, whole(items.shape)).view(self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def copy(self) -> Stack:
        """An independent stack, copied where the items lie."""
        with host_call(self.communicator, f"stack {self.number}.copy()"):
            made = Stack(self.dtype, self.capacity, name=self.name, comm=self.communicator)
            made.slots, made.counters = self.slots.copy(), self.counters.copy()
            made._counts, made.may_have_refused = self._counts, self.may_have_refused
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        self.require_one_rank_to_pickle()
        with LOCK:
            return _unpickled, (self.numpy(), self.dropped, self.capacity, self.name, self.slots.kind)

    def as_store(self, device: Device, written: bool) -> Store:
        """All ranks' items, in the order of the ranks, as one buffer that lies in the stack's own memory."""
        sizes = self.sizes()
        home = tuple(((end - n, end),) if n else None for end, n in zip(accumulate(sizes), sizes, strict=True))
        store = Store((sum(sizes),), self.dtype, self.communicator)
        store.lent = True
        store.set_holes(())
        owners = [(box, rank) for rank, box in enumerate(home) if box is not None]
        store.placement = store.placement.but(
            directory=store.placement.directory.after_writes(owners), home=home, settled=True
        )
        if (mine := home[self.communicator.rank]) is not None:
            slots = access.resident(self.slots, device, written)
            store.chunks = [[Plane(device, slots.allocation, store.shape, mine, self.dtype.itemsize)]]
            store.placement = store.placement.but(blocks=(Block(device.name, mine, (mine,)),))
        return store

    def __repr__(self) -> str:
        return f"<krn.Stack of {type_name(self.dtype)}, capacity {self.capacity}>"


def _unpickled(items: Array, dropped: int, capacity: int, name: str | None, memory: MemoryKind) -> Stack:
    with LOCK:
        made = Stack(items.dtype, capacity, name=name, comm=SOLO, memory=memory)
        access.write(made.slots, whole(items.shape), items)
        access.fill(made.counters, _counters(len(items), dropped))
        made._counts = [(len(items), dropped)]
    return made
