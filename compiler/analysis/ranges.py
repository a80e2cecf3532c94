"""The values that indices take in one part of one launch, by interval arithmetic, and whether that is exact."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from krn.compiler.analysis.model import Guard
from krn.compiler.analysis.terms import (
    AtLeastZero,
    Condition,
    Form,
    Launch,
    Role,
    Variable,
    bounds_of,
    decide,
    forms_in,
    is_exact,
    is_fixed,
    newest,
    terms_of,
)
from krn.compiler.interval_arithmetic import Interval
from krn.compiler.signature import Box


@dataclass(frozen=True)
class Estimate:
    box: Box  # holds all the values
    is_exact: bool  # each of its points is one
    can_improve: bool  # by isl


def _is_dense(index: Form, known: Mapping[Variable, Interval]) -> bool:
    """Whether it skips no value between its least and its greatest."""
    length = 1
    for factor, variable in sorted(((abs(f), v) for v, f in index.terms.items() if v in known), key=lambda p: p[0]):
        low, high = known[variable]
        if low < high and factor > length:
            return False
        length += factor * (high - low)
    return True


class Region:
    """Some indices under a guard, prepared so that an estimate for any part is quick."""

    def __init__(self, indices: Sequence[Form], guard: Guard) -> None:
        self.indices, self.guard = tuple(indices), guard
        self._variables = [each for each in terms_of([*indices, *forms_in(*guard)]) if not each.is_fixed]
        self._limits: list[tuple[Variable, int, Form]] = []  # factor * variable + rest >= 0
        self._index_limits: list[tuple[int, int, Form]] = []  # likewise for the index on an axis
        self._loose: list[Condition] = []  # those that the limits do not state in full
        for condition in guard:
            if not isinstance(condition, AtLeastZero) or not self._add_limits(condition.form):
                self._loose.append(condition)
        self._limits.sort(key=lambda limit: limit[0].number)
        moving = [variable for index in indices for variable in index.terms if not variable.is_fixed]
        self._is_simple = all(each.role == Role.FREE for each in moving) and len(set(moving)) == len(moving)
        self._has_definitions = any(each.role == Role.DEFINED and each.is_exact for each in moving)
        self._moving = frozenset(moving)

    def _add_limits(self, form: Form) -> bool:
        if is_fixed(form):
            return False
        variable = newest(Form({each: 1 for each in form.terms if not each.is_fixed}))
        self._limits.append((variable, form.coefficient(variable), rest := form.without(variable)))
        if is_fixed(rest):
            return variable.role == Role.FREE
        is_stated = False
        for axis, index in enumerate(self.indices):
            if own := index.coefficient(variable):
                sign = 1 if own * form.coefficient(variable) > 0 else -1
                self._index_limits.append((axis, sign, rest := form - index * sign))
                is_stated |= is_fixed(rest)
        return is_stated

    def estimate(self, launch: Launch, positions: Mapping[Variable, Interval]) -> Estimate | None:
        """None if no work-item in those positions gets here."""
        known = {variable: positions.get(variable, variable.bounds) for variable in self._variables}

        def bounds(variable: Variable) -> Interval:
            return known.get(variable) or launch.bounds(variable)

        def given_bounds(variable: Variable) -> Interval:
            """A limit picks among a free variable's values, but only assumes something of any other's."""
            return bounds(variable) if variable.role == Role.FREE else launch.bounds(variable)

        for variable, factor, rest in self._limits:
            low, high = known[variable] = _limited(known[variable], factor, bounds_of(rest, bounds)[1])
            if low > high:
                return None
        undecided = []
        for condition in self._loose:
            if decide(condition, bounds) is False:
                return None
            undecided += [condition] * (not decide(condition, given_bounds))
        ranges = [bounds_of(index, bounds) for index in self.indices]
        for axis, sign, rest in self._index_limits:
            ranges[axis] = _limited(ranges[axis], sign, bounds_of(rest, bounds)[1])
        if any(low > high for low, high in ranges):
            return None
        is_exact_ = self._is_simple and not undecided and is_exact(*self.guard)
        is_exact_ = is_exact_ and all(_is_dense(index, known) for index in self.indices)
        can_improve = self._has_definitions or any(self._shapes_the_box(condition) for condition in undecided)
        return Estimate(tuple((low, high + 1) for low, high in ranges), is_exact_, can_improve)

    def _shapes_the_box(self, condition: Condition) -> bool:
        variables = terms_of(forms_in(condition))
        is_plain = isinstance(condition, AtLeastZero) and all(each.role != Role.DEFINED for each in variables)
        return not is_plain and is_exact(condition) and bool(self._moving)


def _limited(bounds: Interval, factor: int, rest: int) -> Interval:
    """Those values for which `factor * value + rest` is at least 0."""
    low, high = bounds
    return (max(low, -(rest // factor)), high) if factor > 0 else (low, min(high, rest // -factor))
