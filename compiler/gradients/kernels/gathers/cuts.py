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
from krn.compiler.gradients.kernels.model import MAX_AXES

_COSTLY = ir.APPROXIMATE | {"div", "sqrt"}
_COST_OF_FUNCTION, _COST_OF_TEMPORARY, _COST_OF_LAUNCH = 8, 12, 16  # in operations for each element
_Guards = tuple[ir.Expr, ...]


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


@dataclass(frozen=True)
class Cut:
    variables: tuple[Index, ...]
    guards: _Guards  # that hold wherever it is used


def axes_for(graph: Graph, variables: Sequence[Index]) -> dict[Index, ir.Expr]:
    """Launches over equal boxes have the same axes."""
    axes = list[Index]()
    for var in variables:
        axes.append(graph.variable(var.name, var.box, axes, "axis"))
    return dict(zip(variables, axes, strict=True))


def choose_cuts(graph: Graph, uses: Sequence[Use], shared: Collection[ir.Expr]) -> dict[Node, Cut]:
    """In the order in which they can be computed."""
    chosen = _for_stencils(uses)
    while more := (survey := _Survey(graph, uses, shared, chosen)).more():
        chosen |= more
    return dict(sorted(survey.cuts.items(), key=lambda item: item[0].number))


def _can_cut(node: Node) -> bool:
    return node.name != "update" and len(node.free) <= MAX_AXES and all(var.is_boxed for var in node.free)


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
        for node in nodes_in(root for use in uses for root in (*use.guards, use.value)):
            if node.name == "fold" or any(arg in self._costly for arg in node.args):
                self._costly.add(node)
        for use in uses:
            self._visit(use)
        done = set[Node]()
        while pending := [node for node in self.cuts if node not in done]:
            done.add(node := max(pending, key=lambda own: own.number))
            axes = axes_for(graph, self.cuts[node].variables)
            self._visit(
                Use(
                    tuple(own for own in axes.values() if isinstance(own, Index)),
                    axes,
                    (),
                    self.cuts[node].guards,
                    node,
                ),
                node,
            )

    def more(self) -> set[Node]:
        """What lies inside a new cut is judged in the next round."""
        if self._repeated:
            return self._repeated
        found = {
            fold
            for fold, places in self._places.items()
            if len(places) > 1 and fold not in self.chosen and _can_cut(fold)
        }
        return found - set(nodes_in(arg for fold in found for arg in fold.args))

    def _visit(self, use: Use, own: Node | None = None) -> None:
        levels = {var: at + 1 for at, var in enumerate(use.sums)}
        levels |= {
            var: max((levels.get(each, 0) for each in free(value)), default=0) for var, value in use.values.items()
        }
        # A cut's guards are computed in full, so that it needs no later one.
        roots = [(guard, use.guards[:at]) for at, guard in enumerate(use.guards) if own is None]
        self._use, self._own, self._seen = use, own, set[Hashable]()
        self._scope([*roots, (use.value, use.guards)], len(use.axes), levels)

    def _scope(self, roots: Sequence[tuple[ir.Expr, _Guards]], outer: int, levels: Mapping[Index, int]) -> None:
        """There are `outer` loops, and then those of the variables with levels from 1 up."""
        guards, pending = dict[Node, _Guards](), list[tuple[int, Node]]()

        def reach(node: ir.Expr, given: _Guards) -> None:
            if isinstance(node, Node) and node not in guards:
                heappush(pending, (-node.number, node))
            if isinstance(node, Node):
                guards[node] = tuple(own for own in guards.get(node, given) if own in given)

        for root in roots:
            reach(*root)
        while pending:
            _, node = heappop(pending)
            level, given = (
                max((levels.get(var, 0) for var in node.free), default=0),
                guards[node],
            )
            if node is not self._own and node in self.chosen:
                self._note(node, given)
            elif node is not self._own and self._must_cut(node, level and len(node.free) < outer + level):
                self._repeated.add(node)
            elif node.name == "fold":
                for bound in node.args[:2]:
                    reach(bound, given)
                self._fold(node, given)
            else:
                holds = (
                    [(), (), ()]
                    if node.name != "branch"
                    else [(), *(tuple(conjuncts(own)) for own in (node.args[0], self.graph.op("not", node.args[0])))]
                )
                for at, arg in enumerate(operands_of(node)):
                    reach(arg, (*given, *holds[at]) if node.name == "branch" else given)

    def _must_cut(self, node: Node, is_repeated: bool | int) -> bool:
        loads = (
            own for own in nodes_in([node] * bool(node.name == "fold" and self._use.changing)) if own.name == "load"
        )
        if any(own.data.memory.name in self._use.changing for own in loads):
            return True
        is_widened = node.name == "cast" and node.args[0].type.is_half
        return bool(is_repeated) and node in self._costly and _can_cut(node) and not is_widened

    def _fold(self, fold: Node, given: _Guards) -> None:
        use, var = self._use, fold.data[1]
        is_share = use.whole is not None and fold.free >= use.values.keys()
        position = use.whole if is_share else frozenset((own, use.values.get(own, own)) for own in fold.free)
        self._places.setdefault(fold, set()).add((use.axes, position))
        given = tuple(own for own in given if free(own) <= fold.free)
        if (fold, given) not in self._seen:
            self._seen.add((fold, given))
            bounds = in_range(self.graph, var, *fold.args[:2]) if var not in fold.free else []
            self._scope([(fold.args[2], (*given, *bounds))], len(fold.free), {var: 1})

    def _note(self, node: Node, given: _Guards) -> None:
        guards = tuple(own for own in given if free(own) <= node.free and not has_fold(own))
        known = self.cuts.get(node) or Cut(self.graph.in_order(node), guards)
        self.cuts[node] = Cut(known.variables, tuple(own for own in known.guards if own in guards))
