"""What buffers, stacks and collections have in common."""

from __future__ import annotations

import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np

from krn.backends.device import MemoryKind
from krn.compiler.boxes import Shape
from krn.dsl.layout import pack
from krn.dsl.limits import MAX_AXES
from krn.runtime import options
from krn.runtime.arrays.dlpack import Strided
from krn.runtime.arrays.dtypes import native, parse_dtype, type_name, type_of
from krn.runtime.arrays.host import Array
from krn.runtime.arrays.values import MismatchError, shown, to_value
from krn.runtime.errors import UsageError, WrongTypeError
from krn.runtime.faults.watch import Suspect
from krn.runtime.process import LOCK, refuse_while_recording
from krn.runtime.ranks.checksums import checksum
from krn.runtime.ranks.communicator import Communicator

MEMORY_KINDS: tuple[MemoryKind, ...] = ("device", "host", "shared")


class Container(ABC):
    dtype: np.dtype[Any]
    communicator: Communicator | None = None  # the ranks that share it; a collection is each rank's own

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def copy(self) -> Self:
        """An independent one with the same contents."""

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    def require_one_rank_to_pickle(self) -> None:
        if self.communicator is not None and self.communicator.size > 1:
            raise WrongTypeError(
                f"cannot pickle a {type(self).__name__.lower()} that {self.communicator.size} ranks hold; "
                "pickle its .numpy(), or save a buffer with write_npy"
            )

    def require_alive(self) -> None:
        """Raise if a launch cannot use it now."""
        return

    def exported_layout(self) -> Strided | None:
        """Where other libraries see its elements."""
        return None


@contextmanager
def host_call(
    communicator: Communicator, label: str, key: int = 0, reads: bool = False, suspect: Suspect | None = None
) -> Iterator[None]:
    """A collective call that touches elements from the host. One that reads them raises a pending fault."""
    with LOCK:
        refuse_while_recording(label)
        communicator.note(label, key)
        if reads:
            communicator.settle(suspect=suspect)
        yield


def data_key(communicator: Communicator, data: Array, dtype: np.dtype[Any] | None = None) -> int:
    """What ranks compare of the data that they pass, which is to be stored as `dtype`."""
    if communicator.size == 1 or options.resolve().check == "off":
        return 0
    return hash((data.shape, checksum(data, dtype)))


def read_only(values: Any) -> Any:
    """For a copy that indexing gives, where a store would be lost. A record must come from an array that is so."""
    if isinstance(values, np.ndarray):
        values.flags.writeable = False
    return values


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Turns a mismatch into the error of a call."""
    try:
        yield
    except MismatchError as error:
        raise UsageError(f"{subject}: {error}") from None


def checked_dtype(call: str, dtype: object) -> np.dtype[Any]:
    with about(call):
        return parse_dtype(dtype)


def checked_count(call: str, what: str, given: Any) -> int:
    if isinstance(given, bool) or not hasattr(given, "__index__") or np.ndim(given) or operator.index(given) < 0:
        raise UsageError(f"{call}: {what} must be an integer that is not negative, not {shown(given)}")
    return operator.index(given)


def checked_shape(call: str, shape: Any) -> Shape:
    items = shape if isinstance(shape, tuple | list) or np.ndim(shape) else [shape]
    checked = tuple(n if type(n) is int and n >= 0 else checked_count(call, "each length", n) for n in items)
    if len(checked) > MAX_AXES:
        raise UsageError(f"{call}: a buffer has at most {MAX_AXES} axes, not {len(checked)}")
    return checked


def checked_path(call: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"{call}: expected a path, got {type(path).__name__}")
    if "\0" in (text := os.fsdecode(path)):
        raise UsageError(f"{call}: a path cannot hold a null character, as {text!r} does")
    return Path(text)


def checked_memory(call: str, memory: object) -> MemoryKind:
    for kind in MEMORY_KINDS:
        if memory == kind:
            return kind
    raise UsageError(f"{call}: memory must be one of {', '.join(map(repr, MEMORY_KINDS))}, not {memory!r}")


def element_bytes(value: Any, dtype: np.dtype[Any]) -> bytes:
    """One element. As in NumPy, 0 also stands for false and for a struct of zeros."""
    if isinstance(value, int) and (value == 0 or (value == 1 and dtype.kind == "b")):
        return bytes([value]).ljust(dtype.itemsize, b"\0")
    return pack(to_value(value, type_of(dtype)), type_of(dtype))


def elements(given: Any, dtype: np.dtype[Any]) -> Array:
    """Values to store on the host. Floats are rounded, but integers must fit, and no float becomes an integer."""
    if isinstance(given, list | range) or (isinstance(given, tuple) and not dtype.names):
        if dtype.names or not len(given):
            return _from_items(list(given), dtype)
    elif not hasattr(given, "__array__"):
        return np.frombuffer(element_bytes(given, dtype), dtype).reshape(())
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise MismatchError(str(error)) from None
    if array.dtype.kind == "O" or (array.dtype.kind == "f" and dtype.kind == "u" and isinstance(given, list | tuple)):
        return _from_items(list(given), dtype)  # NumPy finds no integer type for some that pass 2^63
    if not array.size or native(array.dtype) == dtype:
        return array
    if dtype.kind in "iu" and array.dtype.kind in "iub":
        for extreme in (array.min(), array.max()):
            to_value(extreme, type_of(dtype))
    elif dtype.kind != "f" or array.dtype.names:
        raise MismatchError(f"expected {type_name(dtype)}, got {type_name(array.dtype)}")
    return array


def _from_items(items: list[Any], dtype: np.dtype[Any]) -> Array:
    try:
        return np.array([elements(item, dtype) for item in items], dtype)
    except ValueError as error:
        raise MismatchError(str(error)) from None
