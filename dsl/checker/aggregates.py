"""Values that are made of others or chosen from them: arrays, their elements, fields, and `?:`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from krn.dsl import tree
from krn.dsl.checker import operators
from krn.dsl.checker.conversions import all_with_element, common_element, common_shape, spread
from krn.dsl.checker.exact import as_float
from krn.dsl.checker.operators import closed, is_constant
from krn.dsl.checker.untyped import (
    Literal,
    Open,
    Operand,
    Traits,
    Untyped,
    as_complex,
    describe,
    require_exact,
    settle,
    shape_of,
    shaped,
    traits_of,
)
from krn.dsl.limits import MAX_AXES, MAX_VALUE_BYTES
from krn.dsl.mistakes import counted, did_you_mean, mistake
from krn.dsl.source import Span
from krn.dsl.syntax import Name, joined
from krn.dsl.types import BOOL, Array, Numeric, Struct, Type, Value


def _as_floats(literal: Literal, traits: Traits) -> Literal:
    if Traits.COMPLEX in traits:
        return as_complex(literal)
    require_exact(literal)
    return replace(literal, items=tuple(map(as_float, literal.items)))


def construct(type_: Type, parts: Sequence[tuple[int | str, tree.Expr]], span: Span) -> tree.Expr:
    values = {key: part.value for key, part in parts if isinstance(part, tree.Constant)}
    if len(values) < len(parts):
        return tree.Construct(span, type_, tuple(parts))
    order = [name for name, _ in type_.fields] if isinstance(type_, Struct) else list(values)
    return tree.Constant(span, type_, tuple(values[key] for key in order))


def array(items: Sequence[Operand], span: Span) -> Operand:
    shape = (len(items), *common_shape(items, span, scalars_spread=False))
    if len(shape) > MAX_AXES:
        raise mistake(f"an array has at most {MAX_AXES} axes", span)
    if prod(shape) > MAX_VALUE_BYTES:
        raise mistake(f"an array of {prod(shape)} elements is over the limit of {MAX_VALUE_BYTES >> 10} KiB", span)
    if element := common_element(items, span):
        return construct(shaped(element, shape, span), list(enumerate(all_with_element(items, element))), span)
    traits = traits_of(items)
    literals = [item for item in items if isinstance(item, Literal)]
    if len(literals) < len(items):
        return Open(span, shape, traits, lambda type_: closed(array([closed(x, type_) for x in items], span), type_))
    if Traits.FLOAT in traits:
        literals = [_as_floats(literal, traits) for literal in literals]
    inexact = next((literal.inexact for literal in literals if literal.inexact), None)
    return Literal(span, tuple(item for literal in literals for item in literal.items), shape, inexact)


def _known_indices(indices: Sequence[tree.Expr], shape: Sequence[int]) -> list[int] | None:
    known = [index.value for index in indices if isinstance(index, tree.Constant) and isinstance(index.value, int)]
    inside = all(0 <= index < size for index, size in zip(known, shape, strict=False))
    return known if len(known) == len(indices) and inside else None


def item_of(base: Operand, indices: Sequence[tree.Expr], span: Span) -> Operand:
    shape = shape_of(base)
    if len(indices) > len(shape):
        axes = counted(len(shape), "axis", "axes") if shape else "no axes"
        raise mistake(f"{describe(base)} has {axes}, but is given {counted(len(indices), 'index', 'indices')}", span)
    known, rest = _known_indices(indices, shape), shape[len(indices) :]
    if isinstance(base, Literal) and known is not None:
        start = sum(index * prod(shape[axis + 1 :]) for axis, index in enumerate(known))
        return Literal(span, base.items[start : start + prod(rest)], rest, base.inexact)
    if isinstance(base, Untyped):

        def build(type_: Numeric) -> Literal | tree.Expr:
            return closed(item_of(settle(base, type_) if known is None else closed(base, type_), indices, span), type_)

        return Open(span, rest, base.traits | (Traits.RUNS if known is None else Traits.NONE), build)
    assert isinstance(base.type, Array)
    type_ = base.type.indexed(len(indices))
    if isinstance(base, tree.Constant) and known is not None:
        value = base.value
        for index in known:
            assert isinstance(value, tuple)
            value = value[index]
        return tree.Constant(span, type_, value)
    if isinstance(base, tree.Index):
        return tree.Index(span, type_, base.base, (*base.indices, *indices))
    return tree.Index(span, type_, base, tuple(indices))


def field_of(base: Operand, name: Name, span: Span) -> tree.Expr:
    if isinstance(base, Untyped) or not isinstance(base.type, Struct):
        hint = "index it, as in `v[0]`" if shape_of(base) else ""
        raise mistake(f"{describe(base)} has no field `{name.text}`", name.span, hint)
    names = [field for field, _ in base.type.fields]
    if name.text not in names:
        raise unknown_field(base.type, name)
    if isinstance(base, tree.Constant) and isinstance(base.value, tuple):
        return tree.Constant(span, base.type.field(name.text), base.value[names.index(name.text)])
    return tree.Field(span, base.type.field(name.text), base, name.text)


def unknown_field(struct: Struct, name: Name) -> Exception:
    names = [field for field, _ in struct.fields]
    hint = did_you_mean(name.text, names, f"its fields are {', '.join(names)}")
    return mistake(f"{struct} has no field `{name.text}`", name.span, hint)


def conditional(conditions: Sequence[tree.Expr], values: Sequence[Operand], span: Span) -> Operand:
    """The value beside the first condition that holds, or else the last. Single values go with each element."""
    shape = common_shape([*conditions, *values], span)
    if element := common_element(values, span):
        *arms, result = (spread(value, shape) for value in all_with_element(values, element))
        for test, arm in zip(reversed(conditions), reversed(arms), strict=True):
            result = _choice(test, arm, result, joined(test.span, values[-1].span))
        return replace(result, span=span)
    traits = traits_of(values)
    if not all(map(is_constant, conditions)):
        traits |= Traits.RUNS
    elif Traits.RUNS not in traits and not any(map(shape_of, conditions)):
        truths = [isinstance(test, tree.Constant) and test.value for test in conditions]
        taken = values[[*truths, True].index(True)]
        if isinstance(taken, Literal) and taken.shape == shape:
            return replace(_as_floats(taken, traits) if Traits.FLOAT in traits else taken, span=span)

    def build(type_: Numeric) -> Literal | tree.Expr:
        return closed(conditional(conditions, [settle(value, type_) for value in values], span), type_)

    return Open(span, shape, traits, build)


def _choice(test: tree.Expr, then: tree.Expr, otherwise: tree.Expr, span: Span) -> tree.Expr:
    if shape_of(test):
        values = [own.value for own in (test, then, otherwise) if isinstance(own, tree.Constant)]
        if len(values) == 3:
            return tree.Constant(span, then.type, _selected(*values))
        return tree.Builtin(span, then.type, "select", (test, then, otherwise))
    if isinstance(test, tree.Constant) and isinstance(chosen := then if test.value else otherwise, tree.Constant):
        return chosen
    return tree.Conditional(span, then.type, test, then, otherwise)


def _selected(test: Value, then: Value, otherwise: Value) -> Value:
    if not isinstance(test, tuple):
        return then if test else otherwise
    assert isinstance(then, tuple) and isinstance(otherwise, tuple)
    return tuple(map(_selected, test, then, otherwise))


def logical(symbol: str, operands: Sequence[tree.Expr], span: Span) -> tree.Expr:
    """`&&` or `||`. They skip what they do not need up to the first array, and from there act on each element."""
    first = next((at for at, operand in enumerate(operands) if shape_of(operand)), None)
    if first is None:
        return operators.logical(symbol, operands, span)
    ops = ["and" if symbol == "&&" else "or"] * (len(operands) - first - 1)
    rest = settle(operators.chain(ops, operands[first:], span))
    if not first:
        return rest
    test = operators.logical(symbol, operands[:first], span) if first > 1 else operands[0]
    decided = spread(tree.Constant(span, BOOL, symbol == "||"), shape_of(rest))
    return _choice(test, *((rest, decided) if symbol == "&&" else (decided, rest)), span)
