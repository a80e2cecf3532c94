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


def on_device(device: Device, data: Array) -> Allocation:
    """The CPU takes the array itself."""
    if (allocation := device.borrow(data)) is None:
        allocation = device.allocate(data.nbytes)
        device.upload(whole_region(allocation, data.nbytes), data)
    return allocation


def _pieces(numbers: Array, limit: int) -> list[tuple[Index, Index]]:
    """Pairs of places among the numbers, and the numbers there."""
    ends = np.flatnonzero(np.diff(numbers, append=-1) != 1) + 1 if numbers.size >= _LONG_RUN else numbers[:0]
    lengths = np.diff(ends, prepend=0)
    if 2 * lengths[is_long := lengths >= _LONG_RUN].sum() <= numbers.size:
        return [(slice(None), compact(numbers, limit))]
    runs = zip(
        ends[is_long].tolist(), lengths[is_long].tolist(), (numbers[ends[is_long] - 1] + 1).tolist(), strict=True
    )
    rest = np.flatnonzero(np.repeat(~is_long, lengths))
    pieces: list[tuple[Index, Index]] = [(slice(end - n, end), slice(past - n, past)) for end, n, past in runs]
    return pieces + [(compact(rest, numbers.size), compact(numbers[rest], limit))] * bool(rest.size)


class Rows:
    """Serves all planes with one box in one memory. The vectors that go in and out have a row in each item."""

    def __init__(self, plane: Plane, slicing: Slicing, box: Box, indices: Sequence[Array]) -> None:
        """`indices` has the rows' on each of the first axes. They lie in a box of the view that the plane holds."""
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
        self._size, self._pieces = offsets.size, _pieces(offsets, self._count) if plane.array is not None else []
        self._listed = None if plane.array is not None else on_device(plane.device, offsets)
        lists = [offsets] if self._listed is not None else [own for piece in self._pieces for own in piece]
        self.nbytes = sum(getattr(own, "nbytes", 0) for own in lists)

    def take(self, plane: Plane) -> Array:
        data = np.empty(self._size, self._item)
        if self._listed is None:
            block = np.frombuffer(plane.bytes, self._item, self._count)
            for places, numbers in self._pieces:
                data[places] = block[numbers] if isinstance(numbers, slice) else block.take(numbers)
        else:
            plane.device.gather(plane.allocation, self._listed, data)  # type: ignore[attr-defined]
            COUNTERS.bytes_from_device += data.nbytes * plane.counted
        return data.view(self._row)

    def put(self, plane: Plane, data: Array) -> None:
        items = data.view(self._item)
        if self._listed is None:
            block = np.frombuffer(plane.bytes, self._item, self._count)
            for places, numbers in self._pieces:
                block[numbers] = items[places]
        else:
            plane.device.scatter(plane.allocation, self._listed, items)  # type: ignore[attr-defined]
            COUNTERS.bytes_to_device += data.nbytes * plane.counted
