"""A product in f64 on NVIDIA's matrix units. They add a step's terms in order with fused multiply-adds, as we do.

A warp takes 16 rows by 8 columns by 4 steps at once. Its thread `4 * g + t` has the sums of two rows and two columns,
and supplies step `t` of its own two rows, and of one of the columns of thread `g / 2`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from krn.backends.cfamily.entry import WARP, MatrixStep
from krn.backends.cfamily.grid import Machine
from krn.backends.cfamily.lowering.staging import Staged
from krn.backends.cfamily.lowering.tiles import PhaseWriter
from krn.compiler import build, ir
from krn.compiler.nest.operands import Product
from krn.compiler.nest.order import fresh
from krn.compiler.traverse import without_lines
from krn.dsl.types import F64, I64

STEPS = 4
WARP_ROWS, WARP_COLUMNS = 8, 4  # of threads


def suits_matrix_units(found: Product, machine: Machine) -> bool:
    """Whether all that a step does is `sum = fma(row, column, sum)`."""
    match without_lines(found.update):
        case [ir.Assign(total, ir.Op("fma", (a, b, old)))] if machine.f64_matrices and total.type == F64:
            return old is total and (found.rows.values, found.columns.values) in (((a,), (b,)), ((b,), (a,)))
    return False


def matrix_steps(
    writer: PhaseWriter,
    rows: Staged,
    columns: Staged,
    totals: Mapping[tuple[int, int], Sequence[ir.Var]],
    first: ir.Expr,
) -> None:
    """`STEPS` steps of all of a warp's accumulators, from this row of the tiles on."""
    lane, (x,), (y,) = build.cast(build.op("mod", writer.thread, WARP), I64), rows.tiles, columns.tiles
    g, t = build.op("div", lane, WARP_COLUMNS), build.op("mod", lane, WARP_COLUMNS)
    step, own = build.add(first, t), fresh([x] * len(rows.places), mutable=False)
    writer.emit(*rows.read(x, step, own))
    for column in range(0, len(columns.places), 2):
        place = build.add(build.sub(columns.places[column], build.mul(t, 2)), g)
        supplied = writer.load("operand", F64, ir.Place(columns.tiles[y], (step, place)))
        for row in range(0, len(own), 2):
            sums = [totals[row + down, column + across][0] for down in range(2) for across in range(2)]
            results = fresh(sums, mutable=False)
            writer.emit(
                *MatrixStep.of(results, (own[row], own[row + 1], supplied, *sums)), *map(ir.Assign, sums, results)
            )
