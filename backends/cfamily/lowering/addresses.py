"""Where accesses lie in memory, as linear forms, so that neighbours can be told."""

from __future__ import annotations

from dataclasses import dataclass

from krn.compiler import build, ir
from krn.compiler.linear import Linear, linear
from krn.compiler.traverse import (
    MemoryAccess,
    expressions_of,
    subexpressions,
    usual_statements,
    variables_in,
    walk,
)
from krn.dsl.types import I64

_MOST_NODES = 64  # of a definition that is written out in its uses
_WEIGHTS = dict.fromkeys(ir.APPROXIMATE, 24) | dict.fromkeys(("div", "mod", "sqrt"), 8)


@dataclass(frozen=True)
class Address:
    rows: tuple[tuple[Linear[ir.Expr], ir.Expr], ...]  # the indices whose stride the launch fixes, with that stride
    column: Linear[ir.Expr]  # the others, times their strides

    @property
    def line(self) -> Address:
        """What it shares with the elements at a constant distance."""
        return Address(self.rows, Linear(self.column.terms))


def is_fixed(*exprs: ir.Expr) -> bool:
    return not any(var.mutable for var in variables_in(*exprs))


class Addresses:
    def __init__(self, block: ir.Block = ()) -> None:
        self.definitions: dict[ir.Var, Linear[ir.Expr]] = {}
        for statement in walk(block):
            if isinstance(statement, ir.Let):
                self.learn(statement)

    def learn(self, let: ir.Let) -> None:
        if let.var.type == I64 and is_fixed(let.var, let.value):
            form = linear(let.value, self.definitions)
            if all(isinstance(term, ir.Var) for term in form.terms):
                self.definitions[let.var] = form

    def of(self, place: ir.Place) -> Address:
        rows, column = [], linear(place.memory.shift)
        for index, stride in zip(place.indices, place.memory.strides, strict=True):
            form, step = linear(index, self.definitions), build.integer_value(stride)
            if step is None:
                rows.append((form, stride))
            else:
                column += form * step
        return Address(tuple(rows), column)


def buffer_accesses(block: ir.Block) -> list[MemoryAccess]:
    accesses = (statement for statement in usual_statements(block) if isinstance(statement, MemoryAccess))
    return [access for access in accesses if access.place.memory.space == ir.Space.BUFFER]


def cost(block: ir.Block) -> int:
    """Roughly, the number of instructions in its code."""
    statements = [statement for statement in walk(block) if not isinstance(statement, ir.Line)]
    nodes = (node for statement in statements for expr in expressions_of(statement) for node in subexpressions(expr))
    return len(statements) + sum(_WEIGHTS.get(node.name, 1) for node in nodes if isinstance(node, ir.Op))
