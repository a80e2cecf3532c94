"""Gives a nest the phases and stages that a GPU needs.

- Loops that want threads along different things, as a row fold beside a column fold, get a phase each.
- Where the domain has too few points, a fold's runs or a loop's iterations become an axis.
- A recurrence is cut into tiles where it walks along a row or has few rows, so that all threads load and store for it.
"""

from __future__ import annotations

from krn.backends.cfamily.entry import WARP
from krn.backends.cfamily.grid import Machine
from krn.backends.cfamily.policy.facts import (
    enough_threads,
    innermost_loops,
    team_for,
    terms_of,
    walks_a_row,
)
from krn.backends.cfamily.policy.products import has_short_operands, lacks_tiles
from krn.backends.cfamily.policy.rows import hold_rows
from krn.compiler import ir
from krn.compiler.checks.faults import FAULTED
from krn.compiler.nest.distribution import compute_root, distribute, parallelize
from krn.compiler.nest.effects import Iterations, has_loop, loops_in
from krn.compiler.nest.faults import REPLAY, deferred
from krn.compiler.nest.model import Refused, Stage, stages_in
from krn.compiler.nest.normalising import MAX_WORKSPACE, normalise
from krn.compiler.nest.order import is_exact, ranges_of
from krn.compiler.nest.privatizing import privatize
from krn.compiler.nest.scheduler import Scheduler
from krn.compiler.nest.sides import products_in
from krn.compiler.nest.strategies import halve_symmetric_products, root_hoisted_stages, spread_loop
from krn.compiler.nest.strides import Dependence, buffer_accesses
from krn.compiler.nest.strip_mining import fission, strip_mine
from krn.compiler.traverse import assigned_in

_STRIP = 64  # of an ordered loop, unless its layout finds a better one
_MIN_ROWS = 512  # for a row kernel to keep the device busy
_MIN_PARTED_WORK = 2000  # of one thread; less takes about as long as another launch
_MIN_ROOTED_TERMS = 128  # of a product whose results then pass through memory
_MIN_MIRRORED_TERMS, _MIN_MIRRORED_SHORT_TERMS = 512, 8192  # the latter on matrix units
_MIN_STRIP_WORK = 1 << 18
_MIN_DEFERRED_WORK = 1 << 27  # beside which another launch hardly counts
_MIN_FRONT_WORK = 16
_MIN_STREAMED_TRIPS = 128


def restructure(scheduler: Scheduler, machine: Machine) -> None:
    for name in [stage.name for stage in scheduler.nest.stages]:
        hold_rows(scheduler, name, machine, min_rows=_MIN_ROWS)
    normalise(scheduler, strip=_STRIP)
    _defer_checks(scheduler)
    root_hoisted_stages(scheduler, min_rows=_MIN_ROWS)
    is_short = machine.matrices and any(map(has_short_operands, scheduler.nest.stages))
    halve_symmetric_products(scheduler, min_terms=_MIN_MIRRORED_SHORT_TERMS if is_short else _MIN_MIRRORED_TERMS)
    _root_products(scheduler)
    done: set[str] = set()
    while stage := next((own for own in scheduler.nest.stages if own.name not in done), None):
        phase, *inner = scheduler.nest.around(stage.name)
        before = scheduler.steps
        if not inner and not phase.replays and loops_in(stage.body):
            _Restructuring(scheduler, machine, stage).run()
        # A stage that has changed may need more.
        if scheduler.steps == before or any(step[0] == "strip_mine" for step in scheduler.steps[len(before) :]):
            done.add(stage.name)


def _defer_checks(scheduler: Scheduler) -> None:
    """Checks that come in order keep a loop's loads from overlapping, and threads from sharing it."""
    for stage in scheduler.nest.stages:
        work = scheduler.extents.points(stage.axes) * scheduler.extents.work(stage)
        for loop in innermost_loops(stage.body) if stage.name != REPLAY else ():
            if FAULTED in assigned_in(loop.body) and work >= (_MIN_DEFERRED_WORK if loop.fold else _MIN_STRIP_WORK):
                if not scheduler.attempt(deferred):
                    scheduler.note(f"the checks in loop {loop.var.name} come in order: {scheduler.refusal}")
                return


def _root(scheduler: Scheduler, name: str) -> None:
    if any(stage.name == name for stage in scheduler.nest.stages):
        scheduler.attempt(compute_root, name)


def _root_products(scheduler: Scheduler) -> None:
    """With a phase of its own, a product can have all of a block's registers and local memory."""
    for name in [stage.name for stage in scheduler.nest.stages]:
        stage, nest = scheduler.nest.stage(name), scheduler.nest
        if len(nest.around(name)) == 1 and nest.sizes and nest.sizes.part and products_in(scheduler, stage):
            is_long = scheduler.extents.work(stage) >= 4 * _MIN_ROOTED_TERMS
            if is_long and scheduler.extents.points(stage.axes) <= 4 * MAX_WORKSPACE:
                _root(scheduler, name)


class _Restructuring:
    def __init__(self, scheduler: Scheduler, machine: Machine, stage: Stage) -> None:
        self.scheduler, self.machine, self.stage, self.extents = scheduler, machine, stage, scheduler.extents
        self.kernel, self.points = scheduler.nest.kernel, scheduler.extents.points(stage.axes)
        self.loops = loops_in(stage.body)
        self.is_sized = bool(scheduler.nest.sizes and (scheduler.nest.sizes.part or not self.kernel.axes))

    def run(self) -> None:
        scheduler, stage = self.scheduler, self.stage
        if products := products_in(scheduler, stage):
            if self.is_sized and len(self.loops) == 1 and lacks_tiles(scheduler, stage, products[0], self.machine):
                self.privatize(self.loops[0])
            return
        wants = {self.wants(loop) for loop in self.loops if self.extents.work(stage, (loop,)) >= _MIN_FRONT_WORK}
        if not wants or wants in ({"points"}, {"team"}):
            phase = scheduler.nest.around(stage.name)[0]
            # Only a row is still on chip when the stage after it runs.
            if wants == {"points"} and stage.axes != phase.axes and self.points <= MAX_WORKSPACE:
                _root(scheduler, stage.name)
        elif len(self.loops) > 1:
            self.separate()
        elif "tiles" in wants:
            self.strip(self.loops[0])
        elif "terms" in wants:
            self.spread(self.loops[0])
        elif self.loops[0].fold:
            self.privatize(self.loops[0])
        else:
            self.parallelize(self.loops[0])

    def wants(self, loop: ir.For) -> str:
        """One thread for each point, a team for each, an axis of its iterations or runs, one of its terms, or tiles."""
        stage, trips = self.stage, terms_of(self.extents, self.stage, loop)
        work, enough = self.extents.work(stage, (loop,)), enough_threads(self.machine)
        is_nested = has_loop((ranges_of(loop)[-1] if loop.fold else loop).body)
        is_row = any(walks_a_row(stage, inner) and self.is_parallel(inner) for inner in innermost_loops((loop,)))
        of_halves = bool(loop.fold and loop.fold.of_halves)
        team = (
            team_for(trips, self.points, False, self.machine, of_halves) if is_row and not is_nested else WARP**is_row
        )
        is_starved = self.points * team < enough and work >= _MIN_PARTED_WORK * team
        if is_starved and not loop.fold and self.is_parallel(loop):
            return "axis"
        if is_starved and is_nested and self.is_sized and self.points * trips <= MAX_WORKSPACE:
            return "terms"
        runs = loop.fold.order.runs if loop.fold and not loop.fold.ragged else ()
        if is_starved and runs and trips > runs[0]:
            return "axis"
        if is_row:
            return "team"
        if has_loop(loop.body) or self.points * work < _MIN_STRIP_WORK or trips < WARP or not stage.axes:
            return "points"
        has_front = self.points * 4 < enough and work >= trips * _MIN_FRONT_WORK and is_starved
        is_idle = self.points * (2 if self.streams(loop) else 16) < enough and any(buffer_accesses(loop.body))
        is_streamed = not loop.fold and trips >= _MIN_STREAMED_TRIPS and is_idle
        return "tiles" if has_front or is_streamed or walks_a_row(stage, loop) else "points"

    def is_parallel(self, loop: ir.For) -> bool:
        if loop.fold:
            return len(ranges_of(loop)) == 1 and (is_exact(loop.fold) or loop.fold.order.lanes > 1)
        return not Iterations(self.kernel, self.stage.body, loop).why_ordered()

    def streams(self, loop: ir.For) -> bool:
        """Whether it touches another element in each iteration, at each point."""
        counters = [own.var for own in ranges_of(loop)] if loop.fold else [loop.var]
        seeds = {*counters, *(axis.var for axis in self.stage.axes)}
        dependence = Dependence(self.stage.body, seeds)
        return any(dependence.of_place(access.place) == seeds for access, _ in buffer_accesses(loop.body))

    def separate(self) -> None:
        scheduler, names = self.scheduler, [loop.var.name for loop in self.loops]
        with scheduler.together():
            if self.points > MAX_WORKSPACE:
                raise Refused("what passes between them would take too much memory")
            earlier = {stage.name for stage in scheduler.nest.stages}
            for name in names[:-1]:
                scheduler.apply(distribute, self.stage.name, name)
            for name in names[:-1]:
                _root(scheduler, name)
            if not {stage.name for stage in scheduler.nest.stages} - earlier:
                raise Refused("they are needed for nothing")
            return
        scheduler.note(f"loops {', '.join(names)} run in one phase, which suits only some: {scheduler.refusal}")

    def privatize(self, loop: ir.For) -> None:
        scheduler, name = self.scheduler, loop.var.name
        with scheduler.together():
            if not (self.is_sized or self.streams(loop)):  # then the runs' results take less than an argument
                raise Refused("the sizes are not known")
            scheduler.apply(privatize, self.stage.name, name)
            scheduler.apply(compute_root, f"{name}.runs")
            return
        scheduler.note(f"fold {name} is long and has few threads: {scheduler.refusal}")

    def spread(self, loop: ir.For) -> None:
        scheduler, name = self.scheduler, loop.var.name
        with scheduler.together():
            spread_loop(scheduler, self.stage.name, name)
            return
        scheduler.note(f"loop {name} is long and has few threads: {scheduler.refusal}")

    def parallelize(self, loop: ir.For) -> None:
        scheduler, name, own = self.scheduler, loop.var.name, self.stage.name
        with scheduler.together():
            if not scheduler.attempt(parallelize, own, name):
                scheduler.apply(distribute, own, name)
                scheduler.apply(parallelize, own := name, name)
            _root(scheduler, own)
            return
        scheduler.note(f"loop {name} is long and has few threads: {scheduler.refusal}")

    def strip(self, loop: ir.For) -> None:
        scheduler, name, own = self.scheduler, loop.var.name, self.stage.name
        with scheduler.together():
            if len(list(stages_in(scheduler.nest.around(own)[0]))) > 1 and self.points <= MAX_WORKSPACE:
                _root(scheduler, own)
            if not scheduler.attempt(strip_mine, own, name, _STRIP):
                scheduler.apply(distribute, own, name)
                scheduler.apply(strip_mine, name, name, _STRIP)
            scheduler.apply(fission, f"{name}.steps", name)
            return
        scheduler.note(f"loop {name} runs in one thread for each work-item: {scheduler.refusal}")
