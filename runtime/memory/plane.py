"""A row-major box of a buffer in the memory of one device: its elements, or the marks of which are written."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterable
from functools import cache, lru_cache
from math import prod
from typing import Any

import numpy as np

from krn.backends.device import Allocation, Device, MemoryKind, Region, whole_region
from krn.compiler.boxes import Boxes, Shape, clip, extents, slabs, volume, whole
from krn.compiler.signature import Box
from krn.runtime.arrays.host import Array, dense_strides, raw_dtype
from krn.runtime.devices import host
from krn.runtime.planning.placement import pieces
from krn.runtime.process import COUNTERS
from krn.runtime.tracing import span

SLAB_BYTES = 1 << 23  # large copies go in pieces of this size, so that they need little extra memory
_RELEASED_AT_ONCE = 1 << 20


@cache
def marks_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A byte for each scalar of an element. A complex number has two."""

    def scalars(part: np.dtype[Any]) -> int:
        if part.subdtype is not None:
            return scalars(part.base) * prod(part.shape)
        if part.names is None:
            return 2 if part.kind == "c" else 1
        return sum(scalars(part[name]) for name in part.names)

    return raw_dtype(scalars(dtype))


@lru_cache(maxsize=1024)
def _index(shape: Shape, block: Box, box: Box) -> tuple[Any, ...]:
    starts = ((begin - own) % extent for (begin, _), (own, _), extent in zip(box, block, shape, strict=True))
    return (*(slice(start, start + n) for start, n in zip(starts, extents(box), strict=True)), ...)


@lru_cache(maxsize=1024)
def _bytes_of(shape: Shape, block: Box, box: Box, itemsize: int, merge: bool) -> tuple[int, Shape, Shape]:
    """The offset, shape and strides of a `Region`."""
    strides = [stride * itemsize for stride in dense_strides(extents(block))]
    offset = sum(axis.start * stride for axis, stride in zip(_index(shape, block, box), strides, strict=False))
    counts = list(extents(box))
    run = itemsize * (counts.pop() if counts else 1)
    while merge and counts and strides[len(counts) - 1] == run:
        run *= counts.pop()
    outer = [(count, stride) for count, stride in zip(counts, strides, strict=False) if count > 1]
    return offset, (*(n for n, _ in outer), run), tuple(stride for _, stride in outer)


class Plane:
    """One allocation, indexed by boxes of the buffer. The arrays that go in and out have its `raw_dtype`."""

    __slots__ = ("allocation", "array", "box", "bytes", "counted", "device", "dtype", "handle", "shape")

    def __init__(
        self, device: Device, allocation: Allocation, shape: Shape, box: Box, itemsize: int, counted: bool = True
    ) -> None:
        self.device, self.allocation, self.handle = device, allocation, allocation.handle
        self.shape, self.box, self.dtype = shape, box, raw_dtype(itemsize)
        self.counted = counted  # whether its bytes are elements, for `krn.stats`
        self.array: Array | None = None  # on the CPU only, where nothing has to be waited for
        self.bytes: Any = None  # the same memory
        if device is host():
            assert allocation.host is not None
            self.array = np.ndarray(extents(box), self.dtype, allocation.host)
            self.bytes = allocation.host.data

    @staticmethod
    def allocate(
        device: Device, shape: Shape, box: Box, itemsize: int, kind: MemoryKind = "device", counted: bool = True
    ) -> Plane:
        return Plane(device, device.allocate(volume(box) * itemsize, kind), shape, box, itemsize, counted)

    def index(self, box: Box) -> tuple[Any, ...]:
        """Of a box in `array`. The result is a view even if there are no axes."""
        return _index(self.shape, self.box, box)

    def region(self, box: Box, merge: bool = True) -> Region:
        """With `merge`, axes that lie end to end become one."""
        return Region(self.allocation, *_bytes_of(self.shape, self.box, box, self.dtype.itemsize, merge))

    def read(self, box: Box, out: Array) -> None:
        if self.array is not None:
            out[...] = self.array[self.index(box)]
            return
        packed = out if out.flags.c_contiguous else np.empty_like(out, order="C")
        with span("copy", f"from {self.device.name}", bytes=out.nbytes):
            self.device.download(self.region(box), packed.reshape(-1))
        if packed is not out:
            out[...] = packed
        COUNTERS.bytes_from_device += out.nbytes * self.counted

    def write(self, box: Box, data: Array) -> None:
        if self.array is not None:
            self.array[self.index(box)] = data
            return
        with span("copy", f"to {self.device.name}", bytes=data.nbytes):
            self.device.upload(self.region(box), np.ascontiguousarray(data).reshape(-1))
        COUNTERS.bytes_to_device += data.nbytes * self.counted

    def fill(self, box: Box, pattern: bytes) -> None:
        if self.array is not None:
            self.array[self.index(box)] = np.frombuffer(pattern, self.dtype)[0]
        elif not (region := self.region(box)).strides:
            self.device.fill(region, pattern)
        else:
            for slab in slabs(box, SLAB_BYTES // len(pattern)):
                dense = Plane.allocate(self.device, self.shape, slab, len(pattern))
                dense.fill(slab, pattern)
                self.copy_from(dense, slab)

    def clear(self) -> None:
        self.device.fill(whole_region(self.allocation, volume(self.box) * self.dtype.itemsize), b"\0")

    def copy_from(self, source: Plane, box: Box) -> None:
        if source.array is not None:
            self.write(box, source.array[source.index(box)])
        elif self.array is not None:
            source.read(box, self.array[self.index(box)])
        elif source.device is self.device:
            origin, target = source.region(box), self.region(box)
            if origin.shape != target.shape:
                origin, target = source.region(box, merge=False), self.region(box, merge=False)
            self.device.copy(origin, target)
        else:
            for slab in slabs(box, SLAB_BYTES // self.dtype.itemsize):
                staged = np.empty(extents(slab), self.dtype)
                source.read(slab, staged)
                self.write(slab, staged)

    def absorb(self, source: Plane, valid: Boxes, release: bool) -> None:
        """Take over from another plane. With `release` its host pages go as they are copied, so the peak stays low."""
        if not release or source.array is None or source.allocation.size < _RELEASED_AT_ONCE:
            for box in valid:
                self.copy_from(source, box)
            return
        row = volume(source.box[1:]) * self.dtype.itemsize
        for piece in pieces(source.box[:1], source.shape[:1]):
            for rows in slabs(piece, _RELEASED_AT_ONCE // row):
                for box in clip(valid, rows + whole(source.shape[1:])):
                    self.copy_from(source, box)
                _release_pages(source.array[source.index(rows + source.box[1:])])


def _release_pages(array: Array) -> None:
    """Give the system back the pages that lie wholly inside a contiguous array."""
    begin = -(-array.ctypes.data // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (array.ctypes.data + array.nbytes - begin) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(begin), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def new_marks(data: Plane, dtype: np.dtype[Any], written: Iterable[Box]) -> Plane:
    size = marks_dtype(dtype).itemsize
    marks = Plane.allocate(data.device, data.shape, data.box, size, counted=False)
    marks.clear()
    for box in written:
        mark_written(marks, box)
    return marks


def mark_written(marks: Plane, box: Box) -> None:
    marks.fill(box, b"\1" * marks.dtype.itemsize)
