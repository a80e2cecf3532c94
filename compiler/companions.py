"""The small kernels that the runtime runs beside a user's, written as typed trees."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from krn.dsl import tree
from krn.dsl.types import BOOL, I64

WINDOW_BEGIN, WINDOW_END = "window.begin", "window.end"


def inspector(kernel: tree.Kernel, accessor: tree.Accessor, inputs: Collection[str]) -> tree.Kernel:
    """Finds the box around the windows of a part's work-items, where their bounds are loaded from `inputs`."""
    span = accessor.span

    def number(value: int) -> tree.Constant:
        return tree.Constant(span, I64, value)

    def output(name: str, op: str, identity: int) -> tree.Accessor:
        length = number(len(accessor.dims))
        return tree.Accessor(span, name, "reduce", I64, (length,), (None,), reduction=tree.Reduction(op, identity))

    outputs = output(WINDOW_BEGIN, "min", I64.highest), output(WINDOW_END, "max", I64.lowest)
    body: list[tree.Statement] = []
    for axis, (window, dim) in enumerate(zip(accessor.window or (), accessor.dims, strict=True)):
        assert dim
        bounds = window or (number(0), dim)
        widen = tuple(
            tree.Contribute(span, tree.Element(span, I64, target, (number(axis),)), bound)
            for target, bound in zip(outputs, bounds, strict=True)
        )
        body.append(tree.If(span, ((tree.Builtin(span, BOOL, "lt", bounds), widen),), ()))
    kept = tuple(each for each in kernel.parameters if isinstance(each, tree.Variable) or each.name in inputs)
    return replace(kernel, name=f"{kernel.name}_window", parameters=kept + outputs, body=tuple(body))


def merger(kernel: tree.Kernel, accessor: tree.Accessor) -> tree.Kernel:
    """Folds the ranks' results of a `reduce` with a user's function into a total."""
    span, element = accessor.span, accessor.element
    assert accessor.reduction and isinstance(accessor.reduction.op, tree.Function)
    count, counter = tree.Variable(span, "P", I64), tree.Variable(span, "k", I64)
    zero, length = tree.Constant(span, I64, 0), tree.Name(span, I64, count)
    parts = tree.Accessor(span, "parts", "read", element, (length,), (None,))
    total = tree.Accessor(span, "total", "readwrite", element, (tree.Constant(span, I64, 1),), (None,))
    target = tree.Element(span, element, total, (zero,))
    part = tree.Element(span, element, parts, (tree.Name(span, I64, counter),))
    step = tree.Assign(span, target, tree.Call(span, element, accessor.reduction.op, (target, part)))
    loop = tree.For(span, tree.Range(counter, zero, length), (step,))
    return tree.Kernel(span, f"{kernel.name}_merge", (parts, total), (count,), (), None, (loop,))
