"""Launches on buffers of which some elements have never been written."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial

from krn.compiler.boxes import Boxes, meet, without
from krn.compiler.signature import Footprint
from krn.runtime.faults.reports import unwritten_total
from krn.runtime.launching.arrangement import Arrangement, Operands
from krn.runtime.launching.slots import Integers
from krn.runtime.planning.slicing import in_store
from krn.runtime.recent import Recent

_KEPT_ANSWERS = 256


class Holes:
    def __init__(self, arrangement: Arrangement) -> None:
        self._arrangement = arrangement
        accessors = arrangement.signature.accessors
        numbers = [number for number, _ in arrangement.stores]
        self._loaded = [own for own in numbers if accessors[own].mode != "write" and arrangement.setting.check != "off"]
        self._writes: list[tuple[int, Callable[..., Boxes]]] = [
            (own, partial(self._writes_of, own)) for own in numbers if accessors[own].mode != "read"
        ]
        self._answers: Recent[Hashable, bool] = Recent(_KEPT_ANSWERS)

    def are_read(self, integers: Integers, operands: Operands) -> bool:
        """Whether the launch needs all checks, which then find the work-item and the element, and has not got them."""
        is_read = False
        for number in self._loaded:
            if holes := operands[number].holes():
                key = number, integers, holes
                if (answer := self._answers.get(key)) is None:
                    answer = self._answers.add(key, self._is_read(number, integers, operands[number].shape, holes))
                is_read |= answer
        return is_read and not self._arrangement.setting.is_full

    def _is_read(self, number: int, integers: Integers, shape: tuple[int, ...], holes: Boxes) -> bool:
        """Whether some load must be of a hole, or all that the accessor may load is."""
        signature = self._arrangement.signature
        accessor, footprint = signature.accessors[number], self._footprint(number, integers, shape)
        if accessor.mode == "reduce" and not accessor.dims and meet(footprint.writes, holes):
            # Its old value is added outside any work-item, where a kernel has no checks.
            self._arrangement.communicator.settle()
            raise unwritten_total(signature, accessor)
        loaded = () if accessor.mode == "readwrite" else footprint.reads + footprint.writes
        return meet((box for _, box in footprint.certain_reads), holes) or bool(loaded and not without(loaded, holes))

    def note_writes(self, integers: Integers, operands: Operands) -> None:
        for number, writes in self._writes:
            operands[number].note_written_later(writes, integers)

    def _writes_of(self, number: int, integers: Integers, shape: tuple[int, ...]) -> Boxes:
        return self._footprint(number, integers, shape).writes

    def _footprint(self, number: int, integers: Integers, shape: tuple[int, ...]) -> Footprint:
        own = self._arrangement
        footprint = own.launch_shape(integers).whole_footprints[own.signature.accessors[number].name]
        sliced = own.slicing(number, integers)
        return footprint if sliced is None else in_store(footprint, sliced, shape)
