"""Gives a phase its tiles, and each of its stages threads along what lies side by side in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod

from krn.backends.cfamily.entry import WARP
from krn.backends.cfamily.grid import Machine
from krn.backends.cfamily.lowering.addresses import cost
from krn.backends.cfamily.lowering.broadcasts import broadcast_loop
from krn.backends.cfamily.lowering.jamming import Item, Jam
from krn.backends.cfamily.lowering.vectors import ADJACENT_HALVES, VECTOR_BYTES
from krn.backends.cfamily.policy.facts import (
    enough_threads,
    fastest_axis,
    halo,
    innermost_loops,
    power_above,
    power_below,
    streamed_along,
    streams_halves,
    traffic,
)
from krn.backends.cfamily.policy.products import Room, lay_out_product
from krn.backends.cfamily.policy.rows import share_rows
from krn.compiler import build, ir
from krn.compiler.nest.allocation import homes
from krn.compiler.nest.collapsing import collapse
from krn.compiler.nest.effects import has_loop, writes_in
from krn.compiler.nest.layout import bind, broadcast, split, transpose
from krn.compiler.nest.model import WHOLE, Axis, Loop, Refused, Stage, loops_of, stages_in
from krn.compiler.nest.order import fold_of, is_fold, without_folds
from krn.compiler.nest.peeling import peel
from krn.compiler.nest.scheduler import Scheduler
from krn.compiler.nest.sides import products_in
from krn.compiler.nest.strides import Stride, Strides, buffer_accesses, crossing_loads
from krn.compiler.traverse import usual_statements
from krn.dsl.layout import size_of

_THREADS, _LINE_THREADS = 128, 256  # in a block; the latter where it has just one axis, or shares rows
_MAX_COST = 4000  # of all of a thread's points together
_MAX_LOADS = 128  # likewise, since each takes a register
_MAX_ROWS = 4  # of a thread, that share loads
_MAX_COPIES = 8
_MAX_VECTORS = 8  # of halves that a thread loads at once
_LOOP_ITEMS = 4
_WIDE_HALO, _CUBE_WIDTH, _CUBE_THREADS = 4, 8, 256
_MAX_IN_FLIGHT = 64  # loads of a thread that has few others beside it
_MIN_THREADS = 8
_MIN_UNROLLED_WORK = 128
_STRIP_POINTS, _STRIP_BYTES = 16 * _LINE_THREADS, 36 << 10
_STRIP_BLOCKS = 4  # on a multiprocessor, so that some load while others step
_MIN_STRIP_ROWS, _MIN_STRIP_STEPS = 8, 16
_SHORT_ROW = 32  # up to this length a last axis joins the one before
_CROWDED = 4  # times enough threads: then even a loop's common loads need no staging
_TRANSPOSED_BYTES, _TRANSPOSED_COST = 20 << 10, 2000 * 256
_SERIAL_WORK, _SERIAL_STEP = 1 << 16, 16  # of a tile; sizes are powers of the step, so that few need code of their own


def lay_out_serially(scheduler: Scheduler, phase: Loop) -> None:
    (stage,), extents = stages_in(phase), scheduler.extents
    size = _SERIAL_STEP ** ((max(1, _SERIAL_WORK // max(_SERIAL_STEP, extents.work(stage))).bit_length() - 1) // 4)
    for axis in reversed(phase.axes):
        is_short = (axis.fixed_length or _SERIAL_STEP + 1) <= _SERIAL_STEP and axis is not phase.axes[0]
        if size > 1:
            scheduler.apply(split, stage.name, axis.name, WHOLE if is_short else size)
        size = size // _SERIAL_STEP if is_short else 1


def lay_out(scheduler: Scheduler, number: int, machine: Machine) -> None:
    layout = _Layout(scheduler, number, machine)
    names = [stage.name for stage in stages_in(layout.phase)]
    plain = [name for name in names if not layout.product(name)]
    plain = [name for name in plain if not layout.rows(name)]
    if len(names) == 1 and plain and layout.phase.children[0] == scheduler.nest.stage(names[0]):
        layout.alone(names[0])
    else:
        layout.in_one_block(plain)
    layout.split()


class _Layout:
    def __init__(self, scheduler: Scheduler, number: int, machine: Machine) -> None:
        self.scheduler, self.number, self.machine, self.extents = scheduler, number, machine, scheduler.extents
        self.sizes: dict[Axis, int] = {}  # of the tiles
        self.threads = 0  # in a block, once a stage has needs

    @property
    def phase(self) -> Loop:
        return self.scheduler.nest.phases[self.number]

    def bind(self, name: str, role: str, counts: Mapping[Axis, int]) -> None:
        for axis, count in counts.items():
            if count > 1:
                self.scheduler.apply(bind, name, axis.name, role, count)

    def split(self) -> None:
        for loop in loops_of(self.phase):
            for axis in (axis for axis in loop.axes if self.sizes.get(axis, loop.tile(axis)) != loop.tile(axis)):
                self.scheduler.apply(split, next(stages_in(loop)).name, axis.name, self.sizes[axis])

    def temporary_bytes(self, min_axes: int) -> int:
        """For one point of the temporaries that a tile holds."""
        own = (memory for memory, loops in homes(self.scheduler.nest).items() if loops and loops[0] is self.phase)
        return sum(size_of(memory.element) for memory in own if len(memory.axes) >= min_axes)

    def spread(self, axes: Sequence[Axis], threads: int, limits: Mapping[Axis, int]) -> dict[Axis, int]:
        """Threads for each axis, from the last. None gets more than its limit, or its length."""
        counts = {}
        for axis in reversed(axes):
            counts[axis] = min(threads, limits.get(axis) or power_above(self.extents.of(axis)))
            threads //= counts[axis]
        return {axis: counts[axis] for axis in axes}

    def product(self, name: str) -> bool:
        scheduler, stage = self.scheduler, self.scheduler.nest.stage(name)
        for sides in products_in(scheduler, stage):
            with scheduler.together():
                kept, point_bytes = (
                    min(self.machine.local_bytes * 2 // 3, _STRIP_BYTES),
                    self.temporary_bytes(len(stage.axes)),
                )
                products = sum(bool(products_in(scheduler, own)) for own in stages_in(self.phase))
                room = Room(max(256, kept // max(1, point_bytes)), kept * bool(self.temporary_bytes(0)), products)
                self.sizes = lay_out_product(scheduler, name, sides, self.machine, room) | self.sizes
                threads = prod(binding.count for binding in scheduler.nest.stage(name).bound("thread"))
                self.threads = max(self.threads, threads)
                return True
            if scheduler.refusal:
                scheduler.note(f"the product over {sides.loop} is not tiled: {scheduler.refusal}")
        return False

    def rows(self, name: str) -> bool:
        stage, phase = self.scheduler.nest.stage(name), self.phase
        later = [axis for axis in phase.axes if axis not in stage.axes]  # of stages that pass over the row again
        team, passes = share_rows(self.scheduler, name, self.machine, is_reread=bool(later), max_team=self.threads)
        if team == 1:
            return False
        self.threads = self.threads or (_LINE_THREADS if team <= WARP and self.machine.shuffles else team)
        counts = self.spread(stage.axes, max(1, self.threads // team), self.sizes)
        self.bind(name, "thread", counts)
        if stage.axes and passes > 1:
            counts[stage.axes[-1]] *= passes
        self.sizes = counts | dict.fromkeys(later, WHOLE) | self.sizes
        return True

    def strips(self, ordered: Sequence[Axis]) -> tuple[int, dict[Axis, int]]:
        """How many points a block takes through ordered loops, and how many steps at a time.

        All of a tile's loads are in flight at once, so fewer points get more steps.
        """
        point_bytes = max(1, self.temporary_bytes(len(self.phase.axes) + 1))
        room = power_below(min(min(self.machine.local_bytes * 5 // 8, _STRIP_BYTES) // point_bytes, _STRIP_POINTS))
        busy = power_below(self.extents.points(self.phase.axes) // (_STRIP_BLOCKS * self.machine.processors))
        rows = max(1, min(max(busy, _MIN_STRIP_ROWS), WARP, room // _MIN_STRIP_STEPS))
        steps = {axis: min(room // rows, power_above(self.extents.of(axis))) for axis in ordered}
        return max(rows, min(busy, room // max(steps.values()), _LINE_THREADS)), steps

    def unroll_loops(self, name: str, max_copies: int) -> None:
        """So that a thread has many loads in flight."""
        stage = self.scheduler.nest.stage(name)
        for loop in innermost_loops(stage.body):
            loads = sum(isinstance(each, ir.Load) for each in usual_statements(loop.body))
            limits = _MAX_IN_FLIGHT // max(loads, 1), _MAX_COST // 3 // cost(loop.body), self.extents.trips(stage, loop)
            if loads and (copies := power_below(min(max_copies, *limits))) >= _MAX_COPIES // 2:
                self.scheduler.attempt(bind, name, loop.var.name, "unroll", copies)

    def in_one_block(self, names: Sequence[str]) -> None:
        """Stages that pass values to one another."""
        phase, nest = self.phase, self.scheduler.nest
        ordered = {axis: loop.tile(axis) for loop in loops_of(phase) for axis in loop.axes if axis.ordered}
        if not self.threads:
            self.threads = rows = _THREADS
            if ordered:
                self.threads, (rows, ordered) = _LINE_THREADS, self.strips(list(ordered))
            whole = {axis: WHOLE for axis in phase.axes if any(axis not in own.axes for own in stages_in(phase))}
            cut = [axis for axis in phase.axes if axis not in whole]
            self.sizes = self.spread(cut, 1 if whole and cut else rows, {}) | whole
        self.sizes = dict.fromkeys(phase.axes, 1) | ordered | self.sizes
        for name in names:
            stage = nest.stage(name)
            if not stage.axes:
                continue
            fastest = fastest_axis(self.extents, stage)
            axes = [*(axis for axis in stage.axes if axis is not fastest), fastest]
            limits = {axis: self.sizes.get(axis) or power_above(self.extents.of(axis)) for axis in axes}
            is_vector = not self.sizes.get(fastest) and limits[fastest] >= WARP and streams_halves(stage, fastest)
            limits[fastest] //= ADJACENT_HALVES if is_vector else 1
            others = prod(limits[axis] for axis in axes[:-1] if self.sizes.get(axis))
            threads = self.spread(
                axes, self.threads, limits | {fastest: min(limits[fastest], max(WARP, self.threads // others))}
            )
            left = {axis: max(1, limits[axis] // threads[axis]) for axis in axes}
            self.bind(name, "thread", threads)
            if is_vector:
                loads = max(2, sum(isinstance(each, ir.Load) for each in streamed_along(stage, fastest)))
                vectors = min(left[fastest], _MAX_VECTORS // loads, _MAX_COST // ADJACENT_HALVES // cost(stage.body))
                self.bind(name, "vector", {fastest: ADJACENT_HALVES * power_below(vectors)})
            elif not has_loop(stage.body):
                loads = max(1, len(list(buffer_accesses(stage.body))) - 1)
                copies = power_below(min(2 * _MAX_COPIES, _MAX_COST // 4 // cost(stage.body), 3 * _MAX_COPIES // loads))
                self.bind(name, "unroll", self.spread(axes, copies, left))
            elif ordered:
                self.unroll_loops(name, 2 * _MAX_COPIES)

    def alone(self, name: str) -> None:
        """A stage that is all of its phase. In a small launch, each thread just takes a point."""
        scheduler, stage = self.scheduler, self.scheduler.nest.stage(name)
        if not stage.axes:
            self.unroll_loops(name, _MAX_IN_FLIGHT)
            return
        points, enough = self.extents.points(stage.axes), enough_threads(self.machine)
        fastest = fastest_axis(self.extents, stage)
        if (
            has_loop(stage.body)
            and points < _CROWDED * enough
            and broadcast_loop(scheduler.nest.kernel, stage.body, _THREADS)
        ):
            scheduler.apply(broadcast, name)
            self.points(stage, fastest, _THREADS, {})
        elif points < enough and has_loop(stage.body):
            # Small blocks reach every multiprocessor.
            self.points(
                stage, fastest, min(_THREADS, max(_MIN_THREADS, power_below(points // self.machine.processors))), {}
            )
            if self.extents.work(stage) >= _MIN_UNROLLED_WORK:
                self.unroll_loops(name, _MAX_COPIES * 2 * enough // points)
        elif points < enough:
            if fastest is not stage.axes[-1]:
                self.points(stage, fastest, _THREADS, {})
        elif not self.transposed(stage, fastest):
            self.coarsened(name, points // enough)

    def points(self, stage: Stage, fastest: Axis, threads: int, items: Mapping[Axis, int], width: int = 0) -> None:
        axes = [*(axis for axis in stage.axes if axis is not fastest), fastest]
        limits = {axis: max(1, power_above(self.extents.of(axis)) // items.get(axis, 1)) for axis in axes}
        limits[axes[0]] = threads
        if width and prod(limits[axis] for axis in axes[:-1]) * width >= threads and len(axes) > 1:
            limits[fastest] = min(limits[fastest], width)
        counts = self.spread(axes, threads, limits)
        self.bind(stage.name, "thread", counts)
        if counts[fastest] == 1:
            self.scheduler.apply(bind, stage.name, fastest.name, "thread", 1)
        self.sizes = {axis: counts[axis] * items.get(axis, 1) for axis in axes}

    def transposed(self, stage: Stage, along: Axis) -> bool:
        kernel = self.scheduler.nest.kernel
        known = {*kernel.scalars, *(axis.var for axis in stage.axes)}
        for cross in (axis for axis in stage.axes if axis is not along):
            if loads := crossing_loads(kernel, stage.body, along.var, cross.var, known):
                size, weight = (
                    sum(size_of(load.var.type) for load in loads),
                    cost(stage.body) + 2000 * has_loop(stage.body),
                )
                fits = (n for n in (64, 32) if n * n * weight <= _TRANSPOSED_COST and n * n * size <= _TRANSPOSED_BYTES)
                side = next(fits, 16)
                if side * side * size > _TRANSPOSED_BYTES or 2 * min(map(self.extents.of, (along, cross))) < side // 2:
                    return False
                threads = min(max(_LINE_THREADS, side * side // _MAX_COPIES), self.machine.max_threads)
                self.scheduler.apply(transpose, stage.name)
                self.bind(stage.name, "thread", {cross: threads // side, along: side})
                self.bind(stage.name, "unroll", {cross: side * side // threads})
                self.sizes = {cross: side, along: side}
                return True
        return False

    def collapsed(self, name: str) -> bool:
        """Joins a short last axis to the one before, unless threads do better along another."""
        scheduler, stage = self.scheduler, self.scheduler.nest.stage(name)
        if self.extents.of(stage.axes[-1]) > _SHORT_ROW:
            return False
        before = [traffic(stage, axis.var, stage.usual_body) for axis in stage.axes if self.extents.of(axis) > 1]
        with scheduler.together():
            if not scheduler.attempt(collapse, name, True):
                scheduler.apply(collapse, name, False)
            joined = scheduler.nest.stage(name)
            if before and min(before) < min(before[-1], traffic(joined, joined.axes[-1].var, joined.usual_body)):
                raise Refused("adjacent threads would be far apart")
            return True
        return False

    def coarsened(self, name: str, max_items: int) -> None:
        scheduler = self.scheduler
        loops = [
            each for each in usual_statements(scheduler.nest.stage(name).body) if isinstance(each, ir.For | ir.Loop)
        ]
        if any(isinstance(loop, ir.Loop) for loop in loops):
            stage = scheduler.nest.stage(name)
            self.points(stage, fastest_axis(self.extents, stage), _THREADS, {}, WARP)
            return
        scheduler.attempt(peel, name)
        while self.collapsed(name):
            pass
        fastest = fastest_axis(self.extents, scheduler.nest.stage(name))
        stage = scheduler.nest.stage(name)
        body, strides = without_folds(stage.usual_body), Strides(stage.usual_body, fastest.var)
        moving = [
            (each, stride) for each, _ in buffer_accesses(body) if (stride := strides.of(each.place)) != Stride.ZERO
        ]
        streamed = [each for each, stride in moving if stride in (Stride.UNIT, Stride.NEAR)]
        # Atomics and gathers are coalesced between threads, not within one.
        is_vector = not loops and all(isinstance(each, ir.Load | ir.Store) for each in streamed)
        is_vector &= 2 * sum(isinstance(each, ir.Load) and each not in streamed for each, _ in moving) <= len(streamed)
        items, others = dict.fromkeys(stage.axes, 1), [axis for axis in stage.axes if axis is not fastest]
        halos = {axis: halo(body, axis.var) for axis in others}
        is_cubic = not loops and sum(width >= _WIDE_HALO for width in halos.values()) > 1
        if not loops:
            widest = max((size_of(each.place.memory.element) for each in streamed), default=4)
            items[fastest] = max(2, VECTOR_BYTES // (widest if is_vector else max(widest, 4)))
            saved = {axis: self.saved_loads(body, axis) for axis in others}
            if any(saved.values()) and not is_cubic:
                items[max(saved, key=saved.__getitem__)] = _MAX_ROWS
        elif all(is_fold(loop) and fold_of(loop).kind == "seldom" for loop in loops):
            items[fastest] = _MAX_COPIES  # as a rule, only their tests run
        elif max_items >= _CROWDED and not any(is_fold(loop) and fold_of(loop).ragged for loop in loops):
            # A loop keeps a thread busy as it is, and gains only from loads that serve several points.
            items[fastest] = _LOOP_ITEMS if self.saved_loads(body, fastest) else 1
        while prod(items.values()) > 1 and (
            prod(items.values()) * cost(body) > _MAX_COST
            or self.loads(body, items) > _MAX_LOADS
            or prod(items.values()) > 4 * max_items
        ):
            items[next(axis for axis in (*others, fastest) if items[axis] > 1)] //= 2
        if is_cubic:
            self.cubic(stage, fastest, items, halos)
        else:
            threads = _LINE_THREADS if len(stage.axes) == 1 and not loops else _THREADS
            self.points(stage, fastest, threads, items, WARP if fastest is stage.axes[-1] or not loops else 0)
        self.bind(name, "vector" if is_vector else "unroll", {fastest: items.pop(fastest)})
        self.bind(name, "unroll", items)
        if max_items < _CROWDED and not any(writes_in(loop.body) for loop in loops):
            self.unroll_loops(name, 2 * _MAX_COPIES // max_items)

    def cubic(self, stage: Stage, fastest: Axis, items: Mapping[Axis, int], halos: Mapping[Axis, int]) -> None:
        """A block that is deep along several axes finds most of a wide stencil's loads in its own cache."""
        counts = dict.fromkeys(halos, 1) | {fastest: _CUBE_WIDTH}
        while prod(counts.values()) < _CUBE_THREADS:
            counts[max(halos, key=lambda axis: halos[axis] / counts[axis])] *= 2
        self.bind(stage.name, "thread", counts)
        self.sizes = {axis: count * items[axis] for axis, count in counts.items()}

    def loads(self, body: ir.Block, items: Mapping[Axis, int]) -> int:
        variables = [axis.var for axis in items]
        places = (map(build.add, variables, offsets) for offsets in product(*map(range, items.values())))
        jam = Jam(
            [Item(dict(zip(variables, place, strict=True))) for place in places], self.scheduler.nest.kernel.aliased
        )
        jam.run(body)
        return jam.load_count

    def saved_loads(self, body: ir.Block, axis: Axis) -> int:
        """By a thread that takes several points along an axis. A single one counts only in a loop."""
        if self.extents.of(axis) < _MAX_ROWS:
            return 0
        saved = _MAX_ROWS * self.loads(body, {}) - self.loads(body, {axis: _MAX_ROWS})
        return saved if saved >= _MAX_ROWS or has_loop(body) else 0
