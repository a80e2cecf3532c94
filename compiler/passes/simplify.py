"""Propagates constants and copies, and drops what has no effect. Every result keeps its bits."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.passes.dead_code import remove_dead_code
from krn.compiler.passes.exits import remove_exits
from krn.compiler.passes.flatten import flat_index
from krn.compiler.traverse import assigned_in, map_bodies, map_expressions, substitute
from krn.dsl.types import Scalar


def simplify(kernel: ir.Kernel) -> ir.Kernel:
    return map_bodies(kernel, simplify_block)


def simplify_block(block: ir.Block, keep: Iterable[ir.Var] = ()) -> ir.Block:
    """`keep` names the block's own variables that code after it reads. Assignments to outer ones always stay."""
    return remove_exits(remove_dead_code(_Propagation(assigned_in(block)).block(block), keep))


class _Propagation:
    def __init__(self, assigned: set[ir.Var]) -> None:
        self.assigned = assigned
        self.values: dict[ir.Var, ir.Expr] = {}  # each a constant or another variable
        self.fragile: dict[ir.Var, ir.Expr] = {}  # those of `values` that an assignment can end

    def expr(self, expr: ir.Expr) -> ir.Expr:
        return substitute(expr, self.values)

    def remember(self, var: ir.Var, value: ir.Expr) -> None:
        if isinstance(value, ir.Op) or value is var:
            return
        self.values[var] = value
        if var in self.assigned or value in self.assigned:
            self.fragile[var] = value

    def forget(self, changed: set[ir.Var]) -> None:
        self.drop([var for var, value in self.fragile.items() if var in changed or value in changed])

    def drop(self, variables: list[ir.Var]) -> None:
        for var in variables:
            del self.values[var], self.fragile[var]

    def nested(self, block: ir.Block) -> ir.Block:
        """What is learnt in a block may name its variables, so none of it lasts; what it ends stays ended."""
        before = dict(self.fragile)
        result = self.block(block)
        self.drop([var for var, value in self.fragile.items() if before.get(var) is not value])
        self.forget(assigned_in(block))
        return result

    def block(self, block: ir.Block) -> ir.Block:
        result: list[ir.Statement] = []
        for statement in block:
            result += self.statement(map_expressions(statement, self.expr))
            if result and isinstance(result[-1], ir.Exit):
                break
        # A line that nothing is left of needs no mark.
        following = [*result[1:], None]
        return tuple(
            statement
            for statement, after in zip(result, following, strict=False)
            if not (isinstance(statement, ir.Line) and (after is None or isinstance(after, ir.Line)))
        )

    def statement(self, statement: ir.Statement) -> ir.Block:
        match statement:
            case ir.Let(var, value):
                self.remember(var, value)
            case ir.Assign(var, value):
                if value is var:
                    return ()
                self.forget({var})
                if not isinstance(value, ir.Op) and value not in self.assigned:
                    self.remember(var, value)
            case ir.Require(var, _, ir.Const() as holds):
                self.remember(var, holds)
                if holds.value:
                    return (ir.Let(var, holds),)
            case ir.Load(var, ir.Place(when=ir.FALSE)) | ir.Atomic(var, _, ir.Place(when=ir.FALSE)):
                return self.statement(ir.Let(var, build.const(0, var.type)))
            case ir.Store(ir.Place(when=ir.FALSE)) | ir.Reduce(_, ir.Place(when=ir.FALSE)):
                return ()
            case ir.Load(var, place) if (entry := _table_entry(place)) is not None:
                return self.statement(ir.Let(var, build.select(place.when, entry, 0)))
            case ir.If(ir.Const(taken)):
                return self.block(statement.then if taken else statement.otherwise)
            case ir.If(condition, then, otherwise, rare, kept):
                return (ir.If(condition, self.nested(then), self.nested(otherwise), rare, kept),)
            case ir.For(_, begin, end, body):
                if build.op("ge", begin, end) == ir.TRUE:
                    return ()
                self.forget(assigned_in(body))
                return (replace(statement, body=self.nested(body)),)
            case ir.Loop(body):
                self.forget(assigned_in(body))
                return (replace(statement, body=self.nested(body)),)
            case ir.Scope(label, body):
                return (ir.Scope(label, self.nested(body)),)
        return (statement,)


def _table_entry(place: ir.Place) -> ir.Const | None:
    table = place.memory
    if table.space != ir.Space.TABLE:
        return None
    index = build.integer_value(place.indices[0] if len(place.indices) == 1 else flat_index(place))
    if index is None or not 0 <= index < len(table.values):
        return None
    assert isinstance(table.element, Scalar)
    return build.const(table.values[index], table.element)
