"""Lays out the stages of one phase, and gives it tiles that suit them all."""

from __future__ import annotations

from math import prod

from krn.backends.cpu.policy.choices import Choices
from krn.backends.cpu.policy.lanes import give_lanes, note_cliffs
from krn.backends.cpu.policy.products import block, product_of
from krn.backends.cpu.policy.traffic import LANES
from krn.compiler import ir
from krn.compiler.linear import linear
from krn.compiler.nest.collapsing import reorder
from krn.compiler.nest.layout import split, transpose
from krn.compiler.nest.model import WHOLE, Axis, Loop, Temporary, loops_of, stages_in
from krn.compiler.nest.strides import NEAR, Stride, Strides, buffer_accesses, crossing_loads
from krn.compiler.traverse import accesses_in
from krn.dsl.layout import size_of

_STRIP_WIDTH, _SWEPT_POINTS = 2048, 64
_SWEPT_BYTES, _MIN_SWEPT_ROWS, _MIN_SWEPT_PLANES = 256 << 10, 16, 32
_JAMMED_GROUPS = 4  # in a tile
_CROSSING_LENGTH, _CROSSING_HEIGHT, _CROSSING_BYTES = 64, 32, 512


def lay_out(choices: Choices, phase: Loop) -> None:
    if phase.replays:
        return
    scheduler, tiles = choices.scheduler, dict[Axis, int]()
    stages, lanes = list(stages_in(phase)), dict[str, Axis | None]()
    for stage in stages:
        if not ((sides := product_of(choices, stage)) and block(choices, stage.name, sides, tiles)):
            lanes[stage.name] = give_lanes(choices, stage.name, is_alone=phase.children == (stage,))
    if len(stages) == 1 and not tiles:
        along = lanes[stages[0].name]
        name = stages[0].name
        tiles = _crossing_tiles(choices, name, along) or _plane_tiles(choices, name, along) if along else {}
    elif not tiles:
        tiles = _shared_tiles(choices, phase, [axis for axis in lanes.values() if axis])
    for name in lanes:
        note_cliffs(choices, name)
        stage = scheduler.nest.stage(name)
        for binding in stage.bound("unroll"):
            tiles.setdefault(stage.axis(binding.axis), _JAMMED_GROUPS * binding.count)
    for axis, size in tiles.items():
        user = next(stage for stage in stages if axis in stage.axes or any(axis is own for own in phase.axes))
        if size != 1 and not axis.ordered:
            scheduler.apply(split, user.name, axis.name, size)


def _shared_tiles(choices: Choices, phase: Loop, with_lanes: list[Axis]) -> dict[Axis, int]:
    """For several stages: none runs twice for a point, and lanes have room."""
    stages, extents = list(stages_in(phase)), choices.extents
    tiles = {axis: WHOLE for axis in phase.axes if any(axis not in stage.axes for stage in stages)}
    shared = [axis for axis in phase.axes if axis not in tiles]
    if is_swept := any(choices.lanes.get(stage.name) in choices.tiles for stage in stages):
        tiles |= {axis: choices.tiles[axis.name] for axis in shared if axis.name in choices.tiles}
    is_stripped = any(axis.ordered for loop in loops_of(phase) for axis in loop.axes)
    for axis in (axis for loop in loops_of(phase) for axis in loop.axes if axis in with_lanes and axis not in tiles):
        others = prod(extents.of(own) for own in shared if own is not axis)
        size = _STRIP_WIDTH if is_stripped or axis not in shared else 8 * LANES if tiles else 256
        while size > 16 * LANES and others * -(-extents.of(axis) // size) < choices.tasks // 2:
            size //= 2
        tiles[axis] = size
    # Temporaries have room for a whole tile, so the sizes of several axes must not multiply up.
    sized = [axis for axis in shared if axis in tiles]
    while prod(tiles[axis] for axis in sized) > (_SWEPT_POINTS if is_swept else _STRIP_WIDTH):
        tiles[max(sized, key=lambda axis: (axis.name not in choices.tiles and tiles[axis] > 1, tiles[axis]))] //= 2
    return tiles


def _crossing_tiles(choices: Choices, name: str, along: Axis) -> dict[Axis, int]:
    """Where an access is contiguous along another axis than the lanes', as in a transpose."""
    scheduler = choices.scheduler
    kernel, stage = scheduler.nest.kernel, scheduler.nest.stage(name)
    body, lanes = stage.usual_body, Strides(stage.usual_body, along.var)
    places = (each.place for each in accesses_in(body))
    places = (own for own in places if own.memory.space == ir.Space.BUFFER or isinstance(own.memory, Temporary))
    far = [place for place in places if lanes.of(place) in (Stride.ROW, Stride.CONSTANT, Stride.NEAR)]
    for cross in reversed(stage.axes):
        if (
            cross is along
            or choices.extents.of(cross) <= NEAR
            or Stride.UNIT not in map(Strides(body, cross.var).of, far)
        ):
            continue
        known = {*kernel.scalars, *(axis.var for axis in stage.axes)}
        loads = crossing_loads(kernel, stage.body, along.var, cross.var, known)
        size = sum(size_of(load.var.type) for load in loads) if loads and scheduler.attempt(transpose, name) else 0
        if size:  # the next tile then goes on with the same rows, which are being prefetched
            scheduler.attempt(reorder, name, sorted((axis.name for axis in stage.axes), key=cross.name.__eq__))
        height = max(1, _CROSSING_BYTES // size // _CROSSING_HEIGHT if size else 1) * _CROSSING_HEIGHT
        return {cross: height, along: _CROSSING_LENGTH}
    return {}


def _plane_tiles(choices: Choices, name: str, along: Axis) -> dict[Axis, int]:
    """Where a stencil reads several planes that the second cache cannot hold, it sweeps them a few rows at a time."""
    stage, extents = choices.scheduler.nest.stage(name), choices.extents
    if len(stage.axes) < 3 or along is not stage.axes[-1]:
        return {}
    (planes, rows), strides = stage.axes[-3:-1], Strides(stage.usual_body, stage.axes[-3].var)
    touched = {
        (access.place.memory, form)
        for access, _ in buffer_accesses(stage.usual_body)
        for form in (linear(strides.inlined(at)) for at in access.place.indices)
        if form.coefficient(planes.var)
    }
    row_bytes = extents.of(along) * sum(size_of(memory.element) for memory, _ in touched)
    is_reused = len(touched) > 2 * len({memory for memory, _ in touched})
    # AMD's third cache is about as fast.
    if not is_reused or row_bytes * extents.of(rows) <= (32 if choices.target.is_amd else 4) * _SWEPT_BYTES:
        return {}
    height, depth = max(_MIN_SWEPT_ROWS, _SWEPT_BYTES // row_bytes), extents.of(planes)
    while depth > _MIN_SWEPT_PLANES and extents.points(stage.axes[:-1]) < 2 * choices.tasks * height * depth:
        depth //= 2
    return {planes: depth, rows: height, along: WHOLE}
