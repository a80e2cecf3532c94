"""The adjoint of a stage as gathers: which launches there are, over which elements, and in what order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.activity import Activity
from krn.compiler.gradients.kernels.gathers.building import Builder, Context, Write
from krn.compiler.gradients.kernels.gathers.cuts import Use, axes_for, choose_cuts
from krn.compiler.gradients.kernels.gathers.emission import EACH
from krn.compiler.gradients.kernels.gathers.facts import Facts, chosen, extreme
from krn.compiler.gradients.kernels.gathers.graph import (
    Graph,
    Index,
    Node,
    Source,
    UnsuitedError,
    as_tree,
    free,
    has_fold,
    is_a,
    is_pure,
    nodes_in,
)
from krn.compiler.gradients.kernels.gathers.inversion import Axis, NoInverseError, Solution, moved_to, solutions
from krn.compiler.gradients.kernels.gathers.launches import Launches, Result
from krn.compiler.gradients.kernels.gathers.padding import Padded
from krn.compiler.gradients.kernels.gathers.pullback import Pullback, Term
from krn.compiler.gradients.kernels.gathers.sums import (
    can_sum,
    demands,
    extents_of,
    levels,
    loop_bounds,
    safe,
    summed,
    with_zeros,
)
from krn.compiler.gradients.kernels.model import MAX_AXES
from krn.compiler.gradients.kernels.plans import Plan
from krn.compiler.gradients.kernels.slopes import Derivative, plus
from krn.compiler.lowering.values import scalar_at, scalar_paths
from krn.dsl.layout import scalars_in
from krn.dsl.types import Border, Scalar

Rewrite = Callable[[ir.Expr], ir.Expr]
_EDGE = 64  # a gather that misses no more of an axis runs over all of it, as its neighbours do
_MAX_CASES = 64  # of one buffer's borders; more are padded
_MAX_SCALARS = 256  # that one work-item sets


@dataclass(frozen=True)
class _Piece:
    """A term of the elements of a cotangent."""

    load: Node  # of the cotangent, in the term's variables
    term: Term
    solution: Solution
    is_alone: bool  # else other solutions have the rest of the term


def gather(plan: Plan, activity: Activity, cotangents: Mapping[str, ir.Memory], fresh: Collection[str]) -> None:
    """Raises `UnsuitedError`."""
    _Adjoint(plan, activity, cotangents).write(fresh)


class _Adjoint:
    def __init__(self, plan: Plan, activity: Activity, cotangents: Mapping[str, ir.Memory]) -> None:
        primal = activity.flow.primal
        self.plan, self.activity, self.cotangents = plan, activity, cotangents
        self.graph = graph = Graph(primal.scalars, primal.sizes)
        self.builder, self.launches, self.plain = Builder(graph, activity), Launches(graph), graph.plain()
        self.writes = [replace(own, context=self._plainly(own.context)) for own in self.builder.writes]
        self.changed = [own for own in self.writes if own.place.data.memory.name in activity.inputs]
        self.saved_stores = list[Write]()
        self.in_place, saved = self._ways_to_change()
        seeds = [
            (own.value, Term(own.context, self._seed(own, own.place.data.memory.name in saved))) for own in self.writes
        ]
        self.cleared = [
            own for own in self.changed if own.replaces and own.place.data.memory.name not in (*self.in_place, *saved)
        ]
        self.pullback = Pullback(graph, self.builder, seeds)
        self.pieces, self.scatters, self.own = list[_Piece](), list[tuple[Node, Term]](), list[tuple[Node, Term]]()
        self.padded = list[tuple[Node, Padded]]()
        sites: dict[str, list[tuple[Node, Term]]] = {}
        for target, term in self.pullback.sites:
            load = self._of_cotangent(target)
            is_own = isinstance(target, Node) and target.data.memory.name in self.in_place
            (self.own if is_own else sites.setdefault(load.data.memory.name, [])).append((load, term))
        for own in sites.values():
            self._invert(own)

    def _plainly(self, context: Context) -> Context:
        return Context(context.variables).under(*map(self.plain, context.guards))

    def _load(
        self, memory: ir.Memory, indices: Sequence[ir.Expr], type_: Scalar, path: Sequence[str | None] = ()
    ) -> Node:
        """Exactly at those indices."""
        return self.graph.make("load", indices, type_, Source(memory, (None,) * len(memory.extents), tuple(path)))

    def _of_cotangent(self, target: ir.Expr) -> Node:
        if isinstance(target, ir.Var):
            return self._load(self.cotangents[target.name], (), target.type)
        target = self.plain(target)
        assert isinstance(target, Node)
        return self.graph.make(
            "load", target.args, target.type, target.data._replace(memory=self.cotangents[target.data.memory.name])
        )

    def _temporary(self, name: str, variables: Sequence[Index], type_: Scalar) -> Node:
        """A load of its element for those variables."""
        graph = self.graph
        if len(variables) > MAX_AXES:
            raise UnsuitedError
        memory = self.plan.temporary(name, type_, [self._length(*var.edges) for var in variables])
        return self._load(memory, [graph.op("sub", var, var.edges[0]) for var in variables], type_)

    def _length(self, begin: ir.Expr, end: ir.Expr) -> ir.Expr:
        graph = self.graph
        return as_tree(graph.trust(chosen(Facts(graph), "max", [graph.op("sub", end, begin), build.ZERO])))

    def _result(self, context: Context, place: Node, value: ir.Expr, when: ir.Expr = ir.TRUE) -> Result:
        """Sets an element for each point of the context's box."""
        graph = self.graph
        if len(context.variables) > MAX_AXES or not all(var.is_boxed for var in context.variables):
            raise UnsuitedError
        axes = axes_for(graph, context.variables)
        moved = graph.make("load", [graph.substitute(own, axes) for own in place.args], place.type, place.data)
        return Result(
            _indices(axes.values()), moved, graph.substitute(value, axes), "set", graph.substitute(when, axes)
        )

    # The cotangents of what the stage changes

    def _ways_to_change(self) -> tuple[list[str], list[str]]:
        """Of the buffers that it both loads and changes: those whose cotangents one last launch can transform in place,
        and those whose stores' cotangents must first be saved.
        """
        varied = (
            own for own in nodes_in((own.value for own in self.writes), self.builder.is_varied) if own.name == "load"
        )
        loads = [own for own in varied if self.builder.is_varied(own)]
        names = list(
            {own.place.data.memory.name: None for own in self.changed}.keys() & {own.data.memory.name for own in loads}
        )
        names.sort()
        writes = [own for own in self.changed if own.place.data.memory.name in names]
        places = [*(own.place for own in writes), *(own for own in loads if own.data.memory.name in names)]
        variables, flow = {own.context.variables for own in writes}, self.activity.flow
        is_simple = (
            len(variables) == 1
            and all(own.replaces for own in writes)
            and all(own.free == {*min(variables)} for own in places)
        )
        is_simple = is_simple and all(
            self._are_side_by_side(a, b) for a in places for b in places if a.data.memory.name == b.data.memory.name
        )
        is_simple = (
            is_simple
            and not any(any(own.data.rules) for own in places)
            and all(flow.primal.are_apart(flow.stage, name) for name in names)
        )
        return (names, []) if is_simple else ([], names)

    def _are_side_by_side(self, a: Node, b: Node) -> bool:
        """Whether they are one scalar, or differ by a constant on an axis that no variable moves along."""
        pairs = [(x, y) for x, y in zip(a.args, b.args, strict=False) if x != y]
        return all(not free(x, y) and not self.graph.gap(x, y).terms for x, y in pairs)

    def _seed(self, write: Write, is_saved: bool) -> ir.Expr:
        graph, seed = self.graph, self._of_cotangent(write.place)
        if is_saved:
            copy = self._temporary(seed.data.memory.name, write.context.variables, seed.type)
            self.launches.add(self._result(write.context, copy, graph.when(write.context.guards, seed)))
            if write.replaces:
                self.saved_stores.append(write)
            seed = copy
        return graph.node(build.widened(seed))

    def _clearing(self, write: Write) -> Result:
        place = self._of_cotangent(write.place)
        return self._result(
            write.context, place, build.const(0, place.type), self.graph.when(write.context.guards, ir.TRUE)
        )

    def _in_place_values(self) -> list[tuple[Context, Node, ir.Expr, ir.Expr]]:
        """For each scalar of an element: its new cotangent, and where it has one."""
        graph, found = self.graph, dict[Node, tuple[list[Context], list[Term]]]()
        for write in (own for own in self.changed if own.place.data.memory.name in self.in_place):
            found.setdefault(self._of_cotangent(write.place), ([], []))[0].append(context := write.context)
        for load, term in self.own:
            if {*term.context.variables} != {*context.variables}:
                raise UnsuitedError
            found.setdefault(load, ([], []))[1].append(term)
        results = []
        for place, (stores, terms) in found.items():
            stored, loaded = (self._anywhere(own) for own in (stores, [term.context for term in terms]))
            kept = graph.branch(stored, build.const(0, place.type.computed_in), graph.node(build.widened(place)))
            value = self._total([kept, *(graph.when(own.context.guards, own.value) for own in terms)])
            results.append((context, place, value, graph.op("or", stored, loaded)))
        return results

    def _anywhere(self, contexts: Sequence[Context]) -> ir.Expr:
        tests = [self.graph.when(own.guards, ir.TRUE) for own in contexts]
        if any(self.graph.op("not", own) in tests for own in tests):
            return ir.TRUE
        return self.graph.node(build.any_of(tests))

    def _total(self, values: Sequence[ir.Expr]) -> ir.Expr:
        total = None
        for own in (own for own in values if own != build.const(0, own.type)):
            total = Derivative(self.graph.node(plus(total, Derivative(own)).value))
        return total.value if total else values[0]

    # The cotangents of what it loads

    def _invert(self, sites: Sequence[tuple[Node, Term]], may_pad: bool = True) -> None:
        """Those of one buffer."""
        solved, blocked = list[tuple[Node, Term, list[Solution]]](), list[tuple[Node, Term]]()
        for load, term in sites:
            try:
                solved.append((load, term, solutions(self.graph, load, term)))
            except NoInverseError as error:
                (blocked if error.padded_axis is not None and may_pad else self.scatters).append((load, term))
        if may_pad and (blocked or sum(len(own[2]) for own in solved) > _MAX_CASES):
            is_bordered = [len(found) > 1 and any(load.data.rules) for load, _, found in solved]
            blocked += [own[:2] for own, flag in zip(solved, is_bordered, strict=True) if flag]
            solved = [own for own, flag in zip(solved, is_bordered, strict=True) if not flag]
        self.pieces += [_Piece(load, term, own, len(found) == 1) for load, term, found in solved for own in found]
        groups: dict[Hashable, list[tuple[Node, Term]]] = {}
        for load, term in blocked:
            groups.setdefault(load.data, []).append((load, term))
        for group in groups.values():
            self._pad(group)

    def _pad(self, sites: Sequence[tuple[Node, Term]]) -> None:
        graph, first = self.graph, sites[0][0]
        memory, rules, path = first.data
        extents, margins = extents_of(graph, first), dict[int, tuple[Border, ir.Expr, ir.Expr]]()
        for axis, rule in ((at, own) for at, own in enumerate(rules) if own not in (None, "zero")):
            if None in path or not (ends := self._ends([load for load, _ in sites], axis)):
                self.scatters += sites
                return
            if not all(Facts(graph).hold(graph.op("inside", own, extents[axis])) for own in ends):
                margins[axis] = rule, ends[0], graph.op("add", ends[1], 1)
        lengths = [self._length(*margins[at][1:]) if at in margins else as_tree(own) for at, own in enumerate(extents)]
        type_ = first.type.computed_in
        padded = Padded(self.plan.temporary(f"{memory.name}_padded", type_, lengths), type_, extents, margins)
        source = Source(padded.memory, tuple("zero" if rule == "zero" else None for rule in rules), ())
        moved = [
            (
                graph.make(
                    "load",
                    [
                        graph.op("sub", own, margins[at][1]) if at in margins else own
                        for at, own in enumerate(load.args)
                    ],
                    type_,
                    source,
                ),
                term,
            )
            for load, term in sites
        ]
        self._invert(moved, may_pad=False)
        self.padded.append((first, padded))

    def _with_domains(self, fresh: Collection[str]) -> list[_Piece]:
        """A cotangent that is added to is visited only around what the stage loads."""
        groups: dict[tuple[str, Hashable], list[_Piece]] = {}
        for piece in self.pieces:
            groups.setdefault((piece.load.data.memory.name, tuple(own[:2] for own in piece.solution.axes)), []).append(
                piece
            )
        pieces = []
        for (name, _), group in groups.items():
            axes = list[Index]()
            for axis in group[0].solution.axes:
                box = axis.var.box if name in fresh else self._box([own.load for own in group], axis)
                axes.append(self.graph.variable(axis.var.name, box, axes, "axis"))
            pieces += [replace(own, solution=moved_to(self.graph, own.solution, axes)) for own in group]
        return pieces

    def _box(self, loads: Sequence[Node], axis: Axis) -> tuple[ir.Expr, ir.Expr]:
        graph, facts, (_, extent) = self.graph, Facts(self.graph), axis.var.edges
        rules = {rule for own in loads for rule in own.data.rules[axis.position :][:1]}
        if rules - {None, "zero"} or not (ends := self._ends(loads, axis.position)):
            return axis.var.edges
        low, last = (graph.op("div", own, axis.stride) for own in ends)
        begin = build.ZERO if facts.show(graph.form(low) * -1 + _EDGE) else chosen(facts, "max", [low, build.ZERO])
        end = graph.op("add", last, 1)
        return begin, extent if facts.show(graph.gap(end, extent) + _EDGE) else chosen(facts, "min", [end, extent])

    def _ends(self, loads: Sequence[Node], position: int) -> list[ir.Expr] | None:
        """The least and the greatest index."""
        ends = []
        for op in ("min", "max"):
            found = [end for own in loads if (end := extreme(self.graph, own.args[position], op == "max")) is not None]
            if len(found) < len(loads):
                return None
            ends.append(chosen(Facts(self.graph), op, found))
        return ends

    def _scattering(self, load: Node, term: Term) -> tuple[list[Index], list[Index], Term]:
        """The axes and the loops of a scatter. A scalar's terms are first added up within a work-item."""
        graph, (variables, guards) = self.graph, (term.context.variables, term.context.guards)
        inner = [var for var in variables[1:] if var not in self.builder.axes and var not in load.free]
        if inner and not load.free and can_sum(graph, inner, guards):
            outside, total = summed(graph, inner, guards, term.value)
            term = Term(Context(tuple(var for var in variables if var not in inner), tuple(outside)), total)
            term = (
                term
                if all(map(Facts(graph).hold, demands(graph, load)))
                else replace(term, context=term.context.under(graph.op("ne", total, 0)))
            )
        variables, axes = term.context.variables, list[Index]()
        ties = [free(own) for own in term.context.guards if is_a(own, "bound")]
        for var in variables[:MAX_AXES]:
            if not var.is_boxed or any(var in own and own & {*axes} for own in ties):
                break
            axes.append(var)
        if not can_sum(graph, variables[len(axes) :], term.context.guards):
            raise UnsuitedError
        return axes, list(variables[len(axes) :]), term

    # Launches

    def write(self, fresh: Collection[str]) -> None:
        graph = self.graph
        unset = [*(self.cotangents[name].name for name in fresh), *(own.memory.name for _, own in self.padded)]
        pieces, in_place = self._with_domains(unset), self._in_place_values()
        scatters = [(load, *self._scattering(load, term)) for load, term in self.scatters]
        changing = [self.cotangents[name].name for name in self.in_place]
        uses = [_use_of(graph, own) for own in pieces]
        for load, axes, loops, term in scatters:
            moved = axes_for(graph, axes)
            roots = graph.make("update", (load, term.value), term.value.type, len(uses))
            uses.append(Use(_indices(moved.values()), moved, loops, term.context.guards, roots))
        for context, _, value, when in in_place:
            moved = axes_for(graph, context.variables)
            uses += [
                Use(_indices(moved.values()), moved, (), guards, own, changing)
                for guards, own in (((), when), ((when,), value))
            ]
        stored = self._store_cuts(uses)

        for write in self.saved_stores:
            self.launches.add(self._clearing(write))
        results = self._gathers(list(zip(pieces, uses, strict=False)), stored)
        for results_of_one in self._by_buffer(results).values():
            for result in self._initialised(results_of_one, unset):
                self.launches.add(result)
        for name in unset:
            if name not in self.plan.temporaries:
                self.plan.fill(next(own for own in self.cotangents.values() if own.name == name))
        for use in uses[len(pieces) :][: len(scatters)]:
            self.launches.add(self._scatter(use, stored))
        self.launches.add_together(
            [self._result(context, place, stored(value), stored(when)) for context, place, value, when in in_place]
        )
        for write in self.cleared:
            self.launches.add(self._clearing(write))
        sites = self.builder.sites
        self.launches.write(
            self.plan,
            sites | {self.cotangents[name].name: site for name, site in sites.items() if name in self.cotangents},
        )

    def _store_cuts(self, uses: Sequence[Use]) -> Rewrite:
        """Gives the function that puts loads in their place."""
        graph, loads = self.graph, dict[Node, Node]()
        for node, cut in (cuts := choose_cuts(graph, uses, self.pullback.shared)).items():
            loads[node] = self._temporary("cut", cut.variables, node.type)
        stored = graph.rewriter(loads.get)
        for node, cut in cuts.items():
            value = graph.rebuilt(node, list(map(stored, node.args)))
            value = safe(graph, graph.when(cut.guards, value), Facts(graph))
            self.launches.add(self._result(Context(cut.variables), loads[node], value))
        return stored

    def _gathers(self, pieces: Sequence[tuple[_Piece, Use]], stored: Rewrite) -> list[Result]:
        graph, terms = self.graph, dict[tuple[tuple[Index, ...], Node], list[ir.Expr]]()
        for piece, use in pieces:
            facts = Facts(graph, variables=use.axes)
            value, *guards = (graph.substitute(stored(own), use.values) for own in (use.value, *use.guards))
            tests = facts.needed(piece.solution.tests)
            if (
                tests
                and (use.sums or has_fold(value))
                and not guards
                and (padded := with_zeros(graph, tests, value, facts))
            ):
                tests, value = [], padded
            value = graph.when(*summed(graph, use.sums, facts.needed((*tests, *guards)), value))
            place = self._load(piece.load.data.memory, piece.solution.indices, piece.load.type, piece.load.data.path)
            terms.setdefault((use.axes, place), []).append(value)
        for load, margins in self.padded:
            axes = _indices(
                axes_for(
                    graph, [Index("i", build.ZERO.type, box=(build.ZERO, own)) for own in margins.extents]
                ).values()
            )
            terms.setdefault((axes, self._load(load.data.memory, axes, load.type, load.data.path)), []).append(
                margins.gathered(graph, axes)
            )
        return [self._adding(axes, place, self._total(values)) for (axes, place), values in terms.items()]

    def _by_buffer(self, results: Sequence[Result]) -> dict[str, list[Result]]:
        """The padded temporaries come first."""
        found: dict[str, list[Result]] = {own.memory.name: [] for _, own in self.padded}
        for result in results:
            found.setdefault(result.name, []).append(result)
        return found

    def _adding(self, axes: tuple[Index, ...], place: Node, value: ir.Expr) -> Result:
        inside = Facts(self.graph, variables=axes).needed(demands(self.graph, place))
        return Result(axes, place, value, "add", self.graph.when(inside, ir.TRUE))

    def _initialised(self, results: list[Result], unset: list[str]) -> list[Result]:
        """Those of one buffer. If it is unset, and some can set all of it, they do."""
        for first in results if results and results[0].name in unset else ():
            if places := self._share(first):
                unset.remove(first.name)
                found = {own.place: own for own in results if own.axes == first.axes and own.place in places}
                setting = (found.get(own) or self._adding(first.axes, own, build.const(0, own.type)) for own in places)
                return [
                    *(replace(own, kind="set") for own in setting),
                    *(own for own in results if own not in found.values()),
                ]
        return results

    def _share(self, result: Result) -> list[Node]:
        """All scalars that belong to a point of its axes, if those cover the buffer but for short constant axes."""
        graph, memory, options, axes = self.graph, result.place.data.memory, list[list[ir.Expr]](), list(result.axes)
        for index, extent in zip(result.place.args, memory.extents, strict=False):
            form, count = graph.form(index), build.integer_value(extent)
            if (
                axes
                and (stride := form.coefficient(axes[0])) > 0
                and form.terms == {axes[0]: stride}
                and form.constant in range(stride)
            ):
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
            fields = [own if isinstance(own, str) else None for own in path]
            places.append(self._load(memory, (*indices, *steps), scalar_at(memory.element, path), fields))
        return places

    def _scatter(self, use: Use, stored: Rewrite) -> Result:
        graph = self.graph
        update = graph.substitute(stored(use.value), use.values)
        place = update.args[0] if isinstance(update, Node) else None
        assert isinstance(place, Node)
        guards = Facts(graph, variables=use.axes).needed(
            graph.substitute(stored(own), use.values) for own in use.guards
        )
        (_, outside), *loops = levels(graph, use.sums, guards)
        value: ir.Expr = update
        for var, (bounds, tests) in zip(reversed(use.sums), reversed(loops), strict=True):
            value = graph.fold(EACH, var, *loop_bounds(graph, var, bounds), graph.when(tests, value))
        return Result(use.axes, place, graph.when(outside, value), "update")


def _indices(exprs: Iterable[ir.Expr]) -> tuple[Index, ...]:
    return tuple(own for own in exprs if isinstance(own, Index))


def _use_of(graph: Graph, piece: _Piece) -> Use:
    """Without a sum, tests of data are part of the value, and are stored with it if it is."""
    guards, solution = piece.term.context.guards, piece.solution
    first = next((at for at, own in enumerate(guards) if not is_pure(own) and not solution.sums), len(guards))
    value, whole = graph.when(guards[first:], piece.term.value), None if piece.is_alone else piece.load
    return Use(solution.variables, solution.values, solution.sums, guards[:first], value, whole=whole)
