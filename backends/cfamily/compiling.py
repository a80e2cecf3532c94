"""From a kernel to source text: its schedule's steps, the lowering, and the printer."""

from __future__ import annotations

from krn.backends.cfamily import policy
from krn.backends.cfamily.dialect import Dialect
from krn.backends.cfamily.grid import Machine
from krn.backends.cfamily.lowering.phases import lower
from krn.backends.cfamily.source import Generated, generate
from krn.compiler import ir
from krn.compiler.nest.scheduler import scheduled
from krn.compiler.signature import Schedule, Sizes


def source_of(kernel: ir.Kernel, machine: Machine, dialect: Dialect, schedule: Schedule | None = None) -> Generated:
    """Without a schedule, with the one for large launches."""
    if schedule is None:
        nest = policy.schedule(kernel, Sizes(), machine).nest
    else:
        nest = scheduled(kernel, policy.row_order, schedule)
    return generate(lower(nest, machine), dialect)
