"""The adjoint of a stage as gathers: its launches, in order.

A fold inside a fold, as attention's scores, needs a temporary with more axes than any argument has. The adjoint then
takes the domain in strips, so that its memory stays bounded.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.activity import Activity
from krn.compiler.gradients.kernels.gathers.building import Builder, Context
from krn.compiler.gradients.kernels.gathers.changes import Changes
from krn.compiler.gradients.kernels.gathers.cuts import Use, choose_cuts
from krn.compiler.gradients.kernels.gathers.facts import Facts
from krn.compiler.gradients.kernels.gathers.graph import EACH, Graph, Node, UnsuitedError, free, is_a, nodes_in
from krn.compiler.gradients.kernels.gathers.launches import Launches
from krn.compiler.gradients.kernels.gathers.pullback import Pullback, Term
from krn.compiler.gradients.kernels.gathers.repairs import Repairs
from krn.compiler.gradients.kernels.gathers.results import (
    Result,
    axes_for,
    element,
    element_like,
    length,
    name_of,
    setting,
    temporary,
)
from krn.compiler.gradients.kernels.gathers.sums import can_sum, demands, levels, loop_bounds, safe, summed
from krn.compiler.gradients.kernels.gathers.targets import Targets
from krn.compiler.gradients.kernels.model import MAX_AXES, Range, moved
from krn.compiler.gradients.kernels.plans import Plan, Strips
from krn.compiler.traverse import variables_in
from krn.compiler.writer import Writer
from krn.dsl.types import F32, I64, Scalar, is_half

_STRIP = 1 << 25  # elements of a temporary


def gather(plan: Plan, activity: Activity, cotangents: Mapping[str, ir.Memory], fresh: Collection[str]) -> Plan:
    """Gives a longer plan. Raises `UnsuitedError`."""
    whole = _Adjoint(plan.copy(), activity, activity.flow.stage.domain, cotangents, fresh)
    if (found := whole.axis_for_strips()) is None:
        return whole.finished()
    (axis, width), plan, domain = found, plan.copy(), list(activity.flow.stage.domain)
    own, sums = domain[axis], dict(cotangents)
    for name in (name for name in cotangents if activity.uses(name) and name not in activity.tracked):
        if is_half(cotangents[name].element):  # each strip would round it
            sums[name] = plan.temporary(cotangents[name].name, F32, cotangents[name].extents)
            plan.fill(sums[name])
    for name in fresh:
        plan.fill(cotangents[name])
    first, last = (ir.Var(plan.fresh(name), I64) for name in ("first", "last"))
    domain[axis] = Range(own.var, build.op("max", first, own.begin), build.op("min", last, own.end))
    start = len(plan.steps)
    _Adjoint(plan, activity, domain, sums, ()).finished()
    count = build.op("max", build.op("div", _STRIP, build.op("max", width, 1)), 1)
    plan.steps[start:] = [Strips(first, last, own.begin, own.end, count, tuple(plan.steps[start:]))]
    for name, memory in sums.items():
        if memory is not cotangents[name]:
            plan.for_each_scalar(cotangents[name], _adding(memory))
    return plan


def _adding(source: ir.Memory) -> Callable[[Writer, ir.Place, Scalar], None]:
    def add(out: Writer, place: ir.Place, type_: Scalar) -> None:
        old, term = out.load("old", type_, place), out.load("term", type_.computed_in, moved(place, source))
        out.emit(ir.Store(place, build.cast(build.add(build.widened(old), term), type_)))

    return add


class _Adjoint:
    def __init__(
        self,
        plan: Plan,
        activity: Activity,
        domain: Sequence[Range],
        cotangents: Mapping[str, ir.Memory],
        fresh: Collection[str],
    ) -> None:
        primal, axes = activity.flow.primal, {own.var for own in domain}
        bounds = variables_in(*(bound for own in domain for bound in own[1:])) - axes
        self.plan, self.activity, self.domain, self.cotangents = plan, activity, domain, cotangents
        self.graph = graph = Graph({*primal.scalars, *bounds}, primal.sizes)
        self.builder = Builder(graph, activity, domain)
        for name in (name for name in fresh if name in activity.tracked):
            plan.fill(cotangents[name])
        self.changes = Changes(graph, self.builder, plan, cotangents)
        pullback = Pullback(graph, self.builder, self.changes.seeds)
        sites = [(self._of_cotangent(target), term) for target, term in pullback.sites]
        self.in_place = self.changes.transformed([own for own in sites if name_of(own[0]) in self.changes.in_place])
        unset = (cotangents[name].name for name in fresh if name not in activity.tracked)
        self.targets = Targets(
            graph, plan, [own for own in sites if name_of(own[0]) not in self.changes.in_place], unset
        )
        self.scatters = [self._scattering(number, *site) for number, site in enumerate(self.targets.scatters)]
        uses = [*self.targets.uses, *self.scatters]
        for variables, _, value, when in self.in_place:
            own = axes_for(graph, variables)
            test = Use(tuple(own.values()), own, (), (), when, self.changes.in_place)
            uses += test, replace(test, guards=(when,), value=value)
        self.cuts = choose_cuts(graph, uses, pullback.shared)

    def _of_cotangent(self, target: Node | ir.Var) -> Node:
        if isinstance(target, ir.Var):
            return element(self.graph, self.cotangents[target.name], ())
        return element_like(self.graph, target, self.cotangents[name_of(target)])

    def _scattering(self, number: int, load: Node, term: Term) -> Use:
        """Over as many axes as it can have. A scalar's terms are first added up within a work-item."""
        graph, context, value = self.graph, term.context, term.value
        inner = [var for var in context.variables[1:] if var not in self.builder.axes]
        if inner and not load.free and can_sum(graph, inner, context.guards):
            outside, value = summed(graph, inner, context.guards, value)
            context = Context(tuple(var for var in context.variables if var not in inner), tuple(outside))
            if not all(map(Facts(graph).hold, demands(graph, load))):
                context = context.under(graph.op("ne", value, 0))
        ties, count = [free(own) for own in context.guards if is_a(own, "bound")], 0
        for var in context.variables[:MAX_AXES]:
            if not var.is_boxed or any(var in own and own & {*context.variables[:count]} for own in ties):
                break
            count += 1
        axes, loops = axes_for(graph, context.variables[:count]), context.variables[count:]
        if not can_sum(graph, loops, context.guards):
            raise UnsuitedError
        return Use(
            tuple(axes.values()), axes, loops, context.guards, graph.make("update", (load, value), value.type, number)
        )

    def axis_for_strips(self) -> tuple[int, ir.Expr] | None:
        """If a temporary outgrows the arguments: an axis of the domain that it has, and its elements for each point."""
        graph, writes, flow = self.graph, self.builder.writes, self.activity.flow
        if flow.stage.group or self.activity.inputs & {*self.activity.tracked}:
            return None
        roots = (root for own in writes for root in (own.place, own.value, *own.context.guards))
        shapes = {load.free for load in nodes_in(roots) if load.name == "load"}
        for cut in self.cuts.values():
            long = {var for var in cut.variables if build.integer_value(graph.op("sub", *var.edges[::-1])) is None}
            if len(long) < 2 or any(long <= own for own in shapes):
                continue
            for axis, var in reversed(list(enumerate(self.builder.axes))):
                if var in long and variables_in(*self.domain[axis][1:]) <= {*flow.primal.scalars}:
                    return axis, build.product(length(graph, *own.edges) for own in cut.variables if own is not var)
        return None

    def finished(self) -> Plan:
        graph, plan, launches = self.graph, self.plan, Launches(self.graph)
        loads = {node: temporary(graph, plan, "stored", cut.variables, node.type) for node, cut in self.cuts.items()}
        stored, results = graph.rewriter(loads.get), list(self.changes.first)
        for node, cut in self.cuts.items():
            value = graph.when(cut.guards, graph.rebuilt(node, list(map(stored, node.args))))
            results.append(setting(graph, cut.variables, loads[node], safe(graph, value, Facts(graph))))
        results += *self.targets.results(stored), *(self._scatter(own, stored) for own in self.scatters)
        repairs = Repairs(graph, plan)
        for result in (own for whole in results for own in repairs.steps(whole)):
            launches.add(result)
        launches.add_together(
            [setting(graph, *own[:2], repairs.exact(stored(own.value)), stored(own.when)) for own in self.in_place]
        )
        for result in self.changes.last:
            launches.add(result)
        for memory in (own for own in self.cotangents.values() if own.name in self.targets.unset):
            plan.fill(memory)
        sites = self.builder.sites
        launches.write(plan, sites | {own.name: sites[name] for name, own in self.cotangents.items() if name in sites})
        return plan

    def _scatter(self, use: Use, stored: Callable[[ir.Expr], ir.Expr]) -> Result:
        graph = self.graph
        value, *guards = (graph.substitute(stored(own), use.values) for own in (use.value, *use.guards))
        place = value.args[0] if isinstance(value, Node) else None
        assert isinstance(place, Node)
        (_, outside), *loops = levels(graph, use.sums, Facts(graph, variables=use.axes).needed(guards))
        for var, (bounds, tests) in zip(reversed(use.sums), reversed(loops), strict=True):
            value = graph.fold(EACH, var, *loop_bounds(graph, var, bounds), graph.when(tests, value))
        return Result(use.axes, place, graph.when(outside, value), "update")
