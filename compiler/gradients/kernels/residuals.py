"""Splits a kernel for a caller who runs it anyway: it keeps its sums, so that its adjoint need not compute them again.

    y[i, j] = tanh(sum(x[i, k] * w[k, j] for k in 0..K));

    forward:    y[i, j] = tanh(kept[i, j] = sum(...));
    backward:   y[i, j] = tanh(kept[i, j], with the derivative of sum(...));

A sum is kept if each work-item computes it at most once, for itself alone, and a slope needs its value.
"""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace
from typing import NamedTuple

from krn.compiler.gradients.kernels.derivatives import Derivatives
from krn.compiler.gradients.kernels.model import MAX_AXES, has_floats
from krn.compiler.instance import Instance
from krn.compiler.program import trees
from krn.dsl import tree
from krn.dsl.checker.untyped import element_of, shape_of_type
from krn.dsl.limits import deep_recursion
from krn.dsl.traverse import Part, rewrite, uses
from krn.dsl.types import I64

_MIN_TERMS = 32  # fewer are cheaper to compute again


class Split(NamedTuple):
    """Both kernels have the parameters of the one that was split, and then the residuals."""

    forward: tree.Kernel  # with its bits and its faults; the residuals are `write`
    backward: tree.Kernel  # to be differentiated in its place; they are `read`
    residuals: tuple[str, ...]  # with none, both are that kernel


def split(kernel: tree.Kernel, inputs: Set[str], outputs: Set[str]) -> Split:
    """For the adjoint from those outputs to those inputs. Raises `CompileError`."""
    with deep_recursion():
        if sums := _sums_in(kernel):
            whole = _split(kernel, sums)
            needs = Derivatives(whole.backward, Instance(whole.backward)).adjoint(inputs, outputs).needs
            sums = [fold for fold, name in zip(sums, whole.residuals, strict=True) if name in needs]
        return _split(kernel, sums) if sums else Split(kernel, kernel, ())


def _sums_in(kernel: tree.Kernel) -> list[tree.Fold]:
    axes, found = [axis.variable for axis in kernel.domain], list[tree.Fold]()

    def is_short(fold: tree.Fold) -> bool:
        terms = 1
        for own in fold.ranges:
            begin, end = trees.integer_value(own.begin), trees.integer_value(own.end)
            terms *= _MIN_TERMS if begin is None or end is None else end - begin
        return terms < _MIN_TERMS

    def visit(part: Part) -> Part | None:
        if isinstance(part, tree.Fold) and part.op == "add" and has_floats(part.type) and not is_short(part):
            fits = len(axes) + len(shape_of_type(part.type)) <= MAX_AXES
            found.extend([part] * (fits and all(uses(part, {axis}) for axis in axes)))
        return part if isinstance(part, tree.Fold | tree.For | tree.While) else None

    if not uses([(axis.begin, axis.end) for axis in kernel.domain], axes):
        rewrite(kernel.body, visit)
    return found


def _split(kernel: tree.Kernel, sums: list[tree.Fold]) -> Split:
    span, zero = kernel.span, trees.number(0, kernel.span)
    taken = {own.name for own in (*kernel.parameters, *kernel.symbols, *(axis.variable for axis in kernel.domain))}
    at = tuple(trees.operation("sub", trees.name_of(axis.variable), axis.begin) for axis in kernel.domain)
    lengths = [trees.operation("sub", axis.end, axis.begin) for axis in kernel.domain]
    lengths = [
        own
        if isinstance(own, tree.Name) and own.variable in kernel.symbols
        else tree.Builtin(span, I64, "max", (own, zero))
        for own in lengths
    ]
    written, read = dict[Part, tree.Accessor](), dict[Part, tree.Accessor]()
    for fold in sums:
        taken.add(name := trees.unused_name("kept", taken))
        dims = (*lengths, *(trees.number(own, span) for own in shape_of_type(fold.type)))
        written[fold] = tree.Accessor(span, name, "write", element_of(fold.type), dims, (None,) * len(dims))
        read[fold] = replace(written[fold], mode="read")

    def keeping(part: Part) -> Part | None:
        return _kept(part, written[part], at) if isinstance(part, tree.Fold) and part in written else None

    def recalling(part: Part) -> Part | None:
        if not isinstance(part, tree.Fold) or part not in read:
            return None
        return tree.Builtin(
            part.span, part.type, "recalled", (tree.Element(part.span, part.type, read[part], at), part)
        )

    forward, backward = (
        replace(kernel, parameters=(*kernel.parameters, *added.values()), body=rewrite(kernel.body, change))
        for added, change in ((written, keeping), (read, recalling))
    )
    return Split(forward, backward, tuple(own.name for own in written.values()))


def _kept(fold: tree.Fold, residual: tree.Accessor, at: tuple[tree.Expr, ...]) -> tree.Call:
    """Calls a function that stores its value and returns it."""
    span = fold.span
    accessor = replace(residual, dims=(*[None] * len(at), *residual.dims[len(at) :]))
    indices, value = tuple(tree.Variable(span, "index", I64) for _ in at), tree.Variable(span, "value", fold.type)
    place = tree.Element(span, fold.type, accessor, tuple(map(trees.name_of, indices)))
    body = tree.Assign(span, place, trees.name_of(value)), tree.Jump(span, "return", trees.name_of(value))
    function = tree.Function(span, "keep", (accessor, *indices, value), (), fold.type, body)
    return tree.Call(span, fold.type, function, (tree.Whole(span, residual), *at, fold))
