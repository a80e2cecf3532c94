"""The memory of a running program's buffers: bare blocks on one device, or stores wherever they lie."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from math import prod
from typing import Any, Generic, TypeVar

import numpy as np

from krn.backends.device import Allocation, whole_region
from krn.compiler.boxes import Shape, whole
from krn.compiler.program.calls import Calls
from krn.dsl.layout import dtype_of, size_of
from krn.runtime.devices import host
from krn.runtime.launching.arrangement import Arrangement
from krn.runtime.memory import access, copies
from krn.runtime.memory.plane import Plane
from krn.runtime.memory.store import DATA, Store
from krn.runtime.planning.moves import claimed
from krn.runtime.planning.slicing import Slicing
from krn.runtime.process import COUNTERS

Held = TypeVar("Held")
KEPT_BYTES = 1 << 20  # a temporary up to this size keeps its memory for the next call


class Memory(ABC, Generic[Held]):
    """For one call. Swaps permute `held`, and `operands` with it."""

    has_shapes = False  # else a buffer is only bytes, which serve for any shape

    def __init__(self, arrangement: Arrangement, calls: Calls) -> None:
        self._device, self._communicator, self._calls = arrangement.setting.device, arrangement.communicator, calls
        self.held: dict[str, Held] = {}
        self.operands: dict[str, Any] = {}  # as a site takes them
        self._homes: dict[str, Held] = {}  # of the parameters that are swapped

    @abstractmethod
    def allocate(self, name: str, shape: Shape) -> None: ...

    @abstractmethod
    def fill(self, name: str, shape: Shape, pattern: bytes) -> None: ...

    @abstractmethod
    def fetch(self, name: str) -> int:
        """Raises a pending fault."""

    def reshape(self, name: str, shape: Shape) -> None:
        """Only if it `has_shapes`."""
        raise NotImplementedError

    def must_replace(self, name: str, shape: Shape) -> bool:
        """Whether `allocate` would give up memory that queued work may still use."""
        return name in self.held

    def keeps(self, name: str) -> bool:
        """Whether its memory outlasts a `Free`."""
        return False

    def free(self, name: str) -> None:
        self.held.pop(name, None)
        self.operands.pop(name, None)

    def swap(self, first: str, second: str) -> None:
        held, operands = self.held, self.operands
        held[first], held[second] = held[second], held[first]
        operands[first], operands[second] = operands[second], operands[first]

    def _copy_home(self, names: list[str], copy: Callable[[Held, Held], None], spare: Callable[[Held], Held]) -> None:
        """Copies the parameters' contents into their own memory, in an order that overwrites none of them."""
        while names:
            taken = {id(self.held[name]) for name in names}
            if (name := next((own for own in names if id(self._homes[own]) not in taken), None)) is None:
                copy(self.held[names[0]], aside := spare(self._homes[names[0]]))
                self.held[names[0]] = aside
            else:
                copy(self.held[name], self._homes[name])
                names.remove(name)


def borrowed(device: Any, handle: Any, size: int) -> Allocation:
    """Memory that the caller keeps alive."""
    if device is not host() or not size:
        return Allocation(handle, size, None)
    memory: Any = (ctypes.c_char * size).from_address(handle)
    return Allocation(handle, size, None, np.frombuffer(memory, np.uint8))


class Blocks(Memory[Allocation]):
    """On one rank, where each buffer is whole on the device for all of the call."""

    def __init__(self, arrangement: Arrangement, calls: Calls) -> None:
        super().__init__(arrangement, calls)
        self._stores: dict[str, Store] = {}  # the parameters that can take another block for their own
        self._own: set[Allocation] = set()  # what only temporaries have had
        self._sizes = {name: size_of(element) for name, element in calls.elements.items()}

    def enter(self, name: str, operand: Any, size: int, is_written: bool, is_overwritten: bool) -> None:
        if isinstance(operand, Store):
            is_own, placement = size and operand.exported is None, operand.placement
            if is_own and (is_overwritten or (is_written and not (placement.directory.owners or placement.tracked))):
                operand.claim(self._device, overwritten=True)
                allocation = operand.chunks[0][DATA].allocation
            else:
                allocation = access.bring_whole(operand, self._device, is_written).allocation
            if operand.may_have_holes and is_written:
                operand.set_holes(())
            if is_own and operand.kind == "device" and not operand.lent:
                self._stores[name] = operand
        elif name in self._calls.swapped or name in self._calls.filled:
            allocation = borrowed(self._device, operand, size)
        else:
            self.operands[name] = operand
            return
        self.held[name], self.operands[name] = allocation, allocation.handle
        if name in self._calls.swapped:
            self._homes[name] = Allocation(allocation.handle, size, allocation, allocation.host)
            self.held[name] = self._homes[name]

    def allocate(self, name: str, shape: Shape) -> None:
        if self.must_replace(name, shape):
            self.free(name)
        if name not in self.held:
            self.held[name] = allocation = self._device.allocate(prod(shape) * self._sizes[name])
            self.operands[name] = allocation.handle
            self._own.add(allocation)

    def must_replace(self, name: str, shape: Shape) -> bool:
        return name in self.held and self.held[name].size < prod(shape) * self._sizes[name]

    def keeps(self, name: str) -> bool:
        return name in self.held and self.held[name].size <= KEPT_BYTES

    def free(self, name: str) -> None:
        if (allocation := self.held.get(name)) in self._own:
            self._own.remove(allocation)
            self._device.recycle(allocation)
        super().free(name)

    def fill(self, name: str, shape: Shape, pattern: bytes) -> None:
        if size := prod(shape) * len(pattern):
            self._device.fill(whole_region(self.held[name], size), pattern)

    def fetch(self, name: str) -> int:
        self._communicator.settle()
        value = np.empty(1, dtype_of(self._calls.elements[name]))
        self._device.download(whole_region(self.held[name], value.nbytes), value)
        COUNTERS.bytes_from_device += value.nbytes * (self._device is not host())
        return int(value[0])

    def leave(self) -> None:
        """Gives each parameter its contents back, and keeps only the small temporaries."""
        if self._homes:
            self._bring_home()
        held, spent, lasting = self.held, self._own, self._calls.lasting
        self.held, self.operands, self._stores, self._own = {}, {}, {}, set()
        for name, own in held.items():
            if own.size <= KEPT_BYTES and name in lasting:
                self.held[name], self.operands[name] = own, own.handle
                if own in spent:
                    spent.remove(own)
                    self._own.add(own)
        for allocation in spent:
            self._device.recycle(allocation)

    def _bring_home(self) -> None:
        away = [name for name, home in self._homes.items() if self.held[name] is not home and home.size]
        foreign = {id(home) for name, home in self._homes.items() if name not in self._stores}
        adopted = [name for name in away if name in self._stores and self.held[name].size == self._homes[name].size]
        adopted = [name for name in adopted if id(self.held[name]) not in foreign]
        if adopted != away:  # a block that one takes over could be another's home
            self._copy_home(away, self._copy, lambda home: self._device.allocate(home.size))
        for name in away if adopted == away else ():
            store = self._stores[name]
            plane = Plane(self._device, _owner(self.held[name]), store.shape, whole(store.shape), store.dtype.itemsize)
            store.chunks = [[plane]]
            self._own.discard(self.held[name])
        self._homes = {}

    def _copy(self, source: Allocation, target: Allocation) -> None:
        size = min(source.size, target.size)
        self._device.copy(whole_region(source, size), whole_region(target, size))


def _owner(allocation: Allocation) -> Allocation:
    return allocation.owner if isinstance(allocation.owner, Allocation) else allocation


class Stores(Memory[Store]):
    """On several ranks, or where launches must keep track of what is written. Each then moves what it needs."""

    has_shapes = True

    def __init__(self, arrangement: Arrangement, calls: Calls) -> None:
        super().__init__(arrangement, calls)
        self._cells = {own.name for own in calls.program.temporaries if own.is_cell}
        self._written = {own.name for own in calls.program.signature.accessors if own.mode != "read"}

    def enter(self, name: str, operand: Any, shape: Shape, kinds: Mapping[str, str]) -> None:
        if kinds[name] == "store" and not isinstance(operand, Store):
            operand = self._lent(operand, shape, dtype_of(self._calls.elements[name]))
        self.operands[name] = operand
        if kinds[name] == "store":
            self.held[name] = operand
        if name in self._calls.swapped or (name in self._calls.reshaped and name in self._written & {*self.held}):
            self._homes[name] = operand

    def _lent(self, handle: Any, shape: Shape, dtype: np.dtype[Any]) -> Store:
        store = Store(shape, dtype, self._communicator, counted=False)
        if store.nbytes:
            store.chunks = [
                [Plane(self._device, borrowed(self._device, handle, store.nbytes), shape, whole(shape), dtype.itemsize)]
            ]
            store.lent, store.exported = True, self._device
            store.placement = claimed(store.placement, self._device.name).but(exported=self._device.name)
            store.set_holes(())
        return store

    def allocate(self, name: str, shape: Shape) -> None:
        if name not in self.held or self.held[name].shape != shape:
            store = Store(
                shape, dtype_of(self._calls.elements[name]), self._communicator, counted=name not in self._cells
            )
            store.set_holes(())
            self.held[name] = self.operands[name] = store

    def reshape(self, name: str, shape: Shape) -> None:
        """The buffer stays so until a launch needs another shape."""
        if (old := self.held.get(name)) is None or old.shape == shape:
            return
        self._communicator.postponed.finish()
        is_whole = not old.holes() and not old.placement.tracked
        if is_whole and not old.placement.directory.owners:
            new = Store(shape, old.dtype, self._communicator)
        else:
            new = copies.reshaped(old, Slicing.whole(old.shape), shape)
        if is_whole:
            new.set_holes(())
        self.held[name] = self.operands[name] = new

    def fill(self, name: str, shape: Shape, pattern: bytes) -> None:
        access.fill(self.held[name], pattern)

    def fetch(self, name: str) -> int:
        store = self.held[name]
        self._communicator.note("a program reads a value")
        self._communicator.settle()
        return int(access.read_everywhere(store, whole(store.shape)).view(store.dtype).item())

    def leave(self) -> None:
        for name, home in self._homes.items():
            self.reshape(name, home.shape)
        away = [name for name, home in self._homes.items() if self.held[name] is not home]
        stores = [store for name in away for store in (self.held[name], self._homes[name])]
        is_free = all(store.exported is None and store.kind == "device" for store in stores)
        self._copy_home(
            away, _move if is_free else _assign, lambda home: Store(home.shape, home.dtype, home.communicator)
        )


def _assign(source: Store, target: Store) -> None:
    everything = Slicing.whole(source.shape)
    copies.assign(target, everything, source, everything)


def _move(source: Store, target: Store) -> None:
    """The source is not used again."""
    target.set_holes(source.holes())
    target.version += 1
    target.keep_only(source.chunks)
    target.placement, target.suspect = source.placement, source.suspect
