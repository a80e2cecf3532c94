"""For accesses that run along different axes, as in a transpose: loads cross over in a tile of local memory."""

from __future__ import annotations

from dataclasses import replace

from krn.backends.cfamily.lowering.jamming import Item, Jam, jammed
from krn.backends.cfamily.lowering.layout import Layout
from krn.backends.cfamily.lowering.loops import in_one_thread
from krn.backends.cfamily.lowering.tiles import PhaseWriter
from krn.compiler import build, ir
from krn.compiler.nest.model import Stage
from krn.compiler.nest.strides import crossing_loads
from krn.compiler.traverse import clone
from krn.dsl.layout import size_of
from krn.dsl.types import I64


def lower_transposed(writer: PhaseWriter, stage: Stage) -> bool:
    """Loads cross from the last axis but one to the last. False if there are none, or they do not fit."""
    kernel, layout = writer.kernel, Layout.of(stage, writer.threads)
    if len(stage.axes) < 2 or layout.thread_count != writer.threads:
        return False
    *others, cross, along = layout.threads
    height, width = layout.sizes[along], layout.sizes[cross]
    known = {*kernel.scalars, *(axis.var for axis in stage.axes)}
    loads = crossing_loads(kernel, stage.body, along.var, cross.var, known)
    size = height * (width | 1) * sum(size_of(load.var.type) for load in loads)
    is_even = layout.items[along] == 1 and writer.threads % width == 0 and all(layout.sizes[a] == 1 for a in others)
    if not (is_even and 0 < size <= writer.local_bytes):
        return False
    writer.local_bytes -= size

    def of_thread(op: str, divisor: int) -> ir.Expr:
        return writer.named("place", build.cast(build.op(op, writer.thread, divisor), I64))

    with writer.cut(layout.sizes):
        tiles, stores = {}, list[ir.Statement]()
        first_row, column = of_thread("div", width), of_thread("mod", width)
        for load in loads:
            extents = (build.const(height), build.const(width | 1))  # an odd length spreads a column over the banks
            tile = ir.Memory(
                f"{load.var.name}_tile", ir.Space.LOCAL, load.var.type, extents, build.dense_strides(extents)
            )
            tiles[load.var] = tile
            for row in (build.add(first_row, offset) for offset in range(0, height, writer.threads // width)):
                (fetch,) = clone((load,), writer.nearest({along: row, cross: column}))
                assert isinstance(fetch, ir.Load)
                writer.emit(fetch)
                stores.append(ir.Store(ir.Place(tile, (row, column)), fetch.var))
        writer.emit(*stores, ir.Barrier())

        row, first_column, at = of_thread("mod", height), of_thread("div", height), ir.Var("column", I64)
        body = tuple(
            replace(each, place=ir.Place(tiles[each.var], (row, at)))
            if isinstance(each, ir.Load) and each.var in tiles
            else each
            for each in stage.body
        )
        items = []
        for column in (build.add(first_column, offset) for offset in range(0, width, layout.threads[cross])):
            offsets = {along: row, cross: column}
            items.append(Item({**writer.at(offsets), at: column}, writer.let("active", writer.holds(offsets))))
        writer.emit(*jammed(kernel, in_one_thread(stage, body), Jam(items, kernel.aliased)))
        if writer.repeats:
            writer.barrier()
    return True
