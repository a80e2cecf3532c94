"""Solves a load's indices for its variables, so that each element of a cotangent can gather its terms.

| The load | The element `e` takes |
|---|---|
| `a[i + 1]` | `i = e - 1`, if that is in range |
| `a[i + 1]` with `wrap` | `i = (e - 1) % N` |
| `a[i + 1]` with `clamp` | `i = e - 1`, and at the last element also `i = e` |
| `a[i + k]` | The sum over `k`, with `i = e - k` |
| `a[2 * i + k]` | Likewise, where 2 divides `e - k`. If `k` is below 2, `e` tells both. |
| `a[i / 2]` | `i = 2 * e` and `i = 2 * e + 1` |
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from krn.compiler import build, ir
from krn.compiler.borders import bordered_expression
from krn.compiler.gradients.kernels.gathers.facts import Facts, extreme
from krn.compiler.gradients.kernels.gathers.graph import Form, Graph, Index, Node, free, is_pure
from krn.compiler.gradients.kernels.gathers.pullback import Term
from krn.compiler.gradients.kernels.gathers.sums import can_sum, extents_of
from krn.compiler.gradients.kernels.model import MAX_AXES
from krn.dsl.types import Border

_MAX_OFFSET, _MAX_STRIDE, _MAX_CASES = 8, 4, 27


class NoInverseError(Exception):
    """The load's adjoint is a scatter, unless padding helps."""

    def __init__(self, padded_axis: int | None = None) -> None:
        self.padded_axis = padded_axis  # whose border is in the way


@dataclass(frozen=True)
class Solution:
    """For one element: the term's variables have these values, and the others are summed where the tests hold."""

    indices: tuple[ir.Expr, ...]  # of the element: an axis, or else what follows from the axes
    axes: tuple[Index, ...] = ()
    values: dict[Index, ir.Expr] = field(default_factory=dict)
    tests: tuple[ir.Expr, ...] = ()

    def sums(self, term: Term) -> list[Index]:
        return [var for var in term.context.variables if var not in self.values]

    def guards(self, graph: Graph, term: Term) -> list[ir.Expr]:
        return [*self.tests, *(graph.substitute(own, self.values) for own in term.context.guards)]


def solutions(graph: Graph, load: Node, term: Term) -> list[Solution]:
    """Their terms add up. Raises `NoInverseError`."""
    if not load.free or not all(map(is_pure, load.args)):
        raise NoInverseError
    solver, found = _Solver(graph, load, term), [Solution(load.args)]
    for position in sorted(range(len(load.args)), key=lambda at: len(free(load.args[at]))):
        found = [new for old in found for new in solver.solved(old, position)]
    if len(found) > _MAX_CASES:
        raise NoInverseError(solver.split_axis)
    found = [solver.finished(own) for own in found]
    if not all(len(own.axes) <= MAX_AXES and can_sum(graph, own.sums(term), own.guards(graph, term)) for own in found):
        raise NoInverseError
    return found


class _Solver:
    def __init__(self, graph: Graph, load: Node, term: Term) -> None:
        self.graph, self.load, self.variables = graph, load, term.context.variables
        self.extents = extents_of(graph, load)
        self.split_axis: int | None = None  # the last whose border gave several cases
        self.facts = Facts(graph, variables=self.variables).given(*term.context.guards)
        self.positions = [Index("e", build.ZERO.type, box=(build.ZERO, own)) for own in self.extents]

    def rule(self, position: int) -> Border | None:
        """`zero` needs nothing: what lies outside is no element's term."""
        rule = (*self.load.data.rules, *[None] * len(self.load.args))[position]
        is_inside = self.facts.hold(self.graph.op("inside", self.load.args[position], self.extents[position]))
        return None if rule == "zero" or is_inside else rule

    def solved(self, known: Solution, position: int) -> Iterator[Solution]:
        graph, rule, element = self.graph, self.rule(position), self.positions[position]
        index = graph.substitute(self.load.args[position], known.values)
        if free(index).isdisjoint(self.variables):
            if rule:
                raise NoInverseError(position)
            yield replace(known, indices=_with(known.indices, position, index))
            return
        known, form = replace(known, indices=_with(known.indices, position, element)), graph.form(index)
        if rule:
            yield from self.bordered(known, position, rule, form)
        elif quotient := self.quotient_in(form):
            dividend, divisor = graph.form(quotient.args[0]), build.integer_value(quotient.args[1]) or 0
            wanted = (graph.form(element) - form.without(quotient)) * (form.terms[quotient] * divisor)
            yield from (self.equated(known, dividend, wanted + rest, position) for rest in range(divisor))
        else:
            yield self.equated(known, form, graph.form(element), position)

    def quotient_in(self, form: Form) -> Node | None:
        match [own for own in form.terms if not free(own).isdisjoint(self.variables)]:
            case [Node("div", (_, ir.Const(divisor))) as term] if (
                1 < divisor <= _MAX_STRIDE and abs(form.terms[term]) == 1
            ):
                return term
        return None

    def unknowns(self, form: Form) -> list[Index]:
        found = [var for var in self.variables if var in form.terms]
        if not free(*(own for own in form.terms if own not in found)).isdisjoint(self.variables):
            raise NoInverseError
        return found

    def best(self, form: Form, position: int) -> Index:
        """The variable to solve for: by the widest step, then by running along the array, then the outermost."""
        graph, sizes = self.graph, set(self.graph.form(self.extents[position]).terms)

        def merit(var: Index) -> tuple[int, bool, bool]:
            length = graph.gap(*var.edges[::-1]) if var.is_boxed else Form({})
            return abs(form.terms[var]), any(length.coefficient(own) > 0 for own in sizes), bool(length.terms)

        return max(self.unknowns(form), key=merit)

    def equated(self, known: Solution, form: Form, wanted: Form, position: int) -> Solution:
        graph, var = self.graph, self.best(form, position)
        step, rest = form.terms[var], form.without(var)
        if abs(step) == 1:
            return self.with_value(known, var, graph.of_form((wanted - rest) * step))
        moving = Form({own: n for own, n in rest.terms.items() if own in self.variables})
        low, high = (extreme(graph, graph.of_form(moving), side) for side in (False, True))
        if moving.terms and low and high and step > 0 and Facts(graph).show(graph.gap(low, high) + (step - 1)):
            value = graph.op("div", graph.of_form(wanted - (rest - moving) - graph.form(low)), step)
            return self.equated(self.with_value(known, var, value), rest, wanted - graph.form(value) * step, position)
        if abs(step) > _MAX_STRIDE:
            raise NoInverseError
        gap = graph.of_form((wanted - rest) * (1 if step > 0 else -1))
        known = replace(known, tests=(*known.tests, graph.op("eq", graph.op("mod", gap, abs(step)), 0)))
        return self.with_value(known, var, graph.op("div", gap, abs(step)))

    def with_value(self, known: Solution, var: Index, value: ir.Expr) -> Solution:
        def of(expr: ir.Expr) -> ir.Expr:
            return self.graph.substitute(expr, {var: value})

        values = {own: of(old) for own, old in known.values.items()} | {var: value}
        return replace(known, values=values, tests=tuple(map(of, known.tests)))

    def bordered(self, known: Solution, position: int, rule: Border, form: Form) -> Iterator[Solution]:
        graph, element, extent = self.graph, self.positions[position], self.extents[position]
        var = self.best(form, position)
        rest = form.without(var)
        if form.terms[var] != 1 or not Facts(graph).hold(graph.op("inside", var, extent)):
            raise NoInverseError(position)
        if rule == "wrap":
            yield self.with_value(known, var, graph.op("mod", graph.of_form(graph.form(element) - rest), extent))
            return
        if rest.terms or abs(offset := rest.constant) > _MAX_OFFSET:
            raise NoInverseError(position)
        # Neither rule brings two indices further apart, and the variable itself is inside.
        self.split_axis, side = position, 1 if offset > 0 else -1
        yield self.with_value(known, var, graph.op("sub", element, offset))
        for distance in range(-offset if rule == "mirror" else 0, offset, side):
            index = graph.op("add", element, offset - distance)
            is_past = graph.op("ge", index, extent) if side > 0 else graph.op("lt", index, 0)
            if rule == "clamp":
                tests = [graph.op("eq", element, graph.op("sub", extent, 1) if side > 0 else 0)]
            else:
                tests = [is_past, graph.op("eq", graph.node(bordered_expression(rule, index, extent)), element)]
            yield self.with_value(replace(known, tests=(*known.tests, *tests)), var, graph.op("sub", element, distance))

    def finished(self, found: Solution) -> Solution:
        """With the axes that other loads use too, and with each solved variable inside its box."""
        graph, axes = self.graph, dict[Index, ir.Expr]()
        for own in (own for own in self.positions if own in found.indices):
            name = next((var.name for var, value in found.values.items() if own in free(value)), "i")
            axes[own] = graph.variable(name, own.box, [var for var in axes.values() if isinstance(var, Index)], "axis")
        tests = list(found.tests)
        for var, value in found.values.items():
            tests += [
                graph.op(op, value, edge) for op, edge in zip(("ge", "lt"), var.box, strict=True) if edge is not None
            ]
        indices = tuple(graph.substitute(own, axes) for own in found.indices)
        if not free(*indices).isdisjoint(self.variables):
            raise NoInverseError
        return moved_to(graph, Solution(found.indices, tuple(axes), found.values, tuple(tests)), list(axes.values()))


def moved_to(graph: Graph, solution: Solution, axes: Sequence[ir.Expr]) -> Solution:
    """With other variables for its axes."""
    change = dict(zip(solution.axes, axes, strict=True))
    return Solution(
        tuple(graph.substitute(own, change) for own in solution.indices),
        tuple(own for own in axes if isinstance(own, Index)),
        {var: graph.substitute(value, change) for var, value in solution.values.items()},
        tuple(graph.substitute(own, change) for own in solution.tests),
    )


def _with(items: tuple[ir.Expr, ...], position: int, new: ir.Expr) -> tuple[ir.Expr, ...]:
    return (*items[:position], new, *items[position + 1 :])
