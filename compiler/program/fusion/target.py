"""What fusion knows of where a program will run."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from krn.compiler.outline import Outline, Tiling


def _no_pipelines(_: Outline) -> Tiling:
    return Tiling(0, refusal="this device runs no pipelines")


def _forced(number: int) -> int:
    """For tests, `KRN_TEST_TILES=depth,extent` runs every pipeline that is legal, in tiles as small as that."""
    return int(os.environ.get("KRN_TEST_TILES", "0,0").split(",")[number])


@dataclass(frozen=True)
class Target:
    """The same on all ranks."""

    backend: str  # cpu, cuda or opencl
    ranks: int = 1
    tiling: Callable[[Outline], Tiling] = field(default=_no_pipelines, compare=False, repr=False)
    device: str = ""  # tells apart those whose `tiling` may differ
    forced_depth: int = field(default_factory=lambda: _forced(0))
    forced_tile: int = field(default_factory=lambda: _forced(1))
    forced_inlining: bool = field(default_factory=lambda: bool(os.environ.get("KRN_TEST_INLINE")))  # at any cost
