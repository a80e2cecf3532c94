"""Finds the condition on a launch's scalars under which something cannot happen.

The work-item's variables are eliminated, by `elimination` where that is exact and else by isl. What is left is
simplified against what every valid launch with work has in common.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from krn.compiler.analysis.cases import Choice, Constraint, Constraints, cases
from krn.compiler.analysis.elimination import (
    Eliminator,
    Inequalities,
    Monomial,
    Terms,
    TooHardError,
    polynomial,
    product_bounds,
)
from krn.compiler.analysis.formulas import fits_i64, inequality, joined, size, term_of
from krn.compiler.analysis.model import Guard, Model
from krn.compiler.analysis.sets import System, exclusion, is_surely_empty
from krn.compiler.analysis.terms import NEVER, Role, at_least, forms_in, is_fixed, reach
from krn.compiler.formula import Formula
from krn.compiler.interval_arithmetic import Interval
from krn.compiler.signature import SMALL
from krn.dsl.types import I64

Case: TypeAlias = Guard  # all its conditions hold at once. The last is what it is about; the others say where.
_MAX_SYSTEMS = 24
_MAX_PROJECTIONS = 16  # by isl
_MAX_STEPS = 4000  # of one projection
_MAX_TOTAL_STEPS = 40_000  # after which nothing is simplified, and more is left to isl
_MAX_FORMULA = 40  # operations, where pinning can take over


@dataclass(frozen=True)
class Verdict:
    formula: Formula
    pinned: frozenset[str] = frozenset()  # where the formula fails, a model with these as numbers may still prove it


@dataclass(frozen=True)
class _Shadow:
    """A case can happen only in the solutions of the systems, or where the formula fails."""

    systems: Sequence[Inequalities] = ()
    formula: Formula = 1
    can_improve: bool = False


class Prover:
    """For the launches of one model. Its answers depend on what it was asked before, so ask in a fixed order."""

    def __init__(self, model: Model) -> None:
        self.eliminator = Eliminator()
        extents = (extent for own in model.extents.values() for extent in own if is_fixed(extent))
        self.valid = tuple(dict.fromkeys(map(at_least, extents)))
        self._with_work, self._ranges = (*self.valid, *model.domain), model.ranges
        self._projections = 0
        self._shadows: dict[Case, _Shadow] = {}
        self._empty: dict[frozenset[tuple[Terms, int]], bool] = {}

    @cached_property
    def _context(self) -> Inequalities:
        return self.implied_by(self._with_work)

    @property
    def _is_exhausted(self) -> bool:
        return self.eliminator.steps > _MAX_TOTAL_STEPS

    def implied_by(self, conditions: Guard) -> Inequalities:
        """Something that then holds of the fixed variables."""
        constraints = Constraints(self.eliminator).require(conditions).all
        try:
            found = self.project([own for own in constraints if not isinstance(own, Choice)], {})
        except TooHardError:
            return {}
        return found[0][0] if len(found) == 1 else {}

    def project(
        self,
        constraints: Sequence[Constraint],
        start: Inequalities,
        kept: Collection[int] = (),
        steps: int = _MAX_STEPS,
    ) -> list[tuple[Inequalities, bool]]:
        """See `Eliminator.project`."""
        self.eliminator.allow(steps // (8 if self._is_exhausted else 1))
        systems = cases(self.eliminator, start, constraints)
        return [found for system in systems for found in self.eliminator.project(system, kept)]

    def rule_out(self, possible: Iterable[Case]) -> Verdict:
        shadows = {}
        for case in possible:
            if case not in self._shadows:
                self._shadows[case] = self._shadow(case)
            shadow = shadows[case] = self._shadows[case]
            if {} in shadow.systems and not shadow.can_improve:
                return Verdict(0)
        own = self.avoiding([system for shadow in shadows.values() for system in shadow.systems], self._context)
        formula = joined("and", [own, *(shadow.formula for shadow in shadows.values())])
        is_final = not any(shadow.can_improve for shadow in shadows.values()) and size(formula) <= 3 * _MAX_FORMULA
        if formula == 1 or (is_final and not self._is_exhausted):
            return Verdict(formula)
        pinned = frozenset(name for case in shadows for name in _scalars_bearing_on(case))
        return Verdict(formula if size(formula) <= _MAX_FORMULA // 2 else 0, pinned)

    def _shadow(self, case: Case) -> _Shadow:
        if NEVER in case:
            return _Shadow()
        constraints = Constraints(self.eliminator).require(case)
        # Guards on data have many alternatives, and seldom leave a formula.
        found, is_exact = self._eliminated(constraints.all, _MAX_STEPS // (8 if constraints.has_data else 1))
        if not found:
            return _Shadow()
        is_exact = is_exact and not constraints.is_loose
        variables = reach(forms_in(*case))
        if (
            is_exact
            and not self._is_exhausted
            and (found == [{}] or all(variable.role != Role.DEFINED for variable in variables))
        ):
            return _Shadow(found)
        if is_surely_empty(System(case).text()):
            return _Shadow()
        is_affine = all(variable.role != Role.UNKNOWN or variable.is_data for variable in variables)
        if is_affine and not is_exact and self._projections < _MAX_PROJECTIONS:
            self._projections += 1
            formula = exclusion(System(case), System(self._with_work))
            if formula is not None and size(formula) <= _MAX_FORMULA and fits_i64(formula, self._ranges):
                return _Shadow([{}]) if formula == 0 else _Shadow((), formula)
        return _Shadow(found, can_improve=not is_exact)

    def _eliminated(self, constraints: Sequence[Constraint], steps: int) -> tuple[list[Inequalities], bool]:
        """Alternatives multiply, so they are first left out. That often suffices, and stands if they are too many."""
        choices = [own for own in constraints if isinstance(own, Choice)]
        plain = [own for own in constraints if not isinstance(own, Choice)]
        systems, is_exact = [Inequalities()], False
        for attempt in (plain, constraints)[: 1 + bool(choices)]:
            try:
                found = self.project(attempt, self._context, steps=steps)
            except TooHardError:
                break
            if len(found) > _MAX_SYSTEMS:
                break
            systems = [system for system, _ in found if not self.is_empty(system)]
            is_exact = len(attempt) == len(constraints) and all(own or system not in systems for system, own in found)
            if not systems:
                break
        return self.simplified(systems, self._context), is_exact

    def simplified(self, systems: Iterable[Inequalities], context: Inequalities) -> list[Inequalities]:
        """Their union keeps its solutions among those of the context."""
        found = [self._gist(system, context) for system in systems if not self.is_empty(self._both(context, system))]
        return [{}] if {} in found else found

    def is_empty(self, system: Inequalities | None) -> bool:
        """Whether it surely has no solution."""
        if system is None:
            return True
        if (key := frozenset(system.items())) not in self._empty and not self._is_exhausted:
            constraints = Constraints(self.eliminator, of_fixed=True)
            for at in sorted({at for terms in system for monomial, _ in terms for at in monomial}):
                constraints.define(self.eliminator.variables[at])
            self.eliminator.allow(_MAX_STEPS // 8)
            try:
                systems = cases(self.eliminator, system, constraints.all)
                self._empty[key] = not any(True for own in systems for _ in self.eliminator.project(own, None))
            except TooHardError:
                self._empty[key] = False
        return self._empty.get(key, False)

    def _both(self, a: Inequalities, b: Inequalities) -> Inequalities | None:
        return self.eliminator.joined(a, (polynomial(*own) for own in b.items()))

    def _gist(self, system: Inequalities, given: Inequalities) -> Inequalities:
        """Without the inequalities that follow from the others and from what is given."""
        kept = {terms: constant for terms, constant in system.items() if given.get(terms, constant + 1) > constant}
        for terms in sorted(kept, key=len, reverse=True):
            if self._is_exhausted:
                break
            constant = kept.pop(terms)
            others = self._both(given, kept)
            if others is None or not self.is_empty(self._both(others, _opposite(terms, constant))):
                kept[terms] = constant
        return kept

    def avoiding(self, systems: Sequence[Inequalities], context: Inequalities) -> Formula:
        """Given the context, it holds only in launches that solve none of the systems, which are of fixed variables."""
        left = sorted({frozenset(system.items()): system for system in systems}.values(), key=_simplest_first)
        if {} in left:
            return 0
        # Each is simplified given that those of the others that are single inequalities are avoided.
        for number in reversed(range(len(left))) if len(left) > 1 else ():
            if self._is_exhausted:
                break
            system, given = left.pop(number), context
            for other in left:
                if (
                    len(other) == 1
                    and (stronger := self._both(given, _opposite(*next(iter(other.items()))))) is not None
                ):
                    given = stronger
            is_covered = any(other.items() <= system.items() for other in left)
            if not is_covered and not self.is_empty(self._both(given, system)):
                left.insert(number, self._gist(system, given))
        needed: Inequalities | None = context
        for system in left:
            if len(system) == 1 and needed is not None:
                needed = self._both(needed, _opposite(*next(iter(system.items()))))
        if len(left) > 1 and self.is_empty(needed):
            return 0
        limits: dict[Formula, None] = {}
        clauses = [joined("or", [self._violated(*own, limits) for own in sorted(system.items())]) for system in left]
        # A comparison of one variable with a number needs no limit, so it may come first, and stand for one.
        first = [
            own
            for own, system in zip(clauses, left, strict=True)
            if len(system) == 1 and _is_bare(*system) and abs(*system.values()) < SMALL
        ]
        stated = {own[:2] for own in first if isinstance(own, tuple)}
        needed_limits = (own for own in limits if not isinstance(own, tuple) or own[:2] not in stated)
        return joined("and", [*first, *needed_limits, *clauses])

    def _violated(self, terms: Terms, constant: int, limits: dict[Formula, None]) -> Formula:
        """Holds only where the inequality does not, given the limits. Adds those that keep it within an i64."""
        own_limits: list[Formula] = []
        parts, low, high, magnitude = [], constant, constant, abs(constant) + 1
        for monomial, factor in terms:
            factors = [self.eliminator.variables[at] for at in monomial]
            if not all(own.formula is not None and fits_i64(own.formula, self._ranges) for own in factors):
                return 0
            if _is_bare(terms) and abs(constant) < I64.highest:
                return inequality([term_of(factors[0], -factor)], -constant - 1)
            formula, interval = self._narrowed(monomial, own_limits)
            first, last = product_bounds(interval, (factor, factor))
            low, high, magnitude = low + first, high + last, magnitude + max(-first, last)
            parts.append(term_of(factors[0], -factor) if len(factors) == 1 else (formula, -factor))
        if low >= 0 or (high >= 0 and magnitude > I64.highest):
            return 0
        limits |= dict.fromkeys(own_limits)
        return 1 if high < 0 else inequality(parts, -constant - 1)

    def _narrowed(self, monomial: Monomial, limits: list[Formula]) -> tuple[Formula, Interval]:
        def limited(formula: Formula, interval: Interval, limit: int) -> Interval:
            limits.extend([("ge", formula, -limit)] * (interval[0] < -limit))
            limits.extend([("le", formula, limit)] * (interval[1] > limit))
            return max(interval[0], -limit), min(interval[1], limit)

        factors = [(own.formula or 0, own.bounds) for own in (self.eliminator.variables[at] for at in monomial)]
        formula, interval = factors[0]
        for other, bounds in factors[1:]:
            if max(map(abs, product_bounds(interval, bounds))) > 2 * SMALL * SMALL:
                interval, bounds = limited(formula, interval, SMALL), limited(other, bounds, SMALL)
            formula, interval = ("mul", formula, other), product_bounds(interval, bounds)
        return formula, limited(formula, interval, 2 * SMALL * SMALL)


def _opposite(terms: Terms, constant: int) -> Inequalities:
    return {tuple((monomial, -factor) for monomial, factor in terms): -constant - 1}


def _is_bare(terms: Terms) -> bool:
    return len(terms) == 1 and len(terms[0][0]) == 1


def _simplest_first(system: Inequalities) -> tuple[object, ...]:
    return len(system), sum(map(len, system)), sorted(system.items())


def _scalars_bearing_on(case: Case) -> Iterator[str]:
    """Those of the conditions that are linked to the last by their variables."""
    others = [reach(forms_in(condition)) for condition in case]
    found = others.pop()
    while linked := [own for own in others if own & found]:
        others = [own for own in others if not own & found]
        found = found.union(*linked)
    return (variable.name for variable in found if variable.name)
