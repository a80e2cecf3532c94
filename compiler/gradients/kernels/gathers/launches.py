"""Puts the results into as few launches as their order allows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import gcd

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.gathers.early import with_early_folds
from krn.compiler.gradients.kernels.gathers.emission import Emitter
from krn.compiler.gradients.kernels.gathers.graph import Form, Graph, Index, Node, as_tree, free
from krn.compiler.gradients.kernels.gathers.results import Result, name_of
from krn.compiler.gradients.kernels.model import Range
from krn.compiler.gradients.kernels.plans import Plan
from krn.compiler.gradients.kernels.scatters import Sums, is_struct
from krn.dsl.types import I64


def _moving(graph: Graph, place: Node) -> list[Form | None]:
    """Equal for the elements that only one point of a launch touches, as `2 * i` and `2 * i + 1`."""
    forms = [graph.form(own) if free(own) else None for own in place.args]
    return [own and own - own.constant % gcd(*own.terms.values()) for own in forms]


@dataclass
class _Launch:
    """All its values are computed before it stores any."""

    axes: tuple[Index, ...]
    results: list[Result] = field(default_factory=list)

    def fits(self, new: Result) -> bool:
        return new.axes == self.axes and all(own.is_repair == new.is_repair for own in self.results)

    def conflicts(self, graph: Graph, new: Result) -> Iterator[bool]:
        """For each pair of accesses that must keep their order: whether this launch can."""
        own_place = _moving(graph, new.place)
        for old in self.results:
            if old.name == new.name:
                are_updates = [own.kind == "update" for own in (old, new)]
                yield all(are_updates) or (not any(are_updates) and _moving(graph, old.place) == own_place)
            for load in (own for own in new.loads if name_of(own) == old.name):
                yield load is old.place and old.kind == "set" and old.when == ir.TRUE and not old.place.type.is_half
            for load in (own for own in old.loads if name_of(own) == new.name):
                yield new.kind != "update" and _moving(graph, load) == own_place


class Launches:
    def __init__(self, graph: Graph) -> None:
        self.graph, self._launches = graph, list[_Launch]()

    def add(self, result: Result) -> None:
        """It goes to the first launch over its axes that is late enough."""
        start = 0
        for at, launch in enumerate(self._launches):
            if found := list(launch.conflicts(self.graph, result)):
                start = at + (not all(found))
        fitting = (own for own in self._launches[start:] if own.fits(result))
        if (chosen := next(fitting, None)) is None:
            self._launches.append(chosen := _Launch(result.axes))
        self._put(chosen, result)

    def add_together(self, results: list[Result]) -> None:
        """They may load what the others change."""
        last = self._launches[-1] if self._launches else None
        if results and not (last and all(last.fits(own) and all(last.conflicts(self.graph, own)) for own in results)):
            self._launches.append(_Launch(results[0].axes))
        earlier = list(self._launches[-1].results) if results else []
        for result in results:
            self._put(self._launches[-1], result, earlier)

    def _put(self, launch: _Launch, result: Result, earlier: list[Result] | None = None) -> None:
        stored = {own.place: own.value for own in (launch.results if earlier is None else earlier) if own.kind == "set"}
        forwarded = self.graph.rewriter(stored.get)
        if stored and not stored.keys().isdisjoint(result.loads):
            result = replace(result, value=forwarded(result.value), when=forwarded(result.when))
        launch.results.append(result)

    def write(self, plan: Plan, sites: Mapping[str, int]) -> None:
        """Raises `UnsuitedError`."""
        sums = Sums(plan, self.graph.scalars)

        def updated(place: ir.Place) -> ir.Place:
            return sums.place(place) if is_struct(place.memory) else place

        for launch in self._launches:
            axes = {own: ir.Var(own.name, I64) for own in launch.axes}
            emitter = Emitter(self.graph, axes, sites, updated, launch.results[0].is_repair)
            self._write(launch, emitter)
            plan.launch([Range(var, *map(as_tree, own.edges)) for own, var in axes.items()], emitter.out.draft.block)
        sums.commit()

    def _write(self, launch: _Launch, emitter: Emitter) -> None:
        graph, out = self.graph, emitter.out
        roots = [root for own in launch.results for root in (own.when, graph.when([own.when], own.value))]
        roots = with_early_folds(graph, roots, launch.axes)
        emitter.note_borders([*roots, *(own.place for own in launch.results)])
        values = emitter.values(roots)
        for result, when, value in zip(launch.results, values[::2], values[1::2], strict=True):
            if result.kind != "update":
                with out.when(when), emitter.nested():
                    place, type_ = emitter.place(result.place), result.place.type
                    total = (
                        build.add(build.widened(out.load("old", type_, place)), value)
                        if result.kind == "add"
                        else value
                    )
                    out.emit(ir.Store(place, build.cast(total, type_)))
