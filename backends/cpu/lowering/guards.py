"""Turns a stage's guard into the bounds of its row, so that a triangle costs only its own points.

for j in 0..N { if j <= i && ... { } }        for j in 0..min(N, i + 1) { if ... { } }
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from krn.compiler import build, ir
from krn.compiler.linear import expression
from krn.compiler.nest.affine import Affine
from krn.compiler.nest.model import Axis, Stage, with_body
from krn.compiler.traverse import variables_in, without_lines
from krn.dsl.types import I64


@dataclass(frozen=True)
class RowLimit:
    bound: ir.Expr  # in terms of the other axes
    is_end: bool


def _limits(affine: Affine, test: ir.Expr, along: Axis, of_row: set[ir.Var]) -> list[RowLimit]:
    """Those that hold exactly where a test does. Empty if there are none."""
    if isinstance(test, ir.Op) and test.name in ("lt", "ge") and test.args[0].type == I64:
        var, bound = (expression(affine.definitions.form(arg)) for arg in test.args)
        if var is along.var and variables_in(bound) <= of_row:
            return [RowLimit(bound, test.name == "lt")]
    forms = affine.at_least_zero(test, {along.var: (along.begin, along.end)})
    if any(abs(form.coefficient(along.var)) != 1 for form in forms):
        return []
    pairs = ((form.without(along.var), form.coefficient(along.var) < 0) for form in forms)
    return [RowLimit(expression(rest + 1 if is_end else rest * -1), is_end) for rest, is_end in pairs]


def without_guard(kernel: ir.Kernel, stage: Stage, along: Axis) -> tuple[Stage, list[RowLimit]]:
    others, limits = [axis for axis in stage.axes if axis is not along], list[RowLimit]()
    of_row = {*kernel.scalars, *(axis.var for axis in others), *along.tile}

    def opened(body: ir.Block) -> ir.Block:
        """An interior loses only the tests that the whole body has."""
        *before, guard = without_lines(body) or (None,)
        if not isinstance(guard, ir.If) or guard.otherwise or guard.rare:
            return body
        if not all(isinstance(each, ir.Let) for each in before):
            return body
        affine, rest = Affine(kernel, body, others), list[ir.Expr]()
        for conjunct in affine.conjuncts(guard.condition):
            found = _limits(affine, conjunct, along, of_row)
            limits.extend(found if body is stage.body else ())
            rest += [] if found and all(limit in limits for limit in found) else [conjunct]
        # No pass may simplify this: it would not see what the lanes of a fold define and use.
        inner = (replace(guard, condition=build.all_of(rest)),) if rest else guard.then
        return tuple(new for old in body for new in (inner if old is guard else (old,))) if limits else body

    body = opened(stage.body)
    return with_body(stage, lambda own: body if own is stage.body else opened(own)) if limits else stage, limits
