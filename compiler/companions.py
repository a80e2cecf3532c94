"""A small kernel that the runtime runs beside a user's, written as a typed tree."""

from __future__ import annotations

from krn.dsl import tree
from krn.dsl.types import I64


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
