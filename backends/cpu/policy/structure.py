"""Gives a nest the phases and stages that a CPU needs, after the shared strategies.

- A long loop down columns walks a few rows at a time across a wide tile, so that memory is read in order.
- A recurrence along a row gets lanes across rows. What it loads and stores has lanes along them, and is transposed.
- Other phases over the same rows then run beside it, a strip at a time.
- Where there are too few points for the threads, a fold's runs or a loop's iterations become an axis.
"""

from __future__ import annotations

from krn.backends.cpu.policy.choices import MIN_THREADED_WORK, Choices
from krn.backends.cpu.policy.lanes import can_have_lanes, layout_of, only_copies
from krn.backends.cpu.policy.products import TILE_ROW_BYTES, product_of
from krn.backends.cpu.policy.traffic import LANES, Traffic
from krn.compiler import ir
from krn.compiler.checks.faults import FAULTED
from krn.compiler.nest.collapsing import reorder
from krn.compiler.nest.distribution import compute_root
from krn.compiler.nest.effects import MAX_LOOPS, carried_by, loaded, loops_in
from krn.compiler.nest.faults import REPLAY, deferred
from krn.compiler.nest.fusing import fuse_rows
from krn.compiler.nest.model import Axis, Stage, stages_in
from krn.compiler.nest.normalising import alone_in_a_stage, has_stage, normalise
from krn.compiler.nest.strategies import halve_symmetric_products, root_hoisted_stages, spread_long_loops, spread_loop
from krn.compiler.nest.strip_mining import fission, strip_mine
from krn.compiler.traverse import assigned_in

_STRIP, _MIN_STRIPPED_TRIPS = 8, 64
_MAX_NEAR_ROW = 8192  # elements; a strip of longer rows would not stay in the second cache
_SWEEP_ROWS, _SWEEP_LENGTH, _MIN_SWEEP_TRIPS = 16, 256, 16


def restructure(choices: Choices) -> None:
    scheduler = choices.scheduler
    normalise(scheduler, strip=TILE_ROW_BYTES // 8)
    root_hoisted_stages(scheduler, min_rows=choices.tasks)
    halve_symmetric_products(scheduler, min_terms=128)
    for name in [stage.name for stage in scheduler.nest.stages]:
        _split_long_product(choices, name)
        _walk_rows(choices, name)
    spread_long_loops(scheduler, min_points=choices.tasks, min_work=MIN_THREADED_WORK)
    _defer_checks(choices)
    for name in [stage.name for stage in scheduler.nest.stages]:
        _sweep_across_rows(choices, name)
    for name in [stage.name for stage in scheduler.nest.stages if stage.name.endswith(".steps")]:
        _read_rows_once(choices, name)


def _plain_stage(choices: Choices, name: str) -> Stage | None:
    """If it is large, no product, and directly in its phase."""
    scheduler = choices.scheduler
    if name == REPLAY or not has_stage(scheduler, name) or len(scheduler.nest.around(name)) > 1:
        return None
    stage = scheduler.nest.stage(name)
    is_plain = 0 < len(loops_in(stage.body)) <= MAX_LOOPS
    return stage if is_plain and choices.is_large(stage) and not product_of(choices, stage) else None


def _split_long_product(choices: Choices, name: str) -> None:
    """Where there are few outputs, the runs give the tasks."""
    scheduler = choices.scheduler
    stage = scheduler.nest.stage(name)
    if (
        choices.tasks > 1
        and product_of(choices, stage)
        and choices.extents.points(stage.axes) < choices.tasks * 64 * 64
    ):
        with scheduler.together():
            spread_loop(scheduler, name, loops_in(stage.body)[0].var.name)


def _walk_rows(choices: Choices, name: str) -> None:
    first, extents = _plain_stage(choices, name), choices.extents
    for loop_name in [loop.var.name for loop in loops_in(first.body)] if first else ():
        stage = _plain_stage(choices, name)
        loop = next((own for own in loops_in(stage.body) if own.var.name == loop_name), None) if stage else None
        if not (stage and loop and extents.trips(stage, loop) >= _MIN_STRIPPED_TRIPS):
            continue
        if (axis := Traffic(extents, stage).column_axis(loop)) and extents.of(axis) > 4 * LANES:
            with choices.scheduler.together():
                _in_strips(choices, name, loop, axis)


def _in_strips(choices: Choices, name: str, loop: ir.For, axis: Axis) -> None:
    scheduler, loop_name, own = choices.scheduler, loop.var.name, None
    with scheduler.together():
        own = spread_loop(scheduler, name, loop_name)
    if own is None:
        own = alone_in_a_stage(scheduler, name, loop_name)
        scheduler.attempt(compute_root, own)
    names = [each.name for each in scheduler.nest.around(own)[0].axes]
    scheduler.apply(reorder, own, sorted(names, key=axis.name.__eq__))
    if carried_by(scheduler.nest.kernel, loop):
        scheduler.apply(strip_mine, own, loop_name, _STRIP)
        if own.endswith(".runs"):  # lanes along the runs would put them all into one task
            choices.lanes[own] = axis.name


def _read_rows_once(choices: Choices, steps_name: str) -> None:
    """Other phases over the rows of a column fold join its strips, if its runs give enough tasks."""
    scheduler, extents, kernel = choices.scheduler, choices.extents, choices.scheduler.nest.kernel
    steps = scheduler.nest.stage(steps_name)
    if (
        len(steps.axes) != 2
        or extents.of(steps.axes[0]) < choices.tasks // 2
        or extents.of(steps.axes[1]) > _MAX_NEAR_ROW
    ):
        return
    for stage in scheduler.nest.stages if choices.work(steps) >= MIN_THREADED_WORK else ():
        if loaded(kernel, stage.body) & loaded(kernel, steps.body) and not product_of(choices, stage):
            has_lanes_along_rows = layout_of(choices, stage)[1] != [axis.name for axis in stage.axes[:1]]
            if has_lanes_along_rows and stage.name != REPLAY:
                scheduler.attempt(fuse_rows, stage.name, steps_name)


def _defer_checks(choices: Choices) -> None:
    """While its checks come in order, only a fold can have lanes, and any other loop is short of registers."""
    scheduler = choices.scheduler
    for stage in scheduler.nest.stages:
        checked = {loop.var.name for loop in loops_in(stage.body) if FAULTED in assigned_in(loop.body)}
        if checked and stage.name != REPLAY and choices.is_large(stage) and checked - {*layout_of(choices, stage)[1]}:
            scheduler.attempt(deferred)
            return


def _sweep_across_rows(choices: Choices, name: str) -> None:
    scheduler, extents, stage = choices.scheduler, choices.extents, _plain_stage(choices, name)
    if not stage or extents.points(stage.axes) < LANES:
        return
    across = max(reversed(stage.axes), key=lambda axis: min(extents.of(axis), _SWEEP_ROWS))
    traffic, loops = Traffic(extents, stage), loops_in(stage.body)
    sweeps = [
        loop.var.name
        for loop in loops
        if extents.trips(stage, loop) >= _MIN_SWEEP_TRIPS and traffic.walks_a_row(loop)
        if not can_have_lanes(scheduler.nest, stage, loop)
    ]
    if not sweeps:
        return
    with scheduler.together():
        if any(other.axes != stage.axes for other in stages_in(scheduler.nest.around(name)[0])):
            scheduler.apply(compute_root, name)  # else a tile would take in the whole of an axis
        last = loops[-1].var.name
        own_stages = {loop.var.name: loop.var.name for loop in loops} | {last: alone_in_a_stage(scheduler, name, last)}
        for loop_name in sweeps:
            scheduler.apply(strip_mine, own_stages[loop_name], loop_name, _SWEEP_LENGTH)
            scheduler.apply(fission, f"{loop_name}.steps", loop_name)
        for loop_name in sweeps:
            choices.lanes[f"{loop_name}.steps"] = across.name
            for own in (
                own for own in scheduler.nest.stages if own.name in (f"{loop_name}.front", f"{loop_name}.back")
            ):
                choices.lanes[own.name] = across.name if only_copies(own) else own.axes[-1].name
        choices.tiles[across.name] = _SWEEP_ROWS
        return
    scheduler.note(f"the rows of loop {sweeps[0]} are not transposed: {scheduler.refusal}")
