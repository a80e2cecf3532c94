"""Turns a stage's affine guard into the bounds of its row, so that a triangle costs only its own points.

for j in 0..N { if j <= i && ... { } }        for j in 0..min(N, i + 1) { if ... { } }
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from krn.compiler import build, ir
from krn.compiler.linear import expression
from krn.compiler.nest.affine import Affine, Form
from krn.compiler.nest.model import Axis, Stage, with_body
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import without_lines


@dataclass(frozen=True)
class RowLimits:
    """In terms of the other axes."""

    begins: list[ir.Expr] = field(default_factory=list)
    ends: list[ir.Expr] = field(default_factory=list)


def without_guard(kernel: ir.Kernel, stage: Stage, along: Axis) -> tuple[Stage, RowLimits]:
    others, tests = [axis for axis in stage.axes if axis is not along], list[Form]()

    def opened(body: ir.Block) -> ir.Block:
        """An interior loses only the tests that the whole body has."""
        *before, guard = without_lines(body) or (None,)
        if not isinstance(guard, ir.If) or guard.otherwise or guard.rare:
            return body
        if not all(isinstance(each, ir.Let) for each in before):
            return body
        affine, rest = Affine(kernel, body, others), list[ir.Expr]()
        for conjunct in affine.conjuncts(guard.condition):
            forms = affine.at_least_zero(conjunct, {along.var: (along.begin, along.end)})
            is_bound = bool(forms) and all(abs(form.coefficient(along.var)) == 1 for form in forms)
            tests.extend(forms if is_bound and body is stage.body else ())
            rest += [] if is_bound and all(form in tests for form in forms) else [conjunct]
        inner = replace(guard, condition=build.all_of(rest))
        return simplify_block(tuple(inner if each is guard else each for each in body)) if tests else body

    body = opened(stage.body)
    if not tests:
        return stage, RowLimits()
    begins = [expression(form.without(along.var) * -1) for form in tests if form.coefficient(along.var) > 0]
    ends = [expression(form.without(along.var) + 1) for form in tests if form.coefficient(along.var) < 0]
    return with_body(stage, lambda own: body if own is stage.body else opened(own)), RowLimits(begins, ends)
