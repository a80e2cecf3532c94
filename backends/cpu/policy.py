"""Chooses the steps for a CPU.

After the shared strategies, each phase is laid out:

- A product gets tiles that suit the second cache, and blocks of registers.
- A long loop down columns walks a few rows at a time across a wide tile, so that memory is read in order.
- Any other stage gets lanes along the axis, or in the loops, where a traffic model finds them cheapest.
"""

from __future__ import annotations

from math import prod

from krn.backends.cpu.lowering.widths import block_shape, row_lanes
from krn.backends.cpu.target import Target
from krn.backends.cpu.traffic import LANES, Traffic
from krn.compiler import ir
from krn.compiler.nest.collapsing import collapse, reorder
from krn.compiler.nest.distribution import compute_root
from krn.compiler.nest.effects import carried_by, has_loop, loops_in
from krn.compiler.nest.faults import deferred
from krn.compiler.nest.layout import bind, split, transpose
from krn.compiler.nest.model import WHOLE, Axis, Loop, Refused, Stage, Staging, loops_of, stages_in
from krn.compiler.nest.operands import Product, stage_operands
from krn.compiler.nest.order import RUN, ranges_of
from krn.compiler.nest.peeling import peel
from krn.compiler.nest.scheduler import Scheduler
from krn.compiler.nest.strategies import (
    Sides,
    alone_in_a_stage,
    bound_folds,
    has_stage,
    normalise,
    products_in,
    root_hoisted_stages,
    spread_long_loops,
    spread_loop,
)
from krn.compiler.nest.strides import NEAR, Stride, Strides, buffer_accesses, crossing_loads
from krn.compiler.nest.strip_mining import strip_mine
from krn.compiler.signature import Sizes
from krn.compiler.traverse import walk
from krn.dsl.layout import size_of

_ANY_THREADS = 16  # where they are not known
_MIN_THREADED_WORK = 1 << 18
_MIN_TILED_WORK = 1 << 14  # a smaller launch does not repay code of its own
_TILE_ROWS, _TILE_ROW_BYTES, _PANELS_BYTES = 120, 1024, 192 << 10
_MIN_SIDE = 4  # points of a product that repay packing the other side
_STRIP, _MIN_STRIPPED_TRIPS, _STRIP_WIDTH = 8, 64, 2048
_SHORT_ROW = 32
_CROSSING_LENGTH, _CROSSING_HEIGHT, _CROSSING_BYTES = 64, 32, 512


def row_order(fold: ir.Fold) -> ir.Order:
    lanes = row_lanes(fold)
    return ir.Order(lanes, (lanes * RUN // 2,))


def choose(kernel: ir.Kernel, sizes: Sizes, target: Target, threads: int = _ANY_THREADS) -> Scheduler:
    scheduler = Scheduler(kernel, row_order, sizes)
    _Policy(scheduler, target, threads).run()
    return scheduler


class _Policy:
    def __init__(self, scheduler: Scheduler, target: Target, threads: int) -> None:
        self.scheduler, self.extents, self.target = scheduler, scheduler.extents, target
        self.tasks = 1 if threads == 1 else 4 * threads  # enough to share out evenly

    def run(self) -> None:
        scheduler = self.scheduler
        if not scheduler.nest.kernel.group:
            normalise(scheduler, strip=_TILE_ROW_BYTES // 4)
            root_hoisted_stages(scheduler, min_rows=self.tasks)
            for stage in scheduler.nest.stages:
                self.split_long_product(stage.name)
                self.walk_rows(stage.name)
            spread_long_loops(scheduler, min_points=self.tasks, min_work=_MIN_THREADED_WORK)
            self.free_inner_loops()
        bound_folds(scheduler)
        for number in range(0 if scheduler.nest.kernel.group else len(scheduler.nest.phases)):
            self.lay_out(scheduler.nest.phases[number])

    def is_large(self, stage: Stage) -> bool:
        return self.extents.points(stage.axes) * self.extents.work(stage) >= _MIN_TILED_WORK

    # Products

    def product_of(self, stage: Stage) -> Sides | None:
        """One that repays packing, with its columns on the side that fills vectors."""
        if not self.is_large(stage) or not (products := products_in(self.scheduler, stage)):
            return None
        sides, points = products[0], self.extents.points
        if points(sides.columns) < min(2 * LANES, points(sides.rows) // 4):
            sides = Sides(sides.loop, sides.columns, sides.rows)
        if points(sides.rows) < _MIN_SIDE and Traffic(self.extents, stage).is_contiguous(sides.columns[-1]):
            return None
        return sides

    def split_long_product(self, name: str) -> None:
        """Where there are few outputs, the runs give the tasks."""
        stage = self.scheduler.nest.stage(name)
        if self.product_of(stage) and self.extents.points(stage.axes) < self.tasks * 64 * 64:
            with self.scheduler.together():
                spread_loop(self.scheduler, name, loops_in(stage.body)[0].var.name)

    def block(self, name: str, sides: Sides, tiles: dict[Axis, int]) -> bool:
        """Axes that are in `tiles` already keep their sizes."""
        scheduler, extents, stage = self.scheduler, self.extents, self.scheduler.nest.stage(name)
        with scheduler.together():
            product = Product(scheduler.nest.kernel, stage, Staging(*sides.names, 0))
            height, width = block_shape(product, self.target)
            size = max(4, *(size_of(own.type) for own in product.accumulators))
            rows, columns = _TILE_ROWS // height * height, _TILE_ROW_BYTES // size
            others = extents.points(tuple(a for a in stage.axes if a not in (*sides.rows, *sides.columns)))
            all_rows, all_columns = extents.points(sides.rows), extents.points(sides.columns)
            if all_rows <= 4 * height:  # then the columns' operands stream from memory, best in long runs
                height, columns = -(-all_rows // -(-all_rows // height)), 4 * columns
                rows = -(-all_rows // height) * height
            line = columns
            is_threaded = extents.points(stage.axes) * extents.work(stage) >= 8 * _MIN_THREADED_WORK
            while is_threaded and others * -(-all_rows // rows) * -(-all_columns // columns) < self.tasks // 2:
                if columns > max(4 * width, rows):
                    columns //= 2
                elif rows > 4 * height:
                    rows = rows // 2 // height * height
                else:
                    break
            depth = max(16, _PANELS_BYTES // line // sum(size_of(v.type) for v in product.columns.values))
            scheduler.apply(stage_operands, name, *sides.names, depth)
            scheduler.apply(bind, name, sides.rows[-1].name, "unroll", height)
            scheduler.apply(bind, name, sides.columns[-1].name, "vector", width)
            for axes, points in ((sides.rows, rows), (sides.columns, columns)):
                for axis in reversed(axes):
                    length = extents.of(axis)
                    tiles.setdefault(axis, points if axis is axes[0] else min(points, length))
                    points = max(1, points // min(points, length))
            return True
        scheduler.note(f"the product over {sides.loop} is not tiled: {scheduler.refusal}")
        return False

    # Loops down columns

    def walk_rows(self, name: str) -> None:
        scheduler, extents = self.scheduler, self.extents
        for loop_name in (
            [loop.var.name for loop in loops_in(scheduler.nest.stage(name).body)] if has_stage(scheduler, name) else ()
        ):
            if not has_stage(scheduler, name):
                return
            stage = scheduler.nest.stage(name)
            loop = next((own for own in loops_in(stage.body) if own.var.name == loop_name), None)
            if (
                loop is None
                or not self.is_large(stage)
                or self.product_of(stage)
                or len(scheduler.nest.around(name)) > 1
            ):
                continue
            axis = Traffic(extents, stage).column_axis(loop)
            if axis and extents.trips(stage, loop) >= _MIN_STRIPPED_TRIPS and extents.of(axis) > 4 * LANES:
                with scheduler.together():
                    self.in_strips(name, loop, axis)

    def in_strips(self, name: str, loop: ir.For, axis: Axis) -> None:
        scheduler, loop_name = self.scheduler, loop.var.name
        own = None
        with scheduler.together():
            own = spread_loop(scheduler, name, loop_name)
        if own is None:
            own = alone_in_a_stage(scheduler, name, loop_name)
            scheduler.attempt(compute_root, own)
        names = [each.name for each in scheduler.nest.around(own)[0].axes]
        scheduler.apply(reorder, own, sorted(names, key=axis.name.__eq__))
        if carried_by(scheduler.nest.kernel, loop):
            scheduler.apply(strip_mine, own, loop_name, _STRIP)

    # Lanes

    def free_inner_loops(self) -> None:
        """A loop that stores can only get lanes once its checks need not come in order."""
        scheduler = self.scheduler
        for stage in scheduler.nest.stages:
            if any(not loop.fold for loop in walk(stage.body) if isinstance(loop, ir.For)) and self.is_large(stage):
                nest, steps, before = scheduler.nest, scheduler.steps, self.layout_of(stage)[0]
                with scheduler.together():
                    scheduler.apply(deferred)
                    if scheduler.nest is nest or self.layout_of(scheduler.nest.stage(stage.name))[0] >= before * 0.8:
                        raise Refused("nothing is gained")
                if scheduler.steps != steps:
                    return

    def layout_of(self, stage: Stage) -> tuple[float, list[str]]:
        """The least cost of a point, and the axis or the loops whose lanes give it."""
        traffic, nest = Traffic(self.extents, stage), self.scheduler.nest
        loops = []
        for loop in walk(stage.body):
            if isinstance(loop, ir.For) and not has_loop(loop.body) and len(ranges_of(loop)) == 1:
                try:
                    bind(nest, stage.name, loop.var.name, "vector", 0)
                except Refused:
                    continue
                loops.append(loop)
        # Lanes across rows of unlike lengths would wait for the longest, and gather.
        ragged = [loop for loop in loops if loop.fold and loop.fold.ragged and loop.fold.kind == "row"]
        loops = [loop for loop in loops if loop in ragged or traffic.gains_by_lanes(loop)]
        choices = [] if ragged else [(traffic.along(axis), [axis.name]) for axis in reversed(stage.axes)]
        if loops or not choices:
            choices.append((traffic.in_loops(loops), [loop.var.name for loop in loops]))
        return min(choices, key=lambda choice: choice[0])

    def give_lanes(self, name: str, *, is_alone: bool) -> Axis | None:
        """Returns the axis that has them."""
        scheduler = self.scheduler
        stage = scheduler.nest.stage(name)
        cost, targets = self.layout_of(stage)
        if any(axis.name in targets for axis in stage.axes):
            scheduler.attempt(peel, name)
            while is_alone and self.is_large(stage) and self.extents.of(stage.axes[-1]) <= _SHORT_ROW:
                with scheduler.together():
                    if not scheduler.attempt(collapse, name, True):
                        scheduler.apply(collapse, name, False)
                    joined = scheduler.nest.stage(name)
                    if (own := Traffic(self.extents, joined).along(joined.axes[-1])) >= cost:
                        raise Refused("nothing is gained")
                    stage, cost, targets = joined, own, [joined.axes[-1].name]
                    continue
                break
        for target in targets:
            scheduler.apply(bind, name, target, "vector", 0)
        along = next((axis for axis in stage.axes if axis.name in targets), None)
        for reason in Traffic(self.extents, scheduler.nest.stage(name)).slow_accesses(along, targets):
            scheduler.note(reason)
        return along

    # Phases

    def lay_out(self, phase: Loop) -> None:
        scheduler, tiles = self.scheduler, dict[Axis, int]()
        stages, lanes = list(stages_in(phase)), dict[str, Axis | None]()
        if phase.replays:
            return
        for stage in stages:
            if (sides := self.product_of(stage)) and self.block(stage.name, sides, tiles):
                continue
            lanes[stage.name] = self.give_lanes(stage.name, is_alone=phase.children == (stage,))
        if len(stages) == 1 and not tiles:
            along = lanes[stages[0].name]
            tiles = self.crossing_tiles(stages[0].name, along) if along else {}
        elif not tiles:
            tiles = self.shared_tiles(phase, [axis for axis in lanes.values() if axis])
        for axis, size in tiles.items():
            user = next(stage for stage in stages if axis in stage.axes or any(axis is own for own in phase.axes))
            if size != 1 and not axis.ordered:
                scheduler.apply(split, user.name, axis.name, size)

    def shared_tiles(self, phase: Loop, with_lanes: list[Axis]) -> dict[Axis, int]:
        """For several stages: none runs twice for a point, and lanes have room."""
        stages, extents = list(stages_in(phase)), self.extents
        tiles = {axis: WHOLE for axis in phase.axes if any(axis not in stage.axes for stage in stages)}
        shared = [axis for axis in phase.axes if axis not in tiles]
        is_stripped = any(axis.ordered for loop in loops_of(phase) for axis in loop.axes)
        for axis in (
            axis for loop in loops_of(phase) for axis in loop.axes if axis in with_lanes and axis not in tiles
        ):
            others = prod(extents.of(own) for own in shared if own is not axis)
            size = _STRIP_WIDTH if is_stripped or axis not in shared else 8 * LANES if tiles else 256
            while size > 16 * LANES and others * -(-extents.of(axis) // size) < self.tasks // 2:
                size //= 2
            tiles[axis] = size
        return tiles

    def crossing_tiles(self, name: str, along: Axis) -> dict[Axis, int]:
        """Where an access is contiguous along another axis than the lanes', as in a transpose."""
        scheduler, stage = self.scheduler, self.scheduler.nest.stage(name)
        body, kernel = stage.usual_body, self.scheduler.nest.kernel
        lanes = Strides(body, along.var)
        far = [
            each.place
            for each, _ in buffer_accesses(body)
            if lanes.of(each.place) in (Stride.ROW, Stride.CONSTANT, Stride.NEAR)
        ]
        for cross in reversed(stage.axes):
            if (
                cross is not along
                and self.extents.of(cross) > NEAR
                and Stride.UNIT in map(Strides(body, cross.var).of, far)
            ):
                known = {*kernel.scalars, *(axis.var for axis in stage.axes)}
                loads = crossing_loads(kernel, stage.body, along.var, cross.var, known)
                size = (
                    sum(size_of(load.var.type) for load in loads) if loads and scheduler.attempt(transpose, name) else 0
                )
                height = max(1, _CROSSING_BYTES // size // _CROSSING_HEIGHT if size else 1) * _CROSSING_HEIGHT
                return {cross: height, along: _CROSSING_LENGTH}
        return {}
