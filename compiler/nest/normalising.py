"""The steps that pay on every target and at any size. A policy begins with `normalise`.

- An axis that is only taken apart becomes two.
- A loop that does not use all the axes of its stage is hoisted into a stage over those that it does use, also from
  inside another.
- A loop around a product becomes an axis, or is cut into tiles where it carries a value.
- A sum that is written outside a product's other loop goes inside it.
- Each product gets a stage in which it is the only loop.
"""

from __future__ import annotations

from krn.compiler import ir
from krn.compiler.build import ONE, ZERO
from krn.compiler.nest.collapsing import is_whole, reorder, unflatten
from krn.compiler.nest.distribution import compute_root, distribute, parallelize
from krn.compiler.nest.effects import (
    MAX_LOOPS,
    changed_arrays,
    find_loop,
    has_effect,
    has_loop,
    in_place_of,
    loops_in,
    writes_in,
)
from krn.compiler.nest.extracting import extract
from krn.compiler.nest.faults import REPLAY
from krn.compiler.nest.interchanging import interchange
from krn.compiler.nest.model import Axis, Refused, Stage
from krn.compiler.nest.order import ranges_of
from krn.compiler.nest.scheduler import Scheduler
from krn.compiler.nest.sides import MIN_TERMS, product_sides, products_in, surrounds_product, unguarded
from krn.compiler.nest.strides import Dependence, Stride, Strides, buffer_accesses
from krn.compiler.nest.strip_mining import fission, strip_mine
from krn.compiler.traverse import used_in

MAX_WORKSPACE = 1 << 24  # elements that a temporary of a whole launch may have, beyond what the arguments take
_MIN_HOISTED_WORK = 16


def normalise(scheduler: Scheduler, *, strip: int) -> None:
    """`strip` is the size of the tiles of an ordered loop around a product."""
    if scheduler.nest.kernel.group:
        return
    for name in [stage.name for stage in scheduler.nest.stages]:
        if has_stage(scheduler, name):
            _normalise_phase(scheduler, name, strip)


def _normalise_phase(scheduler: Scheduler, name: str, strip: int) -> None:
    others = {stage.name for stage in scheduler.nest.stages} - {name}
    _unflatten_axes(scheduler, name)
    _order_axes(scheduler, name)
    if len(loops_in(scheduler.nest.stage(name).body)) > MAX_LOOPS:
        scheduler.note(f"loops stay as they are written: there are more than {MAX_LOOPS}")
        return
    _bring_sums_inside(scheduler, name)
    _hoist_loops(scheduler, name)
    _hoist_inner_loops(scheduler, name)
    for own in [stage.name for stage in scheduler.nest.stages if stage.name not in (*others, REPLAY)]:
        _expose_products(scheduler, own, strip)
    for stage in scheduler.nest.stages:
        if stage.name not in others:
            _isolate_products(scheduler, stage.name)


def has_stage(scheduler: Scheduler, name: str) -> bool:
    return any(stage.name == name for stage in scheduler.nest.stages)


def _unflatten_axes(scheduler: Scheduler, name: str) -> None:
    pending = [axis.name for axis in scheduler.nest.stage(name).axes]
    while pending:
        axis = scheduler.nest.stage(name).axis(pending.pop())
        if scheduler.attempt(unflatten, name, axis.name, is_whole(scheduler.nest, axis)):
            pending += f"{axis.name}.outer", f"{axis.name}.inner"


def _order_axes(scheduler: Scheduler, name: str) -> None:
    """Axes go in the order in which memory has them, however the domain was written."""
    stage = scheduler.nest.stage(name)
    if len(stage.axes) < 2:
        return
    distances = dict.fromkeys(stage.axes, 0)
    for axis in stage.axes:
        strides = Strides(stage.body, axis.var)
        for access, _ in buffer_accesses(stage.body):
            place = access.place
            depths = range(len(place.indices))
            from_unit = depths if place.memory.strides[:1] == (ONE,) and len(depths) > 1 else reversed(depths)
            moving = [
                depth for depth, index in zip(from_unit, place.indices, strict=True) if strides.step(index) != ZERO
            ]
            if not isinstance(access, ir.Load) and moving:
                distances[axis] += 2 * min(moving) + (strides.of(place) == Stride.ROW) + 1
    # An axis that no store follows stays where it is.
    placed = iter(sorted((axis for axis in stage.axes if distances[axis]), key=lambda axis: -distances[axis]))
    order = tuple(next(placed) if distances[axis] else axis for axis in stage.axes)
    if order != stage.axes:
        scheduler.attempt(reorder, name, [axis.name for axis in order])


def _bring_sums_inside(scheduler: Scheduler, name: str) -> None:
    """A product that is written with its sum outside, as `for k { for j { c[i, j] += ... } }`."""
    for number, loop in enumerate(loops_in(scheduler.nest.stage(name).body)):
        if loop.fold or not has_loop(loop.body) or not writes_in(loop.body):
            continue
        with scheduler.together():
            scheduler.apply(interchange, name, loop.var.name)
            stage = scheduler.nest.stage(name)
            if not surrounds_product(stage, loops_in(stage.body)[number], [axis.var for axis in stage.axes]):
                raise Refused("it is no product")
            if any(writes_in(inner.body) for inner in loops_in(loops_in(stage.body)[number].body)):
                raise Refused("its sum stays in memory")


def _hoist_loops(scheduler: Scheduler, name: str) -> None:
    extents = scheduler.extents
    for loop_name in [loop.var.name for loop in loops_in(scheduler.nest.stage(name).body)]:
        stage, kernel = scheduler.nest.stage(name), scheduler.nest.kernel
        loop = next((own for own in loops_in(stage.body) if own.var.name == loop_name), None)
        if loop is None or writes_in((loop,)) or has_effect(kernel, (loop,)) or changed_arrays((loop,)):
            continue
        used = _axes_of(stage, loop)
        repeats = extents.points(tuple(axis for axis in stage.axes if axis not in used))
        if repeats < 2 or extents.work(stage, (loop,)) < _MIN_HOISTED_WORK:
            continue
        with scheduler.together():
            scheduler.apply(distribute, name, loop_name)
            if len(scheduler.nest.stage(loop_name).axes) == len(stage.axes):
                raise Refused("it depends on what comes before it")
            continue
        scheduler.note(f"loop {loop_name} is repeated by many work-items: {scheduler.refusal}")


def _hoist_inner_loops(scheduler: Scheduler, name: str) -> None:
    """Those that many work-items would repeat. Their results for the whole launch must fit in a workspace."""
    extents, sizes = scheduler.extents, scheduler.nest.sizes
    for outer in loops_in(scheduler.nest.stage(name).body) if sizes and sizes.part else ():
        for inner in loops_in(outer.body) if len(ranges_of(outer)) == 1 else ():
            stage = scheduler.nest.stage(name)
            points = extents.points(tuple(_axes_of(stage, inner)))
            is_repeated = extents.points(stage.axes) >= MIN_TERMS * points
            if not is_repeated or extents.work(stage, (inner,)) < _MIN_HOISTED_WORK:
                continue
            with scheduler.together():
                if points * extents.trips(stage, outer) > 4 * MAX_WORKSPACE:
                    raise Refused("its results would take too much memory")
                scheduler.apply(extract, name, outer.var.name, inner.var.name)
                scheduler.apply(compute_root, inner.var.name)
                continue
            scheduler.note(f"loop {inner.var.name} is repeated by many work-items: {scheduler.refusal}")


def _axes_of(stage: Stage, loop: ir.For) -> set[Axis]:
    """Those that a loop's own statements depend on, whatever guards it."""
    dependence = Dependence(unguarded(stage.body), (axis.var for axis in stage.axes))
    used = dependence.of(*used_in((loop,)))
    return {axis for axis in stage.axes if axis.var in used}


def _expose_products(scheduler: Scheduler, name: str, strip: int) -> None:
    for loop_name in [loop.var.name for loop in loops_in(scheduler.nest.stage(name).body)]:
        if not has_stage(scheduler, name):
            return
        stage = scheduler.nest.stage(name)
        loop = next((own for own in loops_in(stage.body) if own.var.name == loop_name), None)
        if loop is None or product_sides(scheduler, stage, loop):
            continue
        if not surrounds_product(stage, loop, [axis.var for axis in stage.axes]):
            continue
        with scheduler.together():
            own = alone_in_a_stage(scheduler, name, loop_name)
            if scheduler.attempt(parallelize, own, loop_name):
                scheduler.attempt(compute_root, own)
            else:
                scheduler.apply(strip_mine, own, loop_name, strip)
                scheduler.apply(fission, f"{loop_name}.steps", loop_name)
                own = scheduler.nest.stage(f"{loop_name}.front").name
            _hoist_loops(scheduler, own)
            _expose_products(scheduler, own, strip)
            continue
        scheduler.note(f"the product inside loop {loop_name} is not tiled: {scheduler.refusal}")


def alone_in_a_stage(scheduler: Scheduler, name: str, loop_name: str) -> str:
    """Gives a loop, and each before it, a stage of its own. Returns the name of the loop's."""
    stage, kernel = scheduler.nest.stage(name), scheduler.nest.kernel
    position, _ = find_loop(stage.body, loop_name)
    rest = in_place_of(stage.body, position, ())
    if name == loop_name or not (has_loop(rest) or writes_in(rest) or has_effect(kernel, rest)):
        return name
    names = [loop.var.name for loop in loops_in(stage.body)]
    for own in names[: names.index(loop_name) + 1]:
        scheduler.apply(distribute, name, own)
    return loop_name


def _isolate_products(scheduler: Scheduler, name: str) -> None:
    if not has_stage(scheduler, name):
        return
    stage = scheduler.nest.stage(name)
    names, products = [loop.var.name for loop in loops_in(stage.body)], products_in(scheduler, stage)
    if not products or len(names) == 1:
        return
    with scheduler.together():
        for own in names[:-1]:
            scheduler.apply(distribute, name, own)
        return
    scheduler.note(f"the products of {name} do not get stages of their own: {scheduler.refusal}")
