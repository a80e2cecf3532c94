"""The cotangents that gather their terms: over which elements, and whether those are set or added to."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product, zip_longest
from math import prod
from typing import TypeVar

from krn.compiler import build, ir
from krn.compiler.borders import bordered_expression
from krn.compiler.gradients.kernels.gathers.cuts import Use
from krn.compiler.gradients.kernels.gathers.facts import Facts, chosen, extreme
from krn.compiler.gradients.kernels.gathers.graph import Graph, Index, Node, Source, as_tree, free, has_fold, is_pure
from krn.compiler.gradients.kernels.gathers.inversion import Axis, NoInverseError, Solution, moved_to, solutions
from krn.compiler.gradients.kernels.gathers.padding import Padded
from krn.compiler.gradients.kernels.gathers.pullback import Term
from krn.compiler.gradients.kernels.gathers.results import Result, axes_for, element, length, name_of, total
from krn.compiler.gradients.kernels.gathers.sums import demands, extents_of, summed, with_zeros
from krn.compiler.gradients.kernels.parts import Part, on_free_axes
from krn.compiler.gradients.kernels.plans import Plan
from krn.compiler.lowering.values import scalar_paths
from krn.dsl.layout import scalars_in
from krn.dsl.types import I64, Border

_EDGE = 64  # a gather that misses no more of an axis runs over all of it, as its neighbours do
_MAX_CASES = 64  # of one buffer's borders; more are padded
_MAX_SCALARS = 256  # that one work-item sets
Item = TypeVar("Item")
_Site = tuple[Node, Term]  # a load of a cotangent, in the variables of its term


@dataclass(frozen=True)
class _Piece:
    load: Node
    term: Term
    solution: Solution
    is_alone: bool  # else other solutions have the rest of the term


class Targets:
    def __init__(self, graph: Graph, plan: Plan, sites: Iterable[_Site], unset: Iterable[str]) -> None:
        """The `unset` cotangents hold anything."""
        self.graph, self._plan, self.unset = graph, plan, list(unset)
        self.scatters = list[_Site]()  # the sites that have no inverse
        self._pieces, self._padded = list[_Piece](), list[tuple[Node, Padded]]()
        for own in _grouped(sites, lambda site: name_of(site[0])):
            self._invert(own)
        groups = _grouped(self._pieces, lambda own: (name_of(own.load), *(axis[:2] for axis in own.solution.axes)))
        self._pieces = [piece for own in groups for piece in self._with_domain(own)]
        self.uses = list(map(self._use_of, self._pieces))

    def _invert(self, sites: Sequence[_Site]) -> None:
        """Those of one buffer."""
        solved, blocked = list[tuple[_Site, list[Solution]]](), list[_Site]()
        for site in sites:
            try:
                solved.append((site, solutions(self.graph, *site)))
            except NoInverseError as error:
                (blocked if error.padded_axis is not None else self.scatters).append(site)
        pads = bool(blocked) or sum(len(found) for _, found in solved) > _MAX_CASES
        for (load, term), found in solved:
            if pads and len(found) > 1 and {*load.data.rules} - {None, "zero"}:
                blocked.append((load, term))
            else:
                self._pieces += [_Piece(load, term, own, len(found) == 1) for own in found]
        for group in _grouped(blocked, lambda site: (site[0].data, self._part(site[0]))):
            self._pad(group)

    def _part(self, load: Node) -> Part:
        graph, part = self.graph, list[ir.Expr | None]()
        for index, extent, rule in zip_longest(load.args, extents_of(graph, load), load.data.rules):
            taken = index if rule in (None, "zero") else bordered_expression(rule, index, extent)
            part.append(graph.node(taken) if graph.is_fixed(index) and not isinstance(index, ir.Const) else None)
        return tuple(part)

    def _pad(self, sites: Sequence[_Site]) -> None:
        graph, first = self.graph, sites[0][0]
        (memory, rules, path), extents = first.data, extents_of(graph, first)
        margins, part = dict[int, tuple[Border, ir.Expr, ir.Expr]](), self._part(first)
        for axis, rule in ((at, own) for at, own in enumerate(rules) if own not in (None, "zero") and part[at] is None):
            if None in path or not (ends := self._ends([load for load, _ in sites], axis)):
                self.scatters += sites
                return
            # Each end has one test, since those of an empty axis are 0 and -1.
            if not all(map(Facts(graph).hold, (graph.op("ge", ends[0], 0), graph.op("lt", ends[1], extents[axis])))):
                margins[axis] = rule, ends[0], graph.op("add", ends[1], 1)
        lengths = [length(graph, *margins[at][1:]) if at in margins else as_tree(n) for at, n in enumerate(extents)]
        lengths = [own if index is None else build.const(1) for own, index in zip(lengths, part, strict=True)]
        type_ = first.type.computed_in
        padded = Padded(self._plan.temporary(f"{memory.name}_padded", type_, lengths), type_, extents, margins, part)
        source = Source(padded.memory, tuple("zero" if rule == "zero" else None for rule in rules), ())
        for load, term in sites:
            inner = graph.make("load", padded.shifted(graph, load.args), type_, source)
            try:
                found = solutions(graph, inner, term)
            except NoInverseError:  # Scatters come after the margins are folded back, so it goes to the cotangent.
                self.scatters.append((load, term))
            else:
                self._pieces += [_Piece(inner, term, own, len(found) == 1) for own in found]
        self._padded.append((first, padded))
        self.unset.append(padded.memory.name)

    def _ends(self, loads: Sequence[Node], position: int) -> list[ir.Expr] | None:
        """The least and the greatest index."""
        ends = []
        for op in ("min", "max"):
            found = [end for own in loads if (end := extreme(self.graph, own.args[position], op == "max")) is not None]
            if len(found) < len(loads):
                return None
            ends.append(chosen(Facts(self.graph), op, found))
        return ends

    def _with_domain(self, group: Sequence[_Piece]) -> list[_Piece]:
        """A cotangent that is added to is visited only around what the stage loads."""
        axes, loads = list[Index](), [own.load for own in group]
        for axis in group[0].solution.axes:
            box = axis.var.edges if name_of(loads[0]) in self.unset else self._box(loads, axis)
            axes.append(self.graph.variable(axis.var.name, box, axes, "axis"))
        return [replace(own, solution=moved_to(self.graph, own.solution, axes)) for own in group]

    def _box(self, loads: Sequence[Node], axis: Axis) -> tuple[ir.Expr, ir.Expr]:
        graph, facts, (_, extent) = self.graph, Facts(self.graph), axis.var.edges
        rules = {rule for own in loads for rule in own.data.rules[axis.position :][:1]}
        if rules - {None, "zero"} or not (ends := self._ends(loads, axis.position)):
            return axis.var.edges
        low, last = (graph.op("div", own, axis.stride) for own in ends)
        begin = build.ZERO if facts.show(graph.form(low) * -1 + _EDGE) else chosen(facts, "max", [low, build.ZERO])
        end = graph.op("add", last, 1)
        return begin, extent if facts.show(graph.gap(end, extent) + _EDGE) else chosen(facts, "min", [end, extent])

    def _use_of(self, piece: _Piece) -> Use:
        """Without a sum, tests of data are part of the value, and are stored with it if it is."""
        guards, solution = piece.term.context.guards, piece.solution
        first = next((at for at, own in enumerate(guards) if not is_pure(own) and not solution.sums), len(guards))
        value, whole = self.graph.when(guards[first:], piece.term.value), None if piece.is_alone else piece.load
        return Use(solution.variables, solution.values, solution.sums, guards[:first], value, whole=whole)

    def results(self, stored: Callable[[ir.Expr], ir.Expr]) -> Iterator[Result]:
        """`stored` puts in the loads of temporaries. What these set is no longer `unset`."""
        graph, terms = self.graph, dict[tuple[tuple[Index, ...], Node], list[ir.Expr]]()
        for piece, use in zip(self._pieces, self.uses, strict=True):
            place = element(graph, piece.load.data.memory, piece.solution.indices, piece.load.data.path)
            value, *guards = (graph.substitute(stored(own), use.values) for own in (use.value, *use.guards))
            terms.setdefault((use.axes, place), []).append(self._sum(use, piece.solution.tests, guards, value))
        for load, padded in self._padded:
            boxes = [Index("i", I64, box=(build.ZERO, own)) for own in on_free_axes(padded.part, padded.extents)]
            rest = iter(axes := tuple(axes_for(graph, boxes).values()))
            indices = [next(rest) if own is None else own for own in padded.part]
            place = element(graph, load.data.memory, indices, load.data.path)
            terms.setdefault((axes, place), []).append(padded.gathered(graph, indices))
        results = [self._adding(axes, place, total(graph, values)) for (axes, place), values in terms.items()]
        first = {own.memory.name for _, own in self._padded}
        for own in _grouped(sorted(results, key=lambda own: own.name not in first), lambda own: own.name):
            yield from self._initialised(own)

    def _sum(self, use: Use, tests: Sequence[ir.Expr], guards: Sequence[ir.Expr], value: ir.Expr) -> ir.Expr:
        graph, facts = self.graph, Facts(self.graph, variables=use.axes)
        is_plain_sum = bool(use.sums or has_fold(value)) and not guards
        if (tests := facts.needed(tests)) and is_plain_sum and (padded := with_zeros(graph, tests, value, facts)):
            tests, value = [], padded
        return graph.when(*summed(graph, use.sums, facts.needed((*tests, *guards)), value))

    def _adding(self, axes: tuple[Index, ...], place: Node, value: ir.Expr) -> Result:
        inside = Facts(self.graph, variables=axes).needed(demands(self.graph, place))
        return Result(axes, place, value, "add", self.graph.when(inside, ir.TRUE))

    def _initialised(self, results: list[Result]) -> list[Result]:
        """Those of one buffer. If it is unset, and some can set all of it, they do."""
        for first in results if results[0].name in self.unset else ():
            if places := self._share(first):
                self.unset.remove(first.name)
                found = {own.place: own for own in results if own.axes == first.axes and own.place in places}
                zeros = (self._adding(first.axes, own, build.const(0, own.type)) for own in places if own not in found)
                rest = [own for own in results if own not in found.values()]
                return [*(replace(own, kind="set") for own in (*found.values(), *zeros)), *rest]
        return results

    def _share(self, result: Result) -> list[Node]:
        """All scalars that belong to a point of its axes, if those cover the buffer but for short constant axes."""
        graph, memory, options, axes = self.graph, result.place.data.memory, list[list[ir.Expr]](), list(result.axes)
        for index, extent in zip(result.place.args, memory.extents, strict=False):
            form, count = graph.form(index), build.integer_value(extent)
            if axes and list(form.terms) == axes[:1] and form.constant in range(stride := form.terms[axes[0]]):
                options.append([graph.of_form(form + (own - form.constant)) for own in range(stride)])
                axes.pop(0)
            elif count is not None and count <= _MAX_SCALARS and not free(index):
                options.append([build.const(own) for own in range(count)])
            else:
                return []
        if axes or scalars_in(memory.element) * prod(map(len, options)) > _MAX_SCALARS:
            return []
        places = []
        for indices, path in product(product(*options), scalar_paths(memory.element)):
            steps = [own for own in path if not isinstance(own, str)]
            places.append(
                element(graph, memory, (*indices, *steps), [own if isinstance(own, str) else None for own in path])
            )
        return places


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())
