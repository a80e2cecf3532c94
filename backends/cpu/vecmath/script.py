"""Writes IR from formulas in Python's own operators."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from krn.compiler import ir
from krn.dsl.arithmetic import convert
from krn.dsl.types import BOOL, I64, Scalar

Operand: TypeAlias = "Term | float"


class Script:
    """The statements written so far, and what the formulas may assume."""

    def __init__(self, fast_math: bool, has_estimate: bool) -> None:
        self.fast_math = fast_math
        self.has_estimate = has_estimate
        self._statements: list[ir.Statement] = []

    def block(self) -> ir.Block:
        return tuple(self._statements)

    def let(self, value: ir.Expr) -> Term:
        if isinstance(value, ir.Const):
            return Term(self, value)
        var = ir.Var("t", value.type)
        self._statements.append(ir.Let(var, value))
        return Term(self, var)

    def variable(self, initial: Term) -> Term:
        var = ir.Var("v", initial.type, mutable=True)
        self._statements.append(ir.Let(var, initial.expr))
        return Term(self, var)

    def assign(self, variable: Term, value: Term) -> None:
        assert isinstance(variable.expr, ir.Var)
        self._statements.append(ir.Assign(variable.expr, value.expr))

    def load(self, table: ir.Memory, index: Term) -> Term:
        assert isinstance(table.element, Scalar)
        var = ir.Var(table.name, table.element)
        self._statements.append(ir.Load(var, ir.Place(table, (index.expr,))))
        return Term(self, var)

    @contextmanager
    def rarely(self, condition: Term) -> Iterator[None]:
        start = len(self._statements)
        yield
        self._statements[start:] = [ir.If(condition.expr, tuple(self._statements[start:]), rare=True)]

    @contextmanager
    def repeat(self, times: int) -> Iterator[Term]:
        start, counter = len(self._statements), ir.Var("k", I64)
        yield Term(self, counter)
        body = tuple(self._statements[start:])
        self._statements[start:] = [ir.For(counter, ir.Const(0, I64), ir.Const(times, I64), body)]

    @contextmanager
    def loop(self) -> Iterator[ir.Label]:
        start, label = len(self._statements), ir.Label("done")
        yield label
        self._statements[start:] = [ir.Scope(label, (ir.Loop(tuple(self._statements[start:])),))]

    def leave(self, label: ir.Label, when: Term) -> None:
        self._statements.append(ir.If(when.expr, (ir.Exit(label),)))


@dataclass(frozen=True, eq=False)
class Term:
    """A value in a script. A Python number beside it takes its type."""

    script: Script
    expr: ir.Var | ir.Const

    @property
    def type(self) -> Scalar:
        return self.expr.type

    def like(self, value: Operand) -> Term:
        return value if isinstance(value, Term) else Term(self.script, ir.Const(convert(value, self.type), self.type))

    def apply(self, name: str, *others: Operand, result: Scalar | None = None) -> Term:
        operands = (self.expr, *(self.like(other).expr for other in others))
        return self.script.let(ir.Op(name, operands, result or self.type))

    def cast(self, target: Scalar) -> Term:
        return self if target == self.type else self.apply("cast", result=target)

    def bitcast(self, target: Scalar) -> Term:
        return self.apply("bitcast", result=target)

    def equals(self, other: Operand) -> Term:
        return self.apply("eq", other, result=BOOL)

    def is_nan(self) -> Term:
        return self.apply("isnan", result=BOOL)

    def __add__(self, other: Operand) -> Term:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Term:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Term:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Term:
        return self.apply("mul", other)

    def __truediv__(self, other: Operand) -> Term:
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> Term:
        return self.like(other) / self

    def __neg__(self) -> Term:
        return self.apply("neg")

    def __abs__(self) -> Term:
        return self.apply("abs")

    def __invert__(self) -> Term:
        return self.apply("not")

    def __and__(self, other: Operand) -> Term:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Term:
        return self.apply("or", other)

    def __xor__(self, other: Operand) -> Term:
        return self.apply("xor", other)

    def __lshift__(self, count: int) -> Term:
        return self.apply("shl", count)

    def __rshift__(self, count: int) -> Term:
        return self.apply("shr", count)

    def __lt__(self, other: Operand) -> Term:
        return self.apply("lt", other, result=BOOL)

    def __gt__(self, other: Operand) -> Term:
        return self.apply("gt", other, result=BOOL)

    def __ge__(self, other: Operand) -> Term:
        return self.apply("ge", other, result=BOOL)


def _typed(*operands: Operand) -> list[Term]:
    model = next(operand for operand in operands if isinstance(operand, Term))
    return [model.like(operand) for operand in operands]


def fma(a: Operand, b: Operand, c: Operand) -> Term:
    first, *others = _typed(a, b, c)
    return first.apply("fma", *others)


def select(condition: Term, a: Operand, b: Operand) -> Term:
    chosen, other = _typed(a, b)
    return condition.apply("select", chosen, other, result=chosen.type)
