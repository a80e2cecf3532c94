"""Which tile a block takes, where its threads' points lie, and whether it is in the interior."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import product

from krn.backends.cfamily.grid import March
from krn.backends.cfamily.lowering.pipelines.dataflow import Graph
from krn.backends.cfamily.lowering.pipelines.streams import in_buffer
from krn.backends.cfamily.lowering.pipelines.visits import layers_with_entries
from krn.backends.cfamily.lowering.pipelines.windows import Point, Slots
from krn.backends.cfamily.lowering.tiles import PhaseWriter
from krn.compiler import build, ir
from krn.compiler.nest.listings import Table
from krn.compiler.nest.pipelines import Bounds, Pipeline, Stage
from krn.compiler.outline import Reach
from krn.compiler.traverse import map_place, substitute
from krn.dsl.types import I64, U32

_LAST_TILES = 2  # of an axis, which its end may concern


class EdgesFirst(PhaseWriter):
    """Tiles at the edges take longer, so they start before the others. In three dimensions most are at one."""

    def _numbers(self) -> list[ir.Expr]:
        counts = [self._fields[f"tiles{axis}"] for axis in range(len(self._axes))]
        if len(counts) != 2:
            first, *others = super()._numbers()
            return [_rotated(build.cast(first, U32), counts[0]), *others]
        strips = build.op("min", counts[1], _LAST_TILES + 1)
        rim = self.let("rim", build.mul(strips, counts[0]))
        is_rim = self.let("is_rim", build.op("lt", self.tile, rim))
        number = self.let("tile", build.select(is_rim, self.tile, build.sub(self.tile, rim)))
        width = self.let("strips", build.select(is_rim, strips, build.sub(counts[1], strips)))
        column = build.add(build.op("mod", number, width), build.select(is_rim, 0, strips))
        return [_rotated(build.op("div", number, width), counts[0]), _rotated(column, counts[1])]


def _rotated(number: ir.Expr, count: ir.Expr) -> ir.Expr:
    """The last tiles come first."""
    return build.cast(build.op("mod", build.add(number, build.mul(build.sub(count, 1), _LAST_TILES)), count), I64)


class Block:
    """Where a block's tile and its threads' points lie."""

    def __init__(self, out: PhaseWriter, pipeline: Pipeline, march: March, halo: Reach, slots: Slots) -> None:
        self.out, self.pipeline, self.march, self.slots = out, pipeline, march, slots
        self.axes, self.spans = list(out.spans), list(out.spans.values())
        self.turns = out.within("turns", build.op("min", pipeline.turns, march.depth), (1, march.depth))
        self.marches = len(self.axes) > 1
        across = self.axes[self.marches :]
        self.skirts, self._halo = march.skirts(halo), halo
        places = out.positions(out.thread, dict(zip(across, march.threads, strict=True)), out.threads)[0]
        self.offsets = [
            out.let("offset", build.sub(build.mul(places[axis], count), before))
            for axis, count, (before, _) in zip(across, march.points, self.skirts, strict=True)
        ]
        self.firsts = [
            out.let(axis.name, build.add(out.spans[axis].origin, offset))
            for axis, offset in zip(across, self.offsets, strict=True)
        ]
        self.points: list[Point] = list(product(*map(range, march.points)))

    def position(self, row: ir.Expr, point: Point) -> dict[ir.Var, ir.Expr]:
        coordinates = [row] * self.marches + list(map(build.add, self.firsts, point))
        return {axis.var: at for axis, at in zip(self.axes, coordinates, strict=True)}

    def look_for_entries(self, graph: Graph) -> None:
        """Defines its `near`."""
        out, halo = self.out, self._halo
        firsts = [build.add(span.origin, low) for span, (low, _) in zip(self.spans, halo, strict=True)]
        sizes = [size + high - low for size, (low, high) in zip(out.grid.tile, halo, strict=True)]
        for listing, var in graph.near.items():
            out.emit(
                ir.Let(
                    var, layers_with_entries(out, Table.of(out.kernel, listing), firsts, sizes, self.pipeline.periodic)
                )
            )

    def is_interior(self, graph: Graph) -> ir.Expr:
        """Whether all that the block would touch, needed or not, is in the part and clear of borders and probes."""
        ahead = max((node.lead for node in graph.nodes), default=0) + 2 * self.march.batch
        skirts = [(graph.warm_up, ahead)] * self.marches + self.skirts
        first, last = {}, {}
        for axis, span, size, (before, after) in zip(self.axes, self.spans, self.out.grid.tile, skirts, strict=True):
            first[axis.var] = self.out.named("first", build.sub(span.origin, before))
            last[axis.var] = self.out.named("last", build.add(span.origin, size + after - 1))
        ends = list(zip(first.values(), last.values(), strict=True))

        def holds(box: Sequence[Bounds | None]) -> list[ir.Expr]:
            pairs = ((own, bounds) for own, bounds in zip(ends, box, strict=True) if bounds)
            return [
                test for (a, b), (begin, end) in pairs for test in (build.op("ge", a, begin), build.op("lt", b, end))
            ]

        def misses(box: Sequence[Bounds | None]) -> ir.Expr:
            pairs = ((own, bounds) for own, bounds in zip(ends, box, strict=True) if bounds)
            return build.any_of(
                test for (a, b), (begin, end) in pairs for test in (build.op("lt", b, begin), build.op("ge", a, end))
            )

        tests = holds([(axis.begin, axis.end) for axis in self.axes])
        for work in dict.fromkeys(node.work for node in graph.nodes):
            if isinstance(work, Stage):
                tests += holds(work.box) + holds(work.interior)
            else:
                for corner in (first, last):
                    tests += in_buffer(map_place(work.source, partial(substitute, values=corner)))
        tests += (*map(misses, graph.avoided), *(build.op("eq", layers, 0) for layers in graph.near.values()))
        return build.all_of(dict.fromkeys(tests))
