"""Fusion's targets that hold for every device of a back end: for the export, and for ranks, which must decide alike."""

from __future__ import annotations

from functools import partial

from krn.compiler.outline import Outline, Tiling
from krn.compiler.program.fusion.target import Target


def portable_target(backend: str, ranks: int = 1, on_processors: bool = False) -> Target:
    """`on_processors` says that OpenCL's code must suit those too."""
    is_serial = on_processors and backend == "opencl"
    return Target(backend, ranks, partial(_tiling, backend, is_serial), "processors" if is_serial else "any")


def _tiling(backend: str, is_serial: bool, outline: Outline) -> Tiling:
    if backend == "cpu":
        from krn.backends.cpu.policy import pipelines as cpu
        from krn.backends.export.processors import PROCESSORS

        return cpu.tiling(outline, PROCESSORS["x86-64-v3"])
    from krn.backends.cfamily import grid
    from krn.backends.cfamily.policy.pipelines import tiling

    return tiling(outline, grid.CUDA_GPU if backend == "cuda" else grid.PROCESSOR if is_serial else grid.ANY_GPU)
