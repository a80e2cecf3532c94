"""A pipeline's tasks: overlapped tiles, in each of which a wavefront slides along the first axis.

for front in the tile's rows, with their margins
    before: one row                     the turns stay rolled, so the code is as long as that of one
    for turn in 0..turns
        each stage: one row
    after: one row
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from krn.backends.cpu.lowering.cost import block_cost
from krn.backends.cpu.lowering.guards import RowLimit
from krn.backends.cpu.lowering.next_rows import NextRows
from krn.backends.cpu.lowering.pipeline_bodies import with_one_output_each, without_rare_rows
from krn.backends.cpu.lowering.plan import FIRST, LAST, Launch, Opaque, Plan, index, let
from krn.backends.cpu.lowering.rings import Wavefront
from krn.backends.cpu.lowering.stages import Stages
from krn.backends.cpu.lowering.visits import along_row
from krn.backends.cpu.target import CACHE_LINE, Target
from krn.compiler import build, ir
from krn.compiler.intervals import launch_limits
from krn.compiler.nest import model
from krn.compiler.nest.model import Bounds, Nest
from krn.compiler.nest.order import unravel
from krn.compiler.nest.pipelines import Field, Stage, Visit
from krn.compiler.nest.strides import buffer_accesses
from krn.compiler.signature import SMALL
from krn.compiler.traverse import MemoryAccess, rewrite, variables_in
from krn.dsl.layout import size_of
from krn.dsl.types import F64

_LANES = 8  # for a guess at the cost
_MAX_ROUNDS, _AMPLE = 4, 16  # a thread gets more than one task if each still has this many times the least rows


def lower_pipeline(nest: Nest, depth: int, target: Target) -> Launch:
    """The nest's one loop gives the tiles. Along a first axis that is bound to threads, it gives their least size."""
    kernel, (loop,) = with_one_output_each(nest.kernel), nest.phases
    tiles = _Tiles(kernel, [loop.tile(axis) for axis in loop.axes], depth, target)
    limits = launch_limits(kernel)
    for axis, (low, high), wraps in zip(kernel.axes, tiles.front.halo, tiles.pipeline.periodic, strict=True):
        first, last = limits[axis.var]
        limits[axis.var] = max(first, -SMALL) + low * wraps, min(last, SMALL) + high * wraps
    threads = sum(binding.count for stage in nest.stages for binding in stage.bound("thread"))
    return Launch(kernel, (tiles.plan(threads),), limits)


def _rows_of_task(rows: ir.Expr, least: int, threads: int) -> ir.Expr:
    """Each of the threads gets a few tasks, and as many as any other. Without threads, tasks have the least rows."""
    if not threads:
        return build.const(least)
    max_rounds = build.const(_MAX_ROUNDS if threads > 1 else 1)
    rounds = build.clamp(build.quotient(rows, threads * least * _AMPLE), 1, max_rounds)
    return build.op("max", build.pieces(rows, build.mul(rounds, threads)), least)


class _Tiles:
    def __init__(self, kernel: ir.Kernel, sizes: Sequence[int], depth: int, target: Target) -> None:
        self.kernel, self.sizes = kernel, sizes
        self.front = Wavefront(kernel, depth)
        self.pipeline = self.front.pipeline
        self.axes = model.domain_axes(kernel)
        self.along, self.slides = self.axes[-1], len(self.axes) > 1
        self.outer = {axis.var for axis in self.axes[:-1]}
        self.stages = Stages(kernel, {}, target)
        self.at = index("front")
        stored = (
            size_of(access.place.memory.element)
            for stage in self.pipeline.all_stages
            for access, _ in buffer_accesses(stage.body)
            if isinstance(access, ir.Store)
        )
        # A sink moves its segment on to a cache line, so the fields must reach that much further. In place it must
        # not, since it would store what the next tile has yet to load.
        self.per_line = max(1, CACHE_LINE // min(stored, default=CACHE_LINE))
        self.needed = [index("needed") for _ in self.axes]  # where they end
        self.origins = [index("origin") for _ in self.axes]  # of the rings
        self.lows, self.width = [low for low, _ in self.front.halo], index("width")
        self.lows[-1] = self.lows[-1] // self.per_line * self.per_line
        room = [size - low + high for size, low, (_, high) in zip(sizes, self.lows, self.front.halo, strict=True)]
        room[-1] += self.per_line - 1
        self.rings = self.front.rings(room[self.slides :], self.width)
        self.ahead = NextRows(kernel, self.front, self.at, self.along, self.needed[-1])

    def plan(self, threads: int) -> Plan:
        """The strips along the first axis are laid end to end, and each task takes an equal stretch of their rows."""
        task, strip, sweep = index("task"), index("strip"), self._sweep()
        cut = list(zip(self.axes, self.sizes, strict=True))[self.slides :]
        lengths = [self._even_length(axis, size) for axis, size in cut]
        counts = [build.pieces(axis.length, length) for (axis, _), length in zip(cut, lengths, strict=True)]
        block, bounds = list[ir.Statement](), list[Bounds]()
        for number, length in zip(unravel(block, strip, counts), lengths, strict=True):
            bounds.append((build.mul(number, length), build.mul(build.add(number, 1), length)))
        tasks, opening = build.product(counts), list[ir.Statement]()
        strips: Bounds = task, build.add(task, 1)
        if self.slides:
            height = self.axes[0].length
            rows = build.mul(tasks, height)
            share = _rows_of_task(rows, self.sizes[0], threads)
            first = let(opening, "first", build.mul(task, share))
            last = let(opening, "last", build.op("min", build.add(first, share), rows))
            tasks, strips = build.pieces(rows, share), (build.quotient(first, height), build.pieces(last, height))
            passed = build.mul(strip, height)
            bounds.insert(0, (build.op("max", build.sub(first, passed), 0), build.sub(last, passed)))
        for axis, needed, offsets in zip(self.axes, self.needed, bounds, strict=True):
            overhang = self.per_line - 1 if axis is self.along and not self.pipeline.is_in_place else 0
            block += map(Opaque, axis.tile, (build.add(axis.begin, build.op("min", by, axis.length)) for by in offsets))
            block.append(Opaque(needed, build.op("min", build.add(axis.tile[1], overhang), axis.end)))
        block += (*self._extent_of_rings(), *self.ahead.setup, *sweep)
        run = ir.For(task, FIRST, LAST, (*opening, ir.For(strip, *strips, tuple(block))))
        return self.stages.finished(Plan(tasks, self._cost(), (run,)))

    def _cost(self) -> ir.Expr:
        per_turn: ir.Expr = build.const(0, F64)
        for stage in self.pipeline.stages:
            per_turn = build.add(per_turn, block_cost(self.kernel, stage.interior_body or stage.body))
        points = build.cast(build.product((self.pipeline.turns, *(axis.length for axis in self.axes))), F64)
        return build.mul(build.mul(points, per_turn), 1 / _LANES)

    def _extent_of_rings(self) -> ir.Block:
        firsts = [build.add(axis.tile[0], low) for axis, low in zip(self.axes, self.lows, strict=True)]
        end = build.add(self.needed[-1], self.front.halo[-1][1])
        if not self.pipeline.periodic[-1]:
            firsts[-1], end = (
                build.op("max", firsts[-1], self.along.domain[0]),
                build.op("min", end, self.along.domain[1]),
            )
        return *map(Opaque, self.origins, firsts), Opaque(self.width, build.sub(end, self.origins[-1]))

    def _even_length(self, axis: model.Axis, size: int) -> ir.Expr:
        share = build.pieces(axis.length, build.op("max", build.pieces(axis.length, size), 1))
        unit = self.per_line if axis is self.along else 1
        return build.clamp(build.mul(build.pieces(share, unit), unit), 1, build.const(size))

    def _sweep(self) -> ir.Block:
        pipeline, front = self.pipeline, self.front
        turn, turns = pipeline.turn, pipeline.turns
        to_come = build.sub(build.sub(turns, 1), turn)
        last = build.mul(turns, front.skew)
        before = [each for stage in pipeline.before for each in self._stage(stage, build.ZERO, turns, build.ZERO)]
        after = [each for stage in pipeline.after for each in self._stage(stage, turns, build.ZERO, last)]
        inner: list[ir.Statement] = []
        for stage in pipeline.stages:
            inner += self._stage(stage, turn, to_come, build.add(build.mul(turn, front.skew), front.lags[stage]))
        rows = (*before, ir.For(turn, build.ZERO, turns, tuple(inner)), *after)
        if not self.slides:
            return rows
        # A front too many only finds that no stage has a row for it.
        begin, end = self.axes[0].tile
        delay = build.add(last, max(front.lags.values()))
        return (
            ir.For(
                self.at, build.add(begin, front.halo[0][0]), build.add(end, build.add(delay, front.halo[0][1])), rows
            ),
        )

    def _ranges(self, stage: Stage, to_come: ir.Expr) -> Iterator[Bounds]:
        """Where a stage runs in this tile, with some turns to come."""
        margin = self.pipeline.margins.get(stage)
        for number, (axis, box) in enumerate(zip(self.axes, stage.box, strict=True)):
            begin, end = axis.tile[0], axis.tile[1] if stage.is_sink else self.needed[number]
            bounds: list[ir.Expr] = [begin, end]
            for side in () if stage.is_sink else (0, 1):
                further = build.mul(to_come, self.front.turn_reach[number][side])
                bounds[side] = build.add(bounds[side], build.add(further, margin[number][side] if margin else 0))
            yield (
                (build.op("max", bounds[0], box[0]), build.op("min", bounds[1], box[1]))
                if box
                else (bounds[0], bounds[1])
            )

    def _stage(self, stage: Stage, turn: ir.Expr, to_come: ir.Expr, delay: ir.Expr) -> ir.Block:
        """Its row at this front."""
        *outer, (begin, end) = self._ranges(stage, to_come)
        block = self._row(stage, turn, begin, end) if stage.body else ()
        for visit in stage.visits:
            block += along_row(self.kernel, visit, self._entry(visit, turn), begin, end, self.pipeline.periodic)
        if len(outer) > 1:
            block = (ir.For(self.axes[1].var, *outer[1], block),)
        if not outer:
            return block
        number, (first, last) = index("row"), outer[0]
        is_due = build.op("and", build.op("le", first, number), build.op("lt", number, last))
        return ir.Let(number, build.sub(self.at, delay)), ir.If(is_due, (ir.Let(self.axes[0].var, number), *block))

    def _entry(self, visit: Visit, turn: ir.Expr) -> ir.Block:
        starts: dict[ir.Expr, ir.Var] = {}
        lowered = self.stages.lowered(model.Stage("visit", (), self._in_rings(visit.body, turn, starts)))
        return *(ir.Let(var, start) for start, var in starts.items()), *self.stages.in_tile(lowered, is_alone=False)

    def _row(self, stage: Stage, turn: ir.Expr, begin: ir.Expr, end: ir.Expr) -> ir.Block:
        starts: dict[ir.Expr, ir.Var] = {}
        body = self._in_rings(stage.body, turn, starts)
        interior = None
        if stage.interior:
            usual, is_rare = without_rare_rows(stage.interior_body, self.outer, {*self.kernel.scalars})
            *across, (low, high) = stage.interior
            bounds = *across, (low, build.select(is_rare, low, high))
            interior = model.Interior(bounds, self._in_rings(usual, turn, starts))
        lanes = (model.Binding(self.along.name, "vector", 0),)
        lowered = self.stages.lowered(model.Stage(stage.name, self.axes, body, interior, lanes))
        segments = self.stages.segments(lowered, may_overhang=stage.is_sink and not self.pipeline.is_in_place)
        if self.slides:
            segments.prefetches = self.ahead.in_loop(stage, segments.totals.lane, segments.overlapping_width)
        if segments.output and stage in self.pipeline.after:
            self.ahead.add_output(segments.output)
        if stage.is_sink:
            box = stage.box[-1]
            assert box
            segments.limits += [RowLimit(box[0], is_end=False), RowLimit(box[1], is_end=True)]
            row = segments.between(*(build.sub(bound, self.along.begin) for bound in self.along.tile))
        else:
            row = segments.overlapping(begin, end, self.origins[-1])
        return (
            *(self.ahead.for_turn(stage) if self.slides else ()),
            *(Opaque(var, start) for start, var in starts.items()),
            *row,
        )

    def _in_rings(self, body: ir.Block, turn: ir.Expr, starts: dict[ir.Expr, ir.Var]) -> ir.Block:
        """Adds to `starts` the offsets that hold for a whole segment."""
        known = {*self.kernel.scalars, *self.outer}

        def moved(access: ir.Statement) -> ir.Block:
            if not (isinstance(access, MemoryAccess) and isinstance(access.place.memory, Field)):
                return (access,)
            source, age = self.front.sources[access.place.memory]
            ring, (*outer, column) = self.rings[source], access.place.indices
            lines = map(build.sub, outer[1:], self.origins[1:])
            start = build.sub(ring.start(build.sub(turn, age), *outer[:1], *lines), self.origins[-1])
            if variables_in(*outer) <= known:
                start = starts.setdefault(start, index("start"))
            return (replace(access, place=replace(access.place, memory=ring.memory, indices=(start, column))),)

        return rewrite(body, moved)
