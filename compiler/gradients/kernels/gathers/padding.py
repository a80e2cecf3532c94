"""Transposes a border at any distance: terms are gathered in a padded temporary, whose margins are then folded back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.gathers.graph import Graph, Rules, Source, free
from krn.compiler.gradients.kernels.parts import Part
from krn.dsl.types import Border, Scalar


@dataclass(frozen=True)
class Padded:
    memory: ir.Memory  # the temporary
    type: Scalar
    extents: Sequence[ir.Expr]  # of the array
    margins: Mapping[int, tuple[Border, ir.Expr, ir.Expr]]  # for some axes: the rule, and the indices' begin and end
    part: Part  # of the array, to which the loads keep. The temporary has one row for an index there.

    def shifted(self, graph: Graph, indices: Sequence[ir.Expr]) -> list[ir.Expr]:
        """From the array's to the temporary's."""
        moved = (
            graph.op("sub", own, self.margins[at][1]) if at in self.margins else own for at, own in enumerate(indices)
        )
        return [own if index is None else build.ZERO for own, index in zip(moved, self.part, strict=True)]

    def gathered(self, graph: Graph, indices: Sequence[ir.Expr], axis: int = 0) -> ir.Expr:
        """The sum over all indices that the borders take to these."""
        if axis == len(indices):
            zero: Rules = ("zero",)
            return graph.load(Source(self.memory, zero * len(indices), ()), self.shifted(graph, indices), self.type)
        own = self.gathered(graph, indices, axis + 1)
        if axis not in self.margins:
            return own
        (rule, low, high), element, last = self.margins[axis], indices[axis], graph.op("sub", self.extents[axis], 1)
        var = graph.variable("margin", (None, None), free(*indices))

        def total(begin: ir.Expr, end: ir.Expr, index: ir.Expr) -> ir.Expr:
            term = self.gathered(graph, (*indices[:axis], index, *indices[axis + 1 :]), axis + 1)
            return graph.fold("add", var, graph.node(begin), graph.node(end), term)

        if rule == "clamp":
            before = graph.when([graph.op("eq", element, 0)], total(low, build.op("min", high, 0), var))
            after = graph.when(
                [graph.op("eq", element, last)], total(build.op("max", low, self.extents[axis]), high, var)
            )
            return graph.op("add", graph.op("add", own, before), after)
        period = self.extents[axis] if rule == "wrap" else graph.op("max", graph.op("mul", last, 2), 1)

        def copies(first: ir.Expr) -> ir.Expr:
            begin, end = (
                build.op("div", build.sub(build.add(edge, period), build.add(first, 1)), period) for edge in (low, high)
            )
            return total(begin, end, graph.op("add", first, graph.op("mul", var, period)))

        at_rim = copies(element)
        if rule == "mirror":
            is_between = graph.op("and", graph.op("gt", element, 0), graph.op("lt", element, last))
            at_rim = graph.op("add", at_rim, graph.when([is_between], copies(graph.op("neg", element))))
        reach = build.op("max", build.op("neg", low), build.sub(high, self.extents[axis]))
        is_near = build.op("or", build.op("le", element, reach), build.op("ge", build.add(element, reach), last))
        return graph.branch(graph.node(is_near), at_rim, own)
