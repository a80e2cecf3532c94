"""How much more memory this process can use. Linux grants more than that, and kills a process when it is touched."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import resource
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from krn.backends.cpu.cores import control_groups

_LIBC = ctypes.CDLL(None)
_GROUP_FILES = (  # the limit, the use, and the part of that which is cached files: in versions 2 and 1
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.high", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def free_bytes(root: Path = Path("/")) -> int:
    """Without swap. A system that does not tell is taken to have a quarter of its memory free."""
    return max(0, min(_limits(root), default=os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 4))


def resident_bytes(spans: Iterable[tuple[int, int]]) -> int:
    """How much of some arrays, each an address and a size, surely has its pages."""
    total = 0
    for address, size in spans if sys.platform == "linux" else ():
        start, length = _whole_pages(address, size)
        flags = np.zeros(length.value // mmap.PAGESIZE, np.uint8)
        if not _LIBC.mincore(start, length, ctypes.c_void_p(flags.ctypes.data)):
            total += int(np.count_nonzero(flags & 1)) * mmap.PAGESIZE
    # A page that was only read, or that a file backs, counts as well. But the process's own total leaves those out.
    with suppress(OSError):
        status = _numbers(Path("/proc/self/status"))
        return min(total, status.get("RssAnon", status.get("VmRSS", 0)))
    return 0


def let_system_reclaim(block: NDArray[Any]) -> None:
    """Its contents no longer matter. Its pages stay, unless memory is short before they are stored to again."""
    if sys.platform == "linux" and hasattr(mmap, "MADV_FREE"):
        _LIBC.madvise(*_whole_pages(block.ctypes.data, block.nbytes), mmap.MADV_FREE)


def _whole_pages(address: int, size: int) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    skipped = -address % mmap.PAGESIZE
    return ctypes.c_void_p(address + skipped), ctypes.c_size_t(max(0, size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE)


def _numbers(path: Path) -> dict[str, int]:
    lines = re.findall(r"(?m)^(\w+):?\s+(\d+)( kB)?$", path.read_text())
    return {name: int(value) << (10 if unit else 0) for name, value, unit in lines}


def _limits(root: Path) -> Iterator[int]:
    with suppress(OSError, KeyError):
        system = _numbers(root / "proc/meminfo")
        yield system["MemAvailable"]
        if (root / "proc/sys/vm/overcommit_memory").read_text().strip() == "2":
            yield system["CommitLimit"] - system["Committed_AS"]
    for kind, name in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        with suppress(OSError, KeyError):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield limit - _numbers(root / "proc/self/status")[name]
    with suppress(OSError):
        for group in control_groups(root, "memory"):
            for limit_file, use_file, cached in _GROUP_FILES:
                with suppress(OSError):
                    if (text := (group / limit_file).read_text().strip()).isdecimal():  # else "max"
                        used = int((group / use_file).read_text()) - _numbers(group / "memory.stat").get(cached, 0)
                        yield int(text) - used
