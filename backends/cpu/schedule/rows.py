"""The schedule of a kernel whose work-items do not cooperate: lanes along one axis, and a task for each vector."""

from __future__ import annotations

from krn.backends.cpu.schedule.cost import launch_cost
from krn.backends.cpu.schedule.plan import Lanes, Plan, extent_of, index, let, pieces, quotient, unravel
from krn.backends.cpu.schedule.reductions import Totals
from krn.backends.cpu.schedule.widths import Widths
from krn.compiler import build, ir
from krn.dsl.types import F64


def plan_single(kernel: ir.Kernel) -> Plan:
    lane = index("lane")
    totals = Totals(kernel.accumulators, lane, 1)
    item = Lanes(index("item"), build.ZERO, build.ONE, totals.around(kernel.body), lane=lane, width=1)
    plan = Plan(kernel, build.ONE, build.const(1, F64), index("threads"), index("first"), index("last"), (item,))
    return totals.added_to(plan)


def plan_rows(kernel: ir.Kernel, widths: Widths) -> Plan:
    *outer, along = kernel.axes
    first, last, row, lane = index("first"), index("last"), index("row"), index("lane")
    step = widths.whole or widths.masked
    totals = Totals(kernel.accumulators, lane, step)
    per_row = pieces(extent_of(along), step)

    block: list[ir.Statement] = []
    for axis, offset in zip(outer, unravel(block, row, list(map(extent_of, outer))), strict=True):
        block.append(ir.Let(axis.var, build.add(axis.part_begin, offset)))
    passed = let(block, "passed", build.mul(row, per_row))
    skipped = build.mul(build.op("max", build.sub(first, passed), 0), step)
    reached = build.op("min", build.mul(build.op("min", build.sub(last, passed), per_row), step), extent_of(along))
    begin = let(block, "begin", build.add(along.part_begin, skipped))
    end = let(block, "end", build.add(along.part_begin, reached))
    block += _Row(kernel, widths, lane, totals).stretch(begin, end)

    run = ir.For(row, quotient(first, per_row), pieces(last, per_row), tuple(block))
    tasks = build.mul(build.product(map(extent_of, outer)), per_row)
    body = kernel.interior.body if kernel.interior else kernel.body
    per_task = build.mul(launch_cost(body, set(kernel.scalars)), max(1, step // widths.masked))
    return totals.added_to(
        Plan(kernel, tasks, build.mul(build.cast(tasks, F64), per_task), index("threads"), first, last, (run,))
    )


class _Row:
    def __init__(self, kernel: ir.Kernel, widths: Widths, lane: ir.Var, totals: Totals) -> None:
        self.kernel = kernel
        self.widths = widths
        self.lane = lane
        self.totals = totals

    def lanes(self, body: ir.Block, begin: ir.Expr, end: ir.Expr, width: int, whole: bool = False) -> Lanes:
        var, body = self.kernel.axes[-1].var, self.totals.around(body)
        return Lanes(var, begin, end, body, lane=self.lane, width=width, whole=whole, mask_bits=self.widths.bits)

    def stretch(self, begin: ir.Var, end: ir.Var) -> list[ir.Statement]:
        interior = self.kernel.interior
        if interior is None or self.widths.whole is None:
            return self.vectors(self.kernel.body, begin, end)
        *outer, (inner_begin, inner_end) = interior.bounds
        block: list[ir.Statement] = []
        row_is_inside = build.all_of(
            build.op("and", build.op("le", low, axis.var), build.op("lt", axis.var, high))
            for axis, (low, high) in zip(self.kernel.axes, outer, strict=False)
        )
        entry = let(block, "entry", build.select(row_is_inside, _clamp(inner_begin, begin, end), end))
        exit_ = let(block, "exit", _clamp(inner_end, entry, end))
        block += self.vectors(interior.body, entry, exit_)
        side = index("side")
        is_left = build.op("eq", side, 0)
        sides = build.select(is_left, begin, exit_), build.select(is_left, entry, end)
        border = self.lanes(self.kernel.body, *sides, self.widths.masked)
        return [*block, ir.For(side, build.ZERO, build.const(2), (border,))]

    def vectors(self, body: ir.Block, begin: ir.Expr, end: ir.Expr) -> list[ir.Statement]:
        block: list[ir.Statement] = []
        if width := self.widths.whole:
            tail = let(block, "tail", build.sub(end, build.op("and", build.sub(end, begin), width - 1)))
            block.append(self.lanes(body, begin, tail, width, whole=True))
            begin = tail
        return [*block, self.lanes(body, begin, end, self.widths.masked)]


def _clamp(value: ir.Expr, low: ir.Expr, high: ir.Expr) -> ir.Expr:
    return build.op("min", build.op("max", value, low), high)
