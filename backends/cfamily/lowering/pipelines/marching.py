"""The loop that takes a block down its tile: one without borders or masks for the interior, and one for any tile."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod

from krn.backends.cfamily.entry import WARP, Entry, Rolled, Unrolled, WarpBarrier
from krn.backends.cfamily.grid import Grid, Machine, March
from krn.backends.cfamily.lowering.jamming import Item, Jam
from krn.backends.cfamily.lowering.pipelines.blocks import Block, EdgesFirst
from krn.backends.cfamily.lowering.pipelines.dataflow import Graph, Node, Version, graphs, halo_of
from krn.backends.cfamily.lowering.pipelines.fetches import Fetch, SafeLoad
from krn.backends.cfamily.lowering.pipelines.patches import is_thin
from krn.backends.cfamily.lowering.pipelines.streams import WideStores, load_row
from krn.backends.cfamily.lowering.pipelines.windows import Point, Slots, Windows
from krn.backends.cfamily.lowering.vectors import Vectors
from krn.compiler import build, ir
from krn.compiler.nest.effects import has_loop
from krn.compiler.nest.model import Loop, Nest, domain_axes
from krn.compiler.nest.pipelines import Bounds, Field, Pipeline, Stage
from krn.compiler.traverse import MemoryAccess, clone, rewrite, substitute, variables_in
from krn.compiler.writer import Draft
from krn.dsl.types import I32, I64, Scalar

_Fetched = Callable[[Fetch, Mapping[ir.Var, ir.Expr], Point], ir.Expr]  # at a position, which is this point's
_MAX_BRANCH = 400  # the cost up to which all points run both sides, which keeps their work interleaved


def march_entry(kernel: ir.Kernel, pipeline: Pipeline, march: March, machine: Machine) -> Entry:
    interior, general = graphs(kernel, pipeline, march.depth)
    halo, phase = halo_of((interior, general)), Loop(domain_axes(kernel), ())
    grid = Grid(prod(march.threads), march.tile(halo), [1] * (len(halo) - 1) + [march.lanes])
    assert min(grid.tile) > 0
    out = EdgesFirst(Nest(kernel, (phase,)), machine, grid, phase, machine.local_bytes)
    types = {version.field.element for node in general.nodes for version in node.sources.values()}
    block = Block(out, pipeline, march, halo, Slots(out, len(types)))
    block.look_for_entries(general)
    if machine.serial:  # only in tests; PoCL miscompiles barriers under a condition
        out.emit(*_Walk(block, general).loop())
    else:
        inside = out.named("interior", block.is_interior(interior))
        out.emit(ir.If(inside, _Walk(block, interior).loop(), _Walk(block, general).loop()))
    out.min_blocks = march.min_blocks
    return out.entry("kernel")


class _Walk:
    """Writes the loop for one graph."""

    def __init__(self, block: Block, graph: Graph) -> None:
        self.block, self.graph, self.out, march = block, graph, block.out, block.march
        self.batch = (march.batch if graph.is_interior else march.edge_batch) if block.marches else 1
        self.ahead = (march.ahead if graph.is_interior else 1) * block.marches
        self.multiples = {block.firsts[-1]: march.lanes} if march.lanes > 1 else {}
        extents = (build.const(self.ahead or self.batch), build.const(len(block.points)))
        self.opening = Draft()  # comes before the loop
        self.invariant = {*self.out.kernel.scalars, *block.firsts, *graph.near.values()}
        self.queues = {
            node: ir.Memory(stream.name, ir.Space.PRIVATE, stream.element, extents, build.dense_strides(extents))
            for node, stream in graph.streams
        }

    def loop(self) -> ir.Block:
        out, span, warm_up = self.out, self.block.spans[0], self.graph.warm_up
        with out.into() as whole:
            out.emit(*map(ir.Allocate, self.queues.values()))
            out.draft.items.append(self.opening)
            if not self.block.marches:
                self._load(build.ZERO, build.ZERO)
                self._step(build.ZERO, build.ZERO)
                return whole.block
            start = out.named("start", build.sub(span.origin, warm_up))
            if self.ahead:
                self._load_batch(start)
            number, slot = ir.Var("batch", I64), ir.Var("slot", I64)
            with out.into() as body:
                first = out.let("row", build.add(start, build.mul(number, self.batch)))
                if not self.ahead:
                    self._load_batch(first)
                with out.into() as step:
                    row = out.let("row", build.add(first, slot))
                    self.opening.items += self._step(row, build.op("mod", slot, self.ahead or self.batch))
                out.emit(Unrolled(slot, build.ZERO, build.const(self.batch), step.block))
            steps = build.const(span.size) if self.graph.is_interior else span.count
            out.emit(Rolled(number, build.ZERO, build.pieces(build.add(steps, warm_up), self.batch), body.block))
        return whole.block

    def _load_batch(self, first: ir.Expr) -> None:
        slot = ir.Var("slot", I64)
        with self.out.into() as body:
            self._load(build.add(first, slot), slot)
        self.out.emit(Unrolled(slot, build.ZERO, build.const(self.ahead or self.batch), body.block))

    def _load(self, row: ir.Expr, slot: ir.Expr) -> None:
        """Queues what the streams give in the step for this row."""
        points, width = self.block.points, self.block.march.points[-1]
        for node, stream in self.graph.streams:
            for start in range(0, len(points), width):
                numbers = range(start, start + width)
                positions = [self.block.position(build.add(row, node.lead), points[n]) for n in numbers]
                targets = [ir.Place(self.queues[node], (slot, build.const(n))) for n in numbers]
                vectors = Vectors(self.multiples, self.out.kernel.scalars, build.any_of)
                self.out.emit(*load_row(stream.source, positions, targets, vectors, not self.graph.is_interior))

    def _step(self, row: ir.Expr, slot: ir.Expr) -> ir.Block:
        """Gives the definitions of what it carries."""
        block, out = self.block, self.out
        windows = Windows(out, block.slots, block.march.threads, block.march.points)
        for node, stream in self.graph.streams:
            assert isinstance(stream.element, Scalar)
            for number, point in enumerate(block.points):
                value = out.load(stream.name, stream.element, ir.Place(self.queues[node], (slot, build.const(number))))
                windows.define(Version(node, stream), point, value)
        if self.ahead:
            self._load(build.add(row, self.ahead), slot)
        after = block.pipeline.after
        for node in self.graph.nodes:
            if isinstance(node.work, Stage) and node.work not in after:
                fetched = partial(self._fetched, node, windows)
                self._run(node, node.work, out.named("row", build.add(row, node.lead)), windows, fetched)
        for stage in after:
            self._store([node for node in self.graph.nodes if node.work is stage], stage, row, windows)
        return windows.advance()

    def _store(self, nodes: Sequence[Node], stage: Stage, row: ir.Expr, windows: Windows) -> None:
        """Stores what the launch's last turn has left. `nodes` has the stage as it would follow each turn."""
        if not nodes:
            return
        *earlier, last = nodes
        out, turns, marches = self.out, self.block.turns, self.block.marches

        def values(node: Node) -> Iterator[ir.Expr]:
            for field, point in product(last.sources, self.block.points):
                version = node.sources[field]
                yield windows.value(version, (version.node.lead - node.lead) * marches, point)

        results = [out.let("result", value, mutable=True) for value in values(last)]
        lead: ir.Expr = build.const(last.lead)
        choices: list[ir.Statement] = []
        for node in reversed(earlier):
            is_last = build.op("le", turns, node.turn + 1)
            lead = build.select(is_last, node.lead, lead)
            pairs = zip(results, values(node), strict=True)
            choices += (ir.Assign(result, build.select(is_last, value, result)) for result, value in pairs)
        if choices and out.machine.shuffles and out.threads % WARP == 0:
            choices.insert(0, WarpBarrier(lanes=WARP))  # or a compiler would drop the branch, and always select
        out.emit(ir.If(build.op("le", turns, last.turn), tuple(choices), rare=True))
        with out.into(self.opening):
            lead = out.named("lead", lead)
        chosen = dict(zip(product(last.sources, self.block.points), results, strict=True))

        def fetched(fetch: Fetch, _: object, point: Point) -> ir.Expr:
            return build.select(fetch.place.when, chosen[fetch.place.memory, point], 0)

        self._run(replace(last, turn=0), stage, out.named("row", build.add(row, lead)), windows, fetched)

    def _margin(self, node: Node, stage: Stage) -> list[Bounds]:
        """A launch of fewer turns needs less, and a rank then holds less."""
        pipeline, bounds = self.block.pipeline, list[Bounds]()
        to_come = self.block.turns if stage in pipeline.before else build.sub(self.block.turns, node.turn + 1)
        in_last_turn = pipeline.margins.get(stage, ((0, 0),) * len(node.margin))
        for (low, high), own, reach in zip(node.margin, in_last_turn, pipeline.outline.reach, strict=True):
            first, last = (build.add(build.mul(to_come, step), base) for base, step in zip(own, reach, strict=True))
            begin, end = build.op("max", first, low), build.op("min", last, high)
            bounds.append((build.ZERO, build.ZERO) if stage.is_sink else (begin, end))
        return bounds

    def _masks(self, node: Node, stage: Stage, row: ir.Expr) -> list[ir.Expr]:
        """For each point: whether the tile needs the stage there. What it fetches there is then right."""
        block, along_axes = self.block, list[list[ir.Expr]]()
        is_whole = self.graph.is_interior  # then the tile is, and lies in the box
        for number, (span, box, margin) in enumerate(
            zip(block.spans, stage.box, self._margin(node, stage), strict=True)
        ):
            across, (low, high) = number - block.marches, node.margin[number]
            begin = build.add(build.ZERO if is_whole else span.skipped, margin[0])
            end = build.add(build.const(span.size) if is_whole else span.count, margin[1])
            if box and not is_whole:
                begin = build.op("max", begin, build.sub(box[0], span.origin))
                end = build.op("min", end, build.sub(box[1], span.origin))
            # The bounds lie within the block, which lets these tests take 32 bits.
            begin = self.out.within("begin", build.op("min", begin, span.size + high), (low, span.size + high))
            end = self.out.within("end", build.op("max", end, low), (low, span.size + high))
            first = build.sub(row, span.origin) if across < 0 else block.offsets[across]
            # A whole tile ends where a vector does.
            lanes = block.march.lanes if is_whole and span is block.spans[-1] and low == high == 0 else 1
            tests = {}
            for offset in range(0, 1 if across < 0 else block.march.points[across], lanes):
                at = build.add(first, offset)
                tests[offset] = self.out.named(
                    "due", build.op("and", build.op("ge", at, begin), build.op("lt", at, end))
                )
            along_axes.append([test for test in tests.values() for _ in range(lanes)])
        return list(map(build.all_of, product(*along_axes)))

    def _run(self, node: Node, stage: Stage, row: ir.Expr, windows: Windows, fetched: _Fetched) -> None:
        """Expressions are total, so a point that is not needed computes all the same, unless that could take long."""
        block, everyone = self.block, [ir.TRUE] * len(self.block.points)
        is_masked = stage.is_sink or has_loop(node.body)
        masks = self._masks(node, stage, row) if is_masked or not self.graph.is_interior else everyone
        if node.turn:
            masks = [build.op("and", build.op("gt", block.turns, node.turn), mask) for mask in masks]
        copies, results = [], dict[tuple[ir.Memory, Point], ir.Var]()
        for point, mask in zip(block.points, masks, strict=True):
            position = block.position(row, point)

            def placed(
                statement: ir.Statement,
                point: Point = point,
                mask: ir.Expr = mask,
                position: Mapping[ir.Var, ir.Expr] = position,
            ) -> ir.Block:
                match statement:
                    case Fetch():
                        return (ir.Let(statement.var, fetched(statement, position, point)),)
                    case ir.Store(ir.Place(Field() as written), value):
                        results[written, point] = ir.Var(written.name, value.type)
                        return (ir.Let(results[written, point], value),)
                if isinstance(statement, MemoryAccess) and not isinstance(statement, SafeLoad) and not is_masked:
                    place = replace(statement.place, when=build.op("and", mask, statement.place.when))
                    return (replace(statement, place=place),)
                return (statement,)

            copies.append(rewrite(clone(node.body, position | {block.pipeline.turn: build.const(node.turn)}), placed))
        kernel = self.out.kernel
        jam = Jam([Item({}, mask) for mask in (masks if is_masked else everyone)], kernel.aliased)
        jam.vectors, jam.max_branch = WideStores(self.multiples, kernel.scalars, jam.masks.any_of), _MAX_BRANCH
        if stage.is_sink and is_thin(stage.box):
            self.out.emit(ir.If(jam.masks.any_of(masks), jam.merged(copies), rare=True))
        else:
            self._jam(jam, copies)
        for (written, point), var in results.items():
            value = jam.same.get(var, var)
            if Version(node, written) in self.graph.padded:
                pairs = zip(block.position(row, point).values(), stage.box, strict=True)
                tests = (build.op("inside", at, box[1]) for at, box in pairs if box and box[0] == build.ZERO)
                value = self.out.let(written.name, build.select(build.all_of(tests), value, 0))
            windows.define(Version(node, written), point, value)

    def _jam(self, jam: Jam, copies: Sequence[ir.Block]) -> None:
        """A thread tests once whether any of its points takes a rare branch."""
        begin = 0
        for at, branches in enumerate(zip(*copies, strict=True)):
            rare = [each for each in branches if isinstance(each, ir.If) and each.rare]
            if rare and len(rare) == len(branches):
                self._emit(jam.merged([own[begin:at] for own in copies]))
                usual = (build.negate(substitute(each.condition, jam.same)) for each in rare)
                tests = dict.fromkeys(test for each in usual for test in build.conjuncts(each))
                fixed = [test for test in tests if variables_in(test) <= self.invariant]
                with self.out.into(self.opening):
                    always = self.out.named("usual", build.all_of(fixed))
                is_rare = build.negate(build.all_of([always, *(test for test in tests if test not in fixed)]))
                self.out.emit(ir.If(is_rare, jam.merged([(replace(each, rare=False),) for each in rare]), rare=True))
                begin = at + 1
        self._emit(jam.merged([own[begin:] for own in copies]))

    def _emit(self, block: ir.Block) -> None:
        """Indices that are the same in all steps are computed once. A compiler leaves a remainder in the loop."""
        for statement in block:
            is_index = isinstance(statement, ir.Let) and statement.var.type == I64 and not statement.var.mutable
            if isinstance(statement, ir.Let) and is_index and variables_in(statement.value) <= self.invariant:
                self.invariant.add(statement.var)
                self.opening.items.append(statement)
            else:
                self.out.emit(statement)

    def _fetched(
        self, node: Node, windows: Windows, fetch: Fetch, position: Mapping[ir.Var, ir.Expr], point: Point
    ) -> ir.Expr:
        """Where a border may move an index, it selects among the values that it can mean."""
        version, marches = node.sources[fetch.place.memory], self.block.marches
        coordinates = list(position.values())

        def among(offsets: tuple[int, ...]) -> ir.Expr:
            axis = len(offsets)
            if axis == len(coordinates):
                age = version.node.lead - node.lead - offsets[0] if marches else 0
                return windows.value(version, age, tuple(map(sum, zip(point, offsets[marches:], strict=True))))
            low, high = fetch.reach[axis]
            value = among((*offsets, low))
            for offset in range(low + 1, high + 1):
                is_there = build.op(
                    "eq", build.cast(build.sub(fetch.place.indices[axis], coordinates[axis]), I32), offset
                )
                value = build.select(is_there, among((*offsets, offset)), value)
            return value

        return build.select(ir.TRUE if node.pads(fetch) else fetch.place.when, among(()), 0)
