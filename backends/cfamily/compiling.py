"""From a kernel to source text: its schedule's steps, the lowering, and the printer."""

from __future__ import annotations

from functools import partial

from krn.backends.cfamily import policy
from krn.backends.cfamily.dialect import Dialect
from krn.backends.cfamily.grid import Machine, March
from krn.backends.cfamily.lowering.phases import lower, lower_pipeline
from krn.backends.cfamily.source import Generated, generate
from krn.compiler import ir
from krn.compiler.nest.effects import has_loop
from krn.compiler.nest.model import Nest
from krn.compiler.nest.scheduler import scheduled
from krn.compiler.signature import Schedule, Sizes
from krn.compiler.traverse import variables_in

_VECTOR_LENGTH = 1 << 24
_LOOPING_POINTS = 1 << 17  # they fill a GPU, with one in each thread


def source_of(kernel: ir.Kernel, machine: Machine, dialect: Dialect, schedule: Schedule | None = None) -> Generated:
    """Without a schedule, with the one for large launches."""
    if kernel.pipeline:
        ((_, *plan),) = schedule or policy.schedule(kernel, Sizes(), machine).steps
        return generate(lower_pipeline(kernel, March(*plan), machine), dialect)
    if schedule is None:
        nest = large_nest(kernel, machine)
    else:
        nest = scheduled(kernel, partial(policy.fold_order, machine), schedule)
    return generate(lower(nest, machine), dialect)


def large_nest(kernel: ir.Kernel, machine: Machine) -> Nest:
    return policy.schedule(kernel, _large(kernel), machine).nest


def _large(kernel: ir.Kernel) -> Sizes:
    """A size is taken as the side of a large matrix, unless all that the kernel runs over and touches are vectors."""
    if len(kernel.axes) != 1 or any(sum(bool(variables_in(n)) for n in own.extents) > 1 for own in kernel.buffers):
        return Sizes()
    (axis,) = kernel.axes
    length = _LOOPING_POINTS if has_loop(kernel.body) else _VECTOR_LENGTH
    return Sizes(guesses=tuple((var.name, length) for var in variables_in(axis.begin, axis.end)))
