"""The schedule of a kernel with work-groups: a task is a group, and the code between barriers is a loop over it."""

from __future__ import annotations

from math import prod

from krn.backends.cpu.lowering.cost import block_cost
from krn.backends.cpu.lowering.plan import (
    FIRST,
    LAST,
    Lanes,
    Plan,
    index,
    let,
)
from krn.backends.cpu.lowering.reductions import Totals
from krn.backends.cpu.lowering.widths import Widths, choose_widths
from krn.backends.cpu.target import Target
from krn.compiler import build, ir
from krn.compiler.groups.splitter import SUM_LANES, Splitter, lane_axis
from krn.compiler.nest.order import unravel
from krn.dsl.types import F64


def plan_groups(kernel: ir.Kernel, target: Target) -> Plan:
    assert kernel.group
    along, number = kernel.axes[lane_axis(kernel.group)], index("group")
    widths = choose_widths((ir.Let(along.var, along.local_id), *kernel.body), along.local_id, target)
    counts = [
        build.quotient(build.sub(axis.part_end, axis.part_begin), size)
        for axis, size in zip(kernel.axes, kernel.group, strict=True)
    ]
    block: list[ir.Statement] = []
    ids: list[ir.Statement] = []
    for axis, size, offset in zip(kernel.axes, kernel.group, unravel(block, number, counts), strict=True):
        origin = let(block, "origin", build.add(axis.part_begin, build.mul(offset, size)))
        block.append(ir.Let(axis.group_id, build.quotient(build.sub(origin, axis.begin), size)))
        ids.append(ir.Let(axis.var, build.add(origin, axis.local_id)))
    splitter = _InLanes(kernel, widths, tuple(ids))
    block += splitter.block(kernel.body)
    tasks = build.product(counts)
    per_task = build.mul(block_cost(kernel, kernel.body), max(1, prod(kernel.group) // widths.masked))
    cost = build.mul(build.cast(tasks, F64), per_task)
    plan = Plan(tasks, cost, (ir.For(number, FIRST, LAST, tuple(block)),))
    return splitter.totals.added_to(plan)


class _InLanes(Splitter):
    def __init__(self, kernel: ir.Kernel, widths: Widths, ids: ir.Block) -> None:
        super().__init__(kernel, ids)
        self.lane, self.bits, size = index("lane"), widths.bits, self.group[self.along]
        widest = widths.whole if widths.whole and size % widths.whole == 0 else widths.masked
        self.width = min(widest, 4 if size == 2 else 1 << (size - 1).bit_length())  # two bytes cannot be fenced
        self.totals = Totals(kernel.accumulators, self.lane, self.width)

    def item_loop(self, loop: ir.For) -> ir.Statement:
        body, whole = self.totals.around(loop.body), self.group[self.along] % self.width == 0
        return Lanes(
            loop.var, loop.begin, loop.end, body, lane=self.lane, width=self.width, whole=whole, mask_bits=self.bits
        )

    def sum_loop(self, loop: ir.For, lane: ir.Var) -> ir.Statement:
        whole = prod(self.group) % SUM_LANES == 0
        return Lanes(loop.var, loop.begin, loop.end, loop.body, lane=lane, width=SUM_LANES, whole=whole)
