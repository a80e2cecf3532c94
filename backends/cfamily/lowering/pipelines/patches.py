"""Work that few points have, such as a point source, a probe or a fixed rim. Tiles in the interior leave it out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from krn.backends.cfamily.lowering.addresses import is_fixed
from krn.backends.cfamily.lowering.pipelines.fetches import Fetch, SafeLoad, Tests
from krn.compiler import build, ir
from krn.compiler.linear import Definitions, Linear, expression, linear
from krn.compiler.nest.pipelines import Bounds
from krn.compiler.passes.promote import frozen
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import assigned_in, defined_by, map_blocks, used_in, without_lines
from krn.dsl.types import I64

Box: TypeAlias = tuple[Bounds | None, ...]  # None for all of an axis
_THIN = 16
_MIRRORED = {"eq": "eq", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def is_thin(box: Box) -> bool:
    lengths = (linear(bounds[1]) - linear(bounds[0]) for bounds in box if bounds)
    return any(not length.terms and length.constant <= _THIN for length in lengths)


def without_patches(kernel: ir.Kernel, body: ir.Block) -> tuple[ir.Block, list[Box]]:
    """The body for positions outside some thin boxes, and those boxes."""
    boxes: list[Box] = []

    def left_out(branch: ir.If, box: Box) -> ir.Block:
        boxes.append(box)
        return branch.otherwise

    rest = _map_patches(kernel, body, left_out)
    return simplify_block(frozen(simplify_block(rest))) if boxes else body, boxes


def with_rare_patches(kernel: ir.Kernel, body: ir.Block) -> ir.Block:
    """They then stay branches, where others become selects."""
    return _map_patches(kernel, body, lambda branch, _: (replace(branch, rare=not branch.otherwise),))


def with_rare_rims(body: ir.Block) -> ir.Block:
    """Computes a launch's result at all points, and mends those outside its box afterwards.

    if inside { v = f(u) } else { v = old }        becomes        v = f(u); if !inside { v = old }
    """
    result: list[ir.Statement] = []
    for branch in body:
        if isinstance(branch, ir.If) and branch.otherwise:
            mended = {each.var for each in branch.otherwise if isinstance(each, ir.Assign)}
            is_total = all(isinstance(each, ir.Let | ir.Assign | ir.Line | Fetch | SafeLoad) for each in branch.then)
            changed = assigned_in(branch.then) - {defined_by(each) for each in branch.then}
            if is_total and changed <= mended - used_in(branch.otherwise) and is_fixed(branch.condition):
                result += *branch.then, ir.If(build.negate(branch.condition), branch.otherwise, rare=True)
                continue
        result.append(branch)
    return tuple(result)


def _map_patches(kernel: ir.Kernel, body: ir.Block, function: Callable[[ir.If, Box], ir.Block]) -> ir.Block:
    definitions = Definitions(body, kernel.scalars)
    tests = Tests(body).of

    def box_of(branch: ir.If) -> Box:
        conditions, inner = [*tests(branch.condition)], branch
        while len(only := without_lines(inner.then)) == 1 and not inner.otherwise and isinstance(only[0], ir.If):
            inner = only[0]
            conditions += () if inner.otherwise else tests(inner.condition)
        return tuple(_bounds(axis.var, conditions, definitions) for axis in kernel.axes)

    def visit(block: ir.Block) -> ir.Block:
        result: list[ir.Statement] = []
        for statement in block:
            if isinstance(statement, ir.If) and is_thin(box := box_of(statement)):
                result += function(replace(statement, otherwise=visit(statement.otherwise)), box)
            else:
                result.append(map_blocks(statement, visit))
        return tuple(result)

    return visit(body)


def _bounds(position: ir.Var, tests: list[ir.Expr], definitions: Definitions) -> Bounds | None:
    """A thin range outside which one of the tests fails."""
    begins, ends = list[Linear[ir.Expr]](), list[Linear[ir.Expr]]()
    for test in tests:
        if isinstance(test, ir.Op) and test.name in _MIRRORED and test.args[0].type == I64:
            a, b = map(definitions.form, test.args)
            for name, moving, fixed in ((test.name, a, b), (_MIRRORED[test.name], b, a)):
                if moving.terms == {position: 1} and definitions.is_fixed(*fixed.terms):
                    begins += [fixed - moving.constant + (name == "gt")] * (name in ("eq", "gt", "ge"))
                    ends += [fixed - moving.constant + (name != "lt")] * (name in ("eq", "lt", "le"))
    ranges = ((expression(begin), expression(end)) for begin in begins for end in ends)
    return next((bounds for bounds in ranges if is_thin((bounds,))), None)
