"""Writes forms and conditions of fixed variables as short formulas."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from krn.compiler.analysis.terms import AllOf, AtLeastZero, Condition, Form, Variable
from krn.compiler.formula import Formula, Ranges, bounds, operands_of
from krn.compiler.interval_arithmetic import whole, within
from krn.dsl.types import I64, Scalar

Term = tuple[Formula, int]  # and its factor


def joined(op: str, parts: Iterable[Formula]) -> Formula:
    """`op` is "and" or "or"."""
    neutral = int(op == "and")
    flat = (own for part in parts for own in (part[1:] if isinstance(part, tuple) and part[0] == op else [part]))
    kept = [part for part in dict.fromkeys(flat) if part != neutral]
    return 1 - neutral if 1 - neutral in kept else (op, *kept) if len(kept) > 1 else kept[0] if kept else neutral


def _sum(terms: Iterable[Term], constant: int) -> Formula:
    added, taken = list[Formula](), list[Formula]()
    for formula, factor in terms:
        (added if factor > 0 else taken).append(formula if abs(factor) == 1 else ("mul", abs(factor), formula))
    if constant > 0 or not added:
        added.append(constant)
    elif constant:
        taken.append(-constant)
    total = ("add", *added) if len(added) > 1 else added[0]
    return ("sub", total, ("add", *taken) if len(taken) > 1 else taken[0]) if taken else total


def inequality(terms: Sequence[Term], constant: int) -> Formula:
    """That the terms and the constant add up to at least 0."""
    left, right = [own for own in terms if own[1] > 0], [(own, -factor) for own, factor in terms if factor < 0]
    if not left or not right:
        return ("ge", _sum(left, 0), -constant) if left else ("le", _sum(right, 0), constant)
    if constant < 0:
        return ("lt", _sum(right, -constant - 1), _sum(left, 0))
    return ("le", _sum(right, 0), _sum(left, constant))


def term_of(variable: Variable, factor: int) -> Term:
    operation = variable.operation
    if factor < 0 and operation and operation.name == "min":
        factors = [own for operand in operation.operands for own in operand.terms.values()]
        if sum(factors) < 0:  # which is how `Algebra` writes a maximum
            return ("max", *(form_formula(operand * -1) for operand in operation.operands)), -factor
    assert variable.formula is not None
    return variable.formula, factor


def _terms(form: Form) -> list[Term]:
    return [term_of(variable, factor) for variable, factor in form.terms.items()]


def form_formula(form: Form) -> Formula:
    return _sum(_terms(form), form.constant)


def condition_formula(condition: Condition) -> Formula:
    if isinstance(condition, AtLeastZero):
        return inequality(_terms(condition.form), condition.form.constant)
    return joined("and" if isinstance(condition, AllOf) else "or", map(condition_formula, condition.parts))


def operation_formula(
    name: str, type_: Scalar, operands: Sequence[Form], types: Sequence[Scalar], fits: bool
) -> Formula:
    """`fits` says that the result does not wrap."""
    parts = [form_formula(operand) for operand in operands]
    if name == "trips":
        trips = ("sub", 0, ("div", form_formula(operands[0] - operands[1]), parts[2]))
        return ("select", ("ne", parts[2], 0), ("min", ("max", trips, 0), I64.highest), 0)
    if name == "mul" and fits:
        return ("mul", *parts)
    return ("typed", name, (type_ if name == "cast" else types[0]).name, *parts)


def fits_i64(formula: Formula, ranges: Ranges) -> bool:
    """Whether each of its parts does, in whatever order a sum is taken."""
    if not isinstance(formula, tuple):
        return within(bounds(formula, ranges), whole(I64))
    operands = operands_of(formula)
    if formula[0] == "add" and sum(max(map(abs, bounds(own, ranges))) for own in operands) > I64.highest:
        return False
    return all(fits_i64(own, ranges) for own in operands) and within(bounds(formula, ranges), whole(I64))


def size(formula: Formula) -> int:
    """In operations."""
    return 1 + sum(map(size, operands_of(formula))) if isinstance(formula, tuple) else 0
