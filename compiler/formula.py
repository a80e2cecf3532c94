"""Integer expressions over a launch's values, as plain data that turns into fast closures."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

from krn.dsl.arithmetic import fold, wrap
from krn.dsl.types import SCALARS

# A number, the name of a shape symbol or an integer parameter, or (operator, *operands). Arithmetic is exact, except
# in ("typed", op, type name, *operands), which is the language's.
Formula: TypeAlias = "int | str | tuple[Any, ...]"
Values: TypeAlias = Mapping[str, int]

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "//", "mod": "%", "and": "and", "or": "or",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip


def _typed(op: str, type_name: str, *operands: int) -> Any:
    type_ = SCALARS[type_name]
    return wrap(operands[0], type_) if op == "cast" else fold(op, type_, operands)


def _python(formula: Formula) -> str:
    if isinstance(formula, str):
        return f"values[{formula!r}]"
    if isinstance(formula, int):
        return repr(formula)
    op, *operands = formula
    if op == "typed":
        return f"typed({operands[0]!r}, {operands[1]!r}, {', '.join(map(_python, operands[2:]))})"
    parts = [_python(operand) for operand in operands]
    if op == "select":
        return f"({parts[1]} if {parts[0]} else {parts[2]})"
    if op == "tuple":
        return f"({''.join(f'{part}, ' for part in parts)})"
    if op in ("min", "max"):
        return f"{op}({', '.join(parts)})"
    return f"({f' {_INFIX[op]} '.join(parts)})"


@lru_cache(maxsize=4096)
def closure(formula: Formula) -> Callable[[Values], Any]:
    """A function of the launch's values. A ("tuple", ...) formula gives a tuple."""
    function: Callable[[Values], Any] = eval(f"lambda values: {_python(formula)}", {"typed": _typed})
    return function


def evaluate(formula: Formula, values: Values) -> int:
    return formula if isinstance(formula, int) else int(closure(formula)(values))


def _operands(formula: tuple[Any, ...]) -> tuple[Formula, ...]:
    return formula[3:] if formula[0] == "typed" else formula[1:]


def divides_by_zero(formula: Formula, values: Values) -> bool:
    if not isinstance(formula, tuple):
        return False
    operands = _operands(formula)
    if formula[0] == "select":
        operands = operands[0], operands[1 if evaluate(operands[0], values) else 2]
    elif formula[:2] in (("typed", "div"), ("typed", "mod")) and not evaluate(operands[1], values):
        return True
    return any(divides_by_zero(operand, values) for operand in operands)


def names_in(formula: Formula) -> frozenset[str]:
    if isinstance(formula, tuple):
        return frozenset().union(*map(names_in, _operands(formula)))
    return frozenset([formula] if isinstance(formula, str) else [])


def describe(formula: Formula, nested: bool = False) -> str:
    """The formula much as a user would write it."""
    if not isinstance(formula, tuple):
        return str(formula)
    op = formula[1] if formula[0] == "typed" else formula[0]
    if op not in _INFIX:
        return f"{formula[2] if op == 'cast' else op}({', '.join(map(describe, _operands(formula)))})"
    symbol = {"div": "/", "and": "&&", "or": "||"}.get(op, _INFIX[op])
    text = f" {symbol} ".join(describe(operand, nested=True) for operand in _operands(formula))
    return f"({text})" if nested else text
