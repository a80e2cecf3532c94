"""Fusion's targets that hold for every device of a back end: for the export, and for ranks, which must decide alike."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from krn.compiler.outline import Outline, Tiling
from krn.compiler.program.fusion.target import Target

_MAX_DEPTH_ON_RANKS = 16  # deeper halos would be too much of a small part, which would then trade them in every turn


def portable_target(backend: str, ranks: int = 1, on_processors: bool = False) -> Target:
    """`on_processors` says that OpenCL's code must suit those too."""
    is_serial = on_processors and backend == "opencl"
    return Target(backend, ranks, partial(_tiling, backend, is_serial, ranks), "processors" if is_serial else "any")


def _tiling(backend: str, is_serial: bool, ranks: int, outline: Outline) -> Tiling:
    if backend == "cpu":
        from krn.backends.cpu.policy import pipelines as cpu
        from krn.backends.export.processors import PROCESSORS

        found = cpu.tiling(outline, PROCESSORS["x86-64-v3"])
        return replace(found, depth=min(found.depth, _MAX_DEPTH_ON_RANKS)) if ranks > 1 else found
    from krn.backends.cfamily import grid
    from krn.backends.cfamily.policy.pipelines import tiling

    return tiling(outline, grid.CUDA_GPU if backend == "cuda" else grid.PROCESSOR if is_serial else grid.ANY_GPU)
