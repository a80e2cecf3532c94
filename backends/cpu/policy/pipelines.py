"""The depth and the tiles of a pipeline, from the size of the second cache and what its stages move and compute.

A tile is as long as its rings allow. Along the first axis, which needs no room, it is cut only for the threads' sake.
"""

from __future__ import annotations

from math import prod

from krn.backends.cpu.lowering.rings import Wavefront
from krn.backends.cpu.policy.choices import ANY_THREADS, Choices
from krn.backends.cpu.target import Target
from krn.compiler.nest.layout import split
from krn.compiler.outline import Outline, Tiling

_HALOS = {1: 32, 2: 16, 3: 4}  # how far a launch's turns may reach together, by the number of axes
_MIN_ROW, _MAX_ROW = 64, 2048
_MIN_BYTES = 24 << 20
_SLAB = 16  # halos along the first axis


def tiling(outline: Outline, target: Target, threads: int = ANY_THREADS) -> Tiling:
    """The depth does not depend on `threads`."""
    if outline.forced_depth or outline.forced_tile:
        return Tiling((outline.forced_depth or 2) if outline.is_loop else 1)
    reach = max(1, *(max(-low, high) for low, high in outline.reach))
    depth = max(1, _HALOS[len(outline.reach)] // reach) if outline.is_loop else 1
    return Tiling(depth, _MIN_BYTES // max(1, outline.unfused_bytes), _MIN_ROW)


def cut_into_tiles(choices: Choices, depth: int) -> None:
    scheduler = choices.scheduler
    kernel, (loop,), (stage,) = scheduler.nest.kernel, scheduler.nest.phases, scheduler.nest.stages
    assert kernel.pipeline
    forced = kernel.pipeline.outline.forced_tile
    lengths = [choices.extents.of(axis) for axis in loop.axes]
    sizes = [forced] * len(lengths) if forced else _tile(choices, Wavefront(kernel, depth), lengths)
    for axis, size in zip(loop.axes, sizes, strict=True):
        scheduler.apply(split, stage.name, axis.name, size)


def _tile(choices: Choices, front: Wavefront, lengths: list[int]) -> list[int]:
    sizes = [32] * (len(lengths) == 3) + [min(lengths[-1], _MAX_ROW)]
    if len(lengths) == 1:
        return sizes
    strips = prod(-(-length // size) for length, size in zip(lengths[1:], sizes, strict=True))
    low, high = front.halo[0]
    return [max(lengths[0] * strips // choices.tasks, _SLAB * (high - low), 1), *sizes]
