"""Chooses the steps for a CPU: first the phases and stages (`structure`), and then a layout for each phase.

- A product gets tiles that suit the second cache, and blocks of registers (`products`).
- Any other stage gets lanes along the axis, or in the loops, where a traffic model finds them cheapest (`lanes`).
- A pipeline only needs its depth and its tiles (`pipelines`).
"""

from __future__ import annotations

from krn.backends.cpu.lowering.widths import row_lanes
from krn.backends.cpu.policy.choices import ANY_THREADS, Choices
from krn.backends.cpu.policy.phases import lay_out
from krn.backends.cpu.policy.pipelines import cut_into_tiles, tiling
from krn.backends.cpu.policy.structure import restructure
from krn.backends.cpu.target import Target
from krn.compiler import ir
from krn.compiler.nest.order import RUN, usual_order
from krn.compiler.nest.scheduler import Scheduler
from krn.compiler.nest.strategies import bound_folds, widen_long_sums
from krn.compiler.signature import Sizes


def fold_order(fold: ir.Fold) -> ir.Order:
    if fold.kind != "row":
        return usual_order(fold)
    lanes = row_lanes(fold)
    return ir.Order(lanes, (lanes * RUN // 2,))


def choose(kernel: ir.Kernel, sizes: Sizes, target: Target, threads: int = ANY_THREADS) -> Scheduler:
    scheduler = Scheduler(kernel, fold_order, sizes)
    choices = Choices(scheduler, target, threads)
    if kernel.pipeline:
        cut_into_tiles(choices, kernel.pipeline.depth or tiling(kernel.pipeline.outline, target).depth)
        return scheduler
    widen_long_sums(scheduler)
    if not kernel.group:
        restructure(choices)
    bound_folds(scheduler)
    for number in range(0 if kernel.group else len(scheduler.nest.phases)):
        lay_out(choices, scheduler.nest.phases[number])
    return scheduler
