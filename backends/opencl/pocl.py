"""PoCL's cache of compiled kernels is not safe for processes that build the same kernel at once, as ranks do."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

_VARIABLE = "POCL_CACHE_DIR"


def _claim(root: Path) -> Path:
    """The first folder that no running process has. Its lock lasts as long as this one."""
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    for number in count():
        lock = os.open(root / f"krn{number}.lock", os.O_CREAT | os.O_RDWR, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
        else:
            break
    return root / f"krn{number}"


@contextmanager
def own_cache() -> Iterator[None]:
    """PoCL reads the variable once, when it first lists its devices."""
    before = os.environ.get(_VARIABLE)
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    with suppress(OSError):  # PoCL then meets the same trouble, if it is there at all, and says so
        os.environ[_VARIABLE] = str(_claim(Path(before or Path(caches, "pocl"))))
    try:
        yield
    finally:
        os.environ.pop(_VARIABLE, None)
        if before is not None:
            os.environ[_VARIABLE] = before
