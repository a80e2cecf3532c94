"""Work that few tiles meet, such as a point source or a probe. Tiles in the interior leave it out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

from krn.compiler import build, ir
from krn.compiler.linear import Definitions, Linear, expression, linear
from krn.compiler.nest.pipelines import Bounds
from krn.compiler.passes.promote import frozen
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import map_blocks, walk, without_lines
from krn.dsl.types import I64

Box: TypeAlias = tuple[Bounds | None, ...]  # None for all of an axis
_THIN = 16
_MIRRORED = {"eq": "eq", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def is_thin(box: Box) -> bool:
    lengths = (linear(bounds[1]) - linear(bounds[0]) for bounds in box if bounds)
    return any(not length.terms and length.constant <= _THIN for length in lengths)


def without_patches(kernel: ir.Kernel, body: ir.Block) -> tuple[ir.Block, list[Box]]:
    """The body for positions outside some thin boxes, and those boxes."""
    definitions, boxes = Definitions(body, kernel.scalars), list[Box]()
    named = {each.var: each.value for each in walk(body) if isinstance(each, ir.Let) and not each.var.mutable}

    def tests(condition: ir.Expr) -> Iterator[ir.Expr]:
        for test in build.conjuncts(condition):
            yield from tests(named[test]) if isinstance(test, ir.Var) and test in named else (test,)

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
                boxes.append(box)
                result += visit(statement.otherwise)
            else:
                result.append(map_blocks(statement, visit))
        return tuple(result)

    rest = visit(body)
    return simplify_block(frozen(simplify_block(rest))) if boxes else body, boxes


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
