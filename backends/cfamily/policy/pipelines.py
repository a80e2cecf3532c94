"""Whether a pipeline pays on a GPU, how many turns a launch takes, and how its threads are laid out.

Depth saves traffic, and costs registers and the work that tiles repeat in their halos. A roofline weighs those.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

from krn.backends.cfamily.entry import WARP
from krn.backends.cfamily.grid import Machine, March
from krn.backends.cfamily.lowering.pipelines.dataflow import Graph, graphs, halo_of
from krn.compiler import ir
from krn.compiler.outline import Outline, Reach, Tiling
from krn.compiler.signature import Sizes
from krn.dsl.layout import round_up, size_of

_DEPTHS = (1, 2, 3, 4, 6, 8)
_OPERATIONS_PER_BYTE = 6  # that take as long as moving it
_PASSING = 1
_SLOW_F64 = 32  # on all but the GPUs for servers
_MIN_GAIN = 1.25
_DEEPER_GAIN = 1.1  # a greater depth leaves more turns over, and takes longer to compile
_MAX_OPERATIONS = 400  # of a point in all turns, which bounds the code
_MIN_POINTS = 1 << 21  # with fewer, the tiles do not fill the device
_MIN_ROW = 96
# By the number of axes: the points of a block on each axis that has threads, and the bytes that each may keep.
_BLOCKS = {1: (256,), 2: (128,), 3: (32, 64)}
_WINDOW_BYTES = {1: 96, 2: 96, 3: 40}

_REGISTERS = 1 << 16  # of a multiprocessor
_QUARTET = 4 * WARP  # each quarter of it has its own registers
_MAX_REGISTERS = 224  # of a thread
_SPARE_REGISTERS = 40  # for addresses, and what a stage is computing
_BYTES_IN_FLIGHT = 64  # for each thread
_MAX_BATCH = 4
_MAX_BLOCKS = 16  # that every multiprocessor holds
_WAVES = 4


def tiling(outline: Outline, machine: Machine) -> Tiling:
    if outline.forced_depth:
        return Tiling(outline.forced_depth if outline.is_loop else 1)
    if machine.serial:
        return Tiling(0, refusal="OpenCL fuses stencils only on a GPU; the cpu back end does on a processor")
    depths = [depth for depth in (_DEPTHS if outline.is_loop else (1,)) if _fits(outline, depth)]
    if not depths:
        return Tiling(0, refusal="its stencils are too wide or too many for a GPU's registers")
    best = depths[0]
    for depth in depths:
        if _time(outline, machine, depth) * _DEEPER_GAIN < _time(outline, machine, best):
            best = depth
    if max(outline.unfused_bytes, _arithmetic(outline, machine)) < _MIN_GAIN * _time(outline, machine, best):
        return Tiling(0, refusal="the work that tiles would repeat outweighs the traffic that they would save")
    return Tiling(best, _MIN_POINTS, _MIN_ROW)


def _fits(outline: Outline, depth: int) -> bool:
    axes, (low, high) = len(outline.reach), outline.reach[0]
    if axes == 1:
        window = outline.carried_bytes + outline.streamed_bytes
    else:
        window = max(outline.field_bytes, (high - low) * outline.field_bytes // outline.stages)
        window = depth * (window + outline.streamed_bytes * high * outline.is_loop)
    # A chain may give its threads fewer points, as its halo is narrow.
    room = _WINDOW_BYTES[axes] * (1 if outline.is_loop else 2)
    return window <= room and depth * outline.arithmetic <= _MAX_OPERATIONS and _overlap(outline, depth) <= 2


def _overlap(outline: Outline, depth: int) -> float:
    """A block's points for each of its tile's."""
    block = _BLOCKS[len(outline.reach)]
    halo = tuple((low * depth, high * depth) for low, high in outline.reach)
    return prod(block) / prod(max(1, size) for size in March(depth, (1,) * len(block), block).tile(halo)[-len(block) :])


def _arithmetic(outline: Outline, machine: Machine) -> float:
    """A stage also takes a few instructions to pass its values on."""
    slow = outline.f64_arithmetic * (1 if machine.f64_matrices else _SLOW_F64)
    return max(outline.arithmetic + _PASSING * outline.stages, 2 * slow) / _OPERATIONS_PER_BYTE


def _time(outline: Outline, machine: Machine, depth: int) -> float:
    """Of a point in one turn, in the time that a byte takes. Most of a halo comes from the cache."""
    overlap = _overlap(outline, depth)
    traffic = (2 * outline.carried_bytes + outline.streamed_bytes) / depth
    return max(traffic * (1 + overlap) / 2, _arithmetic(outline, machine) * overlap)


def march(kernel: ir.Kernel, sizes: Sizes, machine: Machine) -> March:
    assert kernel.pipeline
    outline = kernel.pipeline.outline
    depth = kernel.pipeline.depth or max(1, tiling(outline, machine).depth)
    both = graphs(kernel, kernel.pipeline, depth)
    halo = halo_of(both)
    if outline.forced_tile:
        return _widened(_forced(depth, outline.forced_tile, halo, machine), halo)
    extents = sizes.part or (1 << 24 // len(halo) + 1,) * len(halo)
    plan = _threads(depth, halo, extents, machine)
    while True:
        streamed = prod(plan.points) * both[0].stream_bytes
        # With one step in an iteration, each would copy all its windows.
        plan = replace(plan, batch=max(1 + outline.is_loop, min(_MAX_BATCH, _BYTES_IN_FLIGHT // max(1, streamed))))
        axis = 0 if plan.points[0] > 1 else len(plan.points) - 1
        fewer = replace(plan, points=tuple(count >> (at == axis) for at, count in enumerate(plan.points)))
        if _registers(plan, both) <= _MAX_REGISTERS or not _is_mostly_tile(fewer, halo):
            break
        plan = fewer
    plan = _widened(plan, halo)
    threads = _REGISTERS // _registers(plan, both) // _QUARTET * _QUARTET
    blocks = max(1, min(_MAX_BLOCKS, threads // prod(plan.threads)))
    # Tall tiles repeat few rows, and many keep all multiprocessors busy to the end.
    strips = prod(-(-extent // size) for extent, size in zip(extents[1:], plan.tile(halo)[1:], strict=True))
    warm_up = max(2, both[0].warm_up)
    rows = extents[0] * strips // (_WAVES * blocks * machine.processors)
    rows = round_up(max(3 * warm_up, min(rows, 16 * warm_up)) + both[0].warm_up, plan.batch) - both[0].warm_up
    return replace(plan, rows=rows, min_blocks=blocks)


def _threads(depth: int, halo: Reach, extents: tuple[int, ...], machine: Machine) -> March:
    """A single warp needs no barriers. Without shuffles, a wider block repeats less."""
    width = WARP if machine.shuffles else 4 * WARP
    if len(halo) < 3:
        return March(depth, (width,), (_BLOCKS[len(halo)][0] // WARP,))
    span = halo[1][1] - halo[1][0]
    if not span:
        return March(depth, (1, WARP), (1, 4))
    height = min(_BLOCKS[3][0], 1 << (extents[1] + span - 1).bit_length())
    return March(depth, (max(2, height // 2), _BLOCKS[3][1] // 4), (2, 4))


def _registers(plan: March, both: tuple[Graph, Graph]) -> int:
    interior, general = both
    kept = max(graph.window_bytes + graph.stream_bytes * own for graph, own in ((interior, plan.batch), (general, 1)))
    widest = max((size_of(version.element) for node in general.nodes for version in node.sources), default=4)
    return _SPARE_REGISTERS + prod(plan.points) * (kept + 2 * widest) // 4


def _is_mostly_tile(plan: March, halo: Reach) -> bool:
    if min(plan.points) < 1:
        return False
    tile = plan.tile(halo)[-len(plan.points) :]
    return min(tile) > 0 and 2 * prod(tile) >= prod(plan.threads) * prod(plan.points)


def _widened(plan: March, halo: Reach) -> March:
    """With points enough that the halo leaves a tile."""
    while min(tile := plan.tile(halo)[-len(plan.points) :]) < 1:
        plan = replace(plan, points=tuple(count << (size < 1) for count, size in zip(plan.points, tile, strict=True)))
    return plan


def _forced(depth: int, tile: int, halo: Reach, machine: Machine) -> March:
    """For tests: tiles of about this extent, with as much of the usual code as fits."""
    axes = max(1, len(halo) - 1)
    plan = March(depth, (1,) * axes, (*[2] * (axes - 1), 4 if tile % 4 == 0 else 2 - tile % 2), tile, 2)
    pairs = zip(plan.skirts(halo), plan.points, strict=True)
    threads = [min(-(-(tile + sum(skirt)) // count), 16) for skirt, count in pairs]
    if machine.shuffles:
        threads = [*(min(8, count) for count in threads[:-1]), WARP]
    return replace(plan, threads=tuple(threads))
