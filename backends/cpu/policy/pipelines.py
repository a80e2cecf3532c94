"""The depth and the tiles of a pipeline, from the caches' sizes and from what its stages move and compute.

A deeper time tile passes through memory less often, but its rings leave room for a narrower tile, more of which is
margin. A roofline model, in cycles for one position in one turn, weighs the two. A tile is as wide as its rings allow.
Along the first axis, which needs no room, it is cut only for the threads' sake.
"""

from __future__ import annotations

from dataclasses import replace

from krn.backends.cpu.lowering.rings import Wavefront
from krn.backends.cpu.policy.choices import ANY_THREADS, Choices
from krn.backends.cpu.target import Target
from krn.compiler.nest.layout import bind, split
from krn.compiler.outline import Outline, Tiling

_MAX_HALOS = {1: 32, 2: 24, 3: 8}  # how far a launch's turns may reach together, by the number of axes
_OPERATION, _FIELD_ACCESS = 0.75, 0.2  # cycles for a vector of f32: an operation with its loads; each byte of a field
_COPY = 0.2  # cycles for a byte to go into a ring and out again; twice that for planes, which are further away
_SEGMENT = 50  # cycles to begin a stage's row
_MIN_LOOP_GAIN, _MIN_CHAIN_GAIN = 1.1, 1.05
# A launch in place stores to lines that it has just read, so it is hard to beat. Intel's servers need the second.
_MIN_GAINS_IN_PLACE = 1.4, 2.2
_TYPICAL_ROW = 288  # in 3-D
_MIN_ROW, _MIN_WIDTH, _MAX_WIDTH, _MAX_3D_WIDTH = 64, 256, 8192, 1024
_FIRST_CACHE, _THIRD_CACHE_SHARE = 32 << 10, 4 << 20
_MIN_BYTES = 4 << 20
# How much a third cache serves, in the bytes of fields: a fast one for so many cores, and a slow one for each thread.
_THIRD_CACHE_BYTES, _CORES_SHARING, _SLOW_THIRD_CACHE_SHARE = 48 << 20, 8, 16 << 20
_CACHED_BANDWIDTH, _MIN_CACHED_GAIN = 16, 1.08
_MIN_TURNS = 12
_SHADOW_COST = 26  # two passes that fill twice the memory take as long as this many sweeps of it


def tiling(outline: Outline, target: Target, threads: int | None = None) -> Tiling:
    """The depth does not depend on `threads`."""
    if outline.forced_depth or outline.forced_tile:
        return Tiling((outline.forced_depth or 2) if outline.is_loop else 1)
    reach = max(1, *(max(-low, high) for low, high in outline.reach))
    depths = range(1, max(2, _MAX_HALOS[len(outline.reach)] // reach) + 1) if outline.is_loop else (1,)
    fused, depth = min((_fused_cycles(outline, target, depth), depth) for depth in depths)
    unfused = _overlapped(_compute_cycles(outline, target), outline.unfused_bytes / _bandwidth(target))
    if unfused < fused * (_MIN_LOOP_GAIN if outline.is_loop else _MIN_CHAIN_GAIN):
        is_computing = _compute_cycles(outline, target) * _bandwidth(target) > outline.unfused_bytes
        why = (
            "its stages are bound by arithmetic, not by memory" if is_computing else "its tiles would be mostly margin"
        )
        return Tiling(0, refusal=why)
    held = outline.carried_bytes + outline.field_bytes + outline.streamed_bytes
    cached = max(_MIN_BYTES, 2 * (threads or ANY_THREADS) * target.second_cache_bytes)
    row = max(_MIN_ROW, int(_SEGMENT * outline.stages / (unfused - fused)))
    large = cached
    if outline.is_loop and target.has_fast_third_cache:
        large = max(cached, _THIRD_CACHE_BYTES * -(-(threads or 1) // _CORES_SHARING))
        in_cache = _overlapped(_compute_cycles(outline, target), outline.unfused_bytes / _CACHED_BANDWIDTH)
        cached = cached if in_cache >= fused * _MIN_CACHED_GAIN else large
    elif outline.is_loop:
        large = max(cached, _SLOW_THIRD_CACHE_SHARE * (threads or ANY_THREADS))
    points, with_shadows = (size // max(1, held) for size in (cached, large))
    found = Tiling(depth, points, row, min_turns=_MIN_TURNS, shadow_cost=_SHADOW_COST)
    gains_little = outline.is_loop and unfused < fused * _MIN_GAINS_IN_PLACE[not target.has_fast_third_cache]
    return replace(found, shadow_points=None if gains_little else with_shadows)


def _bandwidth(target: Target) -> float:
    """Bytes in a cycle, for one core while all are busy."""
    return 4.0 if target.has_mask_registers and not target.is_amd else 6.5


def _overlapped(compute: float, memory: float) -> float:
    return max(compute, memory) + min(compute, memory) / 3


def _compute_cycles(outline: Outline, target: Target) -> float:
    operations = outline.arithmetic * min(1, outline.field_bytes / 4) + outline.f64_arithmetic
    per_vector = _OPERATION * operations + _FIELD_ACCESS * (outline.field_bytes + outline.carried_bytes)
    return per_vector / min(target.vector_bytes / 4, 12)  # the widest vectors have fewer ports


def _fused_cycles(outline: Outline, target: Target, depth: int) -> float:
    """With a guess at the rings, since the stages are not known yet."""
    (low, high), *across = outline.reach
    rows = (depth * high - low + 1) if across else 1
    ring_bytes = (outline.field_bytes + outline.carried_bytes + outline.streamed_bytes) * rows
    positions = _room(target, len(outline.reach), outline.is_loop) / max(1, ring_bytes)
    low, high = across[0] if across else (low, high)
    extent, halo = positions / (_TYPICAL_ROW if len(across) > 1 else 1), depth * (high - low)
    if extent < max(2 * halo, 4 if len(across) > 1 else _MIN_ROW):
        return float("inf")
    loaded = extent / (extent - halo)  # the mean turn has half that margin
    moved = (outline.carried_bytes * (loaded + 1) + outline.streamed_bytes * loaded) / depth
    copied = _COPY * max(1, len(across)) * outline.carried_bytes * (loaded + 1) / 2 / depth
    return _overlapped(_compute_cycles(outline, target) * (loaded + 1) / 2 + copied, moved / _bandwidth(target))


def _room(target: Target, axes: int, is_loop: bool) -> int:
    """The bytes for a thread's rings, and for the rows of buffers that are read again."""
    if axes == 1:
        return _FIRST_CACHE * 3 // 4
    if axes == 3 and is_loop and target.has_fast_third_cache:
        return _THIRD_CACHE_SHARE
    return target.second_cache_bytes * (8 if not is_loop or target.has_fast_third_cache else 6 if axes == 3 else 5) // 8


def cut_into_tiles(choices: Choices, depth: int) -> None:
    scheduler = choices.scheduler
    kernel, (loop,), (stage,) = scheduler.nest.kernel, scheduler.nest.phases, scheduler.nest.stages
    assert kernel.pipeline
    forced = kernel.pipeline.outline.forced_tile
    lengths = [choices.extents.of(axis) for axis in loop.axes]
    sizes = [forced] * len(lengths) if forced else _tile(choices, Wavefront(kernel, depth), lengths)
    for axis, size in zip(loop.axes, sizes, strict=True):
        scheduler.apply(split, stage.name, axis.name, size)
    if len(lengths) > 1 and not forced:
        scheduler.apply(bind, stage.name, loop.axes[0].name, "thread", choices.threads)


def _tile(choices: Choices, front: Wavefront, lengths: list[int]) -> list[int]:
    """`lengths` are rounded up to powers of two."""
    outline, halos = front.pipeline.outline, [high - low for low, high in front.halo]
    reread = outline.streamed_bytes * (1 + halos[0] // (1 + outline.is_loop) if len(lengths) > 1 else 1)
    positions = _room(choices.target, len(lengths), outline.is_loop) // max(1, front.bytes_per_position() + reread)
    if len(lengths) < 3:
        width = min(max((positions - halos[-1]) // 64 * 64, _MIN_WIDTH, 4 * halos[-1]), _MAX_WIDTH, lengths[-1])
        return [*(max(halo, 4) for halo in halos[:-1]), width]
    width = min(lengths[-1], _MAX_3D_WIDTH)

    def lines() -> int:
        return positions // (max(1, width * 3 // 4) if width == lengths[-1] else width + halos[-1]) - halos[1]

    while width > 2 * _MIN_WIDTH and lines() < 3 * halos[1]:
        width //= 2
    return [max(halos[0], 1), min(max(lines(), 2 * halos[1], 4), lengths[1]), width]
