"""HDF5, with a serial h5py.

To write, h5py builds the metadata in memory, with contiguous datasets that are allocated at once and never filled. The
ranks then put their elements at those offsets. To read, each rank opens the file by itself.
"""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import reduce
from importlib import import_module
from math import prod
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from krn.backends.errors import BackendError
from krn.compiler.boxes import Shape, slices
from krn.compiler.signature import Box
from krn.dsl.layout import dtype_of
from krn.dsl.types import BF16
from krn.runtime.arrays.dtypes import native
from krn.runtime.arrays.halves import is_bf16, widened
from krn.runtime.arrays.host import Array
from krn.runtime.arrays.values import MismatchError, shown
from krn.runtime.formats import npy
from krn.runtime.formats.datasets import Dataset, choices
from krn.runtime.formats.writing import Layout

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_VERSIONS = ("v108", "v110")  # the oldest format that takes large attributes, and none that HDF5 1.10 cannot read
_NOT_COMPLEX = "krn_structs"  # marks a dataset whose structs of `r` and `i` h5py would take for complex numbers
_NAMES_LISTED = 1000
_FAILURES = (OSError, ValueError, TypeError, KeyError, RuntimeError, OverflowError)  # all that h5py raises


def h5py() -> ModuleType:
    try:
        return import_module("h5py")
    except ImportError:
        raise BackendError("HDF5 files need h5py; install it with `pip install 'krn[hdf5]'`") from None


class _SparseFile(io.RawIOBase):
    """In memory. Only the blocks that are written take room."""

    _BLOCK = 4096

    def __init__(self) -> None:
        self.size = self._position = 0
        self._blocks: dict[int, bytearray] = {}

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def _advance(self, data: Any) -> Iterator[tuple[memoryview, memoryview]]:
        """Pieces of `data`, each with its place in a block."""
        rest = memoryview(data).cast("B")
        while rest:
            number, start = divmod(self._position, self._BLOCK)
            place = memoryview(self._blocks.setdefault(number, bytearray(self._BLOCK)))[start : start + len(rest)]
            yield rest[: len(place)], place
            rest, self._position = rest[len(place) :], self._position + len(place)

    def write(self, data: Any) -> int:
        for piece, place in self._advance(data):
            place[:] = piece
        self.size = max(self.size, self._position)
        return len(data)

    def readinto(self, data: Any) -> int:
        for piece, place in self._advance(data):
            piece[:] = place
        return len(data)


def _steps(name: str) -> tuple[str, ...]:
    return tuple(step for step in name.split("/") if step not in ("", "."))


def _require_distinct(names: list[str]) -> None:
    paths: dict[tuple[str, ...], str] = {}
    for name in names:
        if not _steps(name) or "\0" in name:
            raise ValueError(f"a dataset cannot have the name {name!r}")
        if (other := paths.setdefault(_steps(name), name)) != name:
            raise ValueError(f"{other!r} and {name!r} name one dataset")
    for steps, name in paths.items():
        for group in (steps[:depth] for depth in range(1, len(steps))):
            if group in paths:
                raise ValueError(f"{paths[group]!r} is a dataset, so it cannot be the group of {name!r}")


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        raise ValueError(f"{subject}: {error.args[0] if isinstance(error, KeyError) else error}") from None


def lay_out(datasets: Mapping[str, tuple[Shape, np.dtype[Any]]], attributes: Mapping[str, Any]) -> Layout:
    """Among the attributes, a mapping has those of the dataset or group of its name."""
    _require_distinct(list(datasets))
    image, offsets = _SparseFile(), []
    with h5py().File(image, "w", libver=_VERSIONS) as file:
        for name, (shape, dtype) in datasets.items():
            with _about(f"the dataset {name!r}"):
                offsets.append(_allocate(file, name, shape, dtype))
        _set_attributes(file, attributes)
    sizes = (prod(shape) * dtype.itemsize for shape, dtype in datasets.values())
    metadata, begin = [], 0
    for offset, size in [*sorted(zip(offsets, sizes, strict=True)), (image.size, 0)]:
        if begin < offset:
            image.seek(begin)
            image.readinto(between := memoryview(bytearray(offset - begin)))
            metadata.append((begin, between))
        begin = offset + size
    return Layout(image.size, offsets, metadata)


def _allocate(file: Any, name: str, shape: Shape, dtype: np.dtype[Any]) -> int:
    """The new dataset's offset. h5py's own `create_dataset` drops the properties of one without axes."""
    library, (*groups, last) = h5py(), _steps(name)
    properties, link = map(library.h5p.create, (library.h5p.DATASET_CREATE, library.h5p.LINK_CREATE))
    properties.set_alloc_time(library.h5d.ALLOC_TIME_EARLY)
    properties.set_fill_time(library.h5d.FILL_TIME_NEVER)
    properties.set_obj_track_times(False)
    link.set_char_encoding(library.h5t.CSET_UTF8)
    group = reduce(library.Group.require_group, groups, file)
    element, space = _stored_type(dtype), library.h5s.create_simple(shape)
    made = library.h5d.create(group.id, last.encode(), element, space, dcpl=properties, lcpl=link)
    if not _holds_complex(dtype) and _holds_complex(made.dtype):
        library.Dataset(made).attrs[_NOT_COMPLEX] = True
    return made.get_offset() if prod(shape) else 0


def _holds_complex(dtype: np.dtype[Any]) -> bool:
    return dtype.base.kind == "c" or any(_holds_complex(dtype.base[name]) for name in dtype.base.names or ())


def _with_structs(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """In the place of its complex numbers."""
    if dtype.subdtype:
        return np.dtype((_with_structs(dtype.base), dtype.shape))
    if dtype.kind == "c":
        return np.dtype([(name, f"{dtype.byteorder}f{dtype.itemsize // 2}") for name in "ri"])
    if not dtype.fields:
        return dtype
    formats, offsets = zip(*((_with_structs(own[0]), own[1]) for own in dtype.fields.values()), strict=True)
    return np.dtype({"names": list(dtype.fields), "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize})


def _stored_type(dtype: np.dtype[Any]) -> Any:
    """A bf16 is a float that HDF5 converts for any reader. In a struct it is opaque, or h5py would overrun its room."""
    h5t, form = h5py().h5t, BF16.format
    if not is_bf16(dtype):
        return h5t.py_create(dtype, logical=True)
    made = h5t.IEEE_F32LE.copy()
    made.set_fields(BF16.bits - 1, form.fraction_bits, form.exponent_bits, 0, form.fraction_bits)
    made.set_precision(BF16.bits)
    made.set_size(dtype.itemsize)
    return made


def _holds_bf16(stored: Any) -> bool:
    """h5py reads those as f32s."""
    if isinstance(stored, h5py().h5t.TypeArrayID):
        return _holds_bf16(stored.get_super())
    if isinstance(stored, h5py().h5t.TypeCompoundID):
        if any(map(_holds_bf16, map(stored.get_member_type, range(stored.get_nmembers())))):
            raise MismatchError("h5py cannot read a compound type with a member of bfloat16")
        return False
    is_float = isinstance(stored, h5py().h5t.TypeFloatID) and stored.get_ebias() == BF16.format.bias
    return is_float and stored.get_fields()[2::2] == (BF16.format.exponent_bits, BF16.format.fraction_bits)


def _set_attributes(node: Any, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        if not isinstance(name, str) or not name or "\0" in name:
            raise ValueError(f"an attribute cannot have the name {shown(name)}")
        if isinstance(value, Mapping):
            if not isinstance(node, h5py().Group) or name not in node:
                raise ValueError(f"the attribute {name!r} is a dict, but no dataset or group has that name")
            _set_attributes(node[name], value)
            continue
        with _about(f"the attribute {name!r} cannot be {shown(value)}"):
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            if (array := np.asarray(value)).dtype == object and not array.ndim:
                raise ValueError("HDF5 takes numbers, text, and arrays of either")
            value = widened(array) if is_bf16(array.dtype) else value
            if array.dtype.kind in "UT":  # HDF5 has no UTF-32
                value = value if type(value) is str else np.array(array.tolist(), h5py().string_dtype())
            node.attrs[name] = value


def is_hdf5(path: Path) -> bool:
    """The signature may follow a user block, as in MATLAB's files."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        starts = (0, *(1 << bits for bits in range(9, size.bit_length())))
        return any(os.pread(file.fileno(), len(_SIGNATURE), start) == _SIGNATURE for start in starts)


def _open(path: Path) -> Any:
    try:
        return h5py().File(path, "r")
    except OSError as error:
        if isinstance(error, BlockingIOError) or "lock" not in str(error):
            raise
    return h5py().File(path, "r", locking=False)  # the file system has no locks, or the program has it open without


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    start = npy.first_bytes(path)
    if not is_hdf5(path):
        raise ValueError(npy.other_format(start) or ("it is not an HDF5 file" if start else "it is empty"))
    try:
        file = _open(path)
    except BlockingIOError:
        raise ValueError("another program has it open for writing") from None
    except _FAILURES as error:
        cause = f"it is cut short, after {path.stat().st_size} bytes" if "truncated file" in str(error) else None
        raise ValueError(cause or f"HDF5 cannot open it: {error}") from None
    with file:
        yield file


def _names_in(group: Any) -> list[str]:
    found: list[str] = []

    def note(_: object, node: Any) -> bool | None:
        if isinstance(node, h5py().Dataset) and isinstance(node.name, str):
            found.append(node.name.lstrip("/"))
        return len(found) >= _NAMES_LISTED or None

    with suppress(*_FAILURES):
        group.visititems(note)
    return found


def names(path: Path) -> list[str]:
    with _opened(path) as file:
        return _names_in(file)


def _find(file: Any, name: str) -> Any:
    try:
        node = file[name] if name and "\0" not in name else None
    except _FAILURES:
        node = None
    if isinstance(node, h5py().Dataset):
        return node
    if isinstance(node, h5py().Group):
        raise ValueError(f"that is a group, not a dataset; {choices('', _names_in(node))}")
    link = None
    with suppress(*_FAILURES):
        link = file.get(name, getlink=True)
    if isinstance(link, h5py().SoftLink | h5py().ExternalLink):
        place = f" in {link.filename}" if isinstance(link, h5py().ExternalLink) else ""
        raise ValueError(f"that is a link to {link.path}{place}, which cannot be opened")
    raise ValueError(f"it has no such dataset; {choices(name, _names_in(file))}")


def _element_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    for field in dtype.names or ():
        try:
            _element_type(dtype[field].base)
        except MismatchError as error:
            raise MismatchError(f"in the field {field!r}, {error}") from None
    if h5py().check_string_dtype(dtype):
        raise MismatchError(f"krn has no type for strings ({dtype})")
    if dtype.kind == "O":
        kind = "references" if h5py().check_ref_dtype(dtype) else "arrays of variable length"
        raise MismatchError(f"krn has no type for {kind} ({dtype})")
    return native(dtype)


def _missing_filter(node: Any) -> str | None:
    """Blosc, Zstandard, LZ4 and others come with the package hdf5plugin."""
    properties = node.id.get_create_plist()
    for code, *_, label in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py().h5z.filter_avail(code):
            with suppress(ImportError):
                import_module("hdf5plugin")
        if not h5py().h5z.filter_avail(code):
            return f"{code} ({label.decode(errors='replace')})" if label else str(code)
    return None


@contextmanager
def opened(path: Path, name: str) -> Iterator[Dataset]:
    """This and the dataset's `read` raise `OSError`, or a `ValueError` or `MismatchError` that says what is wrong."""
    with _opened(path) as file:
        node = _find(file, name)
        if node.shape is None:
            raise ValueError("the dataset has no shape and no elements")
        with _about("krn has no type for its elements"):
            has_structs = _NOT_COMPLEX in node.attrs
            stored = _with_structs(node.dtype) if has_structs else node.dtype
        axes, missing = len(node.shape), _missing_filter(node)  # an array type adds axes
        cause = f"it needs the filter {missing}; try `pip install hdf5plugin`" if missing else "its data is damaged"

        def read(box: Box) -> Array:
            with _about(cause):
                data = np.asarray(node[(*slices(box[:axes]), ...)])
            data = data.view(stored.base) if has_structs else data
            index: tuple[Any, ...] = (..., *slices(box[axes:]))
            return np.asarray(data[index])

        chunks = (node.chunks or (1,) * axes) + stored.shape
        element = dtype_of(BF16) if _holds_bf16(node.id.get_type()) else _element_type(stored.base)
        yield Dataset(node.shape + stored.shape, element, read, chunks=chunks)
