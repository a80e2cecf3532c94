"""What fusion knows of where a program will run."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """The same on all ranks."""

    backend: str  # cpu, cuda or opencl
    ranks: int = 1
