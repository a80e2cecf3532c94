"""Solves a load's indices for its variables, so that each element of a cotangent can gather its terms.

| The load | The element `e` takes |
|---|---|
| `a[i + 1]` | `i = e - 1`, if that is in range |
| `a[i + 1]` with `wrap` | `i = (e - 1) % N` |
| `a[i + 1]` with `clamp` | `i = e - 1`, and at the last element also `i = e` |
| `a[i + k]` | The sum over `k`, with `i = e - k` |
| `a[2 * i + k]` | For `e = 2 * q + r` and each `r`, the sum over the `k = 2 * m + r`, with `i = q - m` |
| `a[64 * i + k]`, for `k` below 64 | `i = e / 64` and `k = e % 64` |
| `a[i / 2]` | `i = 2 * e` and `i = 2 * e + 1` |
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from krn.compiler import build, ir
from krn.compiler.borders import bordered_expression
from krn.compiler.gradients.kernels.gathers.facts import Facts, extreme
from krn.compiler.gradients.kernels.gathers.graph import Form, Graph, Index, Node, free, is_pure
from krn.compiler.gradients.kernels.gathers.pullback import Term
from krn.compiler.gradients.kernels.gathers.sums import can_sum, extents_of
from krn.compiler.gradients.kernels.model import MAX_AXES
from krn.dsl.types import I64, Border

_MAX_OFFSET, _MAX_STRIDE, _MAX_CASES = 8, 4, 27


class NoInverseError(Exception):
    """The load's adjoint is a scatter, unless padding helps."""

    def __init__(self, padded_axis: int | None = None) -> None:
        self.padded_axis = padded_axis  # whose border is in the way


class Axis(NamedTuple):
    """An index of the element is `stride * var`, and a constant below the stride."""

    position: int
    stride: int
    var: Index


@dataclass(frozen=True)
class Solution:
    """For one element: the term's variables have these values, and the rest are summed where the tests hold."""

    indices: tuple[ir.Expr, ...]  # of the element; each has an axis, or else follows from the others
    sums: tuple[Index, ...]
    axes: tuple[Axis, ...] = ()
    values: dict[Index, ir.Expr] = field(default_factory=dict)
    tests: tuple[ir.Expr, ...] = ()

    @property
    def variables(self) -> tuple[Index, ...]:
        return tuple(own.var for own in self.axes)


def solutions(graph: Graph, load: Node, term: Term) -> list[Solution]:
    """Their terms add up. Raises `NoInverseError`."""
    if not load.free or not all(map(is_pure, load.args)):
        raise NoInverseError
    solver, found = _Solver(graph, load, term), [Solution(load.args, term.context.variables)]
    for position in sorted(range(len(load.args)), key=lambda at: len(free(load.args[at]))):
        found = [new for old in found for new in solver.solved(old, position)]
        if len(found) > _MAX_CASES:
            raise NoInverseError(solver.split_axis)
    found = [solver.finished(own) for own in found]
    for own in found:
        guards = [graph.substitute(guard, own.values) for guard in term.context.guards]
        if len(own.axes) > MAX_AXES or not can_sum(graph, own.sums, guards):
            raise NoInverseError
    return found


class _Solver:
    def __init__(self, graph: Graph, load: Node, term: Term) -> None:
        self.graph, self.load, self.extents = graph, load, extents_of(graph, load)
        self.split_axis: int | None = None  # the last whose border gave several cases
        self.facts = Facts(graph, variables=term.context.variables).given(*term.context.guards)

    def rule(self, position: int) -> Border | None:
        """`zero` needs nothing: what lies outside is no element's term."""
        rule = (*self.load.data.rules, *[None] * len(self.load.args))[position]
        is_inside = self.facts.hold(self.graph.op("inside", self.load.args[position], self.extents[position]))
        return None if rule == "zero" or is_inside else rule

    def with_axis(self, known: Solution, position: int, stride: int = 1, residue: int = 0) -> tuple[Solution, Index]:
        graph = self.graph
        var = Index(
            "e", I64, box=(build.ZERO, graph.op("div", graph.op("add", self.extents[position], stride - 1), stride))
        )
        indices = _with(known.indices, position, graph.of_form(Form({var: stride}, residue)))
        return replace(known, indices=indices, axes=tuple(sorted((*known.axes, Axis(position, stride, var))))), var

    def solved(self, known: Solution, position: int) -> Iterator[Solution]:
        graph, rule = self.graph, self.rule(position)
        index = graph.substitute(self.load.args[position], known.values)
        form = graph.form(index)
        if free(index).isdisjoint(known.sums):
            if rule and free(index):
                raise NoInverseError(position)
            index = graph.node(bordered_expression(rule, index, self.extents[position])) if rule else index
            yield replace(known, indices=_with(known.indices, position, index))
        elif rule:
            yield from self.bordered(known, position, rule, form)
        elif quotient := _quotient_in(form, known.sums):
            known, element = self.with_axis(known, position)
            dividend, divisor = graph.form(quotient.args[0]), build.integer_value(quotient.args[1]) or 0
            wanted = (graph.form(element) - form.without(quotient)) * (form.terms[quotient] * divisor)
            yield from (self.equated(known, dividend, wanted + rest, position) for rest in range(divisor))
        elif (stride := abs(form.terms[self.best(known, form, position)])) > 1 and _has_residues(
            form, stride, known.sums
        ):
            yield from self.by_residues(known, position, form, stride)
        else:
            known, element = self.with_axis(known, position)
            yield self.equated(known, form, graph.form(element), position)

    def by_residues(self, known: Solution, position: int, form: Form, stride: int) -> Iterator[Solution]:
        graph = self.graph
        if (var := next((own for own in known.sums if form.coefficient(own) % stride), None)) is None:
            known, element = self.with_axis(known, position, stride, form.constant % stride)
            unit = Form({term: factor // stride for term, factor in form.terms.items()}, form.constant // stride)
            yield self.equated(known, unit, graph.form(element), position)
            return
        for residue in range(stride):
            begin, end = (graph.op("div", graph.op("add", own, stride - 1 - residue), stride) for own in var.edges)
            count, part = build.integer_value(graph.op("sub", end, begin)), Index(var.name, I64, box=(begin, end))
            value = graph.of_form(graph.form(begin if count == 1 else part) * stride + residue)
            sums = tuple(part if own is var else own for own in known.sums if own is not var or count != 1)
            if count is None or count > 0:
                rest = form.without(var) + graph.form(value) * form.terms[var]
                yield from self.by_residues(
                    replace(self.with_value(known, var, value), sums=sums), position, rest, stride
                )

    def best(self, known: Solution, form: Form, position: int) -> Index:
        """The variable to solve for: by the widest step, then by running along the array, then the outermost."""
        graph, sizes = self.graph, set(self.graph.form(self.extents[position]).terms)
        found = [var for var in known.sums if var in form.terms]
        if not free(*(own for own in form.terms if own not in found)).isdisjoint(known.sums):
            raise NoInverseError

        def merit(var: Index) -> tuple[int, bool, bool]:
            length = graph.gap(*var.edges[::-1]) if var.is_boxed else Form({})
            return abs(form.terms[var]), any(length.coefficient(own) > 0 for own in sizes), bool(length.terms)

        return max(found, key=merit)

    def equated(self, known: Solution, form: Form, wanted: Form, position: int) -> Solution:
        graph, var = self.graph, self.best(known, form, position)
        step, rest = form.terms[var], form.without(var)
        if abs(step) == 1:
            return self.with_value(known, var, graph.of_form((wanted - rest) * step))
        moving = Form({own: n for own, n in rest.terms.items() if own in known.sums})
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
        sums = tuple(own for own in known.sums if own is not var)
        return replace(known, sums=sums, values=values, tests=tuple(map(of, known.tests)))

    def bordered(self, known: Solution, position: int, rule: Border, form: Form) -> Iterator[Solution]:
        graph, extent, var = self.graph, self.extents[position], self.best(known, form, position)
        (known, element), rest = self.with_axis(known, position), form.without(var)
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
        graph, axes, tests = self.graph, list[Index](), list(found.tests)
        for own in found.variables:
            name = next((var.name for var, value in found.values.items() if own in free(value)), "i")
            axes.append(graph.variable(name, own.box, axes, "axis"))
        for var, value in found.values.items():
            tests += [
                graph.op(op, value, edge) for op, edge in zip(("ge", "lt"), var.box, strict=True) if edge is not None
            ]
        return moved_to(graph, replace(found, tests=tuple(tests)), axes)


def _quotient_in(form: Form, unknowns: Sequence[Index]) -> Node | None:
    match [own for own in form.terms if not free(own).isdisjoint(unknowns)]:
        case [Node("div", (_, ir.Const(divisor))) as term] if 1 < divisor <= _MAX_STRIDE and abs(form.terms[term]) == 1:
            return term
    return None


def _has_residues(form: Form, stride: int, unknowns: Sequence[Index]) -> bool:
    """Whether at most one variable, which has a box, decides its remainder."""
    others = [term for term, factor in form.terms.items() if factor % stride]
    return (
        stride <= _MAX_STRIDE
        and len(others) <= 1
        and all(isinstance(own, Index) and own in unknowns and own.is_boxed for own in others)
    )


def moved_to(graph: Graph, solution: Solution, axes: Sequence[Index]) -> Solution:
    """With other variables for its axes."""
    change = dict[Index, ir.Expr](zip(solution.variables, axes, strict=True))
    return Solution(
        tuple(graph.substitute(own, change) for own in solution.indices),
        solution.sums,
        tuple(own._replace(var=var) for own, var in zip(solution.axes, axes, strict=True)),
        {var: graph.substitute(value, change) for var, value in solution.values.items()},
        tuple(graph.substitute(own, change) for own in solution.tests),
    )


def _with(items: tuple[ir.Expr, ...], position: int, new: ir.Expr) -> tuple[ir.Expr, ...]:
    return (*items[:position], new, *items[position + 1 :])
