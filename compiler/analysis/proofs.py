"""Whether a requirement that is not plainly met holds all the same, in every launch or in one."""

from __future__ import annotations

from functools import cached_property

from krn.compiler.analysis.model import Model, Obligation, bearing_on
from krn.compiler.analysis.sets import System, is_surely_empty
from krn.compiler.analysis.terms import (
    ALWAYS,
    AtLeastZero,
    Launch,
    Role,
    conjuncts,
    decide,
    forms_in,
    negation,
    reach,
    terms_of,
)


class Proof:
    def __init__(self, model: Model, obligation: Obligation) -> None:
        self.site, self._condition = obligation.site, obligation.condition
        goal = list(forms_in(self._condition))
        guard = bearing_on(obligation.guard, goal)
        self._failure = (*model.domain, *guard, negation(self._condition))
        variables = reach([*goal, *forms_in(*guard)])
        self.is_on_data = any(variable.is_data for variable in terms_of(goal))
        self.is_exact = all(variable.is_exact for variable in variables) and guard == obligation.guard
        # With the launch's own integers as constants, more would be affine.
        self.can_improve = any(variable.role == Role.UNKNOWN and not variable.is_data for variable in variables)
        guarded = reach(forms_in(*guard))
        self._unguarded = [
            part
            for part in conjuncts(self._condition)
            if isinstance(part, AtLeastZero)
            and any(v.role == Role.UNKNOWN and v.definition == ALWAYS and v not in guarded for v in part.form.terms)
        ]

    @cached_property
    def holds_always(self) -> bool:
        return not self._unguarded and is_surely_empty(System(self._failure).text())

    def holds_in(self, launch: Launch) -> bool:
        if decide(self._condition, launch.bounds):
            return True
        # Of a value that no guard mentions, isl knows no more than its bounds.
        if not all(decide(part, launch.bounds) for part in self._unguarded):
            return False
        return self.holds_always or is_surely_empty(System(self._failure, launch).text())
