"""The language's integer operations as linear forms. What is not affine, or may wrap, becomes an unknown."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import count

from krn.compiler import build
from krn.compiler.analysis.formulas import condition_formula, form_formula, operation_formula
from krn.compiler.analysis.terms import (
    ALWAYS,
    NEVER,
    AtLeastZero,
    Condition,
    Form,
    Operation,
    Role,
    Variable,
    all_of,
    any_of,
    at_least,
    bounds_of,
    either,
    equal,
    forms_in,
    is_fixed,
    negation,
    number,
    terms_of,
)
from krn.compiler.formula import Formula
from krn.compiler.interval_arithmetic import Interval, unwrapped, whole, within
from krn.dsl.arithmetic import wrap
from krn.dsl.types import Scalar

_MAX_WEIGHT = 48  # isl takes exponential time over nested definitions
_MAX_ATOMS = 32
_MAX_TERMS = 24
_FEW = 4
_AFFINE_ONCE_FIXED = frozenset({"div", "mod", "shl", "shr", "and", "xor", "trips"})  # in their last operand


def _is_power_of_two(value: int) -> bool:
    return value > 0 and value & (value - 1) == 0


class Algebra:
    """Makes the variables of one model. Equal operations on equal forms give the same variable."""

    def __init__(self) -> None:
        self._numbers = count()
        self._made: dict[Hashable, Form] = {}

    def scalar(self, name: str, bounds: Interval) -> Form:
        return Variable(next(self._numbers), Role.PARAMETER, bounds, name=name, formula=name).form

    def free(self, bounds: Interval) -> Variable:
        return Variable(next(self._numbers), Role.FREE, bounds)

    def unknown(self, bounds: Interval) -> Form:
        return Variable(next(self._numbers), Role.UNKNOWN, bounds, is_exact=False, is_data=True).form

    def maybe(self) -> Condition:
        return at_least(self.unknown((0, 1)), 1)

    def limited(self, condition: Condition) -> Condition:
        return self.maybe() if sum(1 for _ in forms_in(condition)) > _MAX_ATOMS else condition

    def _defined(
        self,
        key: Hashable,
        bounds: Interval,
        operands: Iterable[Form],
        definition: Callable[[Form], Condition],
        formula: Callable[[], Formula],
        operation: Operation | None = None,
    ) -> Form:
        if bounds[0] == bounds[1]:
            return number(bounds[0])
        if key not in self._made:
            inputs = terms_of(operands)
            # The bounds come last: they follow from the definition, so they must not simplify it.
            variable = Variable(next(self._numbers), Role.DEFINED, (-(1 << 200), 1 << 200), inputs)
            variable.definition, variable.bounds = definition(variable.form), bounds
            variable.formula = formula() if all(each.is_fixed for each in inputs) else None
            variable.operation = operation
            variable.is_exact = all(each.is_exact for each in inputs)
            variable.is_data = any(each.is_data for each in inputs)
            variable.weight = 2 + sum(each.weight for each in inputs)
            self._made[key] = variable.form if variable.weight <= _MAX_WEIGHT else self.unknown(bounds)
        return self._made[key]

    def select(self, condition: Condition, a: Form, b: Form) -> Form:
        if condition in (ALWAYS, NEVER) or a == b:
            return a if condition == ALWAYS else b
        (a_low, a_high), (b_low, b_high) = bounds_of(a), bounds_of(b)
        return self._defined(
            ("select", condition, a, b),
            (min(a_low, b_low), max(a_high, b_high)),
            [*forms_in(condition), a, b],
            lambda result: either(condition, equal(result, a), equal(result, b)),
            lambda: ("select", condition_formula(condition), form_formula(a), form_formula(b)),
        )

    def _least(self, a: Form, b: Form) -> Form:
        if (order := at_least(b, a)) == ALWAYS or at_least(a, b) == ALWAYS:
            return a if order == ALWAYS else b
        (a_low, a_high), (b_low, b_high) = bounds_of(a), bounds_of(b)
        return self._defined(
            ("min", a, b),
            (min(a_low, b_low), min(a_high, b_high)),
            [a, b],
            lambda r: all_of([at_least(a, r), at_least(b, r), any_of([at_least(r, a), at_least(r, b)])]),
            lambda: ("min", form_formula(a), form_formula(b)),
            Operation("min", (a, b)),
        )

    def _greatest(self, a: Form, b: Form) -> Form:
        return self._least(a * -1, b * -1) * -1

    def quotient(self, a: Form, divisor: int) -> Form:
        if divisor < 0:
            return self.quotient(a * -1, -divisor)
        if all(factor % divisor == 0 for factor in a.terms.values()):
            return Form({term: factor // divisor for term, factor in a.terms.items()}, a.constant // divisor)
        low, high = bounds_of(a)
        return self._defined(
            ("div", a, divisor),
            (low // divisor, high // divisor),
            [a],
            lambda q: all_of([at_least(a, q * divisor), at_least(q * divisor + (divisor - 1), a)]),
            lambda: ("div", form_formula(a), divisor),
        )

    def _remainder(self, a: Form, divisor: int) -> Form:
        bounds = (0, divisor - 1) if divisor > 0 else (divisor + 1, 0)
        exact = a - self.quotient(a, divisor) * divisor
        if within(bounds_of(exact), bounds):
            return exact
        return self._defined(
            ("mod", a, divisor), bounds, [exact], lambda r: equal(r, exact), lambda: ("mod", form_formula(a), divisor)
        )

    def operation(self, name: str, type_: Scalar, operands: Sequence[Form], types: Sequence[Scalar]) -> Form:
        """`types` are those of the operands."""
        if not any(operand.terms for operand in operands):
            return number(_evaluate(name, type_, [operand.constant for operand in operands], types))
        exact = self._affine(name, type_, operands)
        if exact is None:
            return self._opaque(name, type_, operands, types)
        if within(bounds_of(exact), whole(type_)):
            return exact if len(exact.terms) <= _MAX_TERMS else self.unknown(bounds_of(exact))
        return self._opaque("cast", type_, [exact], [type_]) if exact.terms else number(wrap(exact.constant, type_))

    def _affine(self, name: str, type_: Scalar, operands: Sequence[Form]) -> Form | None:
        """The result before it wraps."""
        a, b = operands[0], operands[-1]
        if name in ("mul", "and", "xor") and not a.terms:
            a, b = b, a
        constant = None if b.terms else b.constant
        match name:
            case "cast" | "bitcast":
                return a
            case "add" | "sub":
                return a + b if name == "add" else a - b
            case "neg":
                return a * -1
            case "not":
                return a * -1 + (-1 if type_.lowest else type_.highest)
            case "abs":
                return self._greatest(self._greatest(a, a * -1), number(0))
            case "min" | "max":
                return self._least(a, b) if name == "min" else self._greatest(a, b)
            case _ if constant is None:
                return None
            case "mul":
                return a * b.constant
            case "div" | "mod" if constant:
                return self.quotient(a, constant) if name == "div" else self._remainder(a, constant)
            case "shl" | "shr" if 0 <= b.constant < type_.bits:
                return a * (1 << b.constant) if name == "shl" else self.quotient(a, 1 << b.constant)
            case "and" if _is_power_of_two(b.constant + 1):
                return self._remainder(a, b.constant + 1)
            case "and" if _is_power_of_two(-b.constant):
                return self.quotient(a, -b.constant) * -b.constant
            case "and" | "xor" if _is_power_of_two(b.constant):
                bit = self._remainder(self.quotient(a, b.constant), 2) * b.constant
                return bit if name == "and" else a + b.constant - bit * 2
            case "trips" if constant:
                return self._greatest(self.quotient(a - operands[1], constant) * -1, number(0))
        return None

    def _opaque(self, name: str, type_: Scalar, operands: Sequence[Form], types: Sequence[Scalar]) -> Form:
        key = (name, type_, *operands)
        if key in self._made:
            return self._made[key]
        bounds = unwrapped(name, type_, [bounds_of(operand) for operand in operands])
        if name == "trips":
            bounds = (0, max(map(abs, bounds_of(operands[0] - operands[1]))))
        fits = bounds is not None and within(bounds, whole(type_))
        if bounds is None or not fits:
            bounds = whole(type_)
        operation = self._described(name, type_, operands, types, fits)
        variable = Variable(next(self._numbers), Role.UNKNOWN, bounds, terms_of(operands))
        variable.weight += sum(each.weight for each in variable.inputs)
        if variable.weight > _MAX_WEIGHT:
            variable.inputs, variable.weight, variable.is_exact, variable.is_data = (), 1, False, True
        elif is_fixed(*operands):
            variable.role = Role.PARAMETER
            variable.formula = operation_formula(name, type_, operands, types, fits)
            if name == "mul" and fits:
                variable.witness = _room(variable.form, *operands)
        else:
            variable.is_exact = False
            variable.is_data = any(each.is_data for each in variable.inputs) or not _is_affine_once_fixed(
                name, operands
            )
            variable.definition = _limit(name, variable.form, operands[-1])
            if variable.is_data:
                variable.inputs = tuple(v for v in terms_of(forms_in(variable.definition)) if v is not variable)
            else:
                variable.witness = _witness(name, type_, variable.form, operands[0], operands[-1])
        variable.operation = operation if variable.weight > 1 else None
        self._made[key] = variable.form
        return variable.form

    def _described(
        self, name: str, type_: Scalar, operands: Sequence[Form], types: Sequence[Scalar], fits: bool
    ) -> Operation | None:
        """For those operations that are linear in what is not fixed."""
        a, b = operands[0], operands[-1]
        if name in ("shl", "shr") and is_fixed(b) and not is_fixed(a):
            name, b = "mul" if name == "shl" else "div", self.operation("shl", type_, [number(1), b], types)
        if name == "cast" or (name == "mul" and (is_fixed(a) or is_fixed(b))):
            return Operation(name, (a,) if name == "cast" else (a, b), None if fits else type_)
        return Operation(name, (a, b)) if name in ("div", "mod", "xor") and is_fixed(b) else None


def _is_affine_once_fixed(name: str, operands: Sequence[Form]) -> bool:
    if name in ("mul", "and", "xor"):
        return any(map(is_fixed, operands))
    return name == "cast" or (name in _AFFINE_ONCE_FIXED and is_fixed(operands[-1]))


def _limit(name: str, result: Form, right: Form) -> Condition:
    """What is known of a remainder or a masked value, whatever the left operand is."""
    if name not in ("mod", "and"):
        return ALWAYS
    highest = right - (name == "mod")
    return any_of([negation(at_least(highest)), all_of([at_least(result), at_least(highest, result)])])


def _room(product: Form, a: Form, b: Form) -> Condition:
    """What always holds of a product of sizes: a flat array has room for its first few rows."""
    is_small = [negation(at_least(factor, _FEW)) for factor in (a, b)]
    return any_of([*is_small, all_of([at_least(product, a * _FEW), at_least(product, b * _FEW)])])


def _witness(name: str, type_: Scalar, result: Form, a: Form, b: Form) -> Condition | None:
    """Cases in which the operation is affine. They suffice for the first few work-items, and so to show a race."""
    if name in ("mul", "and") and is_fixed(a):
        a, b = b, a
    cases: list[list[Condition]] = []
    if name in ("div", "mod"):
        for quotient in (-1, 0, 1):
            value = number(quotient) if name == "div" else a - b * quotient
            cases.append([*between(a, b * quotient, b * (quotient + 1)), equal(result, value)])
    elif name == "mul":
        cases = [[equal(a, number(factor)), equal(result, b * factor)] for factor in range(_FEW)]
    elif name == "and":
        cases = [[equal(a, left), equal(result, value)] for left, value in ((number(0),) * 2, (number(-1), b), (b, b))]
    elif name == "cast":
        cases = [[equal(result, a)]]
    # A launch's integers are within ±2^30, so that a few times one of them fits 64 bits.
    fits = between(result, number(type_.lowest), number(type_.highest + 1))[
        : 2 if type_.bits < 64 else not type_.lowest
    ]
    return all_of([any_of(map(all_of, cases)), *fits]) if cases else None


def _evaluate(name: str, type_: Scalar, values: Sequence[int], types: Sequence[Scalar]) -> int:
    if name == "cast":
        return wrap(values[0], type_)
    result = build.integer_value(build.op(name, *map(build.const, values, types), type_=type_))
    assert result is not None
    return result


def comparison(name: str, a: Form, b: Form) -> Condition:
    match name:
        case "eq" | "ne":
            return equal(a, b) if name == "eq" else negation(equal(a, b))
        case "ge" | "gt":
            return at_least(a, b + (name == "gt"))
        case "le" | "lt":
            return at_least(b, a + (name == "lt"))
    assert name == "inside"
    return all_of([at_least(a), at_least(b, a + 1)])


def between(position: Form, begin: Form, end: Form) -> tuple[Condition, Condition]:
    """Never simplified by the position's bounds, which follow from these."""
    return AtLeastZero(position - begin), AtLeastZero(end - position - 1)
