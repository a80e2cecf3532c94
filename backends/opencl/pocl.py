"""What PoCL does not guard against."""

from __future__ import annotations

import ctypes
import fcntl
import os
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

_VARIABLE = "POCL_CACHE_DIR"
_FORKED_WITHOUT_EXEC = 0x40  # among the flags in /proc/self/stat
_PATIENCE_SECONDS = 5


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
    """PoCL's cache is not safe for processes that build the same kernel at once, as ranks do.

    It reads the variable once, when it first lists its devices.
    """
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


def thread_stack_bytes() -> int:
    """The system's default. A kernel's private arrays lie on such a stack, and nothing checks that they fit."""
    if sys.platform == "darwin":
        return 512 << 10
    limit, _ = resource.getrlimit(resource.RLIMIT_STACK)
    return 2 << 20 if limit == resource.RLIM_INFINITY else limit


def _is_forked() -> bool:
    with suppress(OSError):  # only Linux tells
        return bool(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    return False


def has_lost_its_threads(device: Any) -> bool:
    """Whether another library started the driver before a fork. Only work that never ends shows that."""
    if not _is_forked():
        return False
    import pyopencl as cl

    queue = cl.CommandQueue(cl.Context([device]))
    word = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4)
    event, end = cl.enqueue_fill_buffer(queue, word, bytes(4), 0, 4), time.monotonic() + _PATIENCE_SECONDS
    queue.flush()
    while event.command_execution_status > cl.command_execution_status.COMPLETE:
        if time.monotonic() > end:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((queue, word, event)))  # releasing them could wait too
            return True
        time.sleep(0.001)
    return False
