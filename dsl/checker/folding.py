"""Operators and built-ins on constants, typed or not."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce
from typing import Any, TypeVar

from krn.dsl import arithmetic, complexes
from krn.dsl.checker import exact
from krn.dsl.checker.exact import Exact
from krn.dsl.checker.untyped import Literal, as_complex, is_complex, require_exact
from krn.dsl.source import Span
from krn.dsl.types import F64, Complex, Format, Number, Scalar, Value

Item = TypeVar("Item")


class NotFoldedError(Exception):
    """The result is left to the kernel, where a division by zero is a fault."""


def flat(value: Value) -> list[Number]:
    return [number for part in value for number in flat(part)] if isinstance(value, tuple) else [value]


def pairs_in(value: Value) -> list[tuple[Number, Number]]:
    """The elements of a complex constant."""
    numbers = flat(value)
    return list(zip(numbers[::2], numbers[1::2], strict=True))


@dataclass
class _Constants(complexes.Reals):
    format: Format
    step: Callable[..., Any]  # of floats
    rounded: Callable[[float], Any]

    def apply(self, op: str, *operands: Any) -> Any:
        match op:
            case "select":
                return operands[1 if operands[0] else 2]
            case "and" | "or":
                return (all if op == "and" else any)(operands)
            case "isnan" | "isinf":
                return _test(op, *operands)
        return _test(op, *operands) if op in arithmetic.COMPARISONS else self.step(op, *operands)

    def number(self, value: float) -> Any:
        return self.rounded(value)

    def constant(self, value: Any) -> float:
        return value if isinstance(value, float) else arithmetic.nearest(value, F64)

    def complex_step(self, op: str, *pairs: tuple[Any, Any]) -> Any:
        return complexes.plain(complexes.OPERATIONS[op](*(self.complex(*pair) for pair in pairs)))


def _test(op: str, *numbers: Exact) -> bool:
    if op in arithmetic.COMPARISONS:
        return arithmetic.COMPARISONS[op](*numbers)
    return isinstance(numbers[0], float) and (math.isnan if op == "isnan" else math.isinf)(numbers[0])


def fold_complex(op: str, type_: Complex, operands: Sequence[Value]) -> list[Any]:
    def step(op: str, *numbers: Number) -> Number:
        return fold_typed(op, type_.part, numbers)[0]

    reals = _Constants(type_.part.format, step, partial(arithmetic.convert, target=type_.part))
    return _apply(op, list(map(pairs_in, operands)), reals.complex_step)


def _complex_literals(op: str, operands: Sequence[Literal]) -> list[Any]:
    reals = _Constants(F64.format, lambda op, *numbers: exact.real(op, numbers), exact.as_float)
    return _apply(op, [as_complex(operand).items for operand in operands], reals.complex_step)


def _apply(op: str, operands: Sequence[Sequence[Item]], step: Callable[..., Item]) -> list[Item]:
    """`step(op, *numbers)` computes one number. An operand with one item stands for a scalar."""
    match op:
        case _ if op.startswith("fold "):
            return [reduce(partial(step, op.removeprefix("fold ")), operands[0])]
        case "dot":
            return [reduce(lambda total, term: step("add", total, term), _apply("mul", operands, step))]
        case "norm":
            return [step("sqrt", *_apply("dot", [operands[0], operands[0]], step))]
        case "cross":
            a, b = operands
            return [step("sub", step("mul", a[j], b[k]), step("mul", a[k], b[j])) for j, k in ((1, 2), (2, 0), (0, 1))]
        case "mix":
            a, b, t = operands
            return _apply("fma", [t, b, _apply("fma", [_apply("neg", [t], step), a, a], step)], step)
        case "clamp":
            return _apply("min", [_apply("max", operands[:2], step), operands[2]], step)
    return [step(op, *[items[at % len(items)] for items in operands]) for at in range(max(map(len, operands)))]


def fold_typed(op: str, type_: Scalar, operands: Sequence[Value]) -> list[Number]:
    if type_.is_half:
        results = fold_typed(op, type_.computed_in, operands)
        return [arithmetic.convert(own, type_) if isinstance(own, float) else own for own in results]

    def step(op: str, *numbers: Number) -> Number:
        if op in ("div", "mod", "round_up") and type_.is_integer and numbers[1] == 0:
            raise NotFoldedError
        if op == "round_up":
            return step("mul", step("div", step("add", numbers[0], step("sub", numbers[1], 1)), numbers[1]), numbers[1])
        result = arithmetic.fold(op, type_, numbers)
        if result is None:
            precise = exact.real(op, [exact.as_float(number) for number in numbers])
            return arithmetic.nearest(precise, type_) if isinstance(precise, Fraction) else precise
        return result

    return _apply(op, [flat(operand) for operand in operands], step)


def fold_literals(op: str, operands: Sequence[Literal], as_floats: bool, shape: tuple[int, ...], span: Span) -> Literal:
    if any(map(is_complex, operands)):
        return Literal(span, tuple(_complex_literals(op, operands)), shape)
    inexact = [operand.inexact for operand in operands if operand.inexact]

    def integer_step(op: str, *numbers: int) -> int:
        result = exact.integer(op, numbers, span)
        if op == "div" and result * numbers[1] != numbers[0]:
            inexact.append(span)
        return result

    def float_step(op: str, *numbers: Exact) -> Exact:
        return exact.real(op, numbers)

    if as_floats:
        for operand in operands:
            require_exact(operand)
    items = _apply(op, [operand.items for operand in operands], float_step if as_floats else integer_step)
    return Literal(span, tuple(items), shape, next(iter(inexact), None))


def test_literals(op: str, operands: Sequence[Literal]) -> list[Exact]:
    """A comparison, `isnan` or `isinf`."""
    if any(map(is_complex, operands)):
        return _complex_literals(op, operands)
    return _apply(op, [operand.items for operand in operands], _test)
