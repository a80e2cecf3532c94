"""Checksums of host data, by which ranks find out that they were given different values."""

from __future__ import annotations

from collections.abc import Callable
from hashlib import sha1
from typing import Any
from zlib import crc32

import numpy as np

from krn.compiler.boxes import slabs, whole
from krn.runtime.arrays.host import Array, view_of

_SLAB_BYTES = 1 << 20  # stays in the cache for a second pass
_SUMMED_FROM = 1 << 16  # bytes
_ROW_WORDS = 1021  # a prime, so that these rows do not line up with the data's own
_crc: Callable[[Any], int] = crc32


def checksum(data: Array, dtype: np.dtype[Any] | None = None) -> int:
    """Of the values as `dtype`, whatever their strides and byte order, and without a struct's padding."""
    if data.dtype.names:
        return hash(tuple(checksum(data[name]) for name in data.dtype.names))
    if dtype is None:
        dtype = data.dtype if data.dtype.isnative else data.dtype.newbyteorder("=")
    if data.size * dtype.itemsize < _SUMMED_FROM:
        return _crc(np.ascontiguousarray(data, dtype))
    crc, box = 0, whole(data.shape)
    for slab in slabs(box, _SLAB_BYTES // dtype.itemsize):
        crc = _continued(crc, np.ascontiguousarray(view_of(data, slab, box), dtype).reshape(-1).view(np.uint8))
    return crc


def digest(data: Array) -> int:
    """Slower than a checksum, but fit to tell whether an array has changed."""
    if data.dtype.names:
        return hash(tuple(digest(data[name]) for name in data.dtype.names))
    state, box, dtype = sha1(usedforsecurity=False), whole(data.shape), data.dtype.newbyteorder("=")
    for slab in slabs(box, _SLAB_BYTES // dtype.itemsize):
        state.update(np.ascontiguousarray(view_of(data, slab, box), dtype).view(np.uint8).data)
    return int.from_bytes(state.digest()[:8], "little") >> 1


def checksum_for(data: Array) -> Callable[[Array], int]:
    """The quickest way to the checksums of arrays with this one's shape, strides and type."""
    is_plain = data.flags.c_contiguous and data.dtype.isnative and not data.dtype.names
    return _crc if is_plain and data.nbytes < _SUMMED_FROM else checksum


def _continued(crc: int, data: Any) -> int:
    """Takes the bytes as a matrix of words, and the CRC of its row and column sums, which is faster than a copy.

    Differences are missed only if they cancel in each row and in each column.
    """
    summed = data.size - data.size % (8 * _ROW_WORDS)
    words = data[:summed].view(np.uint64).reshape(-1, _ROW_WORDS)
    for part in (words.sum(0), words.sum(1), data[summed:]):
        crc = crc32(part, crc)
    return crc
