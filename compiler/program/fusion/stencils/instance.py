"""A kernel with a pipeline, for the runtime. It cannot fault, and its footprints are those of its stages' margins."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import product

from krn.compiler import build, ir, pipeline
from krn.compiler.arguments import Arguments
from krn.compiler.boxes import Boxes
from krn.compiler.formula import Formula, Ranges, Values
from krn.compiler.instance import Instance
from krn.compiler.interval_arithmetic import Interval
from krn.compiler.intervals import interval
from krn.compiler.linear import Definitions, expression
from krn.compiler.nest.pipelines import Stage, hull, widened
from krn.compiler.outline import Reach
from krn.compiler.signature import Box, Conditions, Footprint, Indirection, Selection, Signature, Site, Variant
from krn.compiler.traverse import accesses_in, assigned_in, variables_in, walk
from krn.dsl.limits import deep_recursion
from krn.dsl.types import I64, Border, Scalar

Known = dict[ir.Var, Interval]


class PipelineInstance(Instance):
    def __init__(self, kernel: ir.Kernel, signature: Signature) -> None:
        assert kernel.pipeline
        self.prepared, self.pipeline = kernel, kernel.pipeline
        shapes = [extent for memory in kernel.buffers for extent in memory.extents]
        sizing = variables_in(*shapes, *(axis.end for axis in kernel.axes))
        used = sizing | variables_in(self.pipeline.turns)
        for stage in self.pipeline.all_stages:
            used |= variables_in(*(end for bounds in stage.box for end in bounds or ()))
            used |= _indexing(stage.code)
        shaping = frozenset(var.name for var in kernel.scalars if var in used and var.type == I64)
        self.signature = replace(signature, sites=(), shaping=shaping, sizing=frozenset(var.name for var in sizing))

    def build(self, variant: Variant) -> tuple[ir.Kernel, Arguments]:
        with deep_recursion():
            return pipeline.specialize_pipeline(self.prepared, self.signature, variant)

    def conditions(self) -> Conditions:
        return Conditions()

    def apart(self, values: Values | None) -> frozenset[int]:
        return frozenset()

    def unproved(self, values: Values | None) -> frozenset[int]:
        return frozenset()

    def own_elements(self, values: Values | None, first: str, second: str) -> bool:
        return False

    def own_elements_condition(self, first: str, second: str) -> Formula:
        return 0

    def explain(self, values: Values | None) -> list[tuple[Site, bool, str]]:
        return []

    def access_sites(self) -> dict[str, frozenset[int]]:
        return {}

    def indirections(self) -> dict[str, Indirection]:
        return {}

    def footprints(self, values: Values, part: Box, selection: Selection | None = None) -> dict[str, Footprint]:
        return self.footprints_over(values, {}, part)

    def footprints_over(
        self, values: Values, ranges: Ranges, part: Box, selection: Selection | None = None
    ) -> dict[str, Footprint]:
        kernel, made = self.prepared, self.pipeline
        given = {name: (value, value) for name, value in values.items()} | dict(ranges)
        known = {var: given[var.name] for var in kernel.scalars if var.name in given}
        turns, here = max(1, interval(made.turns, known)[1]), hull((), len(part))
        known[made.turn] = 0, turns - 1
        margins = dict.fromkeys(made.before, widened(here, made.outline.reach, turns))
        for stage in (stage for stage in made.stages if stage.writes):
            margins[stage] = widened(made.margins[stage], made.outline.reach, turns - 1)
        found: dict[str, tuple[list[Box], ...]] = {memory.name: ([], [], []) for memory in kernel.buffers}
        for stage in made.all_stages:
            if (inside := self._positions(stage, known, part, margins.get(stage, here))) is not None:
                for name, kind, box in self._touches(stage, inside):
                    found[name][kind].append(box)
        unique = {name: [tuple(dict.fromkeys(boxes)) for boxes in own] for name, own in found.items()}
        return {name: Footprint(reads, writes, covered) for name, (reads, writes, covered) in unique.items()}

    def reads_around(self, values: Values, varying: Collection[str]) -> Callable[[Values, Box], dict[str, Boxes]]:
        return lambda own, part: {name: each.reads for name, each in self.footprints(own, part).items()}

    def _positions(self, stage: Stage, known: Known, part: Box, margin: Reach) -> Known | None:
        known = dict(known)
        for axis, (begin, end), (low, high), bounds in zip(self.prepared.axes, part, margin, stage.box, strict=True):
            first, last = begin + low, end + high - 1
            if bounds:
                first, last = max(first, interval(bounds[0], known)[0]), min(last, interval(bounds[1], known)[1] - 1)
            if begin >= end or first > last:
                return None
            known[axis.var] = first, last
        return known

    def _touches(self, stage: Stage, known: Known) -> Iterator[tuple[str, int, Box]]:
        """Each with its place in a `Footprint`: it is read, written, or covered."""
        assigned, definitions = assigned_in(stage.code), Definitions(stage.code, self.prepared.scalars)
        for statement in walk(stage.code):
            if isinstance(statement, ir.Let) and statement.var not in assigned and statement.var.type.is_integer:
                known[statement.var] = interval(statement.value, known)
            elif isinstance(statement, ir.For):
                known[statement.var] = interval(statement.begin, known)[0], interval(statement.end, known)[1] - 1
            elif isinstance(statement, ir.Load | ir.Store) and statement.place.memory.space == ir.Space.BUFFER:
                memory = statement.place.memory
                indices = [expression(definitions.form(index)) for index in statement.place.indices]
                axes = zip(indices, memory.extents, memory.borders or [None] * len(indices), strict=True)
                spans = [_bordered(interval(index, known), interval(end, known)[1], rule) for index, end, rule in axes]
                kinds = [int(isinstance(statement, ir.Store))] + [2] * self._covers(stage, statement, indices, known)
                yield from ((memory.name, kind, box) for kind in kinds for box in product(*spans))

    def _covers(self, stage: Stage, store: ir.Load | ir.Store, indices: list[ir.Expr], known: Known) -> bool:
        """Whether it stores to all elements in the box around its indices."""
        is_sure = any(store is own for own in stage.body) and store.place.when == ir.TRUE
        if not isinstance(store, ir.Store) or not is_sure or not isinstance(store.place.memory.element, Scalar):
            return False
        axes = [axis.var for axis in self.prepared.axes]
        ends = variables_in(*(end for bounds in stage.box for end in bounds or ()))
        moving = [index for index in indices if build.integer_value(index) is None]
        return moving == axes and all(var in known and known[var][0] == known[var][1] for var in ends)


def _indexing(body: ir.Block) -> set[ir.Var]:
    """The variables that the indices of buffers are computed from."""
    places = (access.place for access in accesses_in(body) if access.place.memory.space == ir.Space.BUFFER)
    found = variables_in(*(index for place in places for index in place.indices))
    for statement in reversed(list(walk(body))):
        if isinstance(statement, ir.Let) and statement.var in found:
            found |= variables_in(statement.value)
    return found


def _bordered(indices: Interval, extent: int, rule: Border | None) -> list[tuple[int, int]]:
    """The begins and ends of the elements that some indices reach."""
    low, high = indices
    if extent <= 0:
        return []
    if rule == "wrap" and high - low < extent:
        low, high = low % extent, low % extent + high - low
        return [(low, min(high + 1, extent))] + [(0, high + 1 - extent)] * (high >= extent)
    if rule == "wrap":
        return [(0, extent)]
    if rule == "mirror":
        low, high = min(low, 2 * (extent - 1) - high), max(high, -low)
    elif rule == "clamp":
        low, high = min(low, extent - 1), max(high, 0)
    begin, end = max(low, 0), min(high + 1, extent)
    return [(begin, end)] * (begin < end)
