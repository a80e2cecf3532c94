"""The plain schedule: lanes along one axis, and a task for each vector."""

from __future__ import annotations

from krn.backends.cpu.lowering.cost import item_cost
from krn.backends.cpu.lowering.plan import FIRST, LAST, Lanes, Plan, extent_of, index, let, pieces, quotient, unravel
from krn.backends.cpu.lowering.reductions import Totals
from krn.backends.cpu.lowering.stretches import Stretches
from krn.backends.cpu.lowering.widths import Widths
from krn.backends.cpu.target import Target
from krn.compiler import build, ir
from krn.dsl.types import F64


def plan_items(kernel: ir.Kernel, target: Target) -> Plan:
    """One work-item at a time."""
    if kernel.axes:
        return plan_rows(Stretches(kernel, kernel.axes[-1], Widths(1, None, 32), None, target))
    totals = Totals(kernel.accumulators, index("lane"), 1)
    item = Lanes(index("item"), build.ZERO, build.ONE, totals.around(kernel.body), lane=totals.lane, width=1)
    return totals.added_to(Plan(kernel, build.ONE, item_cost(kernel), (item,)))


def plan_rows(stretches: Stretches) -> Plan:
    kernel, along, step = stretches.kernel, stretches.along, stretches.widths.widest
    outer = [axis for axis in kernel.axes if axis is not along]
    row = index("row")
    run: list[ir.Statement] = []
    per_row = let(run, "per_row", pieces(extent_of(along), step))
    first_row = let(run, "first_row", quotient(FIRST, per_row))
    offsets = unravel(run, first_row, list(map(extent_of, outer)))
    counters = [ir.Var(axis.var.name, axis.var.type, mutable=True) for axis in outer]
    run += (ir.Let(at, build.add(axis.part_begin, by)) for at, axis, by in zip(counters, outer, offsets, strict=True))

    block: list[ir.Statement] = [ir.Let(axis.var, counter) for axis, counter in zip(outer, counters, strict=True)]
    passed = let(block, "passed", build.mul(row, per_row))
    begin = build.op("max", build.sub(FIRST, passed), 0)
    end = build.op("min", build.sub(LAST, passed), per_row)
    block += stretches.between(build.mul(begin, step), build.mul(end, step))
    run.append(ir.For(row, first_row, pieces(LAST, per_row), (*block, *_next_row(outer, counters))))

    tasks = build.mul(build.product(map(extent_of, outer)), pieces(extent_of(along), step))
    cost = build.mul(build.cast(tasks, F64), build.mul(item_cost(kernel), step / stretches.widths.masked))
    return stretches.totals.added_to(Plan(kernel, tasks, cost, tuple(run), output=stretches.output))


def _next_row(axes: list[ir.Axis], counters: list[ir.Var]) -> ir.Block:
    """Counting costs less than a division for each row."""
    block: ir.Block = ()
    for axis, counter in zip(axes, counters, strict=True):
        carry = ir.If(build.op("eq", counter, axis.part_end), (ir.Assign(counter, axis.part_begin), *block))
        block = (ir.Assign(counter, build.add(counter, 1)), *([carry] if block else []))
    return block
