"""The calls that make buffers. All are collective."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from math import prod
from pathlib import Path
from types import ModuleType
from typing import Any
from zlib import crc32

import numpy as np

from krn.backends.errors import BackendError
from krn.compiler.boxes import Shape, describe, extents, find_overlap, is_empty, slabs, whole, without
from krn.compiler.signature import Box
from krn.runtime.arrays.dtypes import native, type_name
from krn.runtime.arrays.host import Array, view_of
from krn.runtime.arrays.libraries import refuse_while_capturing
from krn.runtime.arrays.values import MismatchError, shown
from krn.runtime.containers.base import (
    about,
    checked_dtype,
    checked_memory,
    checked_path,
    checked_shape,
    data_key,
    element_bytes,
)
from krn.runtime.containers.buffer import Buffer
from krn.runtime.containers.indexing import select
from krn.runtime.containers.operands import DeviceArray, as_operand
from krn.runtime.errors import UsageError
from krn.runtime.formats import hdf5, npy, reading
from krn.runtime.formats.datasets import Dataset
from krn.runtime.memory import access
from krn.runtime.memory.store import Store
from krn.runtime.planning.directory import BLANK
from krn.runtime.process import LOCK, recorded_steps
from krn.runtime.ranks import background
from krn.runtime.ranks.steps import together
from krn.runtime.ranks.world import communicator_of

_MAX_BYTES = 1 << 62
_COMPARED_ELEMENTS = 1024


def _new(call: str, shape: Any, dtype: np.dtype[Any], name: object, comm: Any, memory: object, key: int = 0) -> Buffer:
    checked, kind = checked_shape(call, shape), checked_memory(call, memory)
    if name is not None and not isinstance(name, str):
        raise UsageError(f"{call}: name must be a string, not {shown(name)}")
    if prod(filter(None, checked)) * dtype.itemsize >= _MAX_BYTES:
        raise BackendError(f"{call}: no memory can hold shape {checked} of {type_name(dtype)}")
    with LOCK:
        communicator = communicator_of(comm)
        if communicator.size > 1:
            communicator.note(f"{call}({checked}, {type_name(dtype)})", key)
        return Buffer(Store(checked, dtype, communicator, kind), name)


def empty(shape: Any, dtype: Any, *, name: str | None = None, comm: Any = None, memory: str = "device") -> Buffer:
    """A buffer whose elements have not been written. Where reading one is no fault, it gives zero."""
    made = _new("krn.empty", shape, checked_dtype("krn.empty", dtype), name, comm, memory)
    access.fill(made.store, BLANK)
    return made


def zeros(shape: Any, dtype: Any, *, name: str | None = None, comm: Any = None, memory: str = "device") -> Buffer:
    return _filled("krn.zeros", shape, 0, dtype, name, comm, memory)


def full(
    shape: Any, value: Any, dtype: Any, *, name: str | None = None, comm: Any = None, memory: str = "device"
) -> Buffer:
    return _filled("krn.full", shape, value, dtype, name, comm, memory)


def _filled(call: str, shape: Any, value: Any, dtype: Any, name: str | None, comm: Any, memory: str) -> Buffer:
    refuse_while_capturing(call)
    checked = checked_dtype(call, dtype)
    with about(call):
        pattern = element_bytes(value, checked)
    with LOCK:
        made = _new(call, shape, checked, name, comm, memory, crc32(pattern))
        access.fill(made.store, pattern)
    if recorded_steps() is not None:
        made.fill(value)
    return made


def host_array(given: Any) -> Array:
    operand = as_operand(given)
    if isinstance(operand, DeviceArray):
        return operand.to_host()[1]
    try:
        array = np.asarray(given if operand is None else operand)
    except ValueError as error:
        raise MismatchError(str(error)) from None
    if array.dtype == object and not isinstance(given, np.ndarray):
        raise MismatchError(f"krn has no type for {shown(given)}; it takes arrays, lists and numbers")
    native(array.dtype)
    return array


def buffer(array: Any, *, name: str | None = None, comm: Any = None, memory: str = "device") -> Buffer:
    """A copy of an array that every rank has. Each keeps only its part."""
    with about("krn.buffer"):
        data = host_array(array)
    with LOCK:
        made = _new(
            "krn.buffer", data.shape, native(data.dtype), name, comm, memory, data_key(communicator_of(comm), data)
        )
        access.write(made.store, whole(data.shape), data)
    return made


def read_npy(
    path: str | os.PathLike[str], *, name: str | None = None, comm: Any = None, memory: str = "device"
) -> Buffer:
    """Each rank reads only its part of the file."""
    source = checked_path("krn.read_npy", path)
    call, subject = f"krn.read_npy({str(source)!r})", f"cannot read {source} as a .npy file"
    return _read(call, subject, source, lambda: nullcontext(Dataset.of_array(npy.mapped(source))), name, comm, memory)


def read_hdf5(path: str | os.PathLike[str], name: str, *, comm: Any = None, memory: str = "device") -> Buffer:
    """The dataset of this name. Each rank reads only its part."""
    source = checked_path("krn.read_hdf5", path)
    if not isinstance(name, str):
        raise UsageError(f"krn.read_hdf5: name must be a string, not {shown(name)}")
    hdf5.h5py()
    return read_member("krn.read_hdf5", hdf5, source, name, name, comm, memory)


def read_member(
    call: str, container: ModuleType, path: Path, member: str, name: str, comm: Any = None, memory: str = "device"
) -> Buffer:
    """From a file of the format `hdf5` or `npz`."""
    call, subject = f"{call}({str(path)!r}, {member!r})", f"cannot read {member!r} from {path}"
    return _read(call, subject, path, partial(container.opened, path, member), name, comm, memory)


def _read(
    call: str,
    subject: str,
    path: Path,
    opened: Callable[[], AbstractContextManager[Dataset]],
    name: str | None,
    comm: Any,
    memory: str,
) -> Buffer:
    found: list[tuple[Dataset, Array]] = []

    def begin() -> None:
        dataset = closing.enter_context(opened())
        start = next(slabs(whole(dataset.shape), _COMPARED_ELEMENTS))
        found.append((dataset, dataset.read(start) if dataset.nbytes else np.empty(0)))

    background.wait_for(path)
    with LOCK, ExitStack() as closing:
        communicator = communicator_of(comm)
        communicator.note(call)
        communicator.share(b"")  # by now, each rank's earlier writes to the file have ended
        together(communicator, subject, begin)
        # Each node may have its own file of this name. Its first elements tell, without reading the others' parts.
        (dataset, start), *_ = found
        made = _new(call, dataset.shape, dataset.dtype, name, communicator, memory, data_key(communicator, start))
        together(communicator, subject, partial(reading.load, made.store, dataset))
    return made


def from_parts(
    shape: Any, region: Any, array: Any, *, name: str | None = None, comm: Any = None, memory: str = "device"
) -> Buffer:
    """Each rank brings the elements of its own region, a tuple of slices. Together they cover the shape once."""
    call = "krn.from_parts"
    own: list[Array] = []

    def describe_part() -> str:
        selection, data = select(region, checked_shape(call, shape)), host_array(array)
        if not selection.slicing.is_box:
            raise MismatchError("the region's slices must have a step of 1")
        box = tuple((axis.start, axis.stop) for axis in selection.slicing.ranges)
        if data.shape != selection.shape and (data.size or not is_empty(box)):
            raise MismatchError(f"the region has shape {selection.shape}, but the array {data.shape}")
        own.append(data.reshape(extents(box)))
        return json.dumps([box, f"shape {checked_shape(call, shape)} of {native(data.dtype)}"])

    with LOCK:
        communicator = communicator_of(comm)
        communicator.note(f"{call}(...)")
        boxes, kinds = zip(*map(json.loads, together(communicator, call, describe_part)), strict=True)
        if len(set(kinds)) > 1:
            raise UsageError(f"{call}: the ranks disagree: {' and '.join(sorted(set(kinds)))}")
        made = _new(call, shape, native(own[0].dtype), name, communicator, memory)
        regions: list[Box] = [tuple(map(tuple, box)) for box in boxes]
        parts = tuple(None if is_empty(box) else box for box in regions)
        _require_tiling(call, made.shape, parts)
        made.store.placement = made.store.placement.but(home=parts, settled=True)
        access.write_parts(made.store, parts, lambda box: view_of(own[0], box, regions[communicator.rank]))
    return made


def _require_tiling(call: str, shape: Shape, parts: tuple[Box | None, ...]) -> None:
    present = [(rank, part) for rank, part in enumerate(parts) if part is not None]
    if (common := find_overlap(present)) is not None:
        raise UsageError(f"{call}: the regions of two ranks overlap in {describe(common)}")
    if prod(shape) and (left := without([whole(shape)], (part for _, part in present))):
        raise UsageError(f"{call}: no rank's region covers {describe(left[0])}")
