"""NumPy's file format, with each rank reading or writing only its own part."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from krn.compiler.boxes import Shape, extents, slabs
from krn.compiler.signature import Box
from krn.runtime.binding.values import MismatchError
from krn.runtime.errors import UsageError
from krn.runtime.files import create_beside
from krn.runtime.memory import access
from krn.runtime.memory.plane import SLAB_BYTES, Array, dense_strides
from krn.runtime.memory.store import Store
from krn.runtime.ranks.team import Team


def checked_path(call: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"{call}: expected a path, got {type(path).__name__}")
    return Path(path)


def together(team: Team, subject: str, step: Callable[[], str | None]) -> list[str]:
    """Each rank's result of a step that it takes by itself. If the step fails on any rank, it fails on all."""
    try:
        outcome = f"+{step() or ''}"
    except (OSError, ValueError, EOFError, SyntaxError, TokenError, MismatchError) as error:
        outcome = f"-{getattr(error, 'strerror', None) or error}"
    outcomes = [os.fsdecode(own) for own in team.share(os.fsencode(outcome))]
    for rank, own in enumerate(outcomes):
        if own.startswith("-"):
            raise UsageError(f"{subject}: {own[1:]}{f' (on rank {rank})' if team.size > 1 else ''}")
    return [own[1:] for own in outcomes]


def mapped(path: Path) -> Array:
    """Only the pages that are touched are read. An array of pickled objects is refused."""
    return np.lib.format.open_memmap(path, mode="r")


def write(store: Store, path: Path) -> None:
    team, subject = store.team, f"cannot write {path}"
    target = Path(os.path.realpath(path))
    made: list[Path] = []

    def create() -> str | None:
        if team.rank != 0:
            return None
        made.append(create_beside(target))
        header: Any = np.lib.format.open_memmap(made[0], "w+", store.dtype, store.shape)
        return f"{header.offset} {made[0].name}"

    def write_parts() -> None:
        with open(target.with_name(name), "r+b") as file:
            for part in access.owned_parts(store):
                for slab in slabs(part, SLAB_BYTES // store.dtype.itemsize):
                    _write_box(file, int(offset), store.shape, slab, access.read_local(store, slab))
            file.flush()
            os.fsync(file.fileno())

    def publish() -> None:
        for temporary in made:
            temporary.replace(target)

    try:
        offset, name = together(team, subject, create)[0].split(" ", 1)
        together(team, subject, write_parts)
        together(team, subject, publish)
    finally:
        for temporary in made:
            temporary.unlink(missing_ok=True)


def _write_box(file: Any, start: int, shape: Shape, box: Box, data: Array) -> None:
    """One write for each run of elements that is contiguous in the file."""
    outer = max((axis for axis, extent in enumerate(extents(box)) if extent != shape[axis]), default=0)
    strides = dense_strides(shape)
    first = sum(begin * stride for (begin, _), stride in zip(box, strides, strict=True))
    for index in np.ndindex(*extents(box)[:outer]):
        file.seek(start + (first + sum(map(int.__mul__, index, strides))) * data.itemsize)
        file.write(data[(*index, ...)].tobytes())
