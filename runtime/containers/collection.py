"""A table that is built on the host and read by kernels. Every rank builds its own, alike."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from krn.compiler.boxes import Shape, whole
from krn.dsl.layout import dtype_of
from krn.dsl.types import RANGE
from krn.runtime.arrays.dtypes import type_name
from krn.runtime.arrays.host import Array, converted
from krn.runtime.arrays.values import shown
from krn.runtime.containers.base import Container, about, checked_dtype, element_bytes, elements, read_only
from krn.runtime.errors import BadIndexError, UsageError
from krn.runtime.memory import access
from krn.runtime.memory.store import Store
from krn.runtime.process import LOCK, refuse_while_recording
from krn.runtime.ranks.checksums import digest
from krn.runtime.ranks.world import SOLO


class Collection(Container):
    def __init__(self, dtype: Any, *, name: str | None = None) -> None:
        self.dtype, self.name = checked_dtype("krn.Collection", dtype), name
        self._bytes = bytearray()
        self._store: Store | None = None  # a snapshot for kernels, until the next change
        self._checksum: int | None = None  # likewise

    def __len__(self) -> int:
        return len(self._bytes) // self.dtype.itemsize

    @property
    def size(self) -> int:
        return len(self)

    @property
    def shape(self) -> Shape:
        return (len(self),)

    def _add(self, data: bytes) -> int:
        with LOCK:
            refuse_while_recording("changing a collection")
            first = len(self)
            self._bytes += data
            self._store = self._checksum = None
            return first

    def append(self, item: Any) -> int:
        """Returns its index."""
        with about("append"):
            return self._add(element_bytes(item, self.dtype))

    def extend(self, items: Iterable[Any]) -> np.void:
        """Returns their `range`, as a record with `begin` and `end`."""
        if not isinstance(items, Iterable):
            raise UsageError(f"extend: expected a sequence, got {shown(items)}")
        with about("extend"):
            data = elements(items if hasattr(items, "__array__") else list(items), self.dtype)
        if data.ndim != 1:
            raise UsageError(f"extend: expected one axis, got shape {data.shape}")
        first = self._add(converted(data, self.dtype).tobytes())
        record: np.void = np.array([(first, first + len(data))], dtype_of(RANGE))[0]
        return record

    def numpy(self) -> Array:
        """A copy."""
        return np.frombuffer(bytearray(self._bytes), self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __getitem__(self, index: Any) -> Any:
        """A read-only copy. Also takes a `range` that `extend` returned."""
        if isinstance(index, np.void):
            index = slice(index["begin"], index["end"])
        try:
            return read_only(np.array(np.frombuffer(self._bytes, self.dtype)[index]))[()]
        except IndexError as error:
            message = str(error)
        raise BadIndexError(f"a collection of {len(self)} items: {message}")

    def replace(self, items: Array) -> None:
        """With what a kernel has written."""
        self._bytes, self._store, self._checksum = bytearray(items.tobytes()), None, None

    def checksum(self) -> int:
        if self._checksum is None:
            self._checksum = digest(np.frombuffer(self._bytes, self.dtype))
        return self._checksum

    def copy(self) -> Collection:
        return _collection_of(self.dtype, self.name, self._bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _collection_of, (self.dtype, self.name, self._bytes)

    def as_store(self) -> Store:
        if self._store is None:
            store = Store(self.shape, self.dtype, SOLO)
            access.write(store, whole(self.shape), self.numpy())
            self._store = store
        return self._store

    def __repr__(self) -> str:
        return f"<krn.Collection of {len(self)} {type_name(self.dtype)}>"


def _collection_of(dtype: np.dtype[Any], name: str | None, data: bytearray) -> Collection:
    made = Collection(dtype, name=name)
    made._bytes += data
    return made
