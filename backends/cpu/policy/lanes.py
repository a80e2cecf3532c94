"""Where a stage's lanes go."""

from __future__ import annotations

from krn.backends.cpu.lowering.jamming import can_jam
from krn.backends.cpu.lowering.rows import repeated_work
from krn.backends.cpu.lowering.stages import lane_axis
from krn.backends.cpu.lowering.transposes import moves_of
from krn.backends.cpu.policy.choices import Choices
from krn.backends.cpu.policy.traffic import Traffic
from krn.compiler import ir
from krn.compiler.nest.collapsing import collapse
from krn.compiler.nest.effects import MAX_LOOPS, has_loop, loops_in
from krn.compiler.nest.layout import bind, limit, transpose
from krn.compiler.nest.model import Axis, Nest, Refused, Stage
from krn.compiler.nest.order import ranges_of
from krn.compiler.nest.peeling import peel
from krn.compiler.nest.strides import Stride, Strides
from krn.compiler.traverse import usual_statements, walk

_SHORT_ROW = 32
_MINOR = 50  # a stage with this many times less work than another needs no note
_MAX_HELD_ROW = 1 << 16
_MIN_STREAMED_WORK, _MIN_STREAMED_TRIPS, _MAX_STREAMED_STEP = 1 << 20, 128, 8


def can_have_lanes(nest: Nest, stage: Stage, loop: ir.For) -> bool:
    try:
        bind(nest, stage.name, loop.var.name, "vector", 0)
    except Refused:
        return False
    return not has_loop(loop.body) and len(ranges_of(loop)) == 1


def only_copies(stage: Stage) -> bool:
    """Whether it moves rows as they are, which can be transposed on the way."""
    places = [place for load, target in moves_of(stage) for place in (load.place, target)]
    is_scalar = not any(target.path for _, target in moves_of(stage))
    return bool(places) and is_scalar and all(Strides((), stage.axes[-1].var).of(own) == Stride.UNIT for own in places)


def layout_of(choices: Choices, stage: Stage) -> tuple[float, list[str]]:
    """The least cost of a point, and the axis or the loops whose lanes give it."""
    if stage.name in choices.lanes:
        return 0, [choices.lanes[stage.name]]
    traffic, nest = Traffic(choices.extents, stage), choices.scheduler.nest
    loops = [loop for loop in walk(stage.body) if isinstance(loop, ir.For)]
    loops = [loop for loop in loops if len(loops) <= 2 * MAX_LOOPS and can_have_lanes(nest, stage, loop)]
    ragged = {loop.var: loop for loop in traffic.ragged_rows()}
    loops = [loop for loop in loops if traffic.gains_by_lanes(loop, is_ragged=loop.var in ragged)]
    # Lanes across rows of unlike lengths would wait for the longest, and gather.
    axes = [axis for axis in reversed(stage.axes) if not any(traffic.differs(loop, axis) for loop in ragged.values())]
    layouts = [(traffic.along(axis), [axis.name]) for axis in axes]
    if loops or not layouts:
        layouts.append((traffic.in_loops(loops), [loop.var.name for loop in loops]))
    return min(layouts, key=lambda layout: layout[0])


def give_lanes(choices: Choices, name: str, *, is_alone: bool) -> Axis | None:
    """Returns the axis that has them."""
    scheduler = choices.scheduler
    stage = scheduler.nest.stage(name)
    cost, targets = layout_of(choices, stage)
    if name in choices.lanes and only_copies(stage):
        scheduler.attempt(transpose, name)
    elif any(axis.name in targets for axis in stage.axes):
        is_short = is_alone and choices.extents.of(stage.axes[-1]) <= _SHORT_ROW  # and may yet be joined
        scheduler.attempt(peel, name, "" if is_short else targets[0])
        while is_alone and (joined := _join_short_rows(choices, name, cost)):
            stage, cost = scheduler.nest.stage(name), joined
            targets = [stage.axes[-1].name]
    for target in targets:
        scheduler.apply(bind, name, target, "vector", 0)
    along = next((axis for axis in stage.axes if axis.name in targets), None)
    if not along:
        _tune_rows(choices, scheduler.nest.stage(name), targets)
    return along


def _join_short_rows(choices: Choices, name: str, cost: float) -> float | None:
    """Returns the new cost, if it is lower."""
    scheduler, stage = choices.scheduler, choices.scheduler.nest.stage(name)
    if choices.is_large(stage) and choices.extents.of(stage.axes[-1]) <= _SHORT_ROW:
        with scheduler.together():
            if not scheduler.attempt(collapse, name, True):
                scheduler.apply(collapse, name, False)
            joined = scheduler.nest.stage(name)
            if (own := Traffic(choices.extents, joined).along(joined.axes[-1])) >= cost:
                raise Refused("nothing is gained")
            return own
    return None


def _tune_rows(choices: Choices, stage: Stage, with_lanes: list[str]) -> None:
    """Holds a row's costly values for a later loop. Or else reads several rows at once, since one stream is slower."""
    scheduler, extents, loops = choices.scheduler, choices.extents, loops_in(stage.body)
    if not choices.is_large(stage):
        return
    if costly := repeated_work(scheduler.nest.kernel, stage):
        for name in costly:
            scheduler.attempt(limit, stage.name, name, _MAX_HELD_ROW)
        return
    streams = all(
        loop.var.name in with_lanes
        and extents.trips(stage, loop) >= _MIN_STREAMED_TRIPS
        and extents.work(stage, loop.body) <= _MAX_STREAMED_STEP
        for loop in loops
    )
    if loops and streams and choices.work(stage) >= _MIN_STREAMED_WORK and can_jam(scheduler.nest.kernel, stage):
        rows = min(4, choices.target.vector_registers * choices.target.vector_bytes // 160)
        if extents.points(stage.axes) >= 4 * rows * choices.tasks:
            scheduler.apply(bind, stage.name, stage.axes[-1].name, "unroll", rows)


def note_cliffs(choices: Choices, name: str) -> None:
    scheduler, stage = choices.scheduler, choices.scheduler.nest.stage(name)
    if name in choices.lanes or choices.work(stage) * _MINOR < max(map(choices.work, scheduler.nest.stages)):
        return
    targets = [binding.axis for binding in stage.bound("vector")]
    along = lane_axis(stage)
    for reason in Traffic(choices.extents, stage).slow_accesses(along, targets):
        scheduler.note(reason)
    for loop in usual_statements(stage.body) if not along else ():
        if isinstance(loop, ir.For) and loop.var.name not in targets and not has_loop(loop.body):
            with scheduler.together():
                bind(scheduler.nest, name, loop.var.name, "vector", 0)
                continue
            scheduler.note(f"loop {loop.var.name} stays scalar: {scheduler.refusal}")
        elif isinstance(loop, ir.Loop):
            scheduler.note("a while loop stays scalar: its iterations come in order")
