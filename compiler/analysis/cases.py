"""Splits conditions into systems of polynomial inequalities, which know of products and quotients with scalars."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from krn.compiler.analysis.elimination import ONE, Eliminator, Inequalities, Polynomial, below_zero, plus, times
from krn.compiler.analysis.terms import AllOf, AtLeastZero, Condition, Form, Role, Variable, conjuncts
from krn.dsl.types import I64

_MAX_TERMS = 24


@dataclass(frozen=True)
class Choice:
    """All the constraints of one of the options hold."""

    options: Sequence[Sequence[Constraint]]


Constraint: TypeAlias = Polynomial | Choice  # a polynomial is at least 0


def _equal(a: Polynomial, b: Polynomial) -> list[Constraint]:
    return [plus(a, b, -1), plus(b, a, -1)]


class Constraints:
    """Conditions with the definitions of their variables.

    Nothing is said of a result that wraps, or of a quotient whose divisor is not positive. With `certainly` those cases
    are left out instead. With `of_fixed`, fixed variables are defined too.
    """

    def __init__(self, eliminator: Eliminator, *, certainly: bool = False, of_fixed: bool = False) -> None:
        self._eliminator, self._certainly, self._of_fixed = eliminator, certainly, of_fixed
        self._seen: set[Variable] = set()
        self.all: list[Constraint] = []
        self.has_data = False
        self.is_loose = False  # whether more would be known of some variable if the scalars were numbers

    def require(self, conditions: Iterable[Condition]) -> Constraints:
        for condition in conditions:
            constraints = self._translated(condition)
            self.all += constraints
        return self

    def _translated(self, condition: Condition) -> list[Constraint]:
        if isinstance(condition, AtLeastZero):
            return [self.polynomial(condition.form)]
        parts = [self._translated(part) for part in condition.parts]
        return [own for part in parts for own in part] if isinstance(condition, AllOf) else [Choice(parts)]

    def polynomial(self, form: Form, bits: int = 0) -> Polynomial:
        """With `bits`, the two need only agree in that many low bits."""
        result: Polynomial = {(): form.constant} if form.constant else {}
        for variable, factor in form.terms.items():
            result = plus(result, self._expanded(variable, bits), factor)
        return result

    def _expanded(self, variable: Variable, bits: int) -> Polynomial:
        operation = variable.operation
        is_seen_through = operation and (not operation.wraps or 0 < bits <= operation.wraps.bits)
        if is_seen_through and (exact := self._unwrapped(variable, bits)) is not None:
            return exact
        if variable.is_fixed and operation and operation.wraps == I64 and not self._of_fixed:
            variable = self._eliminator.stand_in(variable)  # so that its factors can cancel
        if self._of_fixed or not variable.is_fixed:
            self.define(variable)
        return {(self._eliminator.place(variable),): 1}

    def _unwrapped(self, variable: Variable, bits: int) -> Polynomial | None:
        if variable.operation is None or variable.operation.name not in ("mul", "cast"):
            return None
        result = ONE
        for operand in variable.operation.operands:
            result = times(result, self.polynomial(operand, bits))
        return result if len(result) <= _MAX_TERMS else None

    def define(self, variable: Variable) -> None:
        if variable in self._seen:
            return
        self._seen.add(variable)
        own: Polynomial = {(self._eliminator.place(variable),): 1}
        operation = variable.operation
        wraps = operation.wraps if operation else None
        self.require(conjuncts(variable.definition))
        if wraps and (exact := self._unwrapped(variable, wraps.bits)) is not None:
            fits = [plus(exact, {(): -wraps.lowest}), plus({(): wraps.highest}, exact, -1)]
            self._unless([below_zero(limit) for limit in fits], _equal(own, exact), fits)
        elif operation and operation.name == "div":
            a, divisor = map(self.polynomial, operation.operands)
            remainder, is_positive = plus(a, times(divisor, own), -1), plus(divisor, ONE, -1)
            self._unless([below_zero(is_positive)], [is_positive, remainder, plus(is_positive, remainder, -1)], [])
        elif operation and operation.name == "mod" and variable.is_fixed:
            highest = plus(self.polynomial(operation.operands[1]), ONE, -1)
            self.all.append(Choice([[below_zero(highest)], [own, plus(highest, own, -1)]]))
        elif variable.role == Role.UNKNOWN:
            self.has_data |= variable.is_data
            self.is_loose |= not variable.is_data
            if operation and operation.name in ("mod", "xor"):
                a, b = map(self.polynomial, operation.operands)
                highest = a if operation.name == "mod" else plus(a, b)
                self.all.append(Choice([[below_zero(a)], [below_zero(b)], [own, plus(highest, own, -1)]]))

    def _unless(self, exceptions: list[Polynomial], usual: list[Constraint], certain: list[Polynomial]) -> None:
        self.all += [*usual, *certain] if self._certainly else [Choice([usual, *([own] for own in exceptions)])]


def cases(eliminator: Eliminator, start: Inequalities, constraints: Sequence[Constraint]) -> Iterator[Inequalities]:
    """Their union is the solutions of `start` and the constraints."""
    eliminator.check_budget()
    system = eliminator.joined(start, (own for own in constraints if not isinstance(own, Choice)))
    if system is None:
        return

    def is_met(option: Sequence[Constraint]) -> bool:
        return all(not isinstance(own, Choice) and eliminator.is_plain(system, own) for own in option)

    choices = [own for own in constraints if isinstance(own, Choice) and not any(map(is_met, own.options))]
    if not choices:
        yield system
    for option in choices[0].options if choices else ():
        yield from cases(eliminator, system, [*option, *choices[1:]])
