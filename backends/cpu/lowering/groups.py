"""The schedule of a kernel with work-groups: a task is a group, and the code between barriers is a loop over it."""

from __future__ import annotations

from dataclasses import replace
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
from krn.compiler.reductions.sites import part_number
from krn.compiler.traverse import MemoryAccess, replace_memories, rewrite
from krn.dsl.types import F64, Complex


def plan_groups(kernel: ir.Kernel, target: Target) -> Plan:
    kernel = _with_planar_locals(kernel)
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
    splitter = _InLanes(kernel, widths, tuple(ids), target)
    block += splitter.block(kernel.body)
    tasks = build.product(counts)
    per_task = build.mul(block_cost(kernel, kernel.body), max(1, prod(kernel.group) // widths.masked))
    cost = build.mul(build.cast(tasks, F64), per_task)
    plan = Plan(tasks, cost, (ir.For(number, FIRST, LAST, tuple(block)),))
    return splitter.totals.added_to(plan)


def _with_planar_locals(kernel: ir.Kernel) -> ir.Kernel:
    """Each row of a complex local array becomes its real parts and then its imaginary ones, which need no shuffles."""
    planar = {}
    for memory in kernel.locals:
        if isinstance(memory.element, Complex) and memory.extents:
            extents = (*memory.extents[:-1], build.const(2), memory.extents[-1])
            planar[memory] = replace(
                memory, element=memory.element.part, extents=extents, strides=build.dense_strides(extents)
            )

    def moved(access: ir.Statement) -> ir.Block:
        if not isinstance(access, MemoryAccess) or (place := access.place).memory not in planar:
            return (access,)
        indices = (*place.indices[:-1], build.const(part_number(place)), place.indices[-1])
        return (replace(access, place=replace(place, indices=indices, path=())),)

    return replace_memories(replace(kernel, body=rewrite(kernel.body, moved)), planar) if planar else kernel


class _InLanes(Splitter):
    def __init__(self, kernel: ir.Kernel, widths: Widths, ids: ir.Block, target: Target) -> None:
        super().__init__(kernel, ids)
        self.lane, self.bits, self.width = index("lane"), widths.bits, self._width(widths)
        self.totals = Totals(kernel.accumulators, self.lane, self.width)
        self._target, self._has_one_width = target, bool(kernel.accumulators)

    def _width(self, widths: Widths) -> int:
        size = self.group[self.along]
        widest = widths.whole if widths.whole and size % widths.whole == 0 else widths.masked
        return min(widest, 4 if size == 2 else 1 << (size - 1).bit_length())  # two bytes cannot be fenced

    def item_loop(self, loop: ir.For) -> ir.Statement:
        """A light segment of a heavy kernel takes more lanes, so that a copy moves whole lines at a time."""
        width = self.width
        if not self._has_one_width:
            width = max(width, self._width(choose_widths(loop.body, loop.var, self._target)))
        body, whole = self.totals.around(loop.body), self.group[self.along] % width == 0
        return Lanes(
            loop.var, loop.begin, loop.end, body, lane=self.lane, width=width, whole=whole, mask_bits=self.bits
        )

    def sum_loop(self, loop: ir.For, lane: ir.Var) -> ir.Statement:
        whole = prod(self.group) % SUM_LANES == 0
        return Lanes(loop.var, loop.begin, loop.end, loop.body, lane=lane, width=SUM_LANES, whole=whole)
