"""What the ranks of a split launch compare: its scalars, and the arrays and collections that each has for itself."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from krn.compiler.boxes import Boxes, disjoint, slices, whole
from krn.compiler.signature import AccessorParameter
from krn.dsl.layout import dtype_of
from krn.runtime.arrays.host import Array
from krn.runtime.compiled.launch_shape import LaunchShape
from krn.runtime.containers.collection import Collection
from krn.runtime.launching.arrangement import Arrangement
from krn.runtime.launching.slots import Integers
from krn.runtime.ranks.checksums import checksum, checksum_for, digest

UNKNOWN = -1  # stands for the checksum of an array on a device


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


def comparison(
    arrangement: Arrangement, integers: Integers, accessor: AccessorParameter, operand: object
) -> Callable[[Any], int]:
    """From such an operand to a checksum of what the launch may load. The rest may differ, as after `numpy.empty`."""
    has_indices = accessor.name in arrangement.specialization.index_inputs
    if isinstance(operand, Collection):
        return Collection.checksum
    if not isinstance(operand, np.ndarray):
        return lambda _: UNKNOWN
    loaded: Boxes = ()
    if arrangement.specialization.is_program or arrangement.has_work(integers):
        footprint = arrangement.specialization.footprint(accessor.name, arrangement.named(integers))
        loaded = footprint.reads + (footprint.writes if accessor.mode in ("reduce", "atomic") else ())
    if len(loaded) > 1:
        loaded = disjoint(loaded)
    if loaded == (whole(operand.shape),):
        return digest if has_indices else checksum_for(operand)
    return partial(_of_slices, digest if has_indices else checksum, [(*slices(box), ...) for box in loaded])


def _of_slices(of: Callable[[Array], int], indices: list[tuple[Any, ...]], array: Array) -> int:
    return hash(tuple([of(array[index]) for index in indices]))
