"""A stage's visits, after its row: a walk through the bins of that row, one entry at a time."""

from __future__ import annotations

from collections.abc import Sequence

from krn.backends.cpu.lowering.plan import index, let
from krn.compiler import build, ir
from krn.compiler.nest.listings import Table
from krn.compiler.nest.pipelines import Visit


def along_row(
    kernel: ir.Kernel, visit: Visit, body: ir.Block, begin: ir.Expr, end: ir.Expr, periodic: Sequence[bool]
) -> ir.Block:
    """Runs the `body` for the entries between two positions. On a periodic axis each lap has them again."""
    listing, (*outer, along), block = visit.listing, kernel.axes, list[ir.Statement]()
    row = [
        build.op("mod", axis.var, axis.end) if wraps else axis.var for axis, wraps in zip(outer, periodic, strict=False)
    ]
    lap, number, column = index("lap"), index("bin"), index("column")
    origin = build.mul(lap, along.end) if periodic[-1] else build.ZERO
    first = let(block, "first", build.op("max", build.sub(begin, origin), 0))
    last = let(block, "last", build.op("min", build.sub(end, origin), along.end))
    is_due = build.op("and", build.op("le", first, column), build.op("lt", column, last))
    due = ir.If(is_due, (ir.Let(along.var, build.add(column, origin)), *body))
    entries = Table.of(kernel, listing).for_each(row, number, visit.key, column, (due,))
    block.append(
        ir.For(number, build.op("shr", first, listing.bin_bits), build.parts(last, 1 << listing.bin_bits), entries)
    )
    if not periodic[-1]:
        return tuple(block)
    first_lap, last_lap = (
        build.op("div", build.sub(at, build.op("mod", at, along.end)), along.end) for at in (begin, build.sub(end, 1))
    )
    return (ir.For(lap, first_lap, build.add(last_lap, 1), tuple(block)),)
