"""A checked view of a region of a buffer, for the host."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from krn.compiler.boxes import Shape, whole
from krn.compiler.signature import Box
from krn.runtime.arrays.host import Array, as_raw, view_of
from krn.runtime.containers.base import about, elements
from krn.runtime.containers.indexing import Selection, expanded
from krn.runtime.errors import BadIndexError, UsageError
from krn.runtime.faults.fault import KernelFault
from krn.runtime.faults.reports import element_text, outside_label

if TYPE_CHECKING:
    from krn.runtime.containers.buffer import Buffer

MODES = ("read", "write", "readwrite")


class HostView:
    """Indexed from 0. What it writes reaches the buffer when its block ends."""

    def __init__(self, buffer: Buffer, mode: str, selection: Selection, data: Array, checked: bool) -> None:
        """`selection` is of the buffer's store, and `data` has the shape of its slicing."""
        self._buffer, self._mode, self._checked = buffer, mode, checked
        self._inner = (*selection.inner, ...)
        self._array = data[self._inner]
        self._array.flags.writeable = mode != "read" or not checked
        self.stored = np.zeros(data.shape if mode != "read" else (), bool)  # the elements that it may change
        self._stored = self.stored[self._inner] if mode != "read" else None
        self.closed_at: str | None = None
        self.slicing, self._data = selection.slicing, data
        # Its own stores: those made by index, and whatever else differs from the buffer's contents.
        self._assigned = np.zeros(self.stored.shape, bool)
        self._contents = as_raw(data).copy().view(data.dtype) if mode != "read" else data

    @property
    def shape(self) -> Shape:
        return tuple(self._array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._array.dtype

    @property
    def array(self) -> Array:
        """The raw NumPy array, whose uses are not checked."""
        self._check(..., None)
        if self._stored is not None:
            self._stored[...] = True
        return self._array

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self[...], dtype, copy=copy)

    def __getitem__(self, index: Any) -> Any:
        self._check(index, "read")
        try:
            found = self._array[index]
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise BadIndexError(f"a view of {self._buffer.label}: {error}") from None
        if isinstance(found, np.ndarray | np.void):  # it can be written through
            self._mark(index)
        return found

    def __setitem__(self, index: Any, value: Any) -> None:
        self._check(index, "write")
        try:
            with about(f"a view of {self._buffer.label}"):
                self._array[index] = value if isinstance(index, str) else elements(value, self.dtype)
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise (BadIndexError if isinstance(error, IndexError) else UsageError)(str(error)) from None
        self._mark(index)
        if self._stored is not None and not _names_fields(index):
            self._assigned[self._inner][index] = True

    def take_in(self, box: Box, contents: Array) -> None:
        """Show what a box of its slicing now holds, but for this view's own stores."""
        arrays = self._data, self._contents, self._assigned
        data, old, assigned = (view_of(own, box, whole(self.slicing.shape)) for own in arrays)
        _merge(data, old, contents, assigned)
        old[...] = contents

    def _mark(self, index: Any) -> None:
        if self._stored is not None:
            self._stored[... if _names_fields(index) else index] = True

    def _check(self, index: Any, access: str | None) -> None:
        if not self._checked:
            return
        self._buffer.require_unfreed(access)
        if self.closed_at is not None:
            message = f"the host used a view of {self._buffer.label} after its `with` block"
            raise self._fault("use-after-free", message, access, None, f"the block began at {self.closed_at}")
        reached = self._reached(index)
        if access is not None and self._mode not in (access, "readwrite"):
            message = f'the host tried to {access} through a "{self._mode}" view of {self._buffer.label}'
            raise self._fault("wrong-mode", message, access, reached, 'open it with b.host("readwrite")')
        if reached is not None and (label := outside_label(reached, self.shape)):
            message = (
                f"the host tried to {access} {element_text('view', reached)}, "
                f"but this view of {self._buffer.label} has shape {self.shape}"
            )
            raise self._fault("out-of-bounds", message, access, reached, label)

    def _reached(self, index: Any) -> tuple[int, ...] | None:
        """For each axis, a position that the index reaches: one outside the view, if there is any."""
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, str) or np.asarray(part).dtype == bool for part in parts):
            return None  # a field or a mask, which NumPy checks
        items = [item for item in expanded(index, self.shape) if item is not None]
        if not self._array.size and all(isinstance(item, slice) for item in items):
            return None
        return tuple(map(_reach, items, self.shape))

    def _fault(
        self, kind: str, message: str, access: str | None, index: tuple[int, ...] | None, note: str
    ) -> KernelFault:
        return self._buffer.host_fault(kind, message, (note,), access=access, index=index, shape=self.shape)

    def __repr__(self) -> str:
        return f"<krn {self._mode} view of {self._buffer.label}, shape {self.shape}>"


def _names_fields(index: Any) -> bool:
    return isinstance(index[0] if isinstance(index, list) and index else index, str)


def _merge(data: Array, old: Array, new: Array, kept: Array) -> None:
    """Give `data` each scalar of `new` where it still has the bits of `old`."""
    for name in data.dtype.names or ():
        _merge(data[name], old[name], new[name], kept.reshape(kept.shape + (1,) * data.dtype[name].ndim))
    if not data.dtype.names:
        np.copyto(data, new, where=(as_raw(data) == as_raw(old)) & ~kept)


def _reach(item: Any, extent: int) -> int:
    if isinstance(item, slice):
        ends = [end for end in (item.start, item.stop) if isinstance(end, int | np.integer)]
        return next((int(end - (end > 0)) for end in ends if not 0 <= end <= extent), 0)
    if isinstance(item, int):
        return item
    positions = np.asarray(item).reshape(-1)
    if positions.dtype.kind not in "iu" or not positions.size:
        return 0
    return int(positions[np.argmax((positions < 0) | (positions >= extent))])
