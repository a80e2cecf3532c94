"""Splits a kernel for a backward pass that comes later: the forward one keeps the sums of its products.

    y[i, j] = tanh(sum(x[i, k] * w[k, j] for k in 0..K));

gets one more parameter. With `write` it stores the sum to `kept[0, i, j]`. With `read` it takes the value from there,
and only the derivative from the fold. That kernel's adjoint has two products, where this one's has three.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from krn.compiler.program.trees import changed_in, integer_value, name_of, names_in, number, operation, root_of
from krn.dsl import tree
from krn.dsl.traverse import rewrite, uses
from krn.dsl.types import F32, I64, Scalar

_MAX_KEPT = 4  # for each work-item


def with_kept_sums(kernel: tree.Kernel, name: str, mode: Literal["read", "write"]) -> tree.Kernel:
    """The new accessor is empty if no sum is worth keeping."""
    span, folds = kernel.span, _worth_keeping(kernel)
    type_ = folds[0][1].type if folds else F32
    assert isinstance(type_, Scalar)
    folds = [own for own in folds if own[1].type == type_][:_MAX_KEPT]
    domain = kernel.domain if folds else ()
    dims = (number(len(folds), span), *(_extent(own, kernel) for own in domain))
    kept = tree.Accessor(span, name, mode, type_, dims, (None,) * len(dims))
    position = [operation("sub", name_of(own.variable), own.begin) for own in domain]
    body = list[tree.Statement]()
    for statement in kernel.body:
        values: dict[object, tree.Expr] = {}
        for slot, (holder, fold) in enumerate(folds):
            if holder is not statement:
                continue
            element = tree.Element(fold.span, type_, kept, (number(slot, span), *position))
            if mode == "read":
                values[fold] = tree.Builtin(fold.span, type_, "recalled", (element, fold))
            else:
                values[fold] = name_of(total := tree.Variable(fold.span, name, type_))
                body += tree.Let(fold.span, total, fold), tree.Assign(fold.span, element, values[fold])
        body.append(rewrite(statement, values.get))
    return replace(kernel, parameters=(*kernel.parameters, kept), body=tuple(body))


def _extent(axis: tree.Range, kernel: tree.Kernel) -> tree.Expr:
    extent = operation("sub", axis.end, axis.begin)
    is_symbol = isinstance(extent, tree.Name) and extent.variable in kernel.symbols
    return extent if is_symbol else tree.Builtin(extent.span, I64, "max", (extent, number(0, extent.span)))


def _worth_keeping(kernel: tree.Kernel) -> list[tuple[tree.Statement, tree.Fold]]:
    """Long sums that differ for each work-item, where an output is as large as the domain anyway."""
    axes = [own.variable for own in kernel.domain]
    outputs = (own for own in kernel.parameters if isinstance(own, tree.Accessor) and own.mode == "write")
    is_box = not uses([(own.begin, own.end) for own in kernel.domain], axes)
    if kernel.group or not is_box or not 2 <= len(axes) <= 5 or all(len(own.dims) < len(axes) for own in outputs):
        return []
    found = list[tuple[tree.Statement, tree.Fold]]()
    for statement in kernel.body:
        if not isinstance(statement, tree.Let | tree.Assign) or statement.value is None:
            continue
        if changed_in(statement) - {root_of(statement.target) if isinstance(statement, tree.Assign) else None}:
            continue  # a sum cannot move ahead of a side effect
        for fold in _sums_in(statement.value):
            is_long = any(integer_value(own.end) is None for own in fold.ranges)
            found += [(statement, fold)] * (is_long and names_in(fold).keys() >= set(axes))
    return found


def _sums_in(node: object) -> Iterator[tree.Fold]:
    """Of floats, which are computed whenever the expression is."""
    match node:
        case tree.Fold(op="add", type=Scalar(is_float=True)):
            yield node
        case tree.Chain():
            for own in (node.first, *(link.operand for link in node.links)):
                yield from _sums_in(own)
        case tree.Cast():
            yield from _sums_in(node.operand)
        case tree.Builtin() | tree.Call():
            for argument in node.operands if isinstance(node, tree.Builtin) else node.arguments:
                yield from _sums_in(argument)
