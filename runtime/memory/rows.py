"""Copies listed rows of a view between a block and the host."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from krn.backends.device import Allocation, Device, whole_region
from krn.compiler.signature import Box
from krn.runtime.arrays.host import Array, dense_strides, raw_dtype
from krn.runtime.memory.lattice import Lattice
from krn.runtime.memory.plane import Plane
from krn.runtime.planning.slicing import Slicing
from krn.runtime.process import COUNTERS

_SHORT_FROM = 1 << 10  # numbers; NumPy is a little faster with 64-bit ones
_LONG_RUN = 1 << 9  # items in a row, which are then copied as a slice
Index = slice | Array


def compact(numbers: Array, limit: int) -> Array:
    """In 32 bits, if they are many and all are below a limit that allows it."""
    return numbers.astype(np.int32 if numbers.size >= _SHORT_FROM and limit < 1 << 31 else np.int64, copy=False)


def as_index(places: Array, limit: int) -> Index:
    if places.size and (np.diff(places) == 1).all():
        return slice(int(places[0]), int(places[-1]) + 1)
    return compact(places, limit).copy()


class Numbers:
    """A list that is kept as its runs, if that takes less room."""

    def __init__(self, numbers: Array, limit: int) -> None:
        starts, self.size = np.flatnonzero(np.diff(numbers, prepend=-2) != 1), numbers.size
        self._lengths = compact(np.diff(starts, append=self.size), self.size) if 4 * starts.size < self.size else None
        self._firsts = compact(numbers if self._lengths is None else numbers[starts] - starts, limit)
        self.nbytes = self._firsts.nbytes + getattr(self._lengths, "nbytes", 0)

    def expanded(self) -> Array:
        return self._firsts if self._lengths is None else np.repeat(self._firsts, self._lengths) + np.arange(self.size)


def on_device(device: Device, data: Array) -> Allocation:
    """The CPU takes the array itself."""
    if (allocation := device.borrow(data)) is None:
        allocation = device.allocate(data.nbytes)
        device.upload(whole_region(allocation, data.nbytes), data)
    return allocation


def _pieces(numbers: Array, limit: int, first: int) -> list[tuple[Index, Index]]:
    """Pairs of places among the numbers, which count from `first`, and the numbers there."""
    ends = np.flatnonzero(np.diff(numbers, append=-1) != 1) + 1 if numbers.size >= _LONG_RUN else numbers[:0]
    lengths = np.diff(ends, prepend=0)
    if 2 * lengths[is_long := lengths >= _LONG_RUN].sum() <= numbers.size:
        return [(slice(first, first + numbers.size), compact(numbers, limit).copy())]
    ends, pasts = ends[is_long] + first, numbers[ends[is_long] - 1] + 1
    runs = zip(ends.tolist(), lengths[is_long].tolist(), pasts.tolist(), strict=True)
    rest = np.flatnonzero(np.repeat(~is_long, lengths))
    pieces: list[tuple[Index, Index]] = [(slice(end - n, end), slice(past - n, past)) for end, n, past in runs]
    return pieces + [(compact(rest + first, first + numbers.size), compact(numbers[rest], limit))] * bool(rest.size)


class Rows:
    """Serves all planes with one box in one memory. The vectors that go in and out have a row in each item."""

    def __init__(
        self, plane: Plane, slicing: Slicing, box: Box, indices: Sequence[Array], spans: Sequence[slice], fills: bool
    ) -> None:
        """`indices` has the rows' on each of the first axes. They lie in a box of the view that the plane holds.

        In a vector they lie in the `spans`, in order. With `fills`, it ends there, and has nothing else of use.
        """
        lattice, axes = Lattice.of(plane, slicing.part(box)), len(indices)
        offsets: Any = lattice.offset
        for own, (begin, _), stride in zip(indices, box, lattice.strides, strict=False):
            offsets = offsets + (own.astype(np.int64) - begin) * stride
        shape, strides = lattice.shape[axes:], lattice.strides[axes:]
        length, self._count = prod(shape), prod(end - begin for begin, end in plane.box)
        self._row = raw_dtype(length * plane.dtype.itemsize)
        if strides == dense_strides(shape) and not any(n % length for n in (lattice.offset, *lattice.strides[:axes])):
            self._item, offsets, self._count = self._row, offsets // length, self._count // length
        else:
            within = np.tensordot(strides, np.indices(shape), 1).reshape(-1)
            self._item, offsets = plane.dtype, (offsets[:, None] + within).reshape(-1)
        self._size, self._pieces, end = offsets.size, list[tuple[Index, Index]](), 0
        self._listed = None if plane.array is not None else on_device(plane.device, offsets)
        items = self._row.itemsize // self._item.itemsize
        for span in spans:
            part, first = slice(end, end := end + items * (span.stop - span.start)), items * span.start
            if self._listed is None:
                self._pieces += _pieces(offsets[part], self._count, first)
            else:  # with places among the packed items
                self._pieces.append((slice(first, items * span.stop), part))
        self._all: Array | None = None  # for each item of the vector, which then takes one call to fill
        if fills and self._listed is None and self._item == plane.dtype and offsets.size < _SHORT_FROM:
            self._all = np.zeros(items * spans[-1].stop, np.intp)
            self._all[np.concatenate([np.arange(items * span.start, items * span.stop) for span in spans])] = offsets
        lists = [offsets] if self._listed is not None else [own for piece in self._pieces for own in piece]
        self.nbytes = sum(getattr(own, "nbytes", 0) for own in [*lists, self._all])

    def take(self, plane: Plane, vector: Array) -> None:
        items = vector if self._item is self._row else vector.view(self._item)
        if self._all is not None:
            plane.array.take(self._all, None, items, "clip")  # type: ignore[union-attr]
            return
        if self._listed is None:
            block = np.frombuffer(plane.bytes, self._item, self._count)
        else:
            block = np.empty(self._size, self._item)
            plane.device.gather(plane.allocation, self._listed, block)  # type: ignore[attr-defined]
            COUNTERS.bytes_from_device += block.nbytes * plane.counted
        for places, numbers in self._pieces:
            items[places] = block[numbers] if isinstance(numbers, slice) else block.take(numbers)

    def put(self, plane: Plane, vector: Array) -> None:
        items, is_host = vector if self._item is self._row else vector.view(self._item), self._listed is None
        block = np.frombuffer(plane.bytes, self._item, self._count) if is_host else np.empty(self._size, self._item)
        for places, numbers in self._pieces:
            block[numbers] = items[places]
        if not is_host:
            plane.device.scatter(plane.allocation, self._listed, block)  # type: ignore[attr-defined]
            COUNTERS.bytes_to_device += block.nbytes * plane.counted
