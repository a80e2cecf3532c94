"""Values that have no type until their context gives them one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from typing import Any, TypeAlias

from krn.dsl import arithmetic, tree
from krn.dsl.checker.exact import as_float
from krn.dsl.errors import CompileError
from krn.dsl.layout import size_of
from krn.dsl.limits import MAX_VALUE_BYTES
from krn.dsl.mistakes import mistake
from krn.dsl.source import Span
from krn.dsl.types import C64, COMPLEXES, F32, I64, Array, Complex, ElementType, Numeric, Type, Value, part_of

Shape: TypeAlias = tuple[int, ...]
TO_REAL = "take its `.re`, `.im` or `abs`"


class Traits(Flag):
    NONE = 0
    FLOAT = auto()
    INTEGER_ONLY = auto()  # holds an operator that a float lacks, or that would mean something else for one
    COMPLEMENT = auto()  # holds a `~`, so that its value depends on its type
    RUNS = auto()  # is no constant
    COMPLEX = auto()  # comes with FLOAT


@dataclass(frozen=True)
class Literal:
    """A number or an array of them, in row-major order. If one is complex, all are pairs."""

    span: Span
    items: tuple[Any, ...]  # each `Exact`, or a pair of those
    shape: Shape = ()
    inexact: Span | None = None  # an integer division in it that left a remainder

    @property
    def traits(self) -> Traits:
        if isinstance(self.items[0], tuple):
            return Traits.FLOAT | Traits.COMPLEX
        return Traits.NONE if isinstance(self.items[0], int) else Traits.FLOAT


@dataclass(frozen=True, eq=False)
class Open:
    """An expression that can be worked out only for a given type, as `1 << k` and `c ? 1 : 2`."""

    span: Span
    shape: Shape
    traits: Traits
    build: Callable[[Numeric], Literal | tree.Expr]
    built: dict[Numeric, Literal | tree.Expr | CompileError] = field(default_factory=dict)


Untyped: TypeAlias = Literal | Open
Operand: TypeAlias = tree.Expr | Literal | Open


def is_float(value: Untyped) -> bool:
    return Traits.FLOAT in value.traits


def is_complex(value: Operand) -> bool:
    return Traits.COMPLEX in value.traits if isinstance(value, Untyped) else isinstance(element_of(value.type), Complex)


def as_complex(value: Literal) -> Literal:
    require_exact(value)
    return value if is_complex(value) else replace(value, items=tuple((as_float(item), 0.0) for item in value.items))


def traits_of(operands: Sequence[Operand]) -> Traits:
    traits = Traits.NONE
    for operand in operands:
        if isinstance(operand, Untyped):
            traits |= operand.traits
    return traits


def default_type(*values: Untyped) -> Numeric:
    return C64 if any(map(is_complex, values)) else F32 if any(map(is_float, values)) else I64


def element_of(type_: Type) -> ElementType:
    return type_.element if isinstance(type_, Array) else type_


def shape_of_type(type_: Type) -> Shape:
    return type_.shape if isinstance(type_, Array) else ()


def shape_of(operand: Operand) -> Shape:
    return operand.shape if isinstance(operand, Untyped) else shape_of_type(operand.type)


def shaped(element: Type, shape: Shape, span: Span) -> Type:
    if not shape:
        return element
    array = Array(element_of(element), shape + shape_of_type(element))
    check_size(array, span)
    return array


def check_size(type_: Type, span: Span) -> None:
    if size_of(type_) > MAX_VALUE_BYTES:
        message = f"{type_} takes {size_of(type_)} bytes, over the limit of {MAX_VALUE_BYTES >> 10} KiB"
        raise mistake(message, span, "keep large data in a buffer")


def describe(operand: Operand) -> str:
    if not isinstance(operand, Untyped):
        return str(operand.type)
    noun = "complex number" if is_complex(operand) else "float" if is_float(operand) else "integer"
    if operand.shape:
        return f"an array of {' x '.join(map(str, operand.shape))} {noun}s"
    return f"a {noun}" if is_float(operand) else f"an {noun}"


def nested(items: Sequence[Value], shape: Shape) -> Value:
    for size in reversed(shape):
        items = [tuple(items[start : start + size]) for start in range(0, len(items), size)]
    return items[0]


def require_exact(value: Literal) -> None:
    if value.inexact:
        hint = "write a float, as in `1.0 / 2`, or cast to i64 first to round down"
        raise mistake("this division of integers leaves a remainder, but a float is wanted", value.inexact, hint)


def resolve(value: Untyped, type_: Numeric) -> Literal | tree.Expr:
    """Tell a value its type. One made of literals alone is still exact afterwards."""
    if isinstance(type_, Complex) != is_complex(value):
        if not isinstance(type_, Complex):
            hint = TO_REAL if type_ in COMPLEXES else f"{TO_REAL}, or convert the {type_} with `f32(...)`"
            raise mistake(f"expected {type_}, found {describe(value)}", value.span, hint)
        real = resolve(value, type_.part)
        return as_complex(real) if isinstance(real, Literal) else _widened(real, type_)
    part = part_of(type_)
    if part.kind == "bool" or (is_float(value) and not part.is_float):
        hint = f"convert it with `{type_}(...)`" if part.is_integer else "compare it, as in `x != 0`"
        raise mistake(f"expected {type_}, found {describe(value)}", value.span, hint)
    if isinstance(value, Literal):
        if part.is_float:
            require_exact(value)
        return value
    if part.is_float and Traits.INTEGER_ONLY in value.traits:
        raise mistake(f"expected {type_}, found an integer", value.span, f"convert it with `{type_}(...)`")
    if type_ not in value.built:
        try:
            value.built[type_] = value.build(type_)
        except CompileError as error:
            value.built[type_] = error.detached()
    result = value.built[type_]
    if isinstance(result, CompileError):
        raise CompileError(result.diagnostics)
    return replace(result, span=value.span) if isinstance(result, Literal | tree.Constant | tree.Name) else result


def _widened(real: tree.Expr, type_: Complex) -> tree.Expr:
    def paired(value: Value) -> Value:
        return tuple(map(paired, value)) if isinstance(value, tuple) else (value, 0.0)

    wide = shaped(type_, shape_of(real), real.span)
    return (
        tree.Constant(real.span, wide, paired(real.value))
        if isinstance(real, tree.Constant)
        else tree.Cast(real.span, wide, real)
    )


def settle(value: Operand, type_: Numeric | None = None) -> tree.Expr:
    """Give an untyped value's elements a type, by default their own. A typed value stays as it is."""
    if not isinstance(value, Untyped):
        return value
    type_ = type_ or default_type(value)
    result = resolve(value, type_)
    if not isinstance(result, Literal):
        return result
    numbers = [_fitted(item, type_, value.span) for item in result.items]
    return tree.Constant(value.span, shaped(type_, result.shape, value.span), nested(numbers, result.shape))


def _fitted(item: Any, type_: Numeric, span: Span) -> Value:
    if isinstance(type_, Complex):
        return tuple(_fitted(own, type_.part, span) for own in item)
    if isinstance(item, float):
        return item
    if type_.is_float:
        rounded = arithmetic.nearest(item, type_)
        if math.isinf(rounded):
            raise mistake(f"this number does not fit {type_}", span, "infinity is written `inf`")
        return rounded
    if not type_.lowest <= item <= type_.highest:
        shown = item if -(10**30) < item < 10**30 else "this number"
        hint = f"{type_} holds {type_.lowest} to {type_.highest}; the cast `{type_}(...)` wraps"
        raise mistake(f"{shown} does not fit {type_}", span, hint)
    return int(item)
