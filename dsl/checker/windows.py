"""Windows, each expanded to a range for every axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from krn.dsl import syntax, tree
from krn.dsl.checker import aggregates, conversions, operators
from krn.dsl.checker.expressions import Expressions
from krn.dsl.checker.parameters import ARITHMETIC, parts_of
from krn.dsl.checker.untyped import Operand, Untyped, settle
from krn.dsl.mistakes import counted, did_you_mean, each, mistake
from krn.dsl.source import Span
from krn.dsl.types import I64, RANGE

Axis: TypeAlias = tuple[tree.Expr, tree.Expr] | None
_NAMES = ("one_to_one", "neighborhood", "slice", "all")


def window(
    checker: Expressions, accessor: tree.Accessor, clause: syntax.Clause, domain: Sequence[tree.Variable]
) -> tuple[Axis, ...] | None:
    if accessor.mode == "push":
        raise mistake("a stack has no window", clause.span)
    if clause.name is None:
        if len(clause.arguments) != len(accessor.dims):
            axes = counted(len(accessor.dims), "axis", "axes")
            raise mistake(f"`{accessor.name}` has {axes}, but its window has {len(clause.arguments)}", clause.span)
        box = [_written_axis(checker, accessor, axis, node) for axis, node in enumerate(clause.arguments)]
    else:
        box = _named(checker, accessor, clause.name, clause, domain)
    for bound in [bound for axis in box for bound in axis or ()]:
        for part in parts_of(bound):
            if not isinstance(part, ARITHMETIC | tree.Element | tree.Field | tree.Index | tree.Position | tree.Length):
                raise mistake("a window can use only operators, built-ins and loads", part.span)
            if isinstance(part, tree.Element) and part.accessor.mode != "read":
                raise mistake(f"a window can load only from a `read` accessor, not `{part.accessor.name}`", part.span)
    return tuple(box) if any(box) else None


def _offset(op: str, value: tree.Expr, amount: Operand | int, span: Span) -> tree.Expr:
    operand = tree.Constant(span, I64, amount) if isinstance(amount, int) else amount
    return settle(operators.chain([op], [value, operand], span))


def _written_axis(checker: Expressions, accessor: tree.Accessor, axis: int, node: syntax.Expr) -> Axis:
    def bound(value: Operand) -> tree.Expr:
        if not isinstance(value, Untyped) and value.type == accessor.by[axis]:
            return conversions.cast_node(value, I64)
        return conversions.extent(value, "a window's bound")

    if isinstance(node, syntax.Interval):
        bounds = each(bound, checker.values(node.bounds))
        return (bounds[0], bounds[1]) if bounds else None
    value = checker.value(node)
    if not isinstance(value, Untyped) and value.type == RANGE:
        begin, end = (aggregates.field_of(value, syntax.Name(node.span, name), node.span) for name, _ in RANGE.fields)
        return begin, end
    return bound(value), _offset("add", bound(value), 1, node.span)


def _named(
    checker: Expressions,
    accessor: tree.Accessor,
    name: syntax.Name,
    clause: syntax.Clause,
    domain: Sequence[tree.Variable],
) -> list[Axis]:
    span, axes, given = clause.span, len(accessor.dims), clause.arguments
    if name.text not in _NAMES:
        hint = did_you_mean(name.text, _NAMES, f"the windows are {', '.join(_NAMES)}, and a box in `[...]`")
        raise mistake(f"unknown window `{name.text}`", name.span, hint)
    allowed = {"neighborhood": (len(domain), 1), "slice": (1,)}.get(name.text, (0,))
    if len(given) not in allowed:
        raise mistake(f"`{name.text}` takes {counted(allowed[0], 'argument')}, but is given {len(given)}", span)
    if name.text == "all":
        return []
    if axes < len(domain) and name.text != "slice":
        message = f"`{accessor.name}` has {counted(axes, 'axis', 'axes')}, fewer than the domain's {len(domain)}"
        raise mistake(message, span, "give its window as a box, as in `@ [y]`")
    radii = [checker.extent(radius, "a radius") for radius in given] if name.text == "neighborhood" else []
    box: list[Axis] = [None] * axes
    for axis, variable in enumerate(domain[:axes]):
        begin = end = tree.Name(span, I64, variable)
        box[axis] = begin, _offset("add", end, 1, span)
        if radii:
            radius = radii[axis % len(radii)]
            if isinstance(radius, tree.Constant) and isinstance(radius.value, int) and radius.value < 0:
                raise mistake(f"a radius cannot be {radius.value}", radius.span)
            box[axis] = _offset("sub", begin, radius, span), _offset("add", _offset("add", end, radius, span), 1, span)
    if name.text == "slice":
        whole = checker.constant_integer(given[0], "an axis", 0)
        if whole >= axes:
            raise mistake(f"`{accessor.name}` has no axis {whole}", given[0].span, "axes count from 0")
        box[whole] = None
    return box
