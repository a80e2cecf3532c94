"""The calls that save several arrays in one file."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from krn.runtime.arrays.values import shown
from krn.runtime.containers.base import Container, about, checked_path, data_key, host_call
from krn.runtime.containers.buffer import Buffer
from krn.runtime.containers.creation import host_array
from krn.runtime.errors import UsageError
from krn.runtime.formats import hdf5, vtk, writing
from krn.runtime.formats.datasets import Dataset
from krn.runtime.process import refuse_while_recording
from krn.runtime.ranks import background
from krn.runtime.ranks.communicator import Communicator
from krn.runtime.ranks.world import SOLO


def write_hdf5(
    path: str | os.PathLike[str],
    datasets: Mapping[str, Any],
    attrs: Mapping[str, Any] | None = None,
    *,
    wait: bool = True,
) -> Any:
    """Each rank writes its own parts. The file appears whole or not at all. Without `wait`, this returns a future."""
    call = "krn.write_hdf5"
    if not isinstance(attrs, Mapping | None):
        raise UsageError(f"{call}: attrs must be a dict, not {shown(attrs)}")
    return _write(call, path, datasets, lambda forms: (forms, _on_host(attrs or {})), wait)


def write_vtk(
    path: str | os.PathLike[str],
    fields: Mapping[str, Any],
    spacing: float | Sequence[float] | None = None,
    origin: float | Sequence[float] | None = None,
    components: str | Collection[str] | None = None,
    *,
    wait: bool = True,
) -> Any:
    """A VTKHDF image of fields indexed [y, x] or [z, y, x]. `spacing` and `origin` are (x, y) or (x, y, z).

    `components` names the fields that have one more axis, for a vector. The rest is as in `write_hdf5`.
    """
    arrange = partial(vtk.image, spacing=spacing, origin=origin, components=components)
    return _write("krn.write_vtk", path, fields, arrange, wait)


def _on_host(value: Any) -> Any:
    """Only the first rank stores attributes, but all must read a buffer."""
    if isinstance(value, Mapping):
        return {name: _on_host(own) for name, own in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_on_host, value))
    return np.asarray(value) if isinstance(value, Container) else value


def _write(
    call: str, path: object, arrays: Any, arrange: Callable[[vtk.Forms], tuple[vtk.Forms, dict[str, Any]]], wait: bool
) -> Any:
    """`arrange` turns the arrays' names, shapes and types into the file's, and gives its attributes."""
    target = checked_path(call, path)
    arrays = _flattened(call, arrays)
    refuse_while_recording(call)
    hdf5.h5py()
    communicator = _communicator_of(call, arrays)
    sources: dict[str, Any] = {}  # the communicator's buffers, and host arrays
    for name, given in arrays.items():
        with about(f"{call}: {name!r}"):
            is_shared = isinstance(given, Buffer) and given.communicator is communicator
            sources[name] = given if is_shared else host_array(given)
    datasets = {name: Dataset.of_array(own) for name, own in sources.items() if not isinstance(own, Buffer)}
    with about(call):
        forms, attributes = arrange({name: (own.shape, datasets.get(name, own).dtype) for name, own in sources.items()})

    background.wait_for_turn(target, sum(own.nbytes for own in sources.values()) // communicator.size, wait)
    label = f"{call}({str(target)!r}, {list(sources)}{'' if wait else ', wait=False'})"
    keys = [(own.shape, own.nbytes, data_key(communicator, sources[name])) for name, own in datasets.items()]
    with host_call(communicator, label, hash(tuple(keys)), reads=True):
        datasets |= {name: own.as_dataset(call) for name, own in sources.items() if isinstance(own, Buffer)}
        ordered = [datasets[name] for name in sources]
        return writing.write(communicator, target, ordered, partial(hdf5.lay_out, forms, attributes), wait)


def _flattened(call: str, arrays: Any) -> dict[str, Any]:
    """A dict within the dict is a group."""
    if not isinstance(arrays, Mapping) or not all(isinstance(name, str) for name in arrays):
        raise UsageError(f'{call}: expected a dict of names and arrays, such as {{"u": u}}, got {shown(arrays)}')
    flat: dict[str, Any] = {}
    for name, given in arrays.items():
        members = {name: given}
        if isinstance(given, Mapping):
            members = {f"{name}/{member}": own for member, own in _flattened(call, given).items()}
        if twice := flat.keys() & members.keys():
            raise UsageError(f"{call}: {min(twice)!r} is given twice")
        flat |= members
    return flat


def _communicator_of(call: str, arrays: Mapping[str, Any]) -> Communicator:
    """As in a launch, a write without a buffer or a stack is the process's own."""
    owners = {own.communicator: name for name, own in arrays.items() if isinstance(own, Container) and own.communicator}
    if len(shared := [name for communicator, name in owners.items() if communicator.size > 1]) > 1:
        raise UsageError(f"{call}: {shared[0]!r} and {shared[1]!r} belong to different communicators")
    return max(owners, key=lambda communicator: communicator.size, default=SOLO)
