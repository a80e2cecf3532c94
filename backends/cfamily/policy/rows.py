"""Row kernels: adjacent threads share the loops of a point that walk along a row."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

from krn.backends.cfamily.entry import WARP
from krn.backends.cfamily.grid import Machine
from krn.backends.cfamily.lowering.rows import why_unshared
from krn.backends.cfamily.lowering.teams import has_halves, max_width
from krn.backends.cfamily.policy.facts import (
    enough_threads,
    innermost_loops,
    power_above,
    suits_a_team,
    team_for,
    walks_a_row,
)
from krn.compiler import ir
from krn.compiler.nest.effects import has_loop, loops_in
from krn.compiler.nest.layout import bind, limit
from krn.compiler.nest.model import Refused, Stage
from krn.compiler.nest.order import RUN
from krn.compiler.nest.scheduler import Scheduler
from krn.compiler.nest.serializing import serialize
from krn.compiler.nest.strides import Dependence, buffer_accesses

_PASSES = 8  # of a block over short ragged rows, in a large launch: what one pass gathers is still cached for the next
_RAGGED_TERMS = 4  # for each thread, in a row of the mean length
_MIN_RAGGED_TEAM = 4  # fewer would each hold too many lanes
_MAX_HELD = 32  # elements of a row for each thread
_LONG_TEAM = 512  # for a row that is not held: one block then loads while another computes or waits at a barrier
_MAX_REPEATED = 4  # what a team's threads all repeat may take this many times as long as their shares


def _reread(stage: Stage, rows: Sequence[ir.For]) -> bool:
    """Whether two loops touch one array, in a part that is the point's own."""
    dependence = Dependence(stage.body, (axis.var for axis in stage.axes))
    places = ([access.place for access, _ in buffer_accesses(loop.body)] for loop in rows)
    touched = [{place.memory for place in own if dependence.of_place(place) or not stage.axes} for own in places]
    return any(a & b for a, b in combinations(touched, 2))


def hold_rows(scheduler: Scheduler, name: str, machine: Machine, *, min_rows: int) -> None:
    """Folds along a row of halves, and then an axis along it, become one stage, whose team keeps the row in registers.

    Instructions bound such a kernel, and this saves a third of them. Wider types do better with more threads.
    """
    stage, extents = scheduler.nest.stage(name), scheduler.extents
    if len(stage.axes) < 2 or not (folds := loops_in(stage.body)) or not machine.shuffles or not has_halves(stage):
        return
    *others, last = stage.axes
    if extents.points(tuple(others)) < min_rows or not all(loop.fold and not loop.fold.ragged for loop in folds):
        return
    with scheduler.together():
        scheduler.apply(serialize, name, last.name)
        stage = scheduler.nest.stage(name)
        loops, dependence = loops_in(stage.body), Dependence(stage.body, (axis.var for axis in others))
        for loop in loops:
            accesses = [access for access, _ in buffer_accesses(loop.body)]
            is_plain = not has_loop(loop.body) and all(isinstance(own, ir.Load | ir.Store) for own in accesses)
            is_own = any(len(dependence.of_place(own.place)) == len(others) for own in accesses)
            is_row = (loop.begin, loop.end) == last.domain and walks_a_row(stage, loop)
            if not (is_plain and is_own and is_row) or why_unshared(scheduler.nest.kernel, stage, loop):
                raise Refused("not all its loops walk along the point's own row")
        if extents.max_trips(stage.body, loops[-1]) > machine.max_threads * _MAX_HELD or not _reread(stage, loops):
            raise Refused("the row is too long to be held, or is loaded only once")


def share_rows(scheduler: Scheduler, name: str, machine: Machine, *, is_reread: bool, max_team: int) -> tuple[int, int]:
    """Gives how many threads share a point, and how many points each team should take in turn."""
    kernel, extents, stage = scheduler.nest.kernel, scheduler.extents, scheduler.nest.stage(name)
    rows = [loop for loop in innermost_loops(stage.body) if suits_a_team(extents, stage, loop, machine)]
    reasons = {loop: why_unshared(kernel, stage, loop) for loop in rows}
    for loop in (loop for loop, reason in reasons.items() if reason and stage.axes and any(buffer_accesses(loop.body))):
        scheduler.note(f"loop {loop.var.name} walks along a row in one thread: {reasons[loop]}")
    rows = [loop for loop, reason in reasons.items() if not reason]
    if not rows:
        return 1, 1
    points, length = extents.points(stage.axes), max(extents.trips(stage, loop) for loop in rows)
    passes, is_reread = 1, is_reread or _reread(stage, rows)
    if is_ragged := any(loop.fold and loop.fold.ragged for loop in rows):
        if not machine.shuffles and length < WARP:
            return 1, 1
        wanted = max(_MIN_RAGGED_TEAM, power_above(length) // _RAGGED_TERMS)
        team = min(wanted, max_width(stage)) if machine.shuffles else WARP
        passes = _PASSES if team < max_width(stage) and points * team >= _PASSES * enough_threads(machine) else 1
    else:
        team = team_for(length, points, is_reread, machine, has_halves(stage))
        if length > machine.max_threads * _MAX_HELD and points * _LONG_TEAM >= 2 * enough_threads(machine):
            team = min(team, _LONG_TEAM)
    others = (loop for loop in innermost_loops(stage.body) if loop not in rows)
    repeated, shared = (sum(extents.work(stage, (loop,)) for loop in loops) for loops in (others, rows))
    if points >= enough_threads(machine) // WARP and repeated * team > _MAX_REPEATED * shared and repeated > shared:
        return 1, 1
    team = min(team, max_team or team)
    with scheduler.together():
        for loop in rows:
            held = power_above(extents.max_trips(stage.body, loop))
            if not is_ragged and held <= max(RUN, team * _MAX_HELD):
                scheduler.apply(limit, name, loop.var.name, held)
            scheduler.apply(bind, name, loop.var.name, "thread", team)
        return team, passes
    return 1, 1
