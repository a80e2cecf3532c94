"""NumPy's archives. A member may be compressed, so a rank passes over what lies before its part, but never holds it."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from krn.compiler.boxes import Shape, extents, flat_range, intersect, slabs, volume
from krn.compiler.signature import Box
from krn.runtime.arrays.dtypes import native
from krn.runtime.arrays.host import Array, dense_strides, host_zeros, view_of
from krn.runtime.formats import npy
from krn.runtime.formats.datasets import Dataset, choices
from krn.runtime.memory import plane as planes

MAGIC = b"PK"


@contextmanager
def _unpacking() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"the archive is damaged, or np.savez did not write it: {error}") from None


def names(path: Path) -> list[str]:
    with _unpacking(), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


@contextmanager
def opened(path: Path, name: str) -> Iterator[Dataset]:
    """This and the dataset's `read` raise `OSError`, or a `ValueError` or `MismatchError` that says what is wrong."""
    if name not in (known := names(path)):
        raise ValueError(f"it has no such array; {choices(name, known)}")
    with _unpacking(), zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as member:
        shape, is_transposed, dtype = npy.read_header(member)
        element, start = native(dtype), member.tell()
        if archive.getinfo(f"{name}.npy").file_size < start + prod(shape) * dtype.itemsize:
            raise ValueError("the array is cut short")

        def read(box: Box) -> Array:
            if is_transposed:
                return _read(member, start, shape[::-1], dtype, box[::-1]).T
            return _read(member, start, shape, dtype, box)

        yield Dataset(shape, element, read, chunks=(*shape[:-1], 1) if is_transposed else None)


def _read(member: IO[bytes], start: int, shape: Shape, dtype: np.dtype[Any], box: Box) -> Array:
    """Only forwards, from the box's first element to its last: to seek backwards is to unpack from the start."""
    data, strides = host_zeros(extents(box), dtype), dense_strides(shape)
    first = sum(begin * stride for (begin, _), stride in zip(box, strides, strict=True))
    last = sum((end - 1) * stride for (_, end), stride in zip(box, strides, strict=True))
    with _unpacking():
        member.seek(start + first * dtype.itemsize)
        for run in flat_range(shape, first, last + 1):
            for slab in slabs(run, planes.SLAB_BYTES // dtype.itemsize):
                rows = np.frombuffer(member.read(volume(slab) * dtype.itemsize), dtype).reshape(extents(slab))
                if (common := intersect(slab, box)) is not None:
                    view_of(data, common, box)[...] = view_of(rows, common, slab)
    return data
