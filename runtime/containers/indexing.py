"""NumPy's basic indices, as a box of a buffer and an index into that box."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from krn.compiler.boxes import Shape, extents
from krn.compiler.signature import Box
from krn.runtime.arrays.values import shown
from krn.runtime.errors import BadIndexError


@dataclass(frozen=True)
class Selection:
    box: Box
    inner: tuple[Any, ...]  # picks the selected elements from an array of the box

    @property
    def shape(self) -> Shape:
        return tuple(np.broadcast_to(False, extents(self.box))[self.inner].shape)

    @property
    def steps(self) -> tuple[int, ...]:
        return tuple(item.step for item in self.inner if isinstance(item, slice))

    @property
    def is_dense(self) -> bool:
        """Whether it takes all of the box, in order."""
        return all(step == 1 for step in self.steps)


def expanded(index: Any, shape: Shape) -> list[Any]:
    """An item for each axis, and the Nones that add axes."""
    items = list(index) if isinstance(index, tuple) else [index]
    dots = [position for position, item in enumerate(items) if item is Ellipsis]
    spare = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    if len(dots) > 1 or spare < 0:
        raise BadIndexError(f"the index {index!r} has too many items for shape {shape}")
    at = dots[0] if dots else len(items)
    return [*items[:at], *[slice(None)] * spare, *items[at + 1 :]]


def select(index: Any, shape: Shape) -> Selection:
    box: list[tuple[int, int]] = []
    inner: list[Any] = []
    for item in expanded(index, shape):
        if item is None:
            inner.append(None)
            continue
        axis, extent = len(box), shape[len(box)]
        if isinstance(item, slice):
            try:
                taken = range(*item.indices(extent))
            except (TypeError, ValueError) as error:
                raise BadIndexError(f"axis {axis}: {error}") from None
            box.append((min(taken[0], taken[-1]), max(taken[0], taken[-1]) + 1) if taken else (0, 0))
            inner.append(slice(None, None, taken.step if len(taken) > 1 else 1))
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            position = operator.index(item)
            if not -extent <= position < extent:
                raise BadIndexError(f"index {position} is outside axis {axis} of a buffer with shape {shape}")
            box.append((position % extent, position % extent + 1))
            inner.append(0)
        else:
            raise BadIndexError(f"a buffer takes integers, slices, ... and None, not {shown(item)}; index its .numpy()")
    return Selection(tuple(box), tuple(inner))
