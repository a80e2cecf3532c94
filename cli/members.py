"""`file.h5:name` and `file.npz:name` on a command line."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import krn
from krn.compiler.boxes import Shape, whole
from krn.runtime.arrays.host import Array
from krn.runtime.containers.creation import read_member
from krn.runtime.formats import hdf5, npy, npz
from krn.runtime.formats.datasets import choices


@dataclass(frozen=True)
class Member:
    """Stands for an array in a file, of which only the header has been read."""

    container: ModuleType  # the format
    path: Path
    name: str
    shape: Shape
    dtype: np.dtype[Any]

    def buffer(self, name: str) -> krn.Buffer:
        return read_member("krn run", self.container, self.path, self.name, name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        with self.container.opened(self.path, self.name) as dataset:
            return np.asarray(dataset.read(whole(self.shape)), dtype or self.dtype)


def split(text: str) -> tuple[Path, str | None]:
    """Both a path and a name may hold colons, so the path is the longest start of the text that is a file."""
    if not os.path.exists(everything := os.path.expanduser(text)):
        for colon in (index for index in reversed(range(len(everything))) if everything[index] == ":"):
            if os.path.isfile(everything[:colon]):
                return Path(everything[:colon]), everything[colon + 1 :]
    return Path(everything), None


def find(path: Path, start: bytes, name: str | None) -> Member | None:
    """None for a file with one array, or an image. `start` is its first bytes."""
    is_hdf5 = not start.startswith(npy.MAGIC) and hdf5.is_hdf5(path)
    if not is_hdf5 and not start.startswith(npz.MAGIC):
        if name is not None:
            raise ValueError(f"{path} is neither an HDF5 file nor a .npz archive, so it has no named arrays")
        return None
    container = hdf5 if is_hdf5 else npz
    if not name:
        kind = "a dataset of this HDF5 file" if is_hdf5 else "an array that np.savez put in this archive"
        raise ValueError(f"name {kind}, as in {path}:NAME; {choices('', container.names(path))}")
    with container.opened(path, name) as dataset:
        return Member(container, path, name, dataset.shape, dataset.dtype)
