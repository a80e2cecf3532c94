"""Integer expressions over a launch's values, as plain data that turns into Python, LLVM or C."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any, TypeAlias, TypeVar

from krn.compiler.interval_arithmetic import Interval, unwrapped, whole, within
from krn.dsl.arithmetic import COMPARISONS, fold, wrap
from krn.dsl.types import BOOL, I64, SCALARS, U64

# A number, the name of an integer or a bool, or (operator, *operands). False is 0, and true 1.
#
# - `add mul min max and or` take any number of operands, `sub div mod eq ne lt le gt ge` two, and `bit_length` one that
#   is not negative. They are exact, but compiled code stops at the ends of an i64. `div` and `mod` round down, and
#   their divisor is not 0. `and` and `or` are of bools.
# - ("select", condition, a, b)
# - ("typed", op, type name, *operands) is the language's operation on operands of that type, or a "cast" to it.
Formula: TypeAlias = "int | str | tuple[Any, ...]"
Values: TypeAlias = Mapping[str, int]
Ranges: TypeAlias = Mapping[str, Interval]  # the least and greatest value of some names
Key = TypeVar("Key")
LENGTH = "axis.length"  # see `solutions`

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "//", "mod": "%", "and": "and", "or": "or",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "shl": "<<",
}  # fmt: skip
_ANY = I64.lowest, U64.highest


def operands_of(formula: tuple[Any, ...]) -> tuple[Formula, ...]:
    return formula[3:] if formula[0] == "typed" else formula[1:]


def names_in(*formulas: Formula) -> frozenset[str]:
    names = (names_in(*operands_of(own)) for own in formulas if isinstance(own, tuple))
    return frozenset(own for own in formulas if isinstance(own, str)).union(*names)


def substituted(formula: Formula, formulas: Mapping[str, Formula]) -> Formula:
    if not isinstance(formula, tuple):
        return formulas.get(formula, formula) if isinstance(formula, str) else formula
    operands = operands_of(formula)
    return (*formula[: len(formula) - len(operands)], *(substituted(own, formulas) for own in operands))


def solutions(
    dims: Sequence[tuple[Key, Formula]], known: Collection[str], symbols: Collection[str]
) -> Iterator[tuple[str, Key, Formula]]:
    """Finds symbols from dimensions such as `M + 1`. Each comes with a dimension's key, and its value as a formula.

    That may use what is known, the symbols before it, and the real `LENGTH`. It rounds down, and is not negative, so a
    length that fits no symbol shows when it is compared with its dimension.
    """
    found = set(known)
    while True:
        unknowns = ((key, dim, [*names_in(dim) - found]) for key, dim in dims)
        lone = ((key, dim, own[0]) for key, dim, own in unknowns if len(own) == 1 and own[0] in symbols)
        if not (first := next(((*own, slope) for own in lone if (slope := _slope(*own[1:]))), None)):
            return
        key, dim, symbol, slope = first
        found.add(symbol)
        yield symbol, key, ("max", ("div", ("sub", LENGTH, substituted(dim, {symbol: 0})), slope), 0)


def _slope(formula: Formula, name: str) -> int | None:
    """None unless the name is only added, and multiplied by constants."""
    match formula:
        case _ if formula == name or name not in names_in(formula):
            return int(formula == name)
        case ("typed", "add" | "sub" as op, "i64", a, b):
            first, second = _slope(a, name), _slope(b, name)
            return None if first is None or second is None else first + second * (1 if op == "add" else -1)
        case ("typed", "mul", "i64", own, int(factor)) | ("typed", "mul", "i64", int(factor), own):
            return (slope := _slope(own, name)) and slope * factor
    return None


def bounds(formula: Formula, ranges: Ranges) -> Interval:
    """Its values lie between these, ends included."""
    if not isinstance(formula, tuple):
        return ranges.get(formula, _ANY) if isinstance(formula, str) else (formula, formula)
    operands = [bounds(own, ranges) for own in operands_of(formula)]
    if formula[0] != "typed":
        return _exact_bounds(formula[0], operands)
    if all(low == high for low, high in operands):
        return (value := int(typed(*formula[1:3], *(low for low, _ in operands))), value)
    type_ = SCALARS[formula[2]]
    return _unwrapped(formula, operands) or (type_.lowest, type_.highest)


def _exact_bounds(op: str, operands: list[Interval]) -> Interval:
    (low, high), (other_low, other_high) = operands[0], operands[-1]
    if op in COMPARISONS:
        gap = low - other_high, high - other_low
        answers = [int(COMPARISONS[op](own, 0)) for own in (*gap, min(max(0, gap[0]), gap[1]))]
        return min(answers), max(answers)
    if op == "select":
        arms = operands[1:2] * (operands[0] != (0, 0)) + operands[2:] * (low <= 0 <= high)
        return min(own for own, _ in arms), max(own for _, own in arms)
    if op == "bit_length":
        return max(low, 0).bit_length(), max(high, 0).bit_length()
    if op == "mod" and other_low == other_high > 0 and low // other_low == high // other_low:
        return low % other_low, high % other_low
    op = {"and": "min", "or": "max"}.get(op, op)
    return reduce(lambda a, b: unwrapped(op, I64, [a, b]) or _ANY, operands)


def _unwrapped(formula: tuple[Any, ...], operands: list[Interval]) -> Interval | None:
    """The bounds of a typed operation that does not wrap."""
    op, type_ = formula[1], SCALARS[formula[2]]
    if op in COMPARISONS or (type_ == BOOL and op in ("and", "or")):
        return _exact_bounds(op, operands)
    found = unwrapped(op, type_, operands)
    return found if found and within(found, whole(type_)) else None


def is_surely_true(formula: Formula, ranges: Ranges | None = None) -> bool:
    return bounds(formula, ranges or {})[0] > 0


def typed(op: str, type_name: str, *operands: int) -> Any:
    type_ = SCALARS[type_name]
    return wrap(operands[0], type_) if op == "cast" else fold(op, type_, operands)


def python(formula: Formula, name: Callable[[str], str], ranges: Ranges) -> str:
    """An expression that holds where the names are in their ranges. It may call `typed`."""
    if not isinstance(formula, tuple):
        return name(formula) if isinstance(formula, str) else f"({formula})" if formula < 0 else str(int(formula))
    op, operands = formula[0], operands_of(formula)
    if op != "tuple" and (known := bounds(formula, ranges))[0] == known[1]:
        return python(known[0], name, ranges)
    if op == "typed" and (exact := as_exact(formula, ranges)) is not None:
        return python(exact, name, ranges)
    if op == "typed" and formula[1] in ("add", "sub", "mul") and (type_ := SCALARS[formula[2]]) != BOOL:
        unsigned = ("mod", ("sub", (formula[1], *operands), type_.lowest), 1 << type_.bits)
        return python(("add", unsigned, type_.lowest), name, ranges)
    if (neutral := {"add": 0, "or": 0, "mul": 1, "and": 1}.get(op)) is not None:
        operands = tuple(own for own in operands if bounds(own, ranges) != (neutral, neutral))
    parts = [python(operand, name, ranges) for operand in operands]
    match op:
        case "typed" if formula[1] == "shl" and operands[0] == 1:  # as in `i + (1 << level)`
            usual = f"1 << {parts[1]} if 0 <= {parts[1]} < {SCALARS[formula[2]].bits - 1}"
            return f"({usual} else typed('shl', {formula[2]!r}, 1, {parts[1]}))"
        case "typed":
            return f"typed({formula[1]!r}, {formula[2]!r}, {', '.join(parts)})"
        case "select":
            return f"({parts[1]} if {parts[0]} else {parts[2]})"
        case "tuple":
            return f"({''.join(f'{part}, ' for part in parts)})"
        case "bit_length":
            return f"({parts[0]}).bit_length()"
        case _ if len(parts) == 1:
            return parts[0]
        case "min" | "max" if len(parts) == 2 and not any(isinstance(own, tuple) for own in operands):
            return f"({parts[0]} if {parts[0]} {'<' if op == 'min' else '>'} {parts[1]} else {parts[1]})"
        case "min" | "max":
            return f"{op}({', '.join(parts)})"
    return f"({f' {_INFIX[op]} '.join(parts)})"


def as_exact(formula: tuple[Any, ...], ranges: Ranges) -> Formula | None:
    """A typed operation without its type, if it cannot wrap. Only for printing: it may give an exact `shl`."""
    op, operands = formula[1], operands_of(formula)
    known = [bounds(own, ranges) for own in operands]
    if formula[2] == BOOL.name and op == "not":
        return ("eq", *operands, 0)
    if _unwrapped(formula, known) is None or (op in ("and", "or") and formula[2] != BOOL.name):
        return None
    if op in ("div", "mod") and known[1][0] <= 0 <= known[1][1]:
        return ("select", operands[1], (op, *operands), 0)
    if op == "shr" and isinstance(count := operands[1], int):
        return ("div", operands[0], 1 << min(count, 64))
    if op in ("cast", "neg"):
        return operands[0] if op == "cast" else ("sub", 0, *operands)
    return (op, *operands) if op in _INFIX or op in ("min", "max") else None


@lru_cache(maxsize=4096)
def closure(formula: Formula) -> Callable[[Values], Any]:
    """A function of the launch's values. A ("tuple", ...) formula gives a tuple."""
    text = python(formula, lambda name: f"values[{name!r}]", {})
    function: Callable[[Values], Any] = eval(f"lambda values: {text}", {"typed": typed})
    return function


def evaluate(formula: Formula, values: Values) -> int:
    return formula if isinstance(formula, int) else int(closure(formula)(values))


def describe(formula: Formula, nested: bool = False) -> str:
    """The formula much as a user would write it."""
    if not isinstance(formula, tuple):
        return str(formula)
    op = formula[1] if formula[0] == "typed" else formula[0]
    if op not in _INFIX:
        return f"{formula[2] if op == 'cast' else op}({', '.join(map(describe, operands_of(formula)))})"
    symbol = {"div": "/", "and": "&&", "or": "||"}.get(op, _INFIX[op])
    text = f" {symbol} ".join(describe(operand, nested=True) for operand in operands_of(formula))
    return f"({text})" if nested else text
