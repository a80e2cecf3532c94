"""Chooses the values that get a temporary. All others are computed again where they are used.

| A value is stored if | As in |
|---|---|
| It holds a fold, and a sum would compute it again and again | A product's cotangent; a row's mean in a column sum |
| It is a fold that several launches or positions need | A row's variance; a stencil of sums |
| It is costly, and a stencil would compute it for many neighbours | A flux limiter; a wide Laplacian |
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import NamedTuple

from krn.compiler import ir
from krn.compiler.gradients.kernels.gathers.facts import in_range
from krn.compiler.gradients.kernels.gathers.graph import (
    Graph,
    Index,
    Node,
    conjuncts,
    free,
    has_fold,
    nodes_in,
    operands_of,
)
from krn.compiler.gradients.kernels.gathers.results import axes_for, name_of
from krn.compiler.gradients.kernels.model import MAX_AXES

_COSTLY = ir.APPROXIMATE | {"div", "sqrt"}
_COST_OF_FUNCTION, _COST_OF_TEMPORARY, _COST_OF_LAUNCH = 8, 12, 16  # in operations for each element
_Guards = tuple[ir.Expr, ...]
_Roots = Sequence[tuple[ir.Expr, _Guards]]  # each with what holds where it is evaluated


@dataclass(frozen=True)
class Use:
    """A value that a launch needs, in terms of the graph's own variables."""

    axes: tuple[Index, ...]  # of the launch
    values: Mapping[Index, ir.Expr]  # of the variables that follow from the axes and the sums
    sums: Sequence[Index]
    guards: _Guards
    value: ir.Expr
    changing: Collection[str] = ()  # the buffers that the launch changes, and that none of its folds may load
    whole: Hashable = None  # equal for the uses that share out one load's work-items


class Cut(NamedTuple):
    variables: tuple[Index, ...]
    guards: _Guards  # that hold wherever it is used


def choose_cuts(graph: Graph, uses: Sequence[Use], shared: Collection[ir.Expr]) -> dict[Node, Cut]:
    """In the order in which they can be computed."""
    chosen = _for_stencils(uses)
    while more := (survey := _Survey(graph, uses, shared, chosen)).more():
        chosen |= more
    return dict(sorted(survey.cuts.items(), key=lambda item: item[0].number))


def _can_cut(node: Node) -> bool:
    """A test of a gated sum is left, so that the sum itself is stored, and repaired."""
    if not node.type.is_float and any(own.name == "gated" for own in nodes_in([node])):
        return False
    is_value = node.name not in ("update", "gated")
    return is_value and len(node.free) <= MAX_AXES and all(var.is_boxed for var in node.free)


def _core(value: ir.Expr) -> ir.Expr:
    """Without the factors that are the same everywhere."""
    while (
        isinstance(value, Node)
        and value.name in ("mul", "neg", "cast")
        and len(moving := [own for own in value.args if free(own)]) == 1
    ):
        value = moving[0]
    return value


def _cost(roots: Collection[ir.Expr]) -> int:
    nodes = (own for own in nodes_in(roots, lambda node: node.name not in ("load", "fold")) if own.free)
    return sum(_COST_OF_FUNCTION if own.name in _COSTLY else 1 for own in nodes)


def _for_stencils(uses: Sequence[Use]) -> set[Node]:
    launches: dict[Hashable, dict[Hashable, list[Node]]] = {}
    for use in uses:
        core = _core(use.value)
        if not use.sums and isinstance(core, Node) and core.name != "load" and _can_cut(core):
            launches.setdefault(use.axes, {}).setdefault(frozenset(use.values.items()), []).append(core)
    chosen = set[Node]()
    for positions in launches.values():
        cores = {core for own in positions.values() for core in own}
        stored = _cost(cores) + _COST_OF_TEMPORARY * len(cores) + _COST_OF_LAUNCH + sum(map(len, positions.values()))
        chosen |= cores if sum(map(_cost, positions.values())) > stored else set()
    return chosen


class _Survey:
    """Finds where each value is computed, with some cuts made."""

    def __init__(self, graph: Graph, uses: Sequence[Use], shared: Collection[ir.Expr], chosen: set[Node]) -> None:
        self.graph, self.chosen, self.cuts = graph, chosen, dict[Node, Cut]()
        self._repeated, self._places = set[Node](), dict[Node, set[Hashable]]()
        self._costly = {core for core in map(_core, shared) if _cost([core]) > 1}
        self._depths: dict[Node, int] = {}
        self._relevant = set[ir.Expr]()  # those with something to decide or to note in them
        for node in nodes_in(root for use in uses for root in (*use.guards, use.value)):
            if node.name == "fold" or any(arg in self._costly for arg in node.args):
                self._costly.add(node)
            if node in chosen or node in self._costly or not self._relevant.isdisjoint(node.args):
                self._relevant.add(node)
            if node in chosen:
                self._depths[node] = self._depth(node.args, self._axes_of(node))
        for use in uses:
            self._visit(use, [*((own, use.guards[:at]) for at, own in enumerate(use.guards)), (use.value, use.guards)])
        done = set[Node]()
        while pending := [node for node in self.cuts if node not in done]:
            done.add(node := max(pending, key=lambda own: own.number))
            variables, guards = self.cuts[node]
            # Its guards are computed in full, so that it needs no later temporary.
            self._visit(Use(self._axes_of(node), axes_for(graph, variables), (), guards, node), [(node, guards)], node)

    def more(self) -> set[Node]:
        """What lies inside a new cut is judged in the next round."""
        if self._repeated:
            return self._repeated
        found = {fold for fold, places in self._places.items() if len(places) > 1 and _can_cut(fold)} - self.chosen
        return found - set(nodes_in(arg for fold in found for arg in fold.args))

    def _axes_of(self, node: Node) -> tuple[Index, ...]:
        return tuple(axes_for(self.graph, self.graph.in_order(node)).values())

    def _depth(self, roots: Sequence[ir.Expr], axes: tuple[Index, ...]) -> int:
        """How many launches over other axes must come first. Those with equal axes and depths become one."""
        needed = (own for own in nodes_in(roots, lambda node: node not in self.chosen) if own in self.chosen)
        return max((self._depths[own] + (self._axes_of(own) != axes) for own in needed), default=0)

    def _visit(self, use: Use, roots: _Roots, own: Node | None = None) -> None:
        """`own` is the cut that it computes."""
        levels = {var: at + 1 for at, var in enumerate(use.sums)}
        levels |= {
            var: max((levels.get(own, 0) for own in free(value)), default=0) for var, value in use.values.items()
        }
        self._use, self._own, self._seen = use, own, set[Hashable]()
        self._launch = use.axes, self._depths[own] if own else self._depth([root for root, _ in roots], use.axes)
        self._scope(roots, len(use.axes), levels, use.values)

    def _scope(self, roots: _Roots, outer: int, levels: Mapping[Index, int], values: Mapping[Index, ir.Expr]) -> None:
        """There are `outer` loops, and then those of the variables with levels from 1 up."""
        guards, pending = dict[Node, _Guards](), list[tuple[int, Node]]()

        def reach(node: ir.Expr, given: _Guards) -> None:
            if isinstance(node, Node) and node in self._relevant:
                if node not in guards:
                    heappush(pending, (-node.number, node))
                guards[node] = tuple(filter(set(given).__contains__, guards.get(node, given)))

        for root in roots:
            reach(*root)
        while pending:
            _, node = heappop(pending)
            level, given = max((levels.get(var, 0) for var in node.free), default=0), guards[node]
            if node is not self._own and node in self.chosen:
                self._note(node, given)
            elif node is not self._own and self._must_cut(node, level > 0 and len(node.free) < outer + level):
                self._repeated.add(node)
            elif node.name == "branch":
                for arg, holds in zip(
                    node.args, (ir.TRUE, node.args[0], self.graph.op("not", node.args[0])), strict=True
                ):
                    reach(arg, (*given, *conjuncts(holds)))
            else:
                for arg in operands_of(node)[: 2 if node.name == "fold" else None]:
                    reach(arg, given)
                if node.name == "fold":
                    self._fold(node, given, {var: own for var, own in values.items() if var in node.free})

    def _must_cut(self, node: Node, is_repeated: bool) -> bool:
        """A half is stored before it is widened."""
        inside = nodes_in([node]) if node.name == "fold" and self._use.changing else ()
        if any(own.name == "load" and name_of(own) in self._use.changing for own in inside):
            return True
        is_widened = node.name == "cast" and node.args[0].type.is_half
        return is_repeated and node in self._costly and _can_cut(node) and not is_widened

    def _fold(self, fold: Node, given: _Guards, values: Mapping[Index, ir.Expr]) -> None:
        use, var = self._use, fold.data[1]
        is_share = use.whole is not None and len(values) == len(use.values)
        self._places.setdefault(fold, set()).add((self._launch, use.whole if is_share else frozenset(values.items())))
        given = tuple(own for own in given if free(own) <= fold.free)
        if (key := (fold, given, *values)) not in self._seen:
            self._seen.add(key)
            bounds = in_range(self.graph, var, *fold.args[:2]) if var not in fold.free else []
            inner = {own: value for own, value in values.items() if own is not var}
            self._scope([(fold.args[2], (*given, *bounds))], len(fold.free), {var: 1}, inner)

    def _note(self, node: Node, given: _Guards) -> None:
        guards = tuple(own for own in given if free(own) <= node.free and not has_fold(own))
        known = self.cuts.get(node) or Cut(self.graph.in_order(node), guards)
        self.cuts[node] = Cut(known.variables, tuple(own for own in known.guards if own in guards))
