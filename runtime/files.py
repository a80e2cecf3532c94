"""Writes a file so that it appears whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def create_beside(path: Path, mode: int = 0o666) -> Path:
    """A new empty file, from which a rename to `path` is atomic."""
    temporary = path.with_name(f".{path.name[-100:]}.{os.urandom(6).hex()}.part")
    temporary.touch(mode, exist_ok=False)
    return temporary


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """The file to write. It takes the place of `path` if the block ends well."""
    temporary = create_beside(path, mode)
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
