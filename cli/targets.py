"""Keeps a command from writing over the files that it reads."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import krn
from krn.runtime.errors import UsageError
from krn.runtime.files import is_stream


def sources_of(kernel: krn.Kernel) -> dict[str, Path]:
    return {f"the source {own.name}": Path(own.name) for own in kernel.source.sources}


def protect(inputs: Mapping[str, Path], targets: Iterable[Path], flag: str) -> None:
    """`inputs` are under words for each. Call this before making any folder."""
    taken: dict[Path, Path] = {}
    for target in targets:
        real = Path(os.path.realpath(target))  # `new/../data` is `data` once `new` has been made
        if real.is_dir():
            raise UsageError(f"cannot write {target}: it is a folder")
        if is_stream(target):
            continue
        for name, source in inputs.items():
            if real.exists() and source.exists() and real.samefile(source):
                raise UsageError(f"saving {target} would change {name}; choose another place for {flag}")
        if taken.setdefault(real, target) is not target:
            raise UsageError(f"{taken[real]} and {target} are one file; choose another place for {flag}")
