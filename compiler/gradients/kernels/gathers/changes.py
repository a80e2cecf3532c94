"""The cotangents of the buffers that a stage changes. Its stores take theirs, which the other launches must see first.

| The stage | The cotangent |
|---|---|
| Does not load the buffer | Is cleared at the end, where it was stored to |
| Loads only beside its own stores | Is transformed in place, by one last launch |
| Loads other elements | Has the stores' share moved to a temporary first |
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.gathers.building import Builder, Context, Write
from krn.compiler.gradients.kernels.gathers.graph import Graph, Index, Node, UnsuitedError, free, nodes_in
from krn.compiler.gradients.kernels.gathers.pullback import Term
from krn.compiler.gradients.kernels.gathers.results import Result, element_like, name_of, setting, temporary, total
from krn.compiler.gradients.kernels.plans import Plan


class InPlace(NamedTuple):
    variables: tuple[Index, ...]
    place: Node
    value: ir.Expr
    when: ir.Expr


class Changes:
    def __init__(self, graph: Graph, builder: Builder, plan: Plan, cotangents: Mapping[str, ir.Memory]) -> None:
        self.graph, self._builder, self._cotangents, plain = graph, builder, cotangents, graph.plain()
        writes = [
            replace(own, context=Context(own.context.variables).under(*map(plain, own.context.guards)))
            for own in builder.writes
        ]
        changed = [own for own in writes if name_of(own.place) in builder.activity.inputs]
        nodes = nodes_in((own.value for own in writes), builder.is_varied)
        names = {name_of(own.place) for own in changed}
        loads = [own for own in nodes if own.name == "load" and builder.is_varied(own) and name_of(own) in names]
        loaded = set(map(name_of, loads))
        mixed = [own for own in changed if name_of(own.place) in loaded]
        self._in_place = mixed if self._can_work_in_place(mixed, loads) else []
        self.in_place = {cotangents[name_of(own.place)].name for own in self._in_place}
        self.first, self.seeds = list[Result](), list[tuple[ir.Expr, Term]]()
        for write in writes:
            seed, context = self._place(write), write.context
            if write in mixed and not self._in_place:
                copy = temporary(graph, plan, name_of(seed), context.variables, seed.type)
                self.first.append(setting(graph, context.variables, copy, graph.when(context.guards, seed)))
                seed = copy
            is_gated = builder.activity.flow.is_loaded_again(name_of(write.place))
            self.seeds.append((write.value, Term(context, graph.node(build.widened(seed)), is_gated)))
        self.first += [self._clearing(own) for own in mixed if own.replaces and not self._in_place]
        self.last = [self._clearing(own) for own in changed if own.replaces and own not in mixed]

    def _place(self, write: Write) -> Node:
        place = self.graph.plain()(write.place)
        assert isinstance(place, Node)
        return element_like(self.graph, place, self._cotangents[name_of(place)])

    def _can_work_in_place(self, writes: Sequence[Write], loads: Sequence[Node]) -> bool:
        variables, flow = {own.context.variables for own in writes}, self._builder.activity.flow
        places = [*(own.place for own in writes), *loads]
        if len(variables) != 1 or not all(own.replaces for own in writes):
            return False
        if any(own.free != {*writes[0].context.variables} or any(own.data.rules) for own in places):
            return False
        first = {name_of(own.place): own.place for own in writes}
        are_beside = all(self._are_side_by_side(own, first[name_of(own)]) for own in places)
        return are_beside and all(flow.primal.are_apart(flow.stage, name) for name in first)

    def _are_side_by_side(self, a: Node, b: Node) -> bool:
        """Whether they are in one element, or differ by a constant on an axis that no variable moves along."""
        axes = len(a.data.rules)
        pairs = [(x, y) for x, y in zip(a.args[:axes], b.args[:axes], strict=True) if x != y]
        in_fields = (*a.args[axes:], *b.args[axes:])
        is_near = all(not free(x, y) and not self.graph.gap(x, y).terms for x, y in pairs)
        return is_near and (a is b or all(isinstance(own, ir.Const) for own in in_fields))

    def _clearing(self, write: Write) -> Result:
        place, when = self._place(write), self.graph.when(write.context.guards, ir.TRUE)
        return setting(self.graph, write.context.variables, place, build.const(0, place.type), when)

    def transformed(self, sites: Sequence[tuple[Node, Term]]) -> list[InPlace]:
        """From the terms of the cotangents that are `in_place`. Raises `UnsuitedError`."""
        graph, found, results = self.graph, dict[Node, tuple[list[Context], list[Term]]](), list[InPlace]()
        variables = self._in_place[0].context.variables if self._in_place else ()
        for write in self._in_place:
            found.setdefault(self._place(write), ([], []))[0].append(write.context)
        for load, term in sites:
            if {*term.context.variables} != {*variables}:
                raise UnsuitedError
            found.setdefault(load, ([], []))[1].append(term)
        for place, (stores, terms) in found.items():
            stored, loaded = self._anywhere(stores), self._anywhere([term.context for term in terms])
            kept = graph.branch(stored, build.const(0, place.type.computed_in), graph.node(build.widened(place)))
            value = total(graph, [kept, *(graph.when(own.context.guards, own.value) for own in terms)])
            results.append(InPlace(variables, place, value, graph.op("or", stored, loaded)))
        return results

    def _anywhere(self, contexts: Sequence[Context]) -> ir.Expr:
        tests = [self.graph.when(own.guards, ir.TRUE) for own in contexts]
        is_everywhere = any(self.graph.op("not", own) in tests for own in tests)
        return ir.TRUE if is_everywhere else self.graph.node(build.any_of(tests))
