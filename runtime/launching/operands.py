"""Turns a call's arrays and containers into the operands that a site takes, with copies where it cannot take them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from krn.backends.errors import LaunchError
from krn.compiler import arguments
from krn.compiler.boxes import whole
from krn.compiler.signature import AccessorParameter
from krn.runtime.arrays.dtypes import native
from krn.runtime.arrays.host import Array, copy_into
from krn.runtime.binding.binder import Call
from krn.runtime.containers.base import Container
from krn.runtime.containers.buffer import Buffer
from krn.runtime.containers.collection import Collection
from krn.runtime.containers.operands import DeviceArray, Operand
from krn.runtime.containers.stack import Stack
from krn.runtime.launching.agreement import Comparison, is_compared
from krn.runtime.launching.arrangement import Arrangement
from krn.runtime.launching.setting import Setting
from krn.runtime.launching.slots import SliceNames, Slot, stride_names
from krn.runtime.launching.stacks import store_back
from krn.runtime.launching.staging import stage
from krn.runtime.memory import access
from krn.runtime.memory.store import Store
from krn.runtime.ranks.communicator import Communicator
from krn.runtime.ranks.world import SOLO

Accessors = tuple[AccessorParameter, ...]


def communicator_for(call: Call) -> Communicator:
    communicators = {
        operand.communicator: name
        for name, operand in call.operands.items()
        if isinstance(operand, Container) and operand.communicator is not None
    }
    if len(communicators) > 1:
        (one, first), (other, second), *_ = communicators.items()
        raise LaunchError(
            f"{call.launch_shape.specialization.title}: {first} and {second} belong to different communicators, of "
            f"{one.size} and {other.size} ranks; a buffer that a local launch returned belongs to its process alone"
        )
    return next(iter(communicators), SOLO)


def grouped(call: Call) -> list[tuple[Operand, Accessors]]:
    """Each different operand, with the accessors that it is passed for."""
    groups: dict[int, list[AccessorParameter]] = {}
    for accessor in call.launch_shape.signature.accessors:
        if accessor.name in call.operands:
            operand = call.operands[call.aliases.get(accessor.name, accessor.name)]
            # Reading an array twice is as good as reading two.
            is_apart = not isinstance(operand, Container) and accessor.mode == "read" and not call.aliases
            groups.setdefault(id(accessor if is_apart else operand), []).append(accessor)
    # Of two views of one array, only one may be writable.
    return [
        (call.operands[next((each for each in own if each.mode != "read"), own[0]).name], tuple(own))
        for own in groups.values()
    ]


class Given:
    """What a site is given for a call, and what is left to do when its launch has returned."""

    def __init__(self, call: Call, setting: Setting) -> None:
        self._call, self._setting, self.communicator = call, setting, communicator_for(call)
        specialization = call.launch_shape.specialization
        self._is_program = specialization.is_program  # which takes only whole, dense operands
        self._numbers = {own.name: number for number, own in enumerate(specialization.signature.accessors)}
        self._slots: dict[int, Slot] = {}
        self._firsts: dict[Store, int] = {}
        self._integers = dict(call.launch_shape.values)
        self.operands: list[Any] = [None] * len(self._numbers)
        self.afterwards: list[Callable[[], object]] = []
        self.held: dict[str, object] = {}  # the memory behind each pointer
        self.is_plain = True  # all operands are used as they are
        for operand, accessors in grouped(call):
            self._add(operand, accessors)
        slots = tuple(self._slots[number] for number in range(len(self.operands)))
        self.arrangement = Arrangement(specialization, setting, self.communicator, slots, bool(call.aliases))

    def integers(self, arrangement: Arrangement) -> tuple[int, ...]:
        """`arrangement` equals this one's, and may have its names at hand."""
        return tuple(self._integers[name] for name in arrangement.names.all)

    def checksums(self) -> tuple[int, ...]:
        launch_shape, found = self._call.launch_shape, []
        for accessor in launch_shape.signature.accessors if self.communicator.size > 1 else ():
            operand = self._call.operands[accessor.name]
            is_own = not isinstance(operand, Buffer | Stack) and is_compared(
                launch_shape, accessor, self._setting.check
            )
            found.append(
                Comparison(self.arrangement, accessor).of(self.integers(self.arrangement), operand) if is_own else 0
            )
        return tuple(found)

    def _put(self, accessors: Accessors, operand: Any, kind: Any, **slot: Any) -> None:
        first = self._numbers[accessors[0].name]
        first = self._firsts.setdefault(operand, first) if kind == "store" else first
        for accessor in accessors:
            number = self._numbers[accessor.name]
            self.operands[number], self._slots[number] = operand, Slot(kind, first, **slot)

    def _add(self, operand: Operand, accessors: Accessors) -> None:
        device, is_written = self._setting.device, any(accessor.mode != "read" for accessor in accessors)
        if isinstance(operand, Buffer):
            self._add_buffer(operand, accessors, is_written)
        elif isinstance(operand, Stack) and accessors[0].mode == "push":
            self._integers[arguments.capacity(accessors[0].name)] = operand.capacity
            self._put(accessors, operand, "stack")
        elif isinstance(operand, Stack):
            items, self.is_plain = operand.as_store(device, is_written), False
            self._put(accessors, items, "store")
            if is_written:
                self.afterwards.append(partial(store_back, items, items.placement.home, list(items.chunks), device))
        elif isinstance(operand, Collection) and not is_written:
            plane = self.held[accessors[0].name] = access.resident(operand.as_store(), device, written=False)
            self._put(accessors, plane.handle, "pointer")
        elif isinstance(operand, Collection):
            array, self.is_plain = operand.numpy(), False
            self._add_array(array, accessors, is_written)
            self.afterwards.append(partial(operand.replace, array))
        else:
            assert not isinstance(operand, Container)
            self._add_array(operand, accessors, is_written)

    def _add_buffer(self, buffer: Buffer, accessors: Accessors, is_written: bool) -> None:
        if (slicing := buffer.slicing) is None:
            self._put(accessors, buffer.store, "store")
        elif self._is_program:
            copy, self.is_plain = buffer.copy(), False
            self._put(accessors, copy.store, "store")
            self.afterwards += [partial(buffer.__setitem__, ..., copy)] * is_written
        else:
            pattern = slicing.pattern(buffer.store.shape)
            self._put(accessors, buffer.store, "store", pattern=pattern)
            for accessor in accessors:
                names = sum(SliceNames.of(accessor.name, pattern), ())
                self._integers.update(zip(names, slicing.begins + slicing.steps + buffer.store.shape, strict=True))

    def _add_array(self, array: Array | DeviceArray, accessors: Accessors, is_written: bool) -> None:
        if self.communicator.size > 1 and is_written:
            self._add_shared_array(array, accessors)
            return
        dense_only, is_overwritten = self._is_program or self._setting.is_full, partial(self._is_overwritten, accessors)
        staged = stage(array, accessors, self._setting.device, dense_only, is_overwritten)
        self._put(accessors, staged.allocation.handle, "pointer", addressing=staged.strides.addressing)
        self.held[accessors[0].name] = staged.allocation
        self.is_plain &= staged.in_place
        self.afterwards.append(staged.write_back)
        for accessor in accessors:
            self._integers.update(zip(stride_names(accessor), staged.strides.elements, strict=False))

    def _is_overwritten(self, accessors: Accessors) -> bool:
        return len(accessors) == 1 and accessors[0].name in self._call.launch_shape.overwritten

    def _add_shared_array(self, array: Array | DeviceArray, accessors: Accessors) -> None:
        """What a split launch writes to an array must reach every rank's, so it goes through a store."""
        data, copy = array.to_host() if isinstance(array, DeviceArray) else (array, array)
        store, self.is_plain = Store(copy.shape, native(copy.dtype), self.communicator), False
        self._put(accessors, store, "store")
        if not copy.size:
            return
        access.write_replicas(store, whole(copy.shape), copy)

        def read_back() -> None:
            store.communicator.share(b"")
            copy_into(copy, access.read_everywhere(store, whole(copy.shape)).view(store.dtype))
            if isinstance(array, DeviceArray):
                array.from_host(data)

        self.afterwards.append(read_back)
