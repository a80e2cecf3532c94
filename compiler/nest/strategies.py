"""The decisions that pay on every target. A policy begins with `normalise`, and then lays each phase out.

- An axis that is only taken apart becomes two.
- A loop that does not use all the axes of its stage is hoisted into a stage over those that it does use, also from
  inside another.
- A loop around a product becomes an axis, or is cut into tiles where it carries a value.
- A sum that is written outside a product's other loop goes inside it.
- Each product gets a stage in which it is the only loop.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from math import inf, prod

from krn.compiler import build, ir
from krn.compiler.build import ONE, ZERO
from krn.compiler.nest.collapsing import is_whole, reorder, unflatten
from krn.compiler.nest.distribution import compute_root, distribute, parallelize
from krn.compiler.nest.effects import (
    carried_by,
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
from krn.compiler.nest.model import Axis, Refused, Stage, stages_in
from krn.compiler.nest.normal_form import BODY
from krn.compiler.nest.order import fold_of, is_exact, is_fold, ranges_of
from krn.compiler.nest.privatizing import bound, max_terms, privatize
from krn.compiler.nest.scheduler import Scheduler
from krn.compiler.nest.strides import Dependence, Stride, Strides, buffer_accesses
from krn.compiler.nest.strip_mining import fission, strip_mine
from krn.compiler.nest.symmetry import mirror
from krn.compiler.nest.widening import MAX_ELEMENTS, narrow_sums, widen
from krn.compiler.reductions.sites import with_loops
from krn.compiler.reductions.workspaces import Shadow
from krn.compiler.traverse import accesses_in, perfect_nest, rewrite, used_in, usual_statements

MAX_WORKSPACE = 1 << 24  # elements that a temporary of a whole launch may have, beyond what the arguments take
_MAX_NARROW_TERMS = 2048  # roundings that keep an f32 sum within 2e-4
_MIN_TERMS = 4
_MIN_HOISTED_WORK = 16
_MIN_MIRRORED_SIDE = 256
MAX_LOOPS = 12  # in a stage; more would take long to schedule


@dataclass(frozen=True)
class Sides:
    """Of a product. The columns have the axis along which its results lie side by side."""

    loop: str
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]

    @property
    def names(self) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
        """As `stage_operands` takes them."""
        return self.loop, tuple(axis.name for axis in self.rows), tuple(axis.name for axis in self.columns)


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
            if not _surrounds_product(stage, loops_in(stage.body)[number], [axis.var for axis in stage.axes]):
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
            is_repeated = extents.points(stage.axes) >= _MIN_TERMS * points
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
    dependence = Dependence(_unguarded(stage.body), (axis.var for axis in stage.axes))
    used = dependence.of(*used_in((loop,)))
    return {axis for axis in stage.axes if axis.var in used}


def _unguarded(block: ir.Block) -> ir.Block:
    def opened(statement: ir.Statement) -> ir.Block:
        is_guard = isinstance(statement, ir.If) and has_loop((statement,))
        return (*statement.then, *statement.otherwise) if isinstance(statement, ir.If) and is_guard else (statement,)

    return rewrite(block, opened)


def _operand_uses(stage: Stage, loop: ir.For, seeds: list[ir.Var]) -> set[frozenset[ir.Var]]:
    """For each load that moves with an innermost loop, which of the seeds it depends on."""
    nest = perfect_nest(loop)
    if has_loop(nest[-1].body):
        return set()
    # Out of their loops, counters do not take on what the bounds depend on.
    opened = rewrite(_unguarded(stage.body), lambda each: each.body if isinstance(each, ir.For) else (each,))
    counters = {own.var for own in nest}
    dependence = Dependence(opened, (*seeds, *counters))
    uses = (dependence.of_place(each.place) for each in accesses_in(nest[-1].body) if isinstance(each, ir.Load))
    return {own - counters for own in uses if own & counters}


def _two_sides(uses: set[frozenset[ir.Var]], seeds: list[ir.Var]) -> Iterator[tuple[set[ir.Var], set[ir.Var]]]:
    for a, b in combinations(sorted(uses, key=lambda own: [seed in own for seed in seeds]), 2):
        if a - b and b - a and not any(own & (a - b) and own & (b - a) for own in uses):
            yield {*(a - b)}, {*(b - a)}


def product_sides(scheduler: Scheduler, stage: Stage, loop: ir.For) -> Sides | None:
    """If the loop combines values that depend on some of the stage's axes with values that depend on others."""
    extents, seeds = scheduler.extents, [axis.var for axis in stage.axes]
    terms = 1
    for own in perfect_nest(loop):
        terms *= extents.trips(stage, own)
    if terms < _MIN_TERMS or not carried_by(scheduler.nest.kernel, loop) or writes_in((loop,)):
        return None
    found = [
        tuple(tuple(axis for axis in stage.axes if axis.var in own) for own in pair)
        for pair in _two_sides(_operand_uses(stage, loop, seeds), seeds)
    ]
    if not found:
        return None
    pair = max(found, key=lambda own: min(map(extents.points, own)))
    rows, columns = sorted(pair, key=lambda axes: stage.axes.index(axes[-1]))
    return Sides(loop.var.name, rows, columns)


def products_in(scheduler: Scheduler, stage: Stage) -> list[Sides]:
    loops = loops_in(stage.body)
    if stage.name == REPLAY or len(loops) > MAX_LOOPS:
        return []
    return [sides for loop in loops if (sides := product_sides(scheduler, stage, loop))]


def _surrounds_product(stage: Stage, loop: ir.For, outer: list[ir.Var]) -> bool:
    """Whether a loop inside it would be a product, with its counter on one side."""
    seeds = [*outer, loop.var]
    for inner in loops_in(loop.body):
        if any(loop.var in a | b for a, b in _two_sides(_operand_uses(stage, inner, seeds), seeds)):
            return True
    return any(_surrounds_product(stage, inner, seeds) for inner in loops_in(loop.body))


def _expose_products(scheduler: Scheduler, name: str, strip: int) -> None:
    for loop_name in [loop.var.name for loop in loops_in(scheduler.nest.stage(name).body)]:
        if not has_stage(scheduler, name):
            return
        stage = scheduler.nest.stage(name)
        loop = next((own for own in loops_in(stage.body) if own.var.name == loop_name), None)
        if loop is None or product_sides(scheduler, stage, loop):
            continue
        if not _surrounds_product(stage, loop, [axis.var for axis in stage.axes]):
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
