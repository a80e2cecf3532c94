"""Whether a pipeline pays on a GPU, how many turns a launch takes, and how its threads are laid out.

Depth saves traffic, and costs registers and the work that tiles repeat in their halos. A roofline weighs those.
"""

from __future__ import annotations

from collections.abc import Iterator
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
_SLOW_F64 = 32  # on all but the GPUs for servers
_EXPOSED, _OVERHEAD = 0.6, 1.3  # of a pipeline's arithmetic: what adds to the traffic's time, and what it takes alone
_IN_BLOCKS = 2  # its cost in three dimensions, where threads wait at barriers and half of the tiles are at an edge
_MIN_GAIN = 1.25
_DEEPER_GAIN = 1.1  # a greater depth takes more registers, and longer to compile
_MAX_OPERATIONS = 400  # of a point in all turns, which bounds the code
_MAX_HALO_ROWS = 16
_MIN_TRAFFIC = 64 << 20  # of a turn's launches; less stays in the cache
_MIN_LOOP_TRAFFIC = 1280 << 20
_MIN_POINTS = 1 << 21, 1 << 22  # at least and at most; with fewer, the tiles do not fill the device
_MIN_SHALLOW_POINTS = 3 << 24  # two turns in 3-D save little, which the tiles at a smaller box's edges lose again
_MIN_ROW, _MIN_PLANES, _HALOS_IN_A_SIDE = 96, 3, 4
# By the number of axes: the points of a block on each axis that has threads, and the bytes that each may keep.
_BLOCKS = {1: (256,), 2: (128,), 3: (32, 64)}
_WINDOW_BYTES = {1: 96, 2: 96, 3: 64}

_REGISTERS = 1 << 16  # of a multiprocessor
_QUARTET = 4 * WARP  # each quarter of it has its own registers
_FEW_REGISTERS, _MAX_REGISTERS = 128, 224  # of a thread
_SPARE_REGISTERS = 40  # for addresses, and what a stage is computing
_BYTES_IN_FLIGHT = 128  # for each thread of a chain
_SHORT_STEP = 48  # operations of a point, beside which copying its windows counts
_MAX_BLOCKS = 16  # that every multiprocessor holds
_WAVES = 4
_MAX_ROWS = 128
_SHORT_WARM_UP, _SHORT_ROWS = 2, 14
_LARGE = {1: 1 << 26, 2: 1 << 13, 3: 1 << 9}  # stands for an extent that is not known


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
    least, most = _MIN_POINTS
    *sides, row = _min_shape(outline, best)
    points = max(least, min(most, _MIN_TRAFFIC // max(1, outline.unfused_bytes)))
    if outline.is_loop and len(outline.reach) == 3 and best <= 2:
        points = _MIN_SHALLOW_POINTS
    return Tiling(best, points, row, min_sides=tuple(sides), min_traffic=_MIN_LOOP_TRAFFIC)


def _min_shape(outline: Outline, depth: int) -> list[int]:
    """On a shorter axis, too much of a tile is halo or idle."""
    *spans, last = (depth * (high - low) for low, high in outline.reach)
    if len(spans) < 2 or not spans[1]:
        return [*(max(1, _HALOS_IN_A_SIDE * span) for span in spans), _MIN_ROW]
    row = _MIN_ROW * (2 if last and outline.is_loop else 1)
    return [max(_MIN_PLANES, _HALOS_IN_A_SIDE * spans[0]), 2 * _HALOS_IN_A_SIDE * spans[1], row]


def _fits(outline: Outline, depth: int) -> bool:
    axes, (low, high) = len(outline.reach), outline.reach[0]
    if axes == 1:
        window = outline.carried_bytes + outline.streamed_bytes
    else:
        row = max(8 if outline.f64_arithmetic else 4, outline.field_bytes // outline.stages)
        window = depth * (
            max(outline.field_bytes, (high - low) * row) + outline.streamed_bytes * high * outline.is_loop
        )
    # A chain may give its threads fewer points, as its halo is narrow.
    room = _WINDOW_BYTES[axes] * (1 if outline.is_loop else 2)
    is_short = axes == 1 or depth <= 2 or depth * (high - low) <= _MAX_HALO_ROWS
    return (
        window <= room and is_short and depth * outline.arithmetic <= _MAX_OPERATIONS and _overlap(outline, depth) <= 2
    )


def _overlap(outline: Outline, depth: int) -> float:
    """A block's points for each of its tile's."""
    block = _BLOCKS[len(outline.reach)]
    halo = tuple((low * depth, high * depth) for low, high in outline.reach)
    tile = March(depth, (1,) * len(block), block).tile(halo)[-len(block) :]
    return prod(block) / prod(max(1, size) for size in tile)


def _arithmetic(outline: Outline, machine: Machine) -> float:
    """A stage also takes an instruction to pass its values on."""
    slow = outline.f64_arithmetic * (1 if machine.f64_matrices else _SLOW_F64)
    return max(outline.arithmetic + outline.stages, 2 * slow) / _OPERATIONS_PER_BYTE


def _time(outline: Outline, machine: Machine, depth: int) -> float:
    """Of a point in one turn, in the time that a byte takes. About half of a halo comes from the cache."""
    overlap, has_blocks = _overlap(outline, depth), len(outline.reach) == 3 and outline.reach[1] != (0, 0)
    traffic = (2 * outline.carried_bytes + outline.streamed_bytes) / depth * (1 + overlap) / 2
    arithmetic = _arithmetic(outline, machine) * overlap * (_IN_BLOCKS if has_blocks else 1)
    return max(traffic + _EXPOSED * arithmetic, _OVERHEAD * arithmetic)


def march(kernel: ir.Kernel, sizes: Sizes, machine: Machine) -> March:
    assert kernel.pipeline
    outline = kernel.pipeline.outline
    depth = kernel.pipeline.depth or max(1, tiling(outline, machine).depth)
    both = graphs(kernel, kernel.pipeline, depth)
    halo = halo_of(both)
    if outline.forced_tile:
        return _widened(_forced(depth, outline.forced_tile, halo, machine), halo)
    extents = sizes.part or (_LARGE[len(halo)],) * len(halo)
    plans = [(_batched(plan, outline, both), limit) for plan, limit in _layouts(depth, halo, extents, machine)]
    plans = [(plan, limit) for plan, limit in plans if _is_mostly_tile(plan, halo)] or plans[:1]
    plan = _widened(next((plan for plan, limit in plans if _registers(plan, both) <= limit), plans[-1][0]), halo)
    threads = _REGISTERS // _registers(plan, both) // _QUARTET * _QUARTET
    plan = replace(plan, min_blocks=max(1, min(_MAX_BLOCKS, threads // prod(plan.threads))))
    return replace(plan, rows=_rows(plan, halo, both[0].warm_up, extents, machine))


def _layouts(depth: int, halo: Reach, extents: tuple[int, ...], machine: Machine) -> Iterator[tuple[March, int]]:
    """The best first, each with the registers that it may take."""
    span = halo[1][1] - halo[1][0] if len(halo) == 3 else 0
    if not span:
        # A single warp needs no barriers. Without shuffles, a wider block repeats less.
        ones, width = (1,) * (len(halo) == 3), WARP if machine.shuffles else 4 * WARP
        for points in (8, 4, 2, 1)[len(halo) > 1 :]:
            yield March(depth, (*ones, width), (*ones, points)), _MAX_REGISTERS
        return
    height, width = _BLOCKS[3]
    height = max(2, min(height, 1 << (extents[1] + span - 1).bit_length()) // 2)
    # A multiprocessor should hold 16 warps, best in two blocks, so that one runs while the other waits.
    yield March(depth, (height, width // 4), (2, 4)), _FEW_REGISTERS
    if height * width // 2 <= machine.max_threads:
        yield March(depth, (height, width // 2), (2, 2)), _FEW_REGISTERS
    yield March(depth, (height, width // 4), (2, 4)), _MAX_REGISTERS
    yield March(depth, (height, width // 4), (2, 2)), _MAX_REGISTERS


def _batched(plan: March, outline: Outline, both: tuple[Graph, Graph]) -> March:
    """A loop has much to compute while its next rows come. A chain has little, and loads several rows at once."""
    if plan.threads[0] > 1 and len(plan.threads) > 1:
        plan = replace(plan, batch=2, ahead=1)
        return replace(plan, edge_batch=2 if _registers(plan, both) < _FEW_REGISTERS else 1)
    if outline.is_loop:
        return replace(plan, batch=4 if plan.depth * outline.arithmetic <= _SHORT_STEP else 2, ahead=2)
    return replace(plan, batch=4 if 4 * prod(plan.points) * both[0].stream_bytes <= _BYTES_IN_FLIGHT else 2)


def _registers(plan: March, both: tuple[Graph, Graph]) -> int:
    interior, general = both
    versions = (version for node in general.nodes for version in node.sources.values())
    widest = max((size_of(version.field.element) for version in versions), default=4)
    rows = ((interior, plan.ahead or plan.batch), (general, 1))
    kept = max(graph.window_bytes + graph.stream_bytes * count for graph, count in rows)
    return _SPARE_REGISTERS + prod(plan.points) * (kept + 2 * max(4, widest)) // 4


def _rows(plan: March, halo: Reach, warm_up: int, extents: tuple[int, ...], machine: Machine) -> int:
    """Tall tiles repeat few rows, and many keep all multiprocessors busy to the end."""
    strips = prod(-(-extent // size) for extent, size in zip(extents[1:], plan.tile(halo)[1:], strict=True))
    in_one_wave, least = extents[0] * strips // (plan.min_blocks * machine.processors), max(8, warm_up)
    if in_one_wave >= 3 * least:
        least *= 2
    rows = max(least, min(in_one_wave // _WAVES, _MAX_ROWS, 12 * max(3, warm_up)))
    if (
        len(halo) == 2 and warm_up <= _SHORT_WARM_UP
    ):  # then short tiles cost little, and keep the blocks close in memory
        rows = min(rows, _SHORT_ROWS)
    return round_up(rows + warm_up, plan.batch) - warm_up


def _is_mostly_tile(plan: March, halo: Reach) -> bool:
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
    plan = March(
        depth, (1,) * axes, (*[2] * (axes - 1), 4 if tile % 4 == 0 else 2 - tile % 2), tile, 2, tile % 3, 1 + tile % 2
    )
    pairs = zip(plan.skirts(halo), plan.points, strict=True)
    threads = [min(-(-(tile + sum(skirt)) // count), 16) for skirt, count in pairs]
    if machine.shuffles:
        threads = [*(min(8, count) for count in threads[:-1]), WARP]
    return replace(plan, threads=tuple(threads))
