"""Joins short last axes, such as an image's channels, to the axis before them, so that lanes have long rows to run on.

`a[y, x + 1, c]` becomes `a[y, 1, j]` with `j = x * C + c`. That is the same element, though `j` passes its axis's end.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.linear import Definitions, expression
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import MemoryAccess, accesses_in, rewrite, walk
from krn.compiler.uniformity import variation
from krn.dsl.types import I64


def fuse_axes(kernel: ir.Kernel, count: int) -> ir.Kernel:
    """At most `count` times. The last axis's part must then be given in the work-items of all that it has joined."""
    for _ in range(count if kernel.small and not kernel.group else 0):
        kernel = _Fusion(kernel).fused() or kernel
    return kernel


def _factors(expr: ir.Expr) -> tuple[int, Counter[ir.Expr]]:
    if isinstance(expr, ir.Op) and expr.name == "mul":
        (a, first), (b, second) = map(_factors, expr.args)
        return a * b, first + second
    return (int(expr.value), Counter()) if isinstance(expr, ir.Const) else (1, Counter([expr]))


class _Fusion:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.outer, self.inner = kernel.axes[-2:]
        self.length, self.var = self.inner.end, ir.Var(self.outer.var.name, I64)

    def fused(self) -> ir.Kernel | None:
        kernel, outer, interior = self.kernel, self.outer, self.kernel.interior
        if interior and interior.bounds[-1] != (build.ZERO, self.length):
            return None
        if self.harms_a_loop(interior.body if interior else kernel.body):
            return None
        if interior:
            within = (build.clamp(own, outer.begin, outer.end) for own in interior.bounds[-2])
            begin, end = (build.mul(bound, self.length) for bound in within)
            interior = ir.Interior((*interior.bounds[:-2], (begin, end)), self.body(interior.body))
        begin, end = build.mul(outer.begin, self.length), build.mul(outer.end, self.length)
        axes = (*kernel.axes[:-2], replace(outer, var=self.var, begin=begin, end=end))
        return replace(kernel, axes=axes, body=self.body(kernel.body), interior=interior)

    def harms_a_loop(self, body: ir.Block) -> bool:
        """A loop that would gather has better schedules, and one along a row has its own order."""
        definitions, moving = Definitions(body, self.kernel.scalars), variation(body, (self.outer.var, self.inner.var))
        loops = [loop for loop in walk(body) if isinstance(loop, ir.For)]
        places = (access.place for loop in loops for access in accesses_in(loop.body))
        return any(loop.fold and loop.fold.across for loop in loops) or any(
            any(map(moving.varies, place.indices)) and not self.place(place, definitions) for place in places
        )

    def body(self, body: ir.Block) -> ir.Block:
        definitions = Definitions(body, self.kernel.scalars)

        def moved(statement: ir.Statement) -> ir.Block:
            if isinstance(statement, MemoryAccess) and (place := self.place(statement.place, definitions)):
                return (replace(statement, place=place),)
            return (statement,)

        outer = ir.Let(self.outer.var, build.op("div", self.var, self.length))
        inner = ir.Let(self.inner.var, build.op("mod", self.var, self.length))
        return simplify_block((outer, inner, *rewrite(body, moved)))

    def place(self, place: ir.Place, definitions: Definitions) -> ir.Place | None:
        if place.memory.space != ir.Space.BUFFER:
            return None
        forms, strides = list(map(definitions.form, place.indices)), place.memory.strides
        for p in (p for p, form in enumerate(forms) if form.coefficient(self.outer.var) == 1):
            for q in (q for q, form in enumerate(forms) if q > p and form.coefficient(self.inner.var) == 1):
                if _factors(strides[p]) == _factors(build.mul(strides[q], self.length)):
                    indices = list(place.indices)
                    indices[p] = expression(forms[p].without(self.outer.var))
                    indices[q] = build.add(self.var, expression(forms[q].without(self.inner.var)))
                    return replace(place, indices=tuple(indices))
        return None
