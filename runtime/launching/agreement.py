"""What the ranks of a split launch compare of its arrays and collections, which each rank has for itself."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from krn.compiler.boxes import Boxes, disjoint, whole
from krn.runtime.arrays.host import Array, view_of
from krn.runtime.binding.binder import Call
from krn.runtime.containers.collection import Collection
from krn.runtime.launching.setting import Setting
from krn.runtime.ranks.checksums import checksum, checksum_for


def comparisons(call: Call, setting: Setting) -> dict[str, Callable[..., int]]:
    """For each such accessor, the function from its operand to a checksum of what the launch may load.

    The rest may differ, as in an output from `numpy.empty`.
    """
    found: dict[str, Callable[..., int]] = {}
    geometry = call.geometry
    for accessor in () if setting.check == "off" or geometry.is_empty else geometry.signature.accessors:
        operand = call.operands[accessor.name]
        if isinstance(operand, Collection):
            found[accessor.name] = Collection.checksum
        elif isinstance(operand, np.ndarray):
            footprint = geometry.whole_footprints[accessor.name]
            loaded = disjoint(footprint.reads + (footprint.writes if accessor.mode in ("reduce", "atomic") else ()))
            if loaded == (whole(operand.shape),):
                found[accessor.name] = checksum_for(operand)
            elif loaded:
                found[accessor.name] = partial(_of_boxes, loaded)
    return found


def _of_boxes(boxes: Boxes, array: Array) -> int:
    return hash(tuple(checksum(view_of(array, box, whole(array.shape))) for box in boxes))
