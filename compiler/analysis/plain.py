"""Proves the plain cases by substituting bounds, which spares most kernels the time that isl takes to load."""

from __future__ import annotations

from collections.abc import Iterable

from krn.compiler.analysis.terms import AllOf, AtLeastZero, Condition, Form, bounds_of, conjuncts, newest

_MAX_STEPS = 64


def is_plainly_true(condition: Condition, facts: Iterable[Condition]) -> bool:
    inequalities = [fact.form for fact in facts if isinstance(fact, AtLeastZero) and fact.form.terms]

    def holds(part: Condition) -> bool:
        if isinstance(part, AtLeastZero):
            return _follows(part.form, inequalities)
        return (all if isinstance(part, AllOf) else any)(map(holds, part.parts))

    return holds(condition)


def _follows(goal: Form, inequalities: list[Form]) -> bool:
    """Each step takes out the newest variable, and leaves a form that is at least 0 only if the old one is."""
    pending = [goal]
    for _ in range(_MAX_STEPS):
        if not pending:
            break
        form = pending.pop()
        if bounds_of(form)[0] >= 0:
            return True
        if not form.terms:
            continue
        variable = newest(form)
        factor = form.coefficient(variable)
        pending.append(form.without(variable) + factor * variable.bounds[factor < 0])
        defining = (part.form for part in conjuncts(variable.definition) if isinstance(part, AtLeastZero))
        for fact in (*defining, *inequalities):
            own = fact.coefficient(variable)
            if own * factor > 0 and newest(fact) is variable:
                # An integer that is above -1 is at least 0.
                pending.append(form * abs(own) - fact * abs(factor) + (abs(own) - 1))
    return False
