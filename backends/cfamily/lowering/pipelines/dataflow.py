"""A pipeline's turns, unrolled into a graph: which stage feeds which, and how far ahead and how wide each runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from krn.backends.cfamily.lowering.pipelines.fetches import Fetch, Fetches, Stream
from krn.backends.cfamily.lowering.pipelines.patches import (
    Box,
    is_thin,
    with_rare_patches,
    with_rare_rims,
    without_patches,
)
from krn.backends.cfamily.lowering.pipelines.visits import with_visits
from krn.compiler import build, ir
from krn.compiler.linear import linear
from krn.compiler.nest.listings import Listing
from krn.compiler.nest.pipelines import Pipeline, Stage, hull, widened
from krn.compiler.outline import Reach
from krn.compiler.passes.promote import frozen
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import map_blocks, variables_in, walk
from krn.dsl.layout import size_of
from krn.dsl.types import I64, U32


@dataclass(eq=False)
class Node:
    """A stage in one turn, or a stream."""

    work: Stage | Stream
    margin: Reach  # how far past the tile its values are needed
    turn: int = 0
    body: ir.Block = ()
    sources: Mapping[ir.Memory, Version] = field(default_factory=dict)  # for each field that it fetches
    lead: int = 0  # in a step, it computes the row that is this far ahead

    @cached_property
    def fetches(self) -> list[Fetch]:
        return [each for each in walk(self.body) if isinstance(each, Fetch)]

    def pads(self, fetch: Fetch) -> bool:
        """Whether the fetch is masked, but only outside its producer's box."""
        producer = self.sources[fetch.place.memory].node.work
        if not fetch.extents or not isinstance(producer, Stage):
            return False
        boxes = ((producer.box[axis], extent) for axis, extent in fetch.extents)
        return all(box and box[0] == build.ZERO and linear(box[1]) == linear(extent) for box, extent in boxes)


@dataclass(frozen=True)
class Version:
    """A field as one node gives it."""

    node: Node
    field: ir.Memory


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]  # producers first; only those that some sink needs
    is_interior: bool
    avoided: tuple[Box, ...]  # it serves only tiles that meet none of these
    near: Mapping[Listing, ir.Var]  # the layers of the tile with entries near them; the interior has none

    @cached_property
    def padded(self) -> set[Version]:
        """These are set to zero outside their boxes, which spares each of their fetches a select."""
        return {node.sources[each.place.memory] for node in self.nodes for each in node.fetches if node.pads(each)}

    @property
    def streams(self) -> list[tuple[Node, Stream]]:
        return [(node, node.work) for node in self.nodes if isinstance(node.work, Stream)]

    @property
    def warm_up(self) -> int:
        """The steps before the one for a tile's first row."""
        return max((node.lead - node.margin[0][0] for node in self.nodes), default=0)

    @property
    def window_bytes(self) -> int:
        """What a point keeps from one step to the next."""
        if len(self.nodes[0].margin) == 1:
            return self.stream_bytes  # there is only one step, in which each turn replaces the last
        ages: dict[Version, int] = {}
        for node in self.nodes:
            for fetch in node.fetches:
                version = node.sources[fetch.place.memory]
                ages[version] = max(ages.get(version, 0), version.node.lead - node.lead - fetch.reach[0][0])
        return sum(age * max(4, size_of(version.field.element)) for version, age in ages.items())

    @property
    def stream_bytes(self) -> int:
        return sum(max(4, size_of(stream.element)) for _, stream in self.streams)


def halo_of(graphs: Sequence[Graph]) -> Reach:
    margins = [node.margin for graph in graphs for node in graph.nodes]
    return hull(margins, len(margins[0]))


def graphs(kernel: ir.Kernel, pipeline: Pipeline, depth: int) -> tuple[Graph, Graph]:
    """For tiles in the interior, and for any."""
    dense, avoided, axes = dict[Stage, ir.Block](), list[Box](), len(kernel.axes)
    for stage in pipeline.all_stages:
        if stage.is_sink and is_thin(stage.box):
            avoided.append(stage.box)
        elif stage.body:
            dense[stage], patches = without_patches(kernel, stage.interior_body)
            avoided += patches
    fetches = Fetches(kernel, pipeline, dense.values())
    interior = {stage: fetches.marked(stage, body) for stage, body in dense.items()}
    general = {}
    near = {visit.listing: ir.Var("near", U32) for stage in pipeline.stages for visit in stage.visits}
    for stage in pipeline.all_stages:
        body = with_rare_patches(kernel, _with_pure_indices(stage.body))
        body = fetches.marked(stage, with_visits(kernel, stage, body, near))
        # With fewer axes, nearly every thread of a tile at the edge shares its warp with the rim.
        general[stage] = with_rare_rims(body) if axes == 3 else body
    first, second = (_placed(_unrolled(pipeline, own, depth, axes), pipeline, axes) for own in (interior, general))
    return Graph(first, True, tuple(avoided), near), Graph(second, False, (), near)


def _with_pure_indices(body: ir.Block) -> ir.Block:
    """A wrapped index comes as a variable and a branch. As one expression, points and steps can share it."""

    def visit(block: ir.Block) -> ir.Block:
        result: list[ir.Statement] = []
        for statement in block:
            match (*result[-1:], statement):
                case ir.Let(var, first), ir.If(condition, (ir.Assign(target, value),), ()) if (
                    target is var and var.type == I64 and var not in variables_in(condition, value)
                ):
                    result[-1] = ir.Let(var, build.select(condition, value, first))
                case _:
                    result.append(map_blocks(statement, visit))
        return tuple(result)

    return simplify_block(frozen(visit(body)))


def _unrolled(pipeline: Pipeline, bodies: Mapping[Stage, ir.Block], depth: int, axes: int) -> list[Node]:
    nodes, latest = list[Node](), dict[ir.Memory, Version]()

    def add(stages: tuple[Stage, ...], turn: int) -> None:
        for stage in filter(bodies.__contains__, stages):
            node = Node(stage, hull((), axes), turn, bodies[stage])
            read = [fetch.place.memory for fetch in node.fetches]
            for stream in read:
                if isinstance(stream, Stream) and stream not in latest:
                    nodes.append(Node(stream, hull((), axes)))
                    latest[stream] = Version(nodes[-1], stream)
            node.sources = {each: latest[each] for each in read}
            nodes.append(node)
            latest.update({written: Version(node, written) for written in stage.writes})

    add(pipeline.before, 0)
    for turn in range(depth):
        add(pipeline.stages, turn)
        latest.update({carry.field: latest[carry.next] for carry in pipeline.carries})
        add(pipeline.after, turn)  # for a launch whose last turn this is
    return nodes


def _placed(nodes: list[Node], pipeline: Pipeline, axes: int) -> tuple[Node, ...]:
    """Producers run as late as they can, and sinks as early, which keeps the windows short."""
    sinks = [node for node in nodes if isinstance(node.work, Stage) and node.work.is_sink]
    live = set(sinks)
    for node in reversed(nodes):
        if node in live:
            for fetch in node.fetches:
                producer = node.sources[fetch.place.memory].node
                producer.margin = hull((producer.margin, widened(node.margin, fetch.reach)), axes)
                live.add(producer)
            # What is loaded without a stream is first used a step later, so that the wait is hidden.
            node.lead = node.margin[0][1] + (node.work in pipeline.before and not node.sources)
    for sink in sinks:
        leads = (sink.sources[fetch.place.memory].node.lead - fetch.reach[0][1] for fetch in sink.fetches)
        sink.lead = min(leads, default=0)
    return tuple(node for node in nodes if node in live)
