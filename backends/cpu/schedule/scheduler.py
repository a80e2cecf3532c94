"""Chooses a kernel's schedule."""

from __future__ import annotations

from krn.backends.cpu.schedule.functions import expand_functions
from krn.backends.cpu.schedule.groups import plan_groups
from krn.backends.cpu.schedule.plan import Plan
from krn.backends.cpu.schedule.reductions import with_private_copies
from krn.backends.cpu.schedule.rows import plan_rows, plan_single
from krn.backends.cpu.schedule.widths import choose_widths
from krn.backends.cpu.target import Target
from krn.compiler import ir


def schedule(kernel: ir.Kernel, target: Target) -> Plan:
    kernel = expand_functions(kernel, target)
    widths = choose_widths(kernel.interior.body if kernel.interior else kernel.body, target)
    if not kernel.axes:
        plan = plan_single(kernel)
    elif kernel.group:
        plan = plan_groups(kernel, widths)
    else:
        plan = plan_rows(kernel, widths)
    return with_private_copies(plan)
