"""A stage's visits, as rare branches in its body. A tile looks at its points only in rows with entries near."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from krn.compiler import build, ir
from krn.compiler.nest.listings import CELL_BITS, Listing, Table
from krn.compiler.nest.pipelines import Stage
from krn.compiler.traverse import clone, rewrite
from krn.compiler.writer import Writer
from krn.dsl.types import I64, U32


def with_visits(kernel: ir.Kernel, stage: Stage, body: ir.Block, near: Mapping[Listing, ir.Var]) -> ir.Block:
    """The stage's results stay in variables until the visits are over."""
    if not stage.visits:
        return body
    assert kernel.pipeline
    results: dict[ir.Memory, ir.Var] = {}

    def in_variable(own: ir.Statement) -> ir.Block:
        if not isinstance(own, ir.Load | ir.Store) or (memory := own.place.memory) not in stage.writes:
            return (own,)
        if isinstance(own, ir.Load):
            return (ir.Let(own.var, results[memory]),)
        if memory in results:
            return (ir.Assign(results[memory], own.value),)
        results[memory] = ir.Var(memory.name, own.value.type, mutable=True)
        return (ir.Let(results[memory], own.value),)

    block, position = list(rewrite(body, in_variable)), tuple(axis.var for axis in kernel.axes)
    axes = zip(kernel.axes, kernel.pipeline.periodic, strict=True)
    *row, along = (build.op("mod", axis.var, axis.end) if wraps else axis.var for axis, wraps in axes)
    for visit in stage.visits:
        column, bin_ = ir.Var("column", I64), build.op("shr", along, visit.listing.bin_bits)
        due = ir.If(build.op("eq", column, along), rewrite(visit.body, in_variable))
        entries = Table.of(kernel, visit.listing).for_each(row, bin_, visit.key, column, (due,))
        layer = build.op("and", near[visit.listing], _layer(build.op("shr", position[0], CELL_BITS)))
        block.append(ir.If(build.op("ne", layer, 0), clone(entries), rare=True))
    return *block, *(ir.Store(ir.Place(field, position), value) for field, value in results.items())


def _layer(cell: ir.Expr) -> ir.Expr:
    """The bit for the cells that have this number on the first axis."""
    return build.op("shl", build.const(1, U32), build.op("and", cell, U32.bits - 1))


def layers_with_entries(
    out: Writer, table: Table, firsts: Sequence[ir.Expr], sizes: Sequence[int], wraps: Sequence[bool]
) -> ir.Expr:
    """Of a box of positions, as bits. One that passes the end of a periodic axis may have entries in any."""
    listing, numbers, laps = table.listing, list[ir.Expr](), list[ir.Expr]()
    for first, size, end, is_periodic in zip(firsts, sizes, listing.lengths, wraps, strict=True):
        laps += (build.op("lt", first, 0), build.op("gt", build.add(first, size), end)) * is_periodic
    found = out.let("found", build.select(build.any_of(laps), build.const(U32.highest, U32), 0), mutable=True)
    with ExitStack() as loops:
        for first, size, cells in zip(firsts, sizes, listing.cells, strict=True):
            step = loops.enter_context(out.counting(build.const(((size - 2) >> CELL_BITS) + 2)))
            last = build.op("shr", build.add(first, size - 1), CELL_BITS)
            number = build.op("min", build.add(build.op("shr", first, CELL_BITS), step), last)
            numbers.append(out.let("cell", build.clamp(number, 0, build.sub(cells, 1))))
        has_any = build.op("ne", table.load(out, listing.cell(numbers)), 0)
        out.emit(ir.Assign(found, build.op("or", found, build.select(has_any, _layer(numbers[0]), 0))))
    return found
