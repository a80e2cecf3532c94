"""Chooses a kernel's schedule."""

from __future__ import annotations

from dataclasses import replace

from krn.backends.cpu.schedule.axes import choose_axes
from krn.backends.cpu.schedule.blocking import plan_blocks
from krn.backends.cpu.schedule.contractions import find_contraction
from krn.backends.cpu.schedule.functions import expand_functions
from krn.backends.cpu.schedule.groups import plan_groups
from krn.backends.cpu.schedule.indexing import Indexing
from krn.backends.cpu.schedule.inner_loops import InnerLoops
from krn.backends.cpu.schedule.outputs import find_output
from krn.backends.cpu.schedule.plan import Plan, either, usual_body
from krn.backends.cpu.schedule.reductions import with_binned_sums, with_private_copies
from krn.backends.cpu.schedule.rows import plan_items, plan_rows
from krn.backends.cpu.schedule.stretches import Stretches
from krn.backends.cpu.schedule.tiles import plan_tiles
from krn.backends.cpu.schedule.widths import choose_widths
from krn.backends.cpu.target import Target
from krn.compiler import ir


def schedule(kernel: ir.Kernel, target: Target) -> Plan:
    kernel = expand_functions(kernel, target)
    return with_binned_sums(with_private_copies(_plan(kernel, target)))


def _plan(kernel: ir.Kernel, target: Target) -> Plan:
    if kernel.group:
        return plan_groups(replace(kernel, interior=None), target)
    inner = InnerLoops(kernel, target)
    pays = inner.pay()
    if pays == ir.FALSE:
        return _plan_lanes_of_items(kernel, target)
    one_at_a_time = plan_items(inner.vectorised(), target)
    return one_at_a_time if pays == ir.TRUE else either(pays, one_at_a_time, _plan_lanes_of_items(kernel, target))


def _plan_lanes_of_items(kernel: ir.Kernel, target: Target) -> Plan:
    if contraction := find_contraction(kernel):
        return plan_blocks(kernel, contraction, target)
    (along, cross), body = choose_axes(kernel), usual_body(kernel)
    output = find_output(kernel, body, Indexing(body, along.var), target)
    stretches = Stretches(kernel, along, choose_widths(body, along.var, target), output, target)
    return plan_tiles(stretches, cross, target) if cross else plan_rows(stretches)
