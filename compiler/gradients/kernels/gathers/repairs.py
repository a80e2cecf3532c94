"""Gives `gated` its meaning, and yet leaves a sum of products plain enough for matrix units.

Where a branch drops such a sum, its cotangent is zero, and the other factor may be a NaN or an infinity. The plain sum
is then NaN, and otherwise it is right. So a second launch computes only the NaNs again, without those terms.

    over (k, j) { d_w[k, j] = sum(g[i, j] * x[i, k] for i); }
    over (k, j) { if isnan(d_w[k, j]) { d_w[k, j] = sum(g[i, j] != 0 ? g[i, j] * x[i, k] : 0 for i); } }
"""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.gathers.graph import EACH, Graph, Node, is_a, nodes_in
from krn.compiler.gradients.kernels.gathers.results import Result, name_of, temporary
from krn.compiler.gradients.kernels.plans import Plan


class Repairs:
    def __init__(self, graph: Graph, plan: Plan) -> None:
        self._graph, self._plan = graph, plan
        self._plain = graph.rewriter(lambda node: self._plain(node.args[0]) if node.name == "gated" else None)
        self.exact = graph.rewriter(self._exact)

    def _exact(self, node: Node) -> ir.Expr | None:
        if node.name == "gated":
            return self.exact(node.args[0])
        gate = next((own for own in node.args[:2] if is_a(own, "gated")), None)
        if gate is None or node.name not in ("mul", "fma"):
            return None
        graph, args = self._graph, list(map(self.exact, node.args))
        without = args[2] if node.name == "fma" else build.const(0, node.type)
        return graph.op("select", graph.op("ne", self.exact(gate), 0), graph.rebuilt(node, args), without)

    def steps(self, result: Result) -> list[Result]:
        """Results without `gated` that have its effect."""
        graph, result = self._graph, replace(result, when=self.exact(result.when))
        folds = [own for own in nodes_in([result.value]) if own.name == "fold"]
        has_gates = any(own.name == "gated" for own in nodes_in(folds))
        if not has_gates or any(own.data[0] == EACH for own in folds):
            return [replace(result, value=self.exact(result.value))]
        if result.kind == "set" and result.name not in map(name_of, result.loads):
            is_nan = graph.when([result.when], graph.op("isnan", graph.node(build.widened(result.place))))
            return [
                replace(result, value=self._plain(result.value)),
                replace(result, value=self.exact(result.value), when=is_nan, is_repair=True),
            ]
        # What is added to memory cannot be taken back, so it goes through a temporary.
        terms = temporary(graph, self._plan, "terms", result.axes, result.value.type)
        value, added = result.value, graph.rewriter(lambda node: node.args[1] if node.name == "update" else None)
        rest = self._adding(value, terms) if result.kind == "update" else terms
        first = Result(result.axes, terms, graph.when([result.when], added(value)), "set")
        return [*self.steps(first), replace(result, value=rest)]

    def _adding(self, value: ir.Expr, terms: Node) -> ir.Expr:
        """An `update` under its tests, with another value."""

        def changed(node: Node) -> ir.Expr | None:
            return self._graph.rebuilt(node, (node.args[0], terms)) if node.name == "update" else None

        return self.exact(self._graph.rewriter(changed)(value))
