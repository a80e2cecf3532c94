"""Implicit conversions and casts."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from math import prod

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
from krn.dsl.types import BOOL, COMPLEXES, F64, I64, Complex, ElementType, Id, Numeric, Scalar, Struct, Type, stored_as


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
    if _is_record(source) or _is_record(target):
        return ""
    if isinstance(source, Scalar) and isinstance(target, Scalar) and source.is_float:
        if target.is_float and not target.is_half and target.bits < source.bits:  # a half is chosen to be narrow
            return f"to keep its precision, declare what receives it as {source}; `{target}(...)` would round it"
        if target.is_integer:
            return f"convert it with `{target}(...)`, which drops the fraction, or declare what receives it as {source}"
    return f"convert it with `{target}(...)`"


def _mixing_hint(first: ElementType, second: ElementType) -> str:
    """Names the conversion that loses nothing, or least."""
    if _is_record(first) or _is_record(second):
        return ""
    for whole, real in ((first, second), (second, first)):
        if isinstance(whole, Complex) and not isinstance(real, Complex):
            if real == F64:
                return f"convert the {whole} with `c128(...)`, or round the f64 with `f32(...)`"
            return f"convert the {real} with `{whole.part}(...)`"
    if isinstance(first, Scalar) and isinstance(second, Scalar):
        narrow, wide = sorted((first, second), key=lambda own: (own != BOOL, not own.is_integer, own.bits))
        if narrow.is_integer != wide.is_integer or (narrow.bits < wide.bits and not narrow.is_integer):
            return f"convert the {narrow} with `{wide}(...)`; `{narrow}(...)` would lose digits of the other"
        if max(first.bits, second.bits) < (64 if narrow.is_integer else 32):
            both = "i64" if narrow.is_integer else "f32"
            return f"convert both with `{both}(...)`, or if it fits, one with `{first}(...)` or `{second}(...)`"
    return f"convert one of them with `{first}(...)` or `{second}(...)`"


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
        hint = "take one element, as in `v[0]`, or combine them, as in `sum(v)`" * (not shape)
        raise mistake(f"expected {wanted}, found {describe(value)}", value.span, hint)
    if isinstance(value, Untyped):
        if isinstance(target, Scalar | Complex):
            return settle(value, target)
        raise mistake(f"expected {wanted}, found {describe(value)}", value.span, cast_hint(I64, target))
    if not widens(element_of(value.type), target):
        raise mistake(f"expected {wanted}, found {value.type}", value.span, cast_hint(element_of(value.type), target))
    return cast_node(value, target)


def converted(value: Operand, target: Type) -> tree.Expr:
    return with_element(value, element_of(target), shape_of_type(target))


def conditions(value: Operand) -> tree.Expr:
    """A bool, or a fixed array of them."""
    if isinstance(value, Untyped) or element_of(value.type) != BOOL:
        raise mistake(f"expected bool, found {describe(value)}", value.span, _how_to_test(value))
    return value


def condition(value: Operand) -> tree.Expr:
    if shape_of(value):
        raise mistake(f"expected bool, found {describe(value)}", value.span, _how_to_test(value))
    return conditions(value)


def _how_to_test(value: Operand) -> str:
    element = None if isinstance(value, Untyped) else element_of(value.type)
    if element == BOOL:
        return "there is one for each element; combine them with `any(...)` or `all(...)`, or choose with `?:`"
    if isinstance(element, Struct | Id):
        return f"compare it, as in `x != {element}.none`" if isinstance(element, Id) else "test one of its fields"
    return f"compare it, as in `{'any(x != 0)' if shape_of(value) else 'x != 0'}`"


def spread(value: tree.Expr, shape: Shape) -> tree.Expr:
    """A single value as each element of an array. An array stays as it is."""
    if shape_of(value) or not shape:
        return value
    type_ = shaped(value.type, shape, value.span)
    if isinstance(value, tree.Constant):
        return tree.Constant(value.span, type_, nested([value.value] * prod(shape), shape))
    return tree.Builtin(value.span, type_, "spread", (value,))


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
    raise mistake(f"{first} and {second} do not mix", span, _mixing_hint(first, second))


def common_shape(operands: Sequence[Operand], span: Span, scalars_spread: bool = True) -> Shape:
    by_shape = {shape_of(operand): operand for operand in operands}
    if scalars_spread:
        by_shape.pop((), None)
    if len(by_shape) > 1:
        first, second, *_ = map(describe, by_shape.values())
        raise mistake(f"{first} and {second} have different shapes", span)
    return next(iter(by_shape), ())


def all_with_element(operands: Sequence[Operand], element: ElementType) -> list[tree.Expr]:
    return each(lambda operand: beside(operand, element), operands)


def beside(operand: Operand, element: ElementType) -> tree.Expr:
    """As `with_element`, where another operand has that type."""
    if isinstance(operand, Untyped) and is_float(operand) and not is_complex(operand) and is_integer(element):
        hint = f"to compute in floats, convert the {element} with `f32(...)` or `f64(...)`"
        raise mistake(f"expected {element}, found {describe(operand)}", operand.span, hint)
    return with_element(operand, element)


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
