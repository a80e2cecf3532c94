"""Sequences of steps that the policies share, each with thresholds of its own."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf, prod

from krn.compiler import build, ir
from krn.compiler.nest.distribution import compute_root, distribute, parallelize
from krn.compiler.nest.effects import (
    MAX_LOOPS,
    carried_by,
    find_loop,
    has_loop,
    loops_in,
)
from krn.compiler.nest.faults import REPLAY
from krn.compiler.nest.model import Refused, stages_in
from krn.compiler.nest.normal_form import BODY
from krn.compiler.nest.normalising import MAX_WORKSPACE, alone_in_a_stage
from krn.compiler.nest.order import fold_of, is_exact, is_fold, ranges_of
from krn.compiler.nest.privatizing import bound, max_terms, privatize
from krn.compiler.nest.scheduler import Scheduler
from krn.compiler.nest.sides import products_in
from krn.compiler.nest.strip_mining import fission
from krn.compiler.nest.symmetry import mirror
from krn.compiler.nest.widening import MAX_ELEMENTS, narrow_sums, widen
from krn.compiler.reductions.sites import with_loops
from krn.compiler.reductions.workspaces import Shadow
from krn.compiler.traverse import usual_statements

_MAX_NARROW_TERMS = 2048  # roundings that keep an f32 sum within 2e-4
_MIN_MIRRORED_SIDE = 256


def widen_long_sums(scheduler: Scheduler) -> None:
    """Comes first. An f32 sum needs it if the array may be small, and an element may get very many terms."""
    extents = scheduler.extents
    for buffer in narrow_sums(scheduler.nest):
        stage, kernel = scheduler.nest.stage(BODY), scheduler.nest.kernel
        sites = [site for site in with_loops(stage.body) if isinstance(site.statement, ir.Reduce)]
        terms = sum(
            prod(extents.max_trips(stage.body, loop) if isinstance(loop, ir.For) else inf for loop in site.loops)
            for site in sites
        )
        terms *= prod(extents.range_of(build.sub(axis.end, axis.begin))[1] for axis in kernel.axes)
        least = prod(max(0, extents.range_of(own)[0]) for own in Shadow(kernel, buffer).extents)
        if terms > _MAX_NARROW_TERMS and least <= MAX_ELEMENTS:
            scheduler.apply(widen, buffer.name)


def root_hoisted_stages(scheduler: Scheduler, *, min_rows: int) -> None:
    """A stage over fewer axes than its phase gets a phase of its own, unless that is a row kernel.

    In one, the stage's axes are the first, and have `min_rows` points. Then a row is still on chip for its next use.
    """
    for name in [stage.name for stage in scheduler.nest.stages]:
        nest = scheduler.nest
        stage, (phase, *inner) = nest.stage(name), nest.around(name)
        if inner or len(stage.axes) == len(phase.axes) or scheduler.extents.points(stage.axes) > MAX_WORKSPACE:
            continue
        is_rows = stage.axes == phase.axes[: len(stage.axes)] and scheduler.extents.points(stage.axes) >= min_rows
        if not is_rows or any(products_in(scheduler, other) for other in stages_in(phase)):
            scheduler.attempt(compute_root, name)


def halve_symmetric_products(scheduler: Scheduler, *, min_terms: int) -> None:
    """With fewer than `min_terms`, a result costs less to compute again than to pass through memory."""
    extents = scheduler.extents
    for stage in scheduler.nest.stages if scheduler.nest.sizes and scheduler.nest.sizes.part else ():
        for sides in products_in(scheduler, stage)[:1]:
            loop, (row, *_), (column, *_) = find_loop(stage.body, sides.loop)[1], sides.rows, sides.columns
            is_worth = extents.trips(stage, loop) >= min_terms and extents.of(row) >= _MIN_MIRRORED_SIDE
            if is_worth and row.domain == column.domain and extents.points(stage.axes) <= 4 * MAX_WORKSPACE:
                with scheduler.together():
                    if stage.name != sides.loop:
                        scheduler.apply(distribute, stage.name, sides.loop)
                    scheduler.attempt(compute_root, sides.loop)
                    scheduler.apply(mirror, sides.loop, row.name, column.name)


def spread_loop(scheduler: Scheduler, name: str, loop_name: str) -> str:
    """Makes a parallel axis of a loop's iterations, its runs or its terms, in a phase of its own.

    Returns the name of the stage that has the axis. Raises `Refused`.
    """
    own, extents = alone_in_a_stage(scheduler, name, loop_name), scheduler.extents
    stage = scheduler.nest.stage(own)
    loop = find_loop(stage.body, loop_name)[1]
    results = extents.points(stage.axes) * extents.trips(stage, loop)
    if not carried_by(scheduler.nest.kernel, loop):
        scheduler.apply(parallelize, own, loop_name)
    elif has_loop(ranges_of(loop)[-1].body) and results <= MAX_WORKSPACE:
        scheduler.apply(fission, own, loop_name)
        own = scheduler.nest.stage(f"{loop_name}.front").name
    elif not loop.fold:
        raise Refused(f"it carries {carried_by(scheduler.nest.kernel, loop)[0].name}")
    elif not loop.fold.order.runs or max_terms(extents, stage, loop) <= loop.fold.order.runs[0]:
        raise Refused("its terms are one run")
    else:
        scheduler.apply(privatize, own, loop_name)
        own = f"{loop_name}.runs"
    scheduler.attempt(compute_root, own)
    return own


def spread_long_loops(scheduler: Scheduler, *, min_points: int, min_work: int) -> None:
    """Where a stage has too few points to keep a device busy, its long loops give it more."""
    extents, tried = scheduler.extents, set[tuple[str, str]]()

    def candidates() -> Iterator[tuple[str, str]]:
        for stage in scheduler.nest.stages:
            points = extents.points(stage.axes)
            if points < min_points and stage.name != REPLAY:
                loops = (loop for loop in loops_in(stage.body) if points * extents.work(stage, (loop,)) >= min_work)
                yield from ((stage.name, loop.var.name) for loop in loops if (stage.name, loop.var.name) not in tried)

    while not scheduler.nest.kernel.group and len(tried) < MAX_LOOPS and (found := next(candidates(), None)):
        tried.add(found)
        with scheduler.together():
            spread_loop(scheduler, *found)
            continue
        scheduler.note(f"loop {found[1]} stays serial: {scheduler.refusal}")


def bound_folds(scheduler: Scheduler) -> None:
    """Drops the runs and lanes that these sizes leave empty. Few lengths are told apart, so that code is shared."""
    for name in [stage.name for stage in scheduler.nest.stages]:
        stage = scheduler.nest.stage(name)
        folds = [each for each in usual_statements(stage.body) if is_fold(each)]
        inner = {own.var for loop in folds for own in ranges_of(loop)[1:]}
        for loop in (loop for loop in folds if loop.var not in inner and not is_exact(fold_of(loop))):
            order, terms = fold_of(loop).order, max_terms(scheduler.extents, stage, loop)
            limits = [limit for limit in (4, 16) if limit < order.lanes] + [*order.runs[:1]]
            if limit := next((limit for limit in limits if terms <= limit), None):
                scheduler.attempt(bound, name, loop.var.name, limit)
