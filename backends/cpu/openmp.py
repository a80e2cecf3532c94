"""Finds a library's OpenMP runtime, so that the pool can borrow its threads.

Those spin for milliseconds after each of the library's operations, and would take the cores from the pool's own.
"""

from __future__ import annotations

import ctypes
import os
from functools import partial
from pathlib import Path

Runtime = tuple[int, ...]  # the addresses of the functions that openmp.ll calls
_FUNCTIONS = ("GOMP_parallel", "omp_get_max_threads", "omp_get_thread_num")
_SOFT_PAUSE = 1
_FORKED_WITHOUT_EXEC = 0x40  # among the flags of a Linux process


def runtime_of(path: str) -> Runtime | None:
    """Of a library that is loaded. None in a forked child, where a team would wait for its parent's threads."""
    library = ctypes.CDLL(path)
    if not all(hasattr(library, name) for name in (*_FUNCTIONS, "omp_pause_resource_all")) or _is_forked():
        return None
    # A team that krn has started must not make the library hang in a child.
    os.register_at_fork(before=partial(library.omp_pause_resource_all, _SOFT_PAUSE))
    return tuple(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _FUNCTIONS)


def _is_forked() -> bool:
    status = Path("/proc/self/stat")
    return not status.exists() or bool(int(status.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
