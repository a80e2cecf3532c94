"""The analysis's language: integer variables, linear forms of them, and conditions on those."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from math import gcd
from typing import TypeAlias

from krn.compiler.formula import Formula
from krn.compiler.interval_arithmetic import Interval
from krn.compiler.linear import Linear
from krn.dsl.types import Scalar


class Role(Enum):
    PARAMETER = "parameter"  # one value in each launch
    FREE = "free"  # takes each value that the guard allows: a position in the domain, or a loop's counter
    DEFINED = "defined"  # its definition has exactly one solution
    UNKNOWN = "unknown"  # takes some value that its definition allows


@dataclass(frozen=True)
class AtLeastZero:
    form: Form


@dataclass(frozen=True)
class AllOf:
    parts: tuple[Condition, ...]


@dataclass(frozen=True)
class AnyOf:
    parts: tuple[Condition, ...]


Condition: TypeAlias = AtLeastZero | AllOf | AnyOf
ALWAYS, NEVER = AllOf(()), AnyOf(())


@dataclass(frozen=True)
class Operation:
    """What a variable is the result of. A shift is a product or a quotient with a power of two."""

    name: str
    operands: tuple[Form, ...]
    wraps: Scalar | None = None  # the result's type, if it may not fit


@dataclass(eq=False)
class Variable:
    """Its definition has a solution in `bounds` whatever its inputs are, so stating it never excludes a work-item."""

    number: int  # greater than those of its inputs
    role: Role
    bounds: Interval
    inputs: tuple[Variable, ...] = ()
    definition: Condition = ALWAYS
    formula: Formula | None = None  # if it has one value in each launch
    name: str | None = None  # of a kernel's scalar
    is_exact: bool = True  # no unknown goes into it
    is_data: bool = False  # an unknown goes into it that the launch's integers would not make affine
    weight: int = 1  # of its definition with those of its inputs
    # For an unknown: some of the cases of its inputs, each with its true value. For a parameter: a further fact.
    witness: Condition | None = None
    operation: Operation | None = None

    def __hash__(self) -> int:
        return self.number

    @property
    def is_fixed(self) -> bool:
        return self.formula is not None

    @property
    def form(self) -> Form:
        return Linear({self: 1})


Form: TypeAlias = Linear[Variable]


def number(value: int) -> Form:
    return Linear({}, value)


def is_fixed(*forms: Form) -> bool:
    return all(variable.is_fixed for form in forms for variable in form.terms)


def newest(form: Form) -> Variable:
    return max(form.terms, key=lambda variable: variable.number)


def bounds_of(form: Form, known: Callable[[Variable], Interval] = lambda variable: variable.bounds) -> Interval:
    low = high = form.constant
    for variable, factor in form.terms.items():
        first, last = known(variable)
        low += factor * (first if factor > 0 else last)
        high += factor * (last if factor > 0 else first)
    return low, high


def at_least(a: Form, b: Form | int = 0) -> Condition:
    form = a - b
    low, high = bounds_of(form)
    if low >= 0 or high < 0:
        return ALWAYS if low >= 0 else NEVER
    common = gcd(*form.terms.values())
    return AtLeastZero(Linear({term: factor // common for term, factor in form.terms.items()}, form.constant // common))


def equal(a: Form, b: Form) -> Condition:
    return all_of([at_least(a, b), at_least(b, a)])


def conjuncts(condition: Condition) -> tuple[Condition, ...]:
    return condition.parts if isinstance(condition, AllOf) else (condition,)


def all_of(conditions: Iterable[Condition]) -> Condition:
    parts = tuple(dict.fromkeys(part for condition in conditions for part in conjuncts(condition)))
    return NEVER if NEVER in parts else parts[0] if len(parts) == 1 else AllOf(parts)


def any_of(conditions: Iterable[Condition]) -> Condition:
    parts = tuple(
        dict.fromkeys(part for own in conditions for part in (own.parts if isinstance(own, AnyOf) else [own]))
    )
    return ALWAYS if ALWAYS in parts else parts[0] if len(parts) == 1 else AnyOf(parts)


def negation(condition: Condition) -> Condition:
    if isinstance(condition, AtLeastZero):
        return AtLeastZero(condition.form * -1 - 1)
    return (any_of if isinstance(condition, AllOf) else all_of)(map(negation, condition.parts))


def either(condition: Condition, then: Condition, otherwise: Condition) -> Condition:
    return any_of([all_of([condition, then]), all_of([negation(condition), otherwise])])


def forms_in(*conditions: Condition) -> Iterator[Form]:
    for condition in conditions:
        if isinstance(condition, AtLeastZero):
            yield condition.form
        else:
            yield from forms_in(*condition.parts)


def terms_of(forms: Iterable[Form]) -> tuple[Variable, ...]:
    return tuple(dict.fromkeys(variable for form in forms for variable in form.terms))


def reach(forms: Iterable[Form]) -> set[Variable]:
    """The variables of some forms, with all that go into them."""
    found, pending = set[Variable](), list(terms_of(forms))
    while pending:
        if (variable := pending.pop()) not in found:
            found.add(variable)
            pending += variable.inputs
    return found


def is_exact(*conditions: Condition) -> bool:
    return all(variable.is_exact for variable in terms_of(forms_in(*conditions)))


def is_witnessed(forms: Iterable[Form]) -> bool:
    return all(variable.witness for variable in reach(forms) if variable.role == Role.UNKNOWN)
