"""Implicit conversions and casts."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

from krn.dsl import arithmetic, tree
from krn.dsl.checker.folding import flat, pairs_in
from krn.dsl.checker.untyped import (
    TO_REAL,
    Literal,
    Operand,
    Shape,
    Traits,
    Untyped,
    default_type,
    describe,
    element_of,
    is_complex,
    is_float,
    nested,
    resolve,
    settle,
    shape_of,
    shape_of_type,
    shaped,
)
from krn.dsl.errors import CompileError
from krn.dsl.mistakes import each, mistake
from krn.dsl.source import Span
from krn.dsl.types import BOOL, COMPLEXES, I64, Complex, ElementType, Id, Numeric, Scalar, Struct, Type, stored_as


def is_integer(type_: Type) -> bool:
    return isinstance(type_, Scalar) and type_.is_integer


def widens(source: Type, target: Type) -> bool:
    if isinstance(source, Scalar) and isinstance(target, Scalar) and source.is_integer and target.is_integer:
        return target.lowest <= source.lowest and source.highest <= target.highest
    return source == target or (isinstance(target, Complex) and source == target.part)


def _is_record(type_: ElementType) -> bool:
    return isinstance(type_, Struct) and not isinstance(type_, Complex)


def cast_hint(source: ElementType, target: ElementType) -> str:
    if isinstance(source, Complex) and isinstance(target, Scalar):
        return TO_REAL
    return "" if _is_record(source) or _is_record(target) else f"convert it with `{target}(...)`"


def cast_node(value: tree.Expr, target: ElementType, span: Span | None = None) -> tree.Expr:
    if element_of(value.type) == target and (span is None or not isinstance(value, tree.Constant)):
        return value if span is None else tree.Cast(span, value.type, value)
    span = span or value.span
    shape = shape_of(value)
    type_ = shaped(target, shape, span)
    if isinstance(value, tree.Constant) and isinstance(target, Complex):
        pairs = pairs_in(value.value) if is_complex(value) else [(number, 0.0) for number in flat(value.value)]
        items = [tuple(arithmetic.convert(part, target.part) for part in pair) for pair in pairs]
        return tree.Constant(span, type_, nested(items, shape))
    if isinstance(value, tree.Constant) and not isinstance(target, Struct):
        numbers = [arithmetic.convert(number, stored_as(target)) for number in flat(value.value)]
        return tree.Constant(span, type_, nested(numbers, shape))
    return tree.Cast(span, type_, value)


def with_element(value: Operand, target: ElementType, shape: Shape | None = None) -> tree.Expr:
    """Convert implicitly. Without a `shape`, any will do."""
    wanted = shaped(target, shape or (), value.span)
    if shape is not None and shape != shape_of(value):
        raise mistake(f"expected {wanted}, found {describe(value)}", value.span)
    if isinstance(value, Untyped):
        if isinstance(target, Scalar | Complex):
            return settle(value, target)
        raise mistake(f"expected {wanted}, found {describe(value)}", value.span, cast_hint(I64, target))
    if not widens(element_of(value.type), target):
        raise mistake(f"expected {wanted}, found {value.type}", value.span, cast_hint(element_of(value.type), target))
    return cast_node(value, target)


def converted(value: Operand, target: Type) -> tree.Expr:
    return with_element(value, element_of(target), shape_of_type(target))


def condition(value: Operand) -> tree.Expr:
    if isinstance(value, Untyped) or value.type != BOOL:
        raise mistake(f"expected bool, found {describe(value)}", value.span, "compare it, as in `x != 0`")
    return value


def integer(value: Operand, what: str) -> tree.Expr:
    """One integer of any type."""
    if isinstance(value, Untyped) and not is_float(value) and not value.shape:
        return settle(value)
    if isinstance(value, Untyped) or not is_integer(value.type):
        hint = TO_REAL if is_complex(value) else "convert it with `i64(...)`"
        raise mistake(f"{what} must be an integer, not {describe(value)}", value.span, hint)
    return value


def extent(value: Operand, what: str) -> tree.Expr:
    return cast_node(integer(value, what), I64)


def common_element(operands: Sequence[Operand], span: Span) -> ElementType | None:
    """The type, among the typed operands', that holds all the others. None if all are untyped."""
    types = list(dict.fromkeys(element_of(each.type) for each in operands if not isinstance(each, Untyped)))
    for candidate in types:
        if all(widens(type_, candidate) for type_ in types):
            is_promoted = any(map(is_complex, operands))
            return COMPLEXES.get(candidate, candidate) if is_promoted and isinstance(candidate, Scalar) else candidate
    if not types:
        return None
    first, second = next((a, b) for a in types for b in types if not widens(a, b) and not widens(b, a))
    hint = ""
    if isinstance(first, Complex) != isinstance(second, Complex):
        wide, real = (first, second) if isinstance(first, Complex) else (second, first)
        hint = (
            f"convert the {real} with `{wide.part}(...)`"
            if isinstance(wide, Complex) and isinstance(real, Scalar)
            else ""
        )
    elif not _is_record(first) and not _is_record(second):
        hint = f"convert one of them with `{first}(...)` or `{second}(...)`"
    raise mistake(f"{first} and {second} do not mix", span, hint)


def common_shape(operands: Sequence[Operand], span: Span, scalars_spread: bool = True) -> Shape:
    by_shape = {shape_of(operand): operand for operand in operands}
    if scalars_spread:
        by_shape.pop((), None)
    if len(by_shape) > 1:
        first, second, *_ = map(describe, by_shape.values())
        raise mistake(f"{first} and {second} have different shapes", span)
    return next(iter(by_shape), ())


def all_with_element(operands: Sequence[Operand], element: ElementType) -> list[tree.Expr]:
    return each(lambda operand: with_element(operand, element), operands)


def cast(value: Operand, target: Numeric | Id, span: Span) -> tree.Expr:
    source = default_type(value) if isinstance(value, Untyped) else element_of(value.type)
    if isinstance(target, Complex):
        if isinstance(source, Complex):
            return cast_node(settle(value, target), target, span)
        if not isinstance(source, Scalar):
            raise mistake(f"cannot convert {describe(value)} to {target}", span)
        return cast_node(cast(value, target.part, span), target, span)
    for id_, other in ((source, target), (target, source)):
        if isinstance(source, Struct) or (isinstance(id_, Id) and other != id_ and not is_integer(other)):
            hint = (
                cast_hint(source, target)
                if isinstance(source, Struct)
                else "an id converts only to and from an integer"
            )
            raise mistake(f"cannot convert {describe(value)} to {target}", span, hint)
    if isinstance(value, Untyped):
        scalar = stored_as(target)
        if scalar.is_float and Traits.INTEGER_ONLY not in value.traits:
            return cast_node(settle(value, scalar), target, span)
        value = _resolved_for_cast(value, scalar)
        if isinstance(value, Literal):
            numbers = [arithmetic.convert(_truncated(item, scalar), scalar) for item in value.items]
            return tree.Constant(span, shaped(target, value.shape, span), nested(numbers, value.shape))
    return cast_node(value, target, span)


def _resolved_for_cast(value: Untyped, target: Scalar) -> Literal | tree.Expr:
    """A cast to an integer type is a context only for `~`, and for literals that i64 cannot hold."""
    if is_float(value) or not target.is_integer:
        return resolve(value, default_type(value))
    first, second = (target, I64) if Traits.COMPLEMENT in value.traits else (I64, target)
    try:
        return resolve(value, first)
    except CompileError:
        return resolve(value, second)


def _truncated(item: int | Fraction | float, target: Scalar) -> int | float:
    if not isinstance(item, Fraction):
        return item
    return 1 if target == BOOL else max(target.lowest, min(target.highest, int(item)))
