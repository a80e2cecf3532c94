"""The schedule for accesses that cross the lanes' rows, as in a transpose: a task is a tile over two axes."""

from __future__ import annotations

from dataclasses import replace

from krn.backends.cpu.schedule.cost import item_cost
from krn.backends.cpu.schedule.indexing import Indexing, Pattern
from krn.backends.cpu.schedule.plan import Lanes, Plan, Tiling, index, thread_array
from krn.backends.cpu.schedule.prefetching import with_each_prefetched
from krn.backends.cpu.schedule.stretches import Stretches
from krn.backends.cpu.target import CACHE_LINE
from krn.compiler import build, ir
from krn.dsl.layout import size_of
from krn.dsl.types import F64

_LENGTH = 128  # along the lanes
_STAGED_BYTES = 512  # of all staged loads together, for each step along the lanes
_HEIGHT = 32  # where nothing is staged


def plan_tiles(stretches: Stretches, cross: ir.Axis) -> Plan:
    """A load that is contiguous along `cross` is copied to a small array, whose rows do not collide in the cache."""
    kernel, along = stretches.kernel, stretches.along
    loads = crossing_loads(kernel, along, cross)
    size = sum(size_of(load.var.type) for load in loads)
    height = max(1, _STAGED_BYTES // size // _HEIGHT) * _HEIGHT if loads else _HEIGHT
    tiling = Tiling(kernel, {cross.var: height, along.var: _LENGTH})
    (top, bottom), (left, right) = tiling.bounds[cross.var], tiling.bounds[along.var]
    reach = build.add(right, build.op("min", build.sub(along.part_end, right), stretches.overhang))

    block: list[ir.Statement] = []
    staged: dict[ir.Var, ir.Load] = {}
    for load in loads:
        per_line = CACHE_LINE // size_of(load.var.type)
        stage = thread_array(load.var.name, load.var.type, _LENGTH + stretches.overhang, height + per_line)
        place = ir.Place(stage, (build.sub(along.var, left), build.sub(cross.var, top)))
        moves = with_each_prefetched((load, ir.Store(place, load.var)), cross.var)
        copy = Lanes(cross.var, top, bottom, moves, lane=index("lane"), width=per_line)
        block.append(ir.For(along.var, left, reach, (copy,)))
        staged[load.var] = ir.Load(load.var, place)
    body = tuple(staged.get(each.var, each) if isinstance(each, ir.Load) else each for each in kernel.body)
    stretches = Stretches(replace(kernel, body=body), along, stretches.widths, stretches.output)
    row = stretches.between(build.sub(left, along.part_begin), build.sub(right, along.part_begin))
    block.append(ir.For(cross.var, top, bottom, row))
    per_item = build.mul(build.add(item_cost(kernel), build.const(8, F64)), 1 / stretches.widths.masked)
    return stretches.totals.added_to(replace(tiling.plan(tuple(block), per_item), output=stretches.output))


def crossing_loads(kernel: ir.Kernel, along: ir.Axis, cross: ir.Axis) -> list[ir.Load]:
    if kernel.interior or kernel.aliased:
        return []
    lanes, across = Indexing(kernel.body, along.var), Indexing(kernel.body, cross.var)
    known = {*kernel.scalars, *(axis.var for axis in kernel.axes)}
    return [
        ir.Load(load.var, place)
        for load in kernel.body
        if isinstance(load, ir.Load) and load.place.memory.space == ir.Space.BUFFER and not load.place.memory.writable
        if lanes.pattern(load.place) in (Pattern.ROWS, Pattern.RECORDS)
        if across.pattern(load.place) == Pattern.CONTIGUOUS and (place := lanes.closed(load.place, known))
    ]
