"""Elements that lie at regular strides in one plane: what a view has of a block."""

from __future__ import annotations

from math import prod
from operator import mul
from typing import NamedTuple

import numpy as np

from krn.backends.device import Region
from krn.compiler.boxes import Shape, extents, slabs, whole
from krn.compiler.signature import Box
from krn.runtime.arrays.host import Array, dense_strides
from krn.runtime.memory import plane as planes
from krn.runtime.memory.plane import Plane
from krn.runtime.planning.slicing import Slicing
from krn.runtime.process import COUNTERS
from krn.runtime.tracing import span


class Lattice(NamedTuple):
    """It is not empty. The arrays that go in and out have its shape, and the plane's raw dtype."""

    plane: Plane
    offset: int  # in elements, as the strides are
    shape: Shape
    strides: Shape

    @staticmethod
    def of(plane: Plane, slicing: Slicing) -> Lattice:
        strides = dense_strides(extents(plane.box))
        places = ((at - begin) % n for at, (begin, _), n in zip(slicing.begins, plane.box, plane.shape, strict=True))
        steps = tuple(step * stride for step, stride in zip(slicing.steps, strides, strict=True) if step)
        return Lattice(plane, sum(map(mul, places, strides)), slicing.shape, steps)

    def part(self, box: Box) -> Lattice:
        offset = self.offset + sum(begin * stride for (begin, _), stride in zip(box, self.strides, strict=True))
        return self._replace(offset=offset, shape=extents(box))

    @property
    def _array(self) -> Array | None:
        plane, size = self.plane, self.plane.dtype.itemsize
        if plane.array is None:
            return None
        return np.ndarray(self.shape, plane.dtype, plane.bytes, self.offset * size, [n * size for n in self.strides])

    @property
    def _region(self) -> Region:
        size = self.plane.dtype.itemsize
        strides = tuple(stride * size for stride in self.strides)
        return Region(self.plane.allocation, self.offset * size, (*self.shape, size), strides)

    def read(self, out: Array) -> None:
        if (array := self._array) is not None:
            out[...] = array
            return
        device, packed = self.plane.device, out if out.flags.c_contiguous else np.empty_like(out, order="C")
        with span("copy", f"from {device.name}", bytes=out.nbytes):
            device.download(self._region, packed.reshape(-1))
        if packed is not out:
            out[...] = packed
        COUNTERS.bytes_from_device += out.nbytes * self.plane.counted

    def write(self, data: Array) -> None:
        if (array := self._array) is not None:
            array[...] = data
            return
        with span("copy", f"to {self.plane.device.name}", bytes=data.nbytes):
            self.plane.device.upload(self._region, np.ascontiguousarray(data).reshape(-1))
        COUNTERS.bytes_to_device += data.nbytes * self.plane.counted

    def fill(self, pattern: bytes) -> None:
        device, size = self.plane.device, len(pattern)
        if (array := self._array) is not None:
            array[...] = np.frombuffer(pattern, array.dtype)[0]
        elif self.strides == dense_strides(self.shape):
            device.fill(Region(self.plane.allocation, self.offset * size, (prod(self.shape) * size,)), pattern)
        else:
            one = Plane.allocate(device, (), (), size)
            one.fill((), pattern)
            self.copy_from(Lattice(one, 0, (), ()))

    def copy_from(self, source: Lattice) -> None:
        """The source is broadcast as in NumPy. The two share no element."""
        own = [stride * (length > 1) for stride, length in zip(source.strides, source.shape, strict=True)]
        spread = source._replace(shape=self.shape, strides=(0,) * (len(self.shape) - len(own)) + tuple(own))
        if (array := source._array) is not None and (source.shape == self.shape or self.plane.array is not None):
            self.write(array)
        elif source.plane.device is self.plane.device:
            self.plane.device.copy(spread._region, self._region)
        elif source.shape != self.shape:  # each element crosses once
            near = Plane.allocate(self.plane.device, source.shape, whole(source.shape), self.plane.dtype.itemsize)
            (staged := Lattice.of(near, Slicing.whole(source.shape))).copy_from(source)
            self.copy_from(staged)
        elif (array := self._array) is not None:
            source.read(array)
        else:
            for slab in slabs(whole(self.shape), planes.SLAB_BYTES // self.plane.dtype.itemsize):
                source.part(slab).read(data := np.empty(extents(slab), self.plane.dtype))
                self.part(slab).write(data)
