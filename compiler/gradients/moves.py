"""Launches that copy a buffer, add one to another, or store a value."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Literal

from krn.compiler.formula import Formula
from krn.compiler.gradients.draft import Dims, Draft
from krn.compiler.gradients.request import has_floats
from krn.compiler.program import host
from krn.compiler.program.trees import name_of, number
from krn.dsl import tree
from krn.dsl.source import Span
from krn.dsl.types import I64, Array, Complex, ElementType, Struct, Type

_MAX_COMPONENTS = 32  # a work-item takes so many scalars along the last axes, as that of a stencil does


def whole(buffer: str) -> host.Operand:
    return host.Operand("", buffer)


def moved(
    draft: Draft, kind: Literal["copy", "add"], source: host.Operand, target: host.Operand, dims: Dims | None = None
) -> host.Launch:
    """`dims` are those of both operands, and by default those of the source's region."""
    dims = draft.region(source).dims if dims is None else dims
    element, lengths = draft.elements[target.buffer], tuple(own if isinstance(own, int) else None for own in dims)
    if (key := (kind, element, lengths)) not in draft.made:
        draft.made[key] = _kernel(kind, element, lengths, draft.span)
    scalars = tuple((f"N{axis}", dim) for axis, dim in enumerate(dims) if lengths[axis] is None)
    operands = replace(source, accessor="source"), replace(target, accessor="target")
    return host.Launch(draft.number(draft.made[key]), scalars, operands, draft.span)


def stored(draft: Draft, value: Formula, type_: Type, target: host.Operand) -> host.Launch:
    """`value` is as a launch's scalar."""
    if (key := ("store", type_)) not in draft.made:
        span, variable = draft.span, tree.Variable(draft.span, "value", type_)
        dims = tuple(number(size, span) for size in type_.shape) if isinstance(type_, Array) else ()
        accessor = tree.Accessor(span, "target", "write", draft.elements[target.buffer], dims, (None,) * len(dims))
        body = (tree.Assign(span, tree.Element(span, type_, accessor, ()), name_of(variable)),)
        draft.made[key] = tree.Kernel(span, "store", (variable, accessor), (), (), None, body)
    operands = (replace(target, accessor="target"),)
    return host.Launch(draft.number(draft.made[key]), (("value", value),), operands, draft.span)


def _kernel(kind: str, element: ElementType, lengths: tuple[int | None, ...], span: Span) -> tree.Kernel:
    symbols = {axis: tree.Variable(span, f"N{axis}", I64) for axis, own in enumerate(lengths) if own is None}
    dims = tuple(name_of(symbols[axis]) if own is None else number(own, span) for axis, own in enumerate(lengths))
    shape: tuple[int, ...] = ()
    for own in reversed(lengths):
        if not own or own * prod(shape) > _MAX_COMPONENTS:
            break
        shape = own, *shape
    domain = tuple(
        tree.Range(tree.Variable(span, f"i{axis}", I64), number(0, span), dim)
        for axis, dim in enumerate(dims[: len(dims) - len(shape)])
    )
    source = tree.Accessor(span, "source", "read", element, dims, (None,) * len(dims))
    target = replace(source, name="target", mode="write" if kind == "copy" else "readwrite")
    indices, type_ = tuple(name_of(axis.variable) for axis in domain), Array(element, shape) if shape else element
    place, value = (tree.Element(span, type_, own, indices) for own in (target, source))
    body = (tree.Assign(span, place, value),) if kind == "copy" else tuple(_sums(place, value))
    return tree.Kernel(span, kind, (source, target), tuple(symbols.values()), domain, None, body)


def _sums(place: tree.Expr, value: tree.Expr) -> Iterator[tree.Statement]:
    """Adds up the floats in two values."""
    span, type_ = place.span, place.type
    if isinstance(type_, Array):
        at = tree.Variable(span, "at", I64)
        items = (tree.Index(span, type_.indexed(1), own, (name_of(at),)) for own in (place, value))
        yield tree.For(span, tree.Range(at, number(0, span), number(type_.shape[0], span)), tuple(_sums(*items)))
    elif isinstance(type_, Struct) and not isinstance(type_, Complex):
        for name, field in type_.fields:
            yield from _sums(*(tree.Field(span, field, own, name) for own in (place, value)))
    elif has_floats(type_):
        yield tree.Assign(span, place, value, "add")
