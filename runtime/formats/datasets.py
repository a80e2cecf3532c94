"""An array that is read a box at a time, on its way to or from a file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np

from krn.compiler.boxes import Boxes, Shape, whole
from krn.compiler.signature import Box
from krn.runtime.arrays.dtypes import native
from krn.runtime.arrays.host import Array, view_of
from krn.runtime.errors import suggestion
from krn.runtime.memory import sliced
from krn.runtime.memory.store import Store
from krn.runtime.planning.slicing import Slicing

_NAMES_SHOWN = 20
_COLUMN = 1024  # elements, about a page


@dataclass(frozen=True)
class Dataset:
    shape: Shape
    dtype: np.dtype[Any]  # as kernels lay it out; what `read` gives may have another byte order and padding
    read: Callable[[Box], Array]
    # What each rank can read, which it gets as a copy. With None, each can read all, and may get a view.
    holdings: Sequence[Boxes] | None = None
    chunks: Shape | None = None  # boxes of this shape are best read whole

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @staticmethod
    def of_array(array: Array) -> Dataset:
        chunks = (_COLUMN, *(1,) * (array.ndim - 1)) if array.flags.fnc else None
        return Dataset(array.shape, native(array.dtype), partial(view_of, array, box=whole(array.shape)), chunks=chunks)

    @staticmethod
    def of_store(store: Store, slicing: Slicing) -> Dataset:
        """Good until the next call that changes the store."""

        def read(box: Box) -> Array:
            return sliced.read_local(store, slicing.part(box)).view(store.dtype)

        return Dataset(slicing.shape, store.dtype, read, None if slicing.is_empty else sliced.holdings(store, slicing))


def choices(name: str, names: Sequence[str]) -> str:
    """The end of a message about a name that a file lacks."""
    text = suggestion(name, names)
    if len(names) > _NAMES_SHOWN and text.endswith(names[-1]):
        return f"there are: {', '.join(names[:_NAMES_SHOWN])} and more"
    return text
