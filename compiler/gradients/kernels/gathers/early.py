"""Marks the folds that lie under a loop or a test of a variable which they lack, so that they run once, ahead of it.

Such a fold takes along the tests of its own variables. Where the kernel may not have reached it, its loads are guarded.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

from krn.compiler import ir
from krn.compiler.gradients.kernels.gathers.facts import Facts
from krn.compiler.gradients.kernels.gathers.graph import EACH, Graph, Index, Node, conjuncts, free
from krn.compiler.gradients.kernels.gathers.sums import safe


class _Loop(NamedTuple):
    var: Index
    begin: ir.Expr
    end: ir.Expr


_Path: TypeAlias = tuple[ir.Expr | _Loop, ...]  # the conditions and the loops around a node


def with_early_folds(graph: Graph, roots: Sequence[ir.Expr], axes: Sequence[Index]) -> list[ir.Expr]:
    return _Marker(graph, axes).scope(roots, (), {})


class _Marker:
    def __init__(self, graph: Graph, axes: Sequence[Index]) -> None:
        self.graph, self.axes = graph, axes
        self.outermost, self.surely = cache(self._outermost), cache(self._surely)

    def _outermost(self, node: ir.Expr) -> frozenset[Node]:
        if not isinstance(node, Node) or not node.has_fold:
            return frozenset()
        return frozenset([node]) if node.name == "fold" else frozenset().union(*map(self.outermost, node.args))

    def _surely(self, node: ir.Expr) -> frozenset[Node]:
        """Those of the outermost folds that are evaluated whenever it is."""
        if not isinstance(node, Node) or not node.has_fold or node.name == "fold":
            return self.outermost(node)
        if node.name == "branch":
            return self.surely(node.args[0]) | (self.surely(node.args[1]) & self.surely(node.args[2]))
        return frozenset().union(*map(self.surely, node.args))

    def scope(self, roots: Sequence[ir.Expr], start: _Path, outer: Mapping[Node, ir.Expr]) -> list[ir.Expr]:
        """A fold that it or an outer scope evaluates anyway is the same on every path."""
        graph, settled = self.graph, dict(outer)

        @cache
        def marked(node: ir.Expr, path: _Path) -> ir.Expr:
            if not isinstance(node, Node) or not node.has_fold:
                return node
            graph.spend(8)
            if node in settled:
                return settled[node]
            if path and self.outermost(node) <= settled.keys():
                return marked(node, ())
            if node.name == "fold":
                return self.fold(node, [marked(own, path) for own in node.args[:2]], path, settled)
            paths = [path] * len(node.args)
            if node.name == "branch":
                paths[1:] = ((*path, *conjuncts(own)) for own in (node.args[0], graph.op("not", node.args[0])))
            return graph.rebuilt(node, list(map(marked, node.args, paths)))

        for fold in sorted(frozenset().union(*map(self.surely, roots)) - settled.keys(), key=lambda own: own.number):
            settled[fold] = marked(fold, start)
        return [marked(root, start) for root in roots]

    def fold(self, fold: Node, bounds: Sequence[ir.Expr], path: _Path, settled: Mapping[Node, ir.Expr]) -> ir.Expr:
        graph, loop = self.graph, _Loop(fold.data[1], *fold.args[:2])
        visible = {node: new for node, new in settled.items() if loop.var not in node.free}
        new = graph.rebuilt(fold, [*bounds, *self.scope(fold.args[2:], (*path, loop), visible)])
        start = max(
            (at + 1 for at, own in enumerate(path) if isinstance(own, _Loop) and own.var in fold.free), default=0
        )
        loops = [own for own in path[start:] if isinstance(own, _Loop)]
        tests = [own for own in path[start:] if not isinstance(own, _Loop)]
        taken = [own for own in tests if free(own) <= fold.free]
        if fold.data[0] == EACH or (not loops and len(taken) == len(tests)):
            return new
        facts = Facts(graph, variables=(*self.axes, *graph.in_order(fold)))
        is_sure = len(taken) == len(tests) and all(facts.hold(graph.op("lt", own.begin, own.end)) for own in loops)
        new = graph.when(self.scope(taken, (), {}), new)
        return graph.make("early", (new if is_sure else safe(graph, new, facts),), fold.type)
