"""Solves a dimension such as `M + 1` for a shape symbol that stands alone in none.

`compiler.formula.solutions` does the same for a call from Python.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from krn.dsl import tree
from krn.dsl.checker import operators
from krn.dsl.checker.untyped import settle
from krn.dsl.traverse import Part, rewrite, uses, walk
from krn.dsl.types import I64


@dataclass(frozen=True)
class Equation:
    """The length of an axis is `slope * symbol` plus what is known."""

    symbol: tree.Variable
    accessor: tree.Accessor
    axis: int
    slope: int

    def solution(self, length: tree.Expr) -> tree.Expr:
        """It rounds down, so a length that fits no symbol shows when the dimension is compared with it."""

        def without_symbol(part: Part) -> Part | None:
            is_symbol = isinstance(part, tree.Name) and part.variable is self.symbol
            return tree.Constant(length.span, I64, 0) if is_symbol else None

        known = rewrite(self.accessor.dims[self.axis], without_symbol)
        assert known is not None
        rest = operators.chain(["sub"], [length, known], length.span)
        slope = tree.Constant(length.span, I64, self.slope)
        return settle(rest if self.slope == 1 else operators.chain(["div"], [rest, slope], length.span))


def standing_alone(parameters: Sequence[tree.Variable | tree.Accessor]) -> set[tree.Variable]:
    dims = (dim for own in parameters if isinstance(own, tree.Accessor) for dim in own.dims)
    return {dim.variable for dim in dims if isinstance(dim, tree.Name)}


def equations(
    parameters: Sequence[tree.Variable | tree.Accessor], unknown: Collection[tree.Variable]
) -> Iterator[Equation]:
    """For as many of the symbols as can be found. Each may use those before it."""
    left = set(unknown)
    while left and (found := next(_solvable(parameters, left), None)):
        left.remove(found.symbol)
        yield found


def _solvable(parameters: Sequence[tree.Variable | tree.Accessor], unknown: set[tree.Variable]) -> Iterator[Equation]:
    for accessor in (own for own in parameters if isinstance(own, tree.Accessor)):
        for axis, dim in enumerate(accessor.dims):
            symbols = [*{own for own in walk(dim) if isinstance(own, tree.Variable) and own in unknown}]
            if dim and len(symbols) == 1 and (slope := _slope(dim, symbols[0])):
                yield Equation(symbols[0], accessor, axis, slope)


def _slope(node: tree.Expr, symbol: tree.Variable) -> int | None:
    """None unless the symbol is only added, and multiplied by constants."""
    if not uses(node, {symbol}):
        return 0
    if not isinstance(node, tree.Chain) or node.type != I64:
        return 1 if isinstance(node, tree.Name) else None
    slope, left = _slope(node.first, symbol), _constant(node.first)
    for link in node.links:
        other, right = _slope(link.operand, symbol), _constant(link.operand)
        if slope is None or other is None:
            return None
        if link.op in ("add", "sub"):
            slope += other if link.op == "add" else -other
        elif link.op == "mul" and (left or right):
            slope = left * other + slope * right
        elif slope or other:
            return None
        left = 0
    return slope if slope and abs(slope) <= I64.highest else None


def _constant(node: tree.Expr) -> int:
    """0 if it is none."""
    return node.value if isinstance(node, tree.Constant) and isinstance(node.value, int) else 0
