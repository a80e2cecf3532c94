"""The values that indices take in one part of a launch, by interval arithmetic, and whether that is exact.

The arithmetic is written out once as Python. Each fixed variable is an interval there, so that the same code serves one
launch and a range of them. What it says of exactness holds only where the region's fixed variables have one value.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from krn.compiler.analysis.listing import Listing, Test, Value, constant, every, listed, named, negated, some
from krn.compiler.analysis.model import Guard
from krn.compiler.analysis.terms import (
    AllOf,
    AtLeastZero,
    Condition,
    Form,
    Role,
    Variable,
    forms_in,
    is_exact,
    is_fixed,
    newest,
    terms_of,
)
from krn.compiler.interval_arithmetic import Interval, unwrapped, within
from krn.dsl.types import I64

Span: TypeAlias = tuple[Value, Value]  # both ends are included
Spans: TypeAlias = Mapping[Variable, Span]


@dataclass(frozen=True)
class Estimate:
    is_reached: Test  # if not, no work-item gets here
    spans: Sequence[Span]  # they hold all the values
    is_exact: Test  # each of their points is one
    can_improve: Test  # by isl


def span_of(form: Form, known: Spans) -> Span:
    low = high = constant(form.constant)
    for variable, factor in form.terms.items():
        first, last = known[variable][:: 1 if factor > 0 else -1]
        low, high = low + first * factor, high + last * factor
    return low, high


def result_bounds(name: str, limits: Interval, *operands: Interval) -> Interval:
    """Of an `Operation` whose variable has these limits."""
    found = unwrapped(name, I64, operands) if name in ("mul", "cast") or operands[-1][0] > 0 else None
    return found if found and within(found, limits) else limits


def _variables_of(forms: Iterable[Form]) -> list[Variable]:
    """With those that go into the ones that are not fixed, oldest first."""
    found, pending = set[Variable](), list(terms_of(forms))
    while pending:
        if (variable := pending.pop()) not in found:
            found.add(variable)
            if not variable.is_fixed:
                pending += (*variable.inputs, *terms_of(variable.operation.operands if variable.operation else ()))
    return sorted(found, key=lambda variable: variable.number)


class Region:
    """Some indices under a guard."""

    def __init__(self, indices: Sequence[Form], guard: Guard) -> None:
        self.indices, self.guard = tuple(indices), guard
        self.variables = _variables_of([*indices, *forms_in(*guard)])
        self._limits: list[tuple[Variable, int, Form]] = []  # factor * variable + rest >= 0
        self._index_limits: list[tuple[int, int, Form]] = []  # likewise for the index on an axis
        self._loose: list[Condition] = []  # those that the limits do not state in full
        for condition in guard:
            if not isinstance(condition, AtLeastZero) or not self._add_limits(condition.form):
                self._loose.append(condition)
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

    def estimate(self, out: Listing, given: Spans) -> Estimate:
        """`given` has the fixed variables, and the positions of the part."""
        start = {own: given.get(own) or (constant(own.bounds[0]), constant(own.bounds[1])) for own in self.variables}
        known, is_reached = dict(start), list[Test]()
        for variable in (own for own in self.variables if not own.is_fixed):
            if variable.role == Role.UNKNOWN and (operation := variable.operation):
                operands = (listed(map(out.text, span_of(operand, known))) for operand in operation.operands)
                pair = out.let(f"result_bounds{listed([repr(operation.name), variable.bounds, *operands])}")
                known[variable] = named(f"{pair}[0]"), named(f"{pair}[1]")
            for factor, rest in (limit[1:] for limit in self._limits if limit[0] is variable):
                known[variable] = _limited(out, known[variable], factor, span_of(rest, known)[1])
                is_reached.append(out.at_least(*known[variable][::-1]))
        # A limit picks among a free variable's values, but only assumes something of any other's.
        taken = start | {variable: own for variable, own in known.items() if variable.role == Role.FREE}
        is_reached += [_holds(out, condition, known, always=False) for condition in self._loose]
        decided = {condition: _holds(out, condition, taken, always=True) for condition in self._loose}
        spans = [span_of(index, known) for index in self.indices]
        for axis, sign, rest in self._index_limits:
            spans[axis] = _limited(out, spans[axis], sign, span_of(rest, known)[1])
        is_reached += [out.at_least(high, low) for low, high in spans]
        is_exact_: Test = False
        if self._is_simple and is_exact(*self.guard):
            is_exact_ = every([*decided.values(), *(_is_dense(out, index, known) for index in self.indices)])
        shaping = (negated(test) for condition, test in decided.items() if self._shapes_the_box(condition))
        return Estimate(every(is_reached), spans, is_exact_, some([self._has_definitions, *shaping]))

    def _shapes_the_box(self, condition: Condition) -> bool:
        variables = terms_of(forms_in(condition))
        is_plain = isinstance(condition, AtLeastZero) and all(each.role != Role.DEFINED for each in variables)
        return not is_plain and is_exact(condition) and bool(self._moving)


def _holds(out: Listing, condition: Condition, known: Spans, *, always: bool) -> Test:
    """Whether it surely holds for all values in the spans, or else may hold for some."""
    if isinstance(condition, AtLeastZero):
        return out.at_least(span_of(condition.form, known)[not always], constant(0))
    combine = every if isinstance(condition, AllOf) else some
    return combine([_holds(out, part, known, always=always) for part in condition.parts])


def _is_dense(out: Listing, index: Form, known: Spans) -> Test:
    """Whether it skips no value between its least and its greatest."""
    length, tests = constant(1), []
    for factor, variable in sorted(((abs(f), v) for v, f in index.terms.items() if not v.is_fixed), key=lambda p: p[0]):
        low, high = known[variable]
        tests.append(factor == 1 or some([out.at_least(length, constant(factor)), out.at_least(low, high)]))
        length += (high - low) * factor
    return every(tests)


def _limited(out: Listing, span: Span, factor: int, rest: Value) -> Span:
    """Those values for which `factor * value + rest` is at least 0."""
    (low, high), end = span, out.quotient(rest, abs(factor))
    return (out.greatest(low, end * -1), high) if factor > 0 else (low, out.least(high, end))
