"""Fourier-Motzkin elimination over the integers, where a coefficient may be a polynomial in other variables.

Each lower bound on a variable is paired with each upper bound. What is left holds wherever the variable has a value,
and it is exact where the Omega test's dark shadow says so. A coefficient whose sign is not known splits the system.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from math import gcd
from typing import TypeAlias

from krn.compiler.analysis.terms import Role, Variable
from krn.compiler.interval_arithmetic import Interval
from krn.compiler.signature import SMALL

Monomial: TypeAlias = tuple[int, ...]  # the places of its factors in `Eliminator.variables`, in order
Polynomial: TypeAlias = dict[Monomial, int]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]  # in order, without a constant or a common factor
Inequalities: TypeAlias = dict[Terms, int]  # the terms plus the constant are at least 0

ONE: Polynomial = {(): 1}
_NARROW = 1 << 20  # wider bounds would only lengthen the answers


class TooHardError(Exception):
    pass


def plus(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    result = dict(a)
    for monomial, coefficient in b.items():
        if total := result.pop(monomial, 0) + coefficient * factor:
            result[monomial] = total
    return result


def times(a: Polynomial, b: Polynomial) -> Polynomial:
    if a == ONE:
        return b
    result: Polynomial = {}
    for left, factor in a.items():
        result = plus(result, {tuple(sorted(left + right)): own for right, own in b.items()}, factor)
    return result


def below_zero(a: Polynomial) -> Polynomial:
    """At least 0 just where `a` is not."""
    return plus({(): -1}, a, -1)


def polynomial(terms: Terms, constant: int) -> Polynomial:
    return dict((*terms, ((), constant)) if constant else terms)


def product_bounds(a: Interval, b: Interval) -> Interval:
    corners = a[0] * b[0], a[0] * b[1], a[1] * b[0], a[1] * b[1]
    return min(corners), max(corners)


def _normalised(a: Polynomial) -> tuple[Terms, int]:
    terms = sorted(a.items())
    constant = terms.pop(0)[1] if () in a else 0
    if (common := gcd(*[factor for _, factor in terms])) > 1:
        return tuple([(monomial, factor // common) for monomial, factor in terms]), constant // common
    return tuple(terms), constant


@dataclass
class _Bounds:
    """On one variable x. Each is (a, r): a lower one says a * x + r >= 0, an upper one r - a * x >= 0, and a >= 0."""

    lower: list[tuple[Polynomial, Polynomial]] = field(default_factory=list)
    upper: list[tuple[Polynomial, Polynomial]] = field(default_factory=list)
    unsigned: list[tuple[Polynomial, Polynomial]] = field(default_factory=list)  # as lower ones, but a has any sign
    rest: Inequalities = field(default_factory=dict)
    is_linear: bool = True

    def equation(self) -> Polynomial | None:
        """The variable's value, if two bounds meet."""
        values = [rest for factor, rest in self.upper if factor == ONE]
        return next((v for a, rest in self.lower if a == ONE for v in values if not plus(rest, v)), None)

    def cost(self) -> tuple[bool, int]:
        if self.equation() is not None:
            return False, -1
        has_unit_side = any(all(factor == ONE for factor, _ in side) for side in (self.lower, self.upper))
        return not has_unit_side, len(self.lower) * len(self.upper) + 4 * len(self.unsigned)


class Eliminator:
    """Raises `TooHardError` when it has taken more steps than it was last allowed."""

    def __init__(self) -> None:
        self.variables: list[Variable] = []
        self._places: dict[Variable, int] = {}
        self._facts: dict[Terms, tuple[int, int, bool, Terms]] = {}
        self._stand_ins: dict[Variable, Variable] = {}
        self.steps = self._max_steps = 0

    def allow(self, steps: int) -> None:
        self._max_steps = self.steps + steps

    def check_budget(self, more: int = 0) -> None:
        if self.steps + more > self._max_steps:
            raise TooHardError

    def place(self, variable: Variable) -> int:
        if variable not in self._places:
            self._places[variable] = len(self.variables)
            self.variables.append(variable)
        return self._places[variable]

    def stand_in(self, variable: Variable) -> Variable:
        """For a fixed variable: an equal one that is to be eliminated."""
        return self._stand_ins.setdefault(variable, replace(variable, role=Role.UNKNOWN, formula=None))

    def _facts_of(self, terms: Terms) -> tuple[int, int, bool, Terms]:
        """The least and greatest sum, whether it is fixed, and the terms negated."""
        if (facts := self._facts.get(terms)) is None:
            low = high = 0
            for monomial, factor in terms:
                own = reduce(product_bounds, (self.variables[at].bounds for at in monomial), (factor, factor))
                low, high = low + own[0], high + own[1]
            is_fixed = all(self.variables[at].is_fixed for monomial, _ in terms for at in monomial)
            facts = self._facts[terms] = low, high, is_fixed, tuple((own, -factor) for own, factor in terms)
        return facts

    def add(self, system: Inequalities, a: Polynomial) -> bool:
        """Adds `a >= 0`. False if the system then plainly has no solution."""
        self.steps += 1
        terms, constant = _normalised(a)
        low, high, is_fixed, opposite = self._facts_of(terms)
        if high + constant < 0 or (opposite in system and system[opposite] + constant < 0):
            return False
        if not (is_fixed and low + constant >= 0):  # a counter's bounds follow from such inequalities
            system[terms] = min(constant, system.get(terms, constant))
        return True

    def joined(self, system: Inequalities, others: Iterable[Polynomial]) -> Inequalities | None:
        system = dict(system)
        return system if all(self.add(system, other) for other in others) else None

    def is_plain(self, system: Inequalities, a: Polynomial) -> bool:
        """Whether one inequality of the system, or the bounds of fixed variables, show that `a >= 0`."""
        terms, constant = _normalised(a)
        low, _, is_fixed, _ = self._facts_of(terms)
        return (is_fixed and low + constant >= 0) or system.get(terms, constant + 1) <= constant

    def project(self, system: Inequalities, kept: Collection[int] | None) -> Iterator[tuple[Inequalities, bool]]:
        """Systems whose union holds the projection on the fixed variables and `kept`, or with None on no variables.

        With each, whether all its solutions are in the projection.
        """
        pending = [(system, True)]
        while pending:
            self.check_budget()
            system, is_exact = pending.pop()
            places = {at for terms in system for monomial, _ in terms for at in monomial}
            if kept is not None:
                places = {at for at in places if not self.variables[at].is_fixed and at not in kept}
            if not places:
                yield system, is_exact
                continue
            best: _Bounds | None = None
            for at in sorted(places, reverse=True):
                bounds = self._bounds(system, at)
                if best is None or bounds.cost() < best.cost():
                    best = bounds
                    if best.cost() <= (False, 1):
                        break
            assert best is not None
            pending += [(own, is_exact and stays) for own, stays in self._eliminate(system, best) if own is not None]

    def _bounds(self, system: Inequalities, at: int) -> _Bounds:
        found = _Bounds()
        self.steps += len(system) // 2
        for terms, constant in system.items():
            having = [term for term in terms if at in term[0]]
            if not having:
                found.rest[terms] = constant
                continue
            factor = {tuple([other for other in monomial if other != at]): own for monomial, own in having}
            rest = polynomial(tuple([term for term in terms if at not in term[0]]), constant)
            if any(monomial.count(at) > 1 for monomial, _ in having):
                found.is_linear = False
            elif self.is_plain(system, factor):
                found.lower.append((factor, rest))
            elif self.is_plain(system, negated := plus({}, factor, -1)):
                found.upper.append((negated, rest))
            else:
                found.unsigned.append((factor, rest))
        variable = self.variables[at]
        (low, high), limit = variable.bounds, SMALL if variable.is_data else _NARROW
        for side, constant in ((found.lower, -low), (found.upper, high)):
            if abs(constant) < limit and (bound := (ONE, polynomial((), constant))) not in side:
                side.append(bound)
        return found

    def _eliminate(self, system: Inequalities, x: _Bounds) -> Iterator[tuple[Inequalities | None, bool]]:
        if (value := x.equation()) is not None:
            at_value = [plus(rest, times(factor, value)) for factor, rest in (*x.lower, *x.unsigned)]
            at_value += [plus(rest, times(factor, value), -1) for factor, rest in x.upper]
            yield self.joined(x.rest, at_value), x.is_linear
        elif [len(x.lower), len(x.upper), len(x.unsigned)] == [1, 1, 1] and x.lower[0][0] == x.upper[0][0] == ONE:
            # What is linear holds somewhere in a range just if it holds at one of the ends.
            (factor, rest), first, last = x.unsigned[0], plus({}, x.lower[0][1], -1), x.upper[0][1]
            for end in (last, first):
                yield self.joined(x.rest, [plus(last, first, -1), plus(rest, times(factor, end))]), x.is_linear
        elif x.unsigned:
            for sign in (x.unsigned[0][0], below_zero(x.unsigned[0][0])):
                yield self.joined(system, [sign]), True
        else:
            yield self._pair(system, x)

    def _pair(self, system: Inequalities, x: _Bounds) -> tuple[Inequalities | None, bool]:
        self.check_budget(len(x.lower) * len(x.upper))
        shadow, is_exact = [], x.is_linear
        for a, r in x.lower:
            for b, s in x.upper:
                shadow.append(plus(r, s) if a == b else plus(times(b, r), times(a, s)))
                if is_exact and ONE not in (a, b):
                    gap = plus(a, ONE, -1) if a == b else times(plus(a, ONE, -1), plus(b, ONE, -1))
                    is_exact = self.is_plain(system, plus(shadow[-1], gap, -1))
        # A bound whose coefficient may be 0 is kept only by its pair with a unit bound.
        for side, other in ((x.lower, x.upper), (x.upper, x.lower)):
            if is_exact and all(factor != ONE for factor, _ in other):
                is_exact = all(self.is_plain(system, plus(factor, ONE, -1)) for factor, _ in side)
        return self.joined(x.rest, shadow), is_exact
