"""One round of a recording as bare calls of a device, which is good while its buffers stay where they are."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any
from weakref import ref

from krn.compiler.records import FAULT_OWNER
from krn.compiler.signature import Box
from krn.runtime.arrays.libraries import current_stream, is_tensor, note_write
from krn.runtime.containers.base import Container
from krn.runtime.containers.buffer import Buffer
from krn.runtime.containers.collection import Collection
from krn.runtime.containers.operands import DeviceArray
from krn.runtime.devices import host, is_cuda
from krn.runtime.launching.helpers import helper_launch
from krn.runtime.launching.launch import Launched
from krn.runtime.launching.runs import pack_ticket
from krn.runtime.launching.streams import ongoing_capture
from krn.runtime.memory.store import DATA, Store
from krn.runtime.planning.launches import SharedPlan
from krn.runtime.process import COUNTERS
from krn.runtime.ranks.world import SOLO
from krn.runtime.repeating.shortcuts import fault_words

Action = Callable[[], object]


def state_of(containers: Sequence[Container]) -> list[object]:
    """All that a tape relies on. It holds no memory, so that `free` still releases it."""
    state: list[object] = []
    for container in containers:
        assert isinstance(container, Buffer | Collection)
        store = container.store if isinstance(container, Buffer) else container.as_store()
        state += [ref(store), store.placement, getattr(container, "is_busy", 0)]
        state += [ref(chunk[DATA].allocation) for chunk in store.chunks]
    return state


def _fill(store: Store, block: int, box: Box, pattern: bytes) -> None:
    store.chunks[block][DATA].fill(box, pattern)


def actions_of(launched: Launched) -> list[Action] | None:
    """Of a plain launch that has just run. None if it did more than fill memory and call its program."""
    execution = launched.execution
    if execution.team is not SOLO or execution.setting.stream is not None or execution.setting.waits_for:
        return None
    actions: list[Action] = []
    for (store, _), plan in zip(execution.stores, launched.plan.uses, strict=True):
        assert isinstance(plan, SharedPlan)
        moves, block = plan.moves, plan.moves.target or 0
        if moves.is_new or moves.copies or len(moves.kept) < len(moves.during.blocks):
            return None
        for pattern, box in moves.fills:
            if store.kind != "device" or store.chunks[block][DATA].region(box).strides:
                return None
            actions.append(partial(_fill, store, block, box, pattern))
    for run in execution.late:
        handles = [execution.pointers[name].handle for name in run.arguments.pointers]
        arguments = pack_ticket(execution.ticket) + run.fixed + execution.call.packed_values() + run.padding
        actions.append(partial(run.launcher, arguments, handles, None))
    return actions


def _is_unmoved(array: DeviceArray) -> bool:
    """Whether another library's array has the same memory, and the library is still on the default stream."""
    if is_tensor(array.source) and array.source.data_ptr() != array.layout.address:
        return False
    return not current_stream(array.source, getattr(array.device, "ordinal", 0))


class Tape:
    def __init__(self, containers: Sequence[Container], launches: Sequence[Launched], actions: list[Action]) -> None:
        """There is at least one launch, and all are on one device."""
        self._containers, self._state = containers, state_of(containers)
        self._actions, self._launches = actions, len(launches)
        self._may_fault = {own.execution.call.geometry for own in launches if own.execution.may_fault}
        self._is_replayable = all(run.is_replayable for own in launches for run in own.execution.late)
        self._device: Any = launches[0].execution.setting.device
        self._record, self._thread = launches[0].execution.record, threading.current_thread()
        used = [
            (call.operands[accessor.name], accessor.mode != "read")
            for call in (own.execution.call for own in launches)
            for accessor in call.geometry.signature.accessors
        ]
        self._lent = list({id(own.source): own for own, _ in used if isinstance(own, DeviceArray)}.values())
        self._changed = [own.source for own, is_written in used if is_written and isinstance(own, DeviceArray)]
        self._written = {own.store for own, is_written in used if is_written and isinstance(own, Buffer)}
        if self._may_fault and self._device is not host():
            actions.append(helper_launch("seal_fault", self._device, self._record.allocation))
            actions[-1]()

    def is_current(self) -> bool:
        if threading.current_thread() is not self._thread or not all(map(_is_unmoved, self._lent)):
            return False
        if is_cuda(self._device) and ongoing_capture(self._device):
            return False
        return state_of(self._containers) == self._state

    def play(self, rounds: int) -> None:
        SOLO.watch.expect(self._record, *self._may_fault)
        SOLO.calls += 1
        for store in self._written if self._may_fault else ():
            store.suspect = self._record, SOLO.calls
        for array in self._changed:
            note_write(array)
        if self._device is host():
            self._play_on_host(rounds)
            return
        COUNTERS.launches += rounds * self._launches
        self._play_on_device(rounds)

    def _play_on_host(self, rounds: int) -> None:
        record, actions = fault_words(self._record.allocation.host), self._actions
        for _ in range(rounds):
            COUNTERS.launches += self._launches
            for action in actions:
                action()
            if record[FAULT_OWNER]:
                SOLO.settle()

    @cached_property
    def _play_on_device(self) -> Callable[[int], None]:
        if not (is_cuda(self._device) and self._is_replayable):
            return partial(_run, self._actions)
        play: Callable[[int], None] = self._device.graph(partial(_run, self._actions, 1), len(self._actions))
        return play


def _run(actions: Sequence[Action], rounds: int) -> None:
    for _ in range(rounds):
        for action in actions:
            action()
