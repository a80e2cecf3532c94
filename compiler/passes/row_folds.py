"""Marks the folds in which each work-item walks along a row of its own; see `ir.Fold.across`."""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import ir
from krn.compiler.linear import Definitions, expression
from krn.compiler.traverse import accesses_in, rewrite, walk
from krn.compiler.uniformity import variation


def mark_row_folds(kernel: ir.Kernel) -> ir.Kernel:
    if kernel.group or not any(isinstance(loop, ir.For) and loop.fold for loop in walk(kernel.body)):
        return kernel
    definitions = Definitions(kernel.body, kernel.scalars)
    fastest = [axis.var for axis in kernel.axes[-1:]]
    along_fastest = variation(kernel.body, fastest)
    along_others = variation(kernel.body, (axis.var for axis in kernel.axes[:-1]))

    def walks_own_rows(loop: ir.For) -> bool:
        found = False
        for access in accesses_in(loop.body):
            indices = access.place.indices
            if access.place.memory.space != ir.Space.BUFFER or not indices:
                continue
            last = definitions.form(indices[-1])
            if not any(definitions.form(index).coefficient(loop.var) for index in indices):
                continue
            is_own = not fastest or any(map(along_fastest.varies, indices))
            if any(abs(last.coefficient(var)) == 1 for var in fastest):
                return False  # neighbouring work-items already load neighbouring elements
            if not is_own and any(map(along_others.varies, indices)):
                return False  # a contraction, which gains more from sharing rows
            found |= is_own and last.coefficient(loop.var) == 1
        return found

    def marked(loop: ir.Statement) -> ir.Block:
        if not isinstance(loop, ir.For) or not loop.fold:
            return (loop,)
        is_innermost = not any(isinstance(inner, ir.For | ir.Loop) for inner in walk(loop.body))
        if not (is_innermost and walks_own_rows(loop)):
            return (loop,)
        trips = definitions.form(loop.end) - definitions.form(loop.begin)
        length = expression(trips) if definitions.is_fixed(*trips.terms) else None
        return (replace(loop, fold=replace(loop.fold, across=True, length=length)),)

    return replace(kernel, body=rewrite(kernel.body, marked))
