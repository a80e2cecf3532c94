"""Refuses arguments that overlap in memory where one of them is written."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import combinations
from typing import Literal

import numpy as np

from krn.backends.errors import LaunchError
from krn.compiler.reports import OVERLAP, SAME_ARRAY
from krn.runtime.arrays.host import Array
from krn.runtime.compiled.launch_shape import LaunchShape
from krn.runtime.containers.buffer import Buffer
from krn.runtime.containers.operands import DeviceArray, Operand

_MOST_WORK = 100_000  # for NumPy's exact test; past it, arrays count as overlapping


def _addresses(operand: Operand) -> tuple[object, Array | None]:
    """The OpenCL buffer that the operand is in, if any, and an array that lies where it does, if another could."""
    if isinstance(operand, np.ndarray):
        return None, operand
    layout = operand.layout if isinstance(operand, DeviceArray) else operand.exported_layout()
    return (None, None) if layout is None else (layout.memory, layout.as_numpy())


def _share_memory(first: Array, second: Array) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _are_same(first: Array, second: Array) -> bool:
    strides = zip(first.shape, first.strides, second.strides, strict=False)
    return (first.ctypes.data, first.shape, first.dtype) == (second.ctypes.data, second.shape, second.dtype) and all(
        extent == 1 or one == other for extent, one, other in strides
    )


def relation_of(one: Operand, other: Operand) -> Literal["same", "overlapping", "apart"]:
    if one is other:
        return "same"
    if isinstance(one, Buffer) and isinstance(other, Buffer) and one.store is other.store:
        first, second = one.elements, other.elements
        return "apart" if not first.meets(second) else "same" if first == second else "overlapping"
    (memory, here), (other_memory, there) = _addresses(one), _addresses(other)
    if here is None or there is None or memory is not other_memory or not _share_memory(here, there):
        return "apart"
    return "same" if _are_same(here, there) else "overlapping"


def overlaps_itself(array: Array) -> bool:
    """Whether two indices may name one element, as after broadcasting."""
    if array.flags.c_contiguous or array.flags.f_contiguous:
        return False
    for axis in range(array.ndim):
        # Two indices that first differ on this axis collide just if the same two do after a shift towards 0.
        rest = array[(0,) * axis]
        if len(rest) > 1 and _share_memory(rest[:1], rest[1:]):
            return True
    return False


def find_aliases(launch_shape: LaunchShape, operands: Mapping[str, Operand]) -> dict[str, str]:
    """For each accessor that is the same written array as an earlier one, that one's name."""
    signature = launch_shape.signature
    aliases: dict[str, str] = {}
    given = [accessor for accessor in signature.accessors if accessor.name in operands]
    for first, second in combinations(given, 2):
        if first.mode == second.mode == "read":
            continue
        one, other = operands[first.name], operands[second.name]
        if (relation := relation_of(one, other)) == "apart":
            continue
        if relation == "overlapping":
            written = (second if first.mode == "read" else first).name
            raise LaunchError(
                f"{launch_shape.specialization.title}: {OVERLAP.format(first.name, second.name, written)}"
            )
        is_plain = {first.mode, second.mode} <= {"read", "write", "readwrite"}
        if not launch_shape.is_empty and not (is_plain and launch_shape.own_elements(first.name, second.name)):
            raise LaunchError(f"{launch_shape.specialization.title}: {SAME_ARRAY.format(first.name, second.name)}")
        aliases.setdefault(second.name, aliases.get(first.name, first.name))
    return aliases
