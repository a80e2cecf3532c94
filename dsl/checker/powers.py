"""`a ** b`: multiplications for a constant whole exponent, and else `pow`."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import partial

from krn.dsl import arithmetic, tree
from krn.dsl.checker import conversions, exact, folding, operators
from krn.dsl.checker.untyped import (
    Literal,
    Open,
    Operand,
    Traits,
    Untyped,
    element_of,
    is_complex,
    is_float,
    nested,
    resolve,
    settle,
    shape_of,
)
from krn.dsl.mistakes import mistake
from krn.dsl.source import Span
from krn.dsl.types import I64, Number, Numeric, Scalar, Value


def power(base: Operand, exponent: Operand, span: Span) -> Operand:
    for operand in (base, exponent):
        operators.require_kind("**", operators.ANY_NUMBERS, operand, span)
    if isinstance(exponent, Open) and operators.is_constant(exponent) and not is_float(exponent):
        exponent = settle(exponent)
    if is_complex(base) or is_complex(exponent):
        return _complex_power(base, exponent, span)
    if not _is_float(base) and not isinstance(base, Untyped) and _is_float(exponent):
        raise mistake(f"the exponent of {base.type} must be an integer", span, "convert the base with `f32(...)`")
    if isinstance(base, Untyped) and not isinstance(exponent, Untyped) and _is_float(exponent):
        base = conversions.with_element(base, element_of(exponent.type))
    whole = _whole_value(exponent)
    if whole is not None:
        conversions.common_element([base, exponent] if _is_float(exponent) else [], span)
        return _whole_power(base, whole, _is_float(exponent), span)
    if _is_float(exponent) or (
        _is_float(base) and isinstance(exponent, Untyped) and Traits.INTEGER_ONLY not in exponent.traits
    ):
        return operators.builtin("pow", [base, exponent], span)
    if not _is_float(base):
        hint = "convert the base with `f32(...)`; a power of two is `1 << k`"
        raise mistake("the exponent of an integer must be one constant", exponent.span, hint)
    if isinstance(exponent, Literal):
        return operators.builtin("pow", [base, exponent], span)
    return _with_integer_exponent(base, settle(exponent), span)


def _complex_power(base: Operand, exponent: Operand, span: Span) -> Operand:
    is_integer = not isinstance(exponent, Untyped) and conversions.is_integer(element_of(exponent.type))
    whole = _whole_value(exponent) if is_integer or isinstance(exponent, Untyped) else None
    if whole is None:
        is_runtime_integer = is_integer or (isinstance(exponent, Open) and Traits.INTEGER_ONLY in exponent.traits)
        if is_runtime_integer:
            return _with_integer_exponent(base, settle(exponent), span)
        return operators.builtin("pow", [base, exponent], span)
    if isinstance(base, Open):
        return Open(
            span,
            base.shape,
            base.traits,
            lambda type_: operators.closed(power(resolve(base, type_), exponent, span), type_),
        )
    if not isinstance(base, Literal | tree.Constant):
        return tree.Builtin(span, base.type, "whole_power", (base, tree.Constant(span, I64, whole)))
    if not whole:
        return operators.builtin("pow", [base, Literal(span, (0,))], span)
    factor = base if whole > 0 else operators.chain(["div"], [Literal(span, (1,)), base], span)
    return arithmetic.whole_power(factor, abs(whole), lambda a, b: operators.chain(["mul"], [a, b], span))


def _is_float(operand: Operand) -> bool:
    return is_float(operand) if isinstance(operand, Untyped) else operators.kind_of(element_of(operand.type)) == "float"


def _whole_value(exponent: Operand) -> int | None:
    value: Value | Fraction | None = None
    if isinstance(exponent, Literal) and not exponent.shape and not exponent.inexact:
        value = exponent.items[0]
    elif isinstance(exponent, tree.Constant):
        value = exponent.value
    if (
        isinstance(value, int | Fraction | float)
        and -I64.highest <= value <= I64.highest
        and value == math.floor(value)
    ):
        return int(value)
    return None


def _with_integer_exponent(base: Operand, exponent: tree.Expr, span: Span) -> Operand:
    def build(type_: Numeric | None) -> tree.Expr:
        typed = settle(base, type_)
        return settle(operators.builtin("pow", [typed, conversions.cast_node(exponent, element_of(typed.type))], span))

    if isinstance(base, Untyped):
        runs = Traits.NONE if operators.is_constant(exponent) else Traits.RUNS
        return Open(span, conversions.common_shape([base, exponent], span), base.traits | runs, build)
    return build(None)


def _whole_power(base: Operand, exponent: int, as_float: bool, span: Span) -> Operand:
    if isinstance(base, Literal) and (as_float or exponent < 0 or is_float(base)):
        return operators.builtin("pow", [base, Literal(span, (exponent,))], span)
    if isinstance(base, Literal):
        powers = (
            arithmetic.whole_power(int(item), exponent, lambda a, b: exact.integer("mul", (a, b), span))
            if exponent
            else 1
            for item in base.items
        )
        return Literal(span, tuple(powers), base.shape, base.inexact)
    if isinstance(base, Open):

        def build(type_: Numeric) -> Literal | tree.Expr:
            return operators.closed(_whole_power(resolve(base, type_), exponent, as_float, span), type_)

        return Open(span, base.shape, base.traits | (Traits.FLOAT if as_float or exponent < 0 else Traits.NONE), build)
    if exponent < 0 and not _is_float(base):
        raise mistake("the exponent of an integer cannot be negative", span, "convert the base with `f32(...)`")
    if isinstance(base, tree.Constant):
        return _folded(base, exponent, span)
    return tree.Builtin(span, base.type, "whole_power", (base, tree.Constant(span, I64, exponent)))


def _folded(base: tree.Constant, exponent: int, span: Span) -> tree.Constant:
    type_ = element_of(base.type)
    assert isinstance(type_, Scalar)

    def apply(op: str, a: Number, b: Number) -> Number:
        return folding.fold_typed(op, type_.computed_in, [a, b])[0]

    one, numbers = arithmetic.convert(1, type_), folding.flat(base.value)
    factors = [apply("div", one, number) for number in numbers] if exponent < 0 else numbers
    powers = [
        arithmetic.convert(arithmetic.whole_power(factor, abs(exponent), partial(apply, "mul")), type_)
        if exponent
        else one
        for factor in factors
    ]
    return tree.Constant(span, base.type, nested(powers, shape_of(base)), is_product=abs(exponent) > 1)
