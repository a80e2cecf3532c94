"""What the ranks of a split launch compare: its scalars, and the arrays and collections that each has for itself."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from krn.compiler.boxes import slices
from krn.compiler.signature import AccessorParameter
from krn.dsl.layout import dtype_of
from krn.runtime.arrays.host import Array
from krn.runtime.compiled.launch_shape import LaunchShape
from krn.runtime.containers.collection import Collection
from krn.runtime.launching.arrangement import Arrangement
from krn.runtime.launching.slots import Integers
from krn.runtime.ranks.checksums import checksum, checksum_for, digest

UNKNOWN = -1  # stands for the checksum of an array on a device
_KEPT_LAUNCHES = 1024


def describe_launch(detail: tuple[Arrangement, bytes, Integers]) -> str:
    """The integers are those that ranks agree on, and then the buffers' numbers."""
    arrangement, packed, integers = detail
    specialization, names = arrangement.specialization, arrangement.names
    block, agreed = specialization.value_block, names.fixed + names.free
    values = np.frombuffer(packed, dtype_of(block), 1)[0] if packed else {}
    given: dict[str, object] = dict(zip(agreed, integers, strict=False))
    given |= {name: str(values[name])[:40] for name, _ in block.fields}
    settings = ", ".join(f"{name}={value}" for name, value in given.items())
    return f"{specialization.title}({settings}) on buffers {', '.join(map(str, integers[len(agreed) :]))}"


def is_compared(launch_shape: LaunchShape, accessor: AccessorParameter, check: str) -> bool:
    """Without checks, an inspector's input still needs a checksum, which tells when to inspect again."""
    return check != "off" or accessor.name in launch_shape.specialization.index_inputs


class Comparison:
    """From an operand to a checksum of what the launch may load. The rest may differ, as after `numpy.empty`."""

    def __init__(self, arrangement: Arrangement, accessor: AccessorParameter) -> None:
        self._arrangement, self._accessor = arrangement, accessor
        self._has_indices = accessor.name in arrangement.specialization.index_inputs
        self._known: dict[Integers, Callable[[Any], int]] = {}  # a `Recent` takes longer to make room

    def of(self, integers: Integers, operand: object) -> int:
        if (of := self._known.get(integers)) is None:
            if len(self._known) == _KEPT_LAUNCHES:
                self._known.clear()
            of = self._known[integers] = self._function(integers, operand)
        return of(operand)

    def _function(self, integers: Integers, operand: object) -> Callable[[Any], int]:
        if not isinstance(operand, np.ndarray):
            return Collection.checksum if isinstance(operand, Collection) else lambda _: UNKNOWN
        arrangement, specialization = self._arrangement, self._arrangement.specialization
        has_work = specialization.is_program or arrangement.has_work(integers)
        loaded = specialization.loaded(self._accessor, arrangement.named(integers)) if has_work else ()
        of: Callable[[Array], int] = digest if self._has_indices else checksum
        if len(loaded) != 1:
            return partial(_of_slices, of, [(*slices(box), ...) for box in loaded])
        index: tuple[Any, ...] = (*slices(loaded[0]), ...)
        part = operand[index]
        of = of if self._has_indices else checksum_for(part)
        return of if part.size == operand.size else lambda array: of(array[index])


def _of_slices(of: Callable[[Array], int], indices: list[tuple[Any, ...]], array: Array) -> int:
    return hash(tuple([of(array[index]) for index in indices]))
