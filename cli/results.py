"""Saves what `krn run` has written, and sums it up."""

from __future__ import annotations

import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from math import isfinite, prod
from pathlib import Path
from typing import Any

import numpy as np

import krn
from krn.cli import images
from krn.cli.targets import protect
from krn.runtime.files import Draft, is_stream, replacing
from krn.runtime.formats import hdf5
from krn.runtime.ranks.steps import together
from krn.runtime.ranks.world import communicator_of

SHOWN_UP_TO = 256  # elements


def is_hdf5(out: Path) -> bool:
    """Whether `-o` names one file for all outputs, and not a folder."""
    return out.suffix.lower() in (".h5", ".hdf5") and not out.is_dir()


@dataclass(frozen=True)
class Hdf5File:
    path: Path
    attributes: Mapping[str, Any]

    def places(self, name: str) -> list[str]:
        return [f"{self.path}:{name}"]

    def prepare(self, inputs: Mapping[str, Path]) -> None:
        """Finds out before a long run whether it can be saved."""
        hdf5.h5py()
        protect(inputs, [self.path], "-o")
        together(communicator_of(), f"cannot write {self.path}", self._try)

    def _try(self) -> None:
        if krn.rank() == 0 and not is_stream(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            Draft(self.path, is_named=False).close()

    def save(self, buffers: Mapping[str, krn.Buffer]) -> None:
        with _unwinding_on_sigterm():
            krn.write_hdf5(self.path, buffers, self.attributes)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@dataclass(frozen=True)
class Folder:
    folder: Path
    files: Mapping[str, list[str]]  # for each output
    floats_are_levels: bool  # in pictures

    def places(self, name: str) -> list[str]:
        return [str(self.folder / file) for file in self.files[name]]

    def prepare(self, inputs: Mapping[str, Path]) -> None:
        """Finds out before a long run whether it can be saved."""
        protect(inputs, [self.folder / file for files in self.files.values() for file in files], "-o")
        with self._staging():
            pass

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        """A hidden folder that all ranks write to, and that is gone however the block ends."""
        made: list[str] = []

        def make() -> str:
            if krn.rank() == 0:
                self.folder.mkdir(parents=True, exist_ok=True)
                made.append(tempfile.mkdtemp(".part", ".krn-", self.folder))
            return "".join(map(os.path.basename, made))

        with _unwinding_on_sigterm():
            try:
                yield self.folder / together(communicator_of(), f"cannot write to {self.folder}", make)[0]
            finally:
                for folder in made:
                    shutil.rmtree(folder, ignore_errors=True)

    def save(self, buffers: Mapping[str, krn.Buffer]) -> None:
        """No file takes its place until all are written, so a folder never mixes two runs."""
        with self._staging() as staging:
            for name, (array_file, *pictures) in self.files.items():
                buffers[name].write_npy(staging / array_file)
                for picture in pictures:
                    if (array := buffers[name].numpy(root=0)) is not None:
                        images.write_png(array, staging / picture, self.floats_are_levels)
            together(communicator_of(), f"cannot write to {self.folder}", partial(self._publish, staging))

    def _publish(self, staging: Path) -> None:
        with ExitStack() as replacements:
            for path in list(staging.iterdir()) if krn.rank() == 0 else ():
                temporary = replacements.enter_context(replacing(self.folder / path.name))
                if temporary.exists():
                    shutil.copymode(temporary, path)
                shutil.move(path, temporary)


def summary(output: krn.Buffer, element: str, files: list[str]) -> dict[str, Any]:
    """Collective."""
    described: dict[str, Any] = {"type": element, "shape": list(output.shape), "files": files}
    return described | ({"value": _plain(output.numpy()[()])} if prod(output.shape) <= SHOWN_UP_TO else {})


def _plain(value: Any) -> Any:
    """As JSON can hold it, which has no number for a NaN or an infinity."""
    if isinstance(value, np.ndarray):
        return [_plain(item) for item in value]
    if value.dtype.names:
        return {name: _plain(value[name]) for name in value.dtype.names}
    if value.dtype.kind == "f":
        return float(str(value)) if isfinite(value) else str(value)  # an f32 with the digits that it needs
    return value.item()
