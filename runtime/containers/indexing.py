"""NumPy's basic indices, as slicings."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from krn.compiler.boxes import Shape
from krn.runtime.arrays.values import shown
from krn.runtime.errors import BadIndexError
from krn.runtime.planning.slicing import Slicing


@dataclass(frozen=True)
class Selection:
    slicing: Slicing
    inner: tuple[Any, ...]  # adds the axes of the Nones to an array of the slicing's shape

    @property
    def shape(self) -> Shape:
        lengths = iter(self.slicing.shape)
        return tuple(1 if item is None else next(lengths) for item in self.inner)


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
    axes: list[int | range] = []
    inner: list[Any] = []
    for item in expanded(index, shape):
        if item is None:
            inner.append(None)
            continue
        axis, extent = len(axes), shape[len(axes)]
        if isinstance(item, slice):
            try:
                axes.append(range(*item.indices(extent)))
            except (TypeError, ValueError) as error:
                raise BadIndexError(f"axis {axis}: {error}") from None
            inner.append(slice(None))
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            position = operator.index(item)
            if not -extent <= position < extent:
                raise BadIndexError(f"index {position} is outside axis {axis} of a buffer with shape {shape}")
            axes.append(position % extent)
        else:
            raise BadIndexError(f"a buffer takes integers, slices, ... and None, not {shown(item)}; index its .numpy()")
    return Selection(Slicing.of(axes), tuple(inner))
