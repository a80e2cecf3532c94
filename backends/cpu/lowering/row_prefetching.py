"""Asks for the row that a later update will go to. Its index comes from data, so no processor foresees it."""

from __future__ import annotations

from dataclasses import replace

from krn.backends.cpu.lowering.prefetching import Prefetch
from krn.compiler import build, ir
from krn.compiler.nest.model import Stage
from krn.compiler.nest.strides import Stride, Strides
from krn.compiler.traverse import accesses_in, map_place, rewrite, substitute, variables_in, walk

_ROWS_AHEAD = 4


def with_later_rows(kernel: ir.Kernel, stage: Stage) -> Stage:
    """For updates along a row that one load tells, from an index that follows an axis."""
    updates = [each for each in accesses_in(stage.body) if isinstance(each, ir.Reduce) and each.place.indices]
    if not updates or stage.interior:
        return stage
    bound, axes = {binding.axis for binding in stage.bound("vector")}, [axis.var for axis in stage.axes]
    counters = [loop.var for loop in walk(stage.body) if isinstance(loop, ir.For)]
    lanes = [Strides(stage.body, var) for var in (*axes, *counters) if var.name in bound]
    loads = {load.var: load.place for load in walk(stage.body) if isinstance(load, ir.Load)}

    def fetched(update: ir.Statement) -> ir.Block:
        if not isinstance(update, ir.Reduce) or update.place.memory not in kernel.buffers:
            return (update,)
        strides = next((own for own in lanes if own.of(update.place) == Stride.UNIT), None)
        if strides is None:
            return (update,)
        target = map_place(replace(update.place, when=ir.TRUE), strides.inlined)
        match [var for var in variables_in(*target.indices) if var in loads]:
            case [row] if source := strides.closed(replace(loads[row], when=ir.TRUE), {*kernel.scalars, *axes}):
                moving = [var for var in axes if var in variables_in(*source.indices)]
            case _:
                return (update,)
        if not moving or source.path or source.memory.space != ir.Space.BUFFER:
            return (update,)
        source = map_place(source, lambda expr: substitute(expr, {moving[-1]: build.add(moving[-1], _ROWS_AHEAD)}))
        exists = build.all_of(
            build.op("inside", *pair) for pair in zip(source.indices, source.memory.extents, strict=True)
        )
        later = replace(row)
        target = map_place(target, lambda expr: substitute(expr, {row: later}))
        return ir.Load(later, replace(source, when=exists)), Prefetch(replace(row), target, 0), update

    return replace(stage, body=rewrite(stage.body, fetched))
