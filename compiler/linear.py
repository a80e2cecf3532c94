"""An integer expression as a constant plus a sum of coefficient * term. The two agree modulo the type's range."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from krn.compiler import build, ir
from krn.compiler.traverse import assigned_in, has_more_nodes, substitute, variables_in, walk
from krn.dsl.types import I64, Scalar

Term = TypeVar("Term")
_MAX_FIXED_NODES = 40
_MAX_TERMS = 16


@dataclass(frozen=True)
class Linear(Generic[Term]):
    terms: Mapping[Term, int]  # no coefficient is 0
    constant: int = 0

    def __add__(self, other: Linear[Term] | int) -> Linear[Term]:
        if isinstance(other, int):
            return Linear(self.terms, self.constant + other)
        terms = dict(self.terms)
        for term, coefficient in other.terms.items():
            terms[term] = terms.get(term, 0) + coefficient
        return Linear({term: value for term, value in terms.items() if value}, self.constant + other.constant)

    def __mul__(self, factor: int) -> Linear[Term]:
        return Linear({term: value * factor for term, value in self.terms.items() if factor}, self.constant * factor)

    def __sub__(self, other: Linear[Term] | int) -> Linear[Term]:
        return self + other * -1

    def __hash__(self) -> int:
        return hash((frozenset(self.terms.items()), self.constant))

    def coefficient(self, term: Term) -> int:
        return self.terms.get(term, 0)

    def without(self, term: Term) -> Linear[Term]:
        return Linear({other: value for other, value in self.terms.items() if other != term}, self.constant)


def linear(expr: ir.Expr, definitions: Mapping[ir.Var, Linear[ir.Expr]] | None = None) -> Linear[ir.Expr]:
    """Looks through `+`, `-`, constant factors and the variables in `definitions`. All else is a term."""
    match expr:
        case ir.Const():
            return Linear({}, int(expr.value))
        case ir.Var() if definitions and expr in definitions:
            return definitions[expr]
        case ir.Op("add", (a, b)):
            return linear(a, definitions) + linear(b, definitions)
        case ir.Op("sub", (a, b)):
            return linear(a, definitions) - linear(b, definitions)
        case ir.Op("neg", (a,)):
            return linear(a, definitions) * -1
        case ir.Op("mul", (a, ir.Const(factor))) | ir.Op("mul", (ir.Const(factor), a)):
            return linear(a, definitions) * int(factor)
    return Linear({expr: 1})


def expanded(form: Linear[ir.Expr]) -> Linear[ir.Expr]:
    """Multiplies out the products of a sum and one other term, so that `(i + 1) * N - i * N` is `N`."""
    result = Linear[ir.Expr]({}, form.constant)
    for term, coefficient in form.terms.items():
        product = Linear[ir.Expr]({term: 1})
        if isinstance(term, ir.Op) and term.name == "mul":
            for side, (a, b) in enumerate((term.args, term.args[::-1])):
                if (parts := linear(a)).constant and linear(b) == Linear({b: 1}):
                    rest = expression(parts - parts.constant)
                    product = Linear[ir.Expr]({b: parts.constant}) + linear(build.mul(*(rest, b)[:: -1 if side else 1]))
        result += product * coefficient
    return result


def expression(form: Linear[ir.Expr], type_: Scalar = I64) -> ir.Expr:
    result: ir.Expr = build.const(0, type_)
    for term, coefficient in sorted(form.terms.items(), key=lambda item: item[1] < 0):
        result = build.op("add" if coefficient > 0 else "sub", result, build.mul(term, abs(coefficient)))
    return build.op("add" if form.constant >= 0 else "sub", result, abs(form.constant))


class Definitions:
    """The immutable i64 variables of a block as linear forms, whose terms use no variable that is ever assigned."""

    def __init__(self, block: ir.Block, scalars: Iterable[ir.Var]) -> None:
        self.scalars = frozenset(scalars)
        self._fixed: dict[ir.Var, ir.Expr] = {}  # those that follow from the scalars alone
        self._forms: dict[ir.Var, Linear[ir.Expr]] = {}
        assigned = assigned_in(block)
        for statement in walk(block):
            if not isinstance(statement, ir.Let) or statement.var in assigned or statement.var.type.is_float:
                continue
            value = substitute(statement.value, self._fixed)
            used = variables_in(value)
            if used <= self.scalars and not has_more_nodes(value, _MAX_FIXED_NODES):
                self._fixed[statement.var] = value
            elif statement.var.type == I64 and used.isdisjoint(assigned):
                form = linear(value, self._forms)
                if len(form.terms) <= _MAX_TERMS:
                    self._forms[statement.var] = form

    def form(self, expr: ir.Expr) -> Linear[ir.Expr]:
        return linear(substitute(expr, self._fixed), self._forms)

    def is_fixed(self, *terms: ir.Expr) -> bool:
        """Whether the terms have one value throughout a launch."""
        return variables_in(*terms) <= self.scalars
