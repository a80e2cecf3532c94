"""This rank's counters."""

from dataclasses import asdict

from krn.runtime.memory.store import bytes_held
from krn.runtime.process import COUNTERS, LOCK


def stats() -> dict[str, int]:
    """`compiles` counts cache misses, and `bytes_allocated` what is held now: buffers and their ghosts."""
    with LOCK:
        return asdict(COUNTERS) | {"bytes_allocated": bytes_held()}
