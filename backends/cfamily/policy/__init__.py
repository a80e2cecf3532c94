"""How a GPU runs a kernel: the steps that it takes, chosen from strides, dependences and sizes.

`structure` decides which phases and stages there are, so that each has enough parallel work and one way through memory.
`layouts` then gives each phase its tiles and threads, and `products` or `matrices` those of a product.
`pipelines` serves fused stencils.
"""

from __future__ import annotations

from dataclasses import astuple
from functools import partial

from krn.backends.cfamily.entry import WARP
from krn.backends.cfamily.grid import Machine
from krn.backends.cfamily.lowering import teams
from krn.backends.cfamily.lowering.vectors import ADJACENT_HALVES
from krn.backends.cfamily.policy import pipelines
from krn.backends.cfamily.policy.layouts import lay_out, lay_out_serially
from krn.backends.cfamily.policy.notes import add_notes
from krn.backends.cfamily.policy.structure import restructure
from krn.compiler import ir
from krn.compiler.nest.effects import MAX_LOOPS
from krn.compiler.nest.order import MATRIX_RUN, RUN, usual_order
from krn.compiler.nest.scheduler import Scheduler
from krn.compiler.nest.strategies import bound_folds, widen_long_sums
from krn.compiler.signature import Sizes
from krn.compiler.traverse import usual_statements


def fold_order(machine: Machine, fold: ir.Fold) -> ir.Order:
    """A warp takes a row's run, and a block several. A thread takes as many halves at a time as one access holds."""
    if fold.factors and (units := machine.matrices):
        return ir.Order(1, (MATRIX_RUN * units.terms // 16,), block=ir.BlockSum(units.terms, units.fraction_bits))
    if fold.kind != "row":
        return usual_order(fold)
    if fold.of_halves:
        return ir.Order(WARP, (teams.RUN_OF_HALVES,), ADJACENT_HALVES)
    return ir.Order(teams.RAGGED_LANES if fold.ragged else WARP, (RUN,))


def schedule(kernel: ir.Kernel, sizes: Sizes, machine: Machine) -> Scheduler:
    scheduler = Scheduler(kernel, partial(fold_order, machine), sizes)
    if kernel.pipeline:
        scheduler.steps = (("march", *astuple(pipelines.march(kernel, sizes, machine))),)
        return scheduler
    if machine.has_f64:
        widen_long_sums(scheduler)
    if kernel.group:
        return scheduler
    if not machine.serial:
        if sum(isinstance(each, ir.For) for each in usual_statements(kernel.body)) > 2 * MAX_LOOPS:
            scheduler.note(f"each work-item runs in one thread, as written: it has more than {2 * MAX_LOOPS} loops")
            return scheduler
        restructure(scheduler, machine)
    bound_folds(scheduler)
    for number in range(len(scheduler.nest.phases)):
        if machine.serial:
            lay_out_serially(scheduler, scheduler.nest.phases[number])
        elif not scheduler.nest.phases[number].replays:
            lay_out(scheduler, number, machine)
    if not machine.serial:
        add_notes(scheduler, machine)
    return scheduler
