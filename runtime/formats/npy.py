"""NumPy's file format."""

from __future__ import annotations

import operator
import re
import struct
from ast import literal_eval
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from krn.compiler.boxes import Shape
from krn.runtime.arrays.host import Array
from krn.runtime.files import is_stream
from krn.runtime.formats.writing import Layout

MAGIC = np.lib.format.MAGIC_PREFIX
_LONGEST_HEADER = 1 << 22  # enough for the largest struct; NumPy's own limit is passed by 600 fields
_OTHER_FORMATS = {
    MAGIC: "it is a .npy file, which krn.read_npy reads",
    b"PK": "it is an archive, such as np.savez and torch.save write; save each array with np.save",
    b"\x1f\x8b": "it is compressed with gzip; unpack it",
    b"\x89HDF": "it is an HDF5 file, which krn.read_hdf5 reads",
    b"MATLAB": "it is a MATLAB file; krn.read_hdf5 reads those that are saved with -v7.3",
    b"CDF": "it is a classic netCDF file; krn.read_hdf5 reads netCDF-4",
    b"\x89PNG": "it is a PNG image",
    b"\x80": "it is a pickle, and loading that could run any code; save the array with np.save",
    b"version https://git-lfs": "it is a Git LFS pointer; run `git lfs pull`",
}


def other_format(start: bytes) -> str | None:
    """What is wrong with a file that begins so, if it is of a kind that is often taken for another."""
    return next((reason for prefix, reason in _OTHER_FORMATS.items() if start.startswith(prefix)), None)


def first_bytes(path: Path) -> bytes:
    if is_stream(path):
        raise ValueError("it is a pipe or a device, which cannot be read in parts; save it as a file")
    with path.open("rb") as file:
        return file.read(32)


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, OverflowError, EOFError, SyntaxError, TokenError, RecursionError) as error:
        raise ValueError(f"its header is damaged: {str(error)[:200]}") from None


def mapped(path: Path) -> Array:
    """Only the pages that are touched are read. Raises `OSError`, or a `ValueError` that says what is wrong."""
    if not (start := first_bytes(path)).startswith(MAGIC):
        raise ValueError(other_format(start) or ("np.save did not write it" if start else "it is empty"))
    with path.open("rb") as file:
        shape, is_transposed, dtype = read_header(file)
        if (size := path.stat().st_size) < file.tell() + prod(shape) * dtype.itemsize:
            raise ValueError(f"it is cut short, after {size} bytes")
        with _parsing():
            return np.memmap(file, dtype, "r", file.tell(), shape, "F" if is_transposed else "C")


def read_header(file: IO[bytes]) -> tuple[Shape, bool, np.dtype[Any]]:
    """The shape, whether the order is column-major, and the type. NumPy's public readers lack version 3."""

    def take(size: int) -> bytes:
        if len(data := file.read(size)) < size:
            raise ValueError(f"it is cut short, after {file.tell()} bytes")
        return data

    if take(len(MAGIC)) != MAGIC:
        raise ValueError("np.save did not write it")
    version = take(2)[0]
    length = int.from_bytes(take(2 if version == 1 else 4), "little")
    if version not in (1, 2, 3) or length > _LONGEST_HEADER:
        raise ValueError(f"its header is damaged: version {version}, with {length} bytes")
    text = take(length)
    with _parsing():
        source = text.decode("utf-8" if version == 3 else "latin-1")
        header = literal_eval(re.sub(r"(?<=[( ])([0-9]+)L(?=[,)])", r"\1", source).strip())  # Python 2 wrote 3L
        shape, dtype = tuple(map(operator.index, header["shape"])), np.lib.format.descr_to_dtype(header["descr"])
        if min(shape, default=0) < 0:
            raise ValueError(f"the shape is {shape}")
        is_transposed = bool(header["fortran_order"])
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, and loading those could run any code")
    return shape, is_transposed, dtype


def lay_out(shape: Shape, dtype: np.dtype[np.generic]) -> Layout:
    """In the oldest version of the format that can hold the header."""
    text = repr({"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}).encode()
    version = 3 if not text.isascii() else 2 if len(text) > 65000 else 1
    length = struct.Struct("<H" if version == 1 else "<I")
    text += b" " * (-(len(MAGIC) + 2 + length.size + len(text) + 1) % np.lib.format.ARRAY_ALIGN) + b"\n"
    header = MAGIC + bytes([version, 0]) + length.pack(len(text)) + text
    return Layout(len(header) + prod(shape) * dtype.itemsize, [len(header)], [(0, memoryview(header))])
