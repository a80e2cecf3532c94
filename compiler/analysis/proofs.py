"""The cases in which a requirement that is not plainly met fails."""

from __future__ import annotations

from collections.abc import Iterator

from krn.compiler.analysis.model import Model, Obligation, bearing_on
from krn.compiler.analysis.proving import Case
from krn.compiler.analysis.terms import ALWAYS, AtLeastZero, Role, conjuncts, forms_in, negation, reach, terms_of


def failures(model: Model, obligation: Obligation) -> Iterator[Case]:
    guard = bearing_on(obligation.guard, forms_in(obligation.condition))
    guarded, others = reach(forms_in(*guard)), []
    for part in conjuncts(obligation.condition):
        terms = part.form.terms if isinstance(part, AtLeastZero) else {}
        # Of data that no guard mentions, only the bounds are known. This mostly fails at once, so it comes first.
        if any(v.role == Role.UNKNOWN and v.is_data and v.definition == ALWAYS and v not in guarded for v in terms):
            yield *model.domain, negation(part)
        else:
            others.append((*model.domain, *guard, negation(part)))
    yield from others


def is_on_data(obligation: Obligation) -> bool:
    return any(variable.is_data for variable in terms_of(forms_in(obligation.condition)))


def is_affine(obligation: Obligation) -> bool:
    """With its guard."""
    guard = bearing_on(obligation.guard, forms_in(obligation.condition))
    return guard == obligation.guard and all(v.is_exact for v in reach(forms_in(obligation.condition, *guard)))
