"""Formulas as C expressions. host/integers.h has the functions that they call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import reduce

from krn.compiler.formula import Formula, Ranges, as_exact, bounds, operands_of
from krn.compiler.interval_arithmetic import whole, within
from krn.dsl.types import I64

_LOGICAL = {"and": "&&", "or": "||"}
_COMPARING = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*"}


def number(value: int) -> str:
    if I64.lowest < value <= I64.highest:
        return f"({value}LL)" if value < 0 else f"{int(value)}LL"
    if value == I64.lowest:
        return "INT64_MIN"
    value = max(-(1 << 127), min(value, (1 << 127) - 1))
    return f"KRN_WIDE({number(value >> 64)}, {value % (1 << 64)}ULL)"


def c_text(formula: Formula, name: Callable[[str], str], ranges: Ranges) -> str:
    """An expression that holds where the names are in their ranges. They must be `int64_t`s or `krn_wide`s.

    It is exact up to the ends of a `krn_wide`, and stops there. That much room holds a `u64`, and lets a message give
    the number that Python's gives.
    """
    if not isinstance(formula, tuple):
        return name(formula) if isinstance(formula, str) else number(formula)
    op, operands = formula[0], operands_of(formula)
    if (known := bounds(formula, ranges))[0] == known[1]:
        return number(known[0])
    if op == "typed" and (exact := as_exact(formula, ranges)) is not None:
        return c_text(exact, name, ranges)
    if op in _LOGICAL:
        operands = tuple(dict.fromkeys(_terms(op, formula)))
    if (neutral := {"add": 0, "or": 0, "mul": 1, "and": 1}.get(op)) is not None:
        operands = tuple(own for own in operands if bounds(own, ranges) != (neutral, neutral))
    if op in _LOGICAL:
        tests = [c_test(own, name, ranges) for own in operands]
        return tests[0] if len(tests) == 1 else f"({f' {_LOGICAL[op]} '.join(tests)})"
    parts = [c_text(own, name, ranges) for own in operands[op == "select" :]]
    if op == "typed":
        return f"krn_typed(KRN_{formula[1].upper()}, KRN_{formula[2].upper()}, {parts[0]}, {[*parts, '0'][1]})"
    if op == "select":
        return f"({c_test(operands[0], name, ranges)} ? {parts[0]} : {parts[1]})"
    if op == "bit_length":
        return f"krn_bit_length({parts[0]})"
    if op in _COMPARING:
        return f"({parts[0]} {_COMPARING[op]} {parts[1]})"
    prefixes = ((op, *operands[:count]) for count in range(2, len(operands) + 1))
    if op in _ARITHMETIC and len(parts) > 1 and all(within(bounds(own, ranges), whole(I64)) for own in prefixes):
        return f"({f' {_ARITHMETIC[op]} '.join(parts)})"
    return reduce(lambda a, b: f"krn_{op}({a}, {b})", parts)


def c_test(formula: Formula, name: Callable[[str], str], ranges: Ranges) -> str:
    """Whether it is not 0, in parentheses."""
    text = c_text(formula, name, ranges)
    is_test = isinstance(formula, tuple) and formula[0] in _LOGICAL | _COMPARING and text.startswith("(")
    return text if is_test else f"({text} != 0)"


def _terms(op: str, formula: Formula) -> Iterator[Formula]:
    if isinstance(formula, tuple) and formula[0] == op:
        yield from (term for own in formula[1:] for term in _terms(op, own))
    else:
        yield formula
