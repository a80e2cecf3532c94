"""NumPy's file format, with each rank reading or writing only its own part."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import numpy as np

from krn.compiler.boxes import Shape, extents, slabs, whole
from krn.runtime.arrays.host import Array, dense_strides
from krn.runtime.containers.pages import Piece, write_pieces
from krn.runtime.errors import UsageError
from krn.runtime.files import is_stream, replacing
from krn.runtime.memory import access
from krn.runtime.memory import plane as planes
from krn.runtime.memory.store import Store
from krn.runtime.ranks.steps import together

MAGIC = np.lib.format.MAGIC_PREFIX
_LONGEST_HEADER = 1 << 22  # enough for the largest struct; NumPy's own limit is passed by 600 fields
_OTHER_FORMATS = {
    b"PK": "it is an archive, such as np.savez and torch.save write; save each array with np.save",
    b"\x1f\x8b": "it is compressed with gzip; unpack it",
    b"\x89HDF": "it is an HDF5 file",
    b"MATLAB": "it is a MATLAB file",
    b"\x89PNG": "it is a PNG image",
    b"\x80": "it is a pickle, and loading that could run any code; save the array with np.save",
    b"version https://git-lfs": "it is a Git LFS pointer; run `git lfs pull`",
}


def checked_path(call: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"{call}: expected a path, got {type(path).__name__}")
    return Path(path)


def other_format(start: bytes) -> str | None:
    """What is wrong with a file that begins so, if it is of a kind that is often taken for a .npy file."""
    return next((reason for prefix, reason in _OTHER_FORMATS.items() if start.startswith(prefix)), None)


def first_bytes(path: Path) -> bytes:
    if is_stream(path):
        raise ValueError("it is a pipe or a device, which cannot be read in parts; save it as a file")
    with path.open("rb") as file:
        return file.read(32)


def mapped(path: Path) -> Array:
    """Only the pages that are touched are read. Raises `OSError`, or a `ValueError` that says what is wrong."""
    if not (start := first_bytes(path)).startswith(MAGIC):
        raise ValueError(other_format(start) or ("np.save did not write it" if start else "it is empty"))
    try:
        return np.lib.format.open_memmap(path, mode="r", max_header_size=_LONGEST_HEADER)
    except (ValueError, TypeError, OverflowError, EOFError, SyntaxError, TokenError, RecursionError) as error:
        if "Python objects" in str(error):
            raise ValueError("it holds pickled Python objects, and loading those could run any code") from None
        if "mmap" in str(error) or "EOF: reading" in str(error):
            raise ValueError(f"it is cut short, after {path.stat().st_size} bytes") from None
        raise ValueError(f"its header is damaged: {str(error)[:200]}") from None


def _header(shape: Shape, dtype: np.dtype[np.generic]) -> bytes:
    """In the oldest version of the format that can hold it."""
    text = repr({"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}).encode()
    version = 3 if not text.isascii() else 2 if len(text) > 65000 else 1
    length = struct.Struct("<H" if version == 1 else "<I")
    text += b" " * (-(len(MAGIC) + 2 + length.size + len(text) + 1) % np.lib.format.ARRAY_ALIGN) + b"\n"
    return MAGIC + bytes([version, 0]) + length.pack(len(text)) + text


def write(store: Store, path: Path) -> None:
    communicator, subject, header = store.communicator, f"cannot write {path}", _header(store.shape, store.dtype)
    with ExitStack() as finish:

        def create() -> str | None:
            if communicator.rank != 0 or is_stream(path):
                return None
            temporary = finish.enter_context(replacing(path))
            temporary.write_bytes(header)
            os.truncate(temporary, len(header) + prod(store.shape) * store.dtype.itemsize)
            return temporary.name

        if name := together(communicator, subject, create)[0]:
            write_pieces(
                communicator, subject, Path(os.path.realpath(path)).with_name(name), _pieces(store, len(header))
            )
        else:
            _stream(store, subject, header, path)
        together(communicator, subject, finish.close)


def _pieces(store: Store, start: int) -> Iterator[Piece]:
    """One for each run of this rank's elements that is contiguous in the file."""
    strides = dense_strides(store.shape)
    for part in access.owned_parts(store):
        for box in slabs(part, planes.SLAB_BYTES // store.dtype.itemsize):
            data, sizes = access.read_local(store, box), extents(box)
            outer = max((axis for axis, extent in enumerate(sizes) if extent != store.shape[axis]), default=0)
            first = sum(begin * stride for (begin, _), stride in zip(box, strides, strict=True))
            for index in np.ndindex(*sizes[:outer]):
                offset = start + (first + sum(map(int.__mul__, index, strides))) * data.itemsize
                yield offset, data[(*index, ...)].tobytes()


def _stream(store: Store, subject: str, header: bytes, path: Path) -> None:
    """A pipe takes the bytes in order, so they all go through the first rank."""
    opened: list[BinaryIO] = []

    def send(data: Array | None) -> None:
        if data is not None:
            opened[0].write(data.tobytes())

    def begin() -> None:
        if store.communicator.rank == 0:
            opened.append(path.open("wb"))
            opened[0].write(header)

    try:
        together(store.communicator, subject, begin)
        for slab in slabs(whole(store.shape), planes.SLAB_BYTES // store.dtype.itemsize):
            together(store.communicator, subject, partial(send, access.read(store, slab, root=0)))
        together(store.communicator, subject, lambda: opened[0].flush() if opened else None)
    finally:
        for file in opened:
            with suppress(OSError):  # it has been reported
                file.close()
