"""Keeps a search's position in 32 bits where its range allows, so that a vector holds as many positions as values."""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.interval_arithmetic import within
from krn.compiler.intervals import interval, launch_limits
from krn.compiler.traverse import map_expressions, rewrite, transform, walk
from krn.dsl.types import I32, I64

_INSIDE = I32.lowest + 1, I32.highest - 1  # so that no position equals a first value that was clamped


def narrow_positions(kernel: ir.Kernel) -> ir.Kernel:
    limits = launch_limits(kernel)
    for statement in walk(kernel.body):
        if isinstance(statement, ir.For):
            limits[statement.var] = interval(statement.begin, limits)[0], interval(statement.end, limits)[1]
        elif isinstance(statement, ir.Let) and not statement.var.mutable and statement.var.type == I64:
            limits[statement.var] = interval(statement.value, limits)

    def narrowed(loop: ir.Statement) -> ir.Block:
        if not isinstance(loop, ir.For) or not loop.fold or loop.fold.op not in ("argmin", "argmax"):
            return (loop,)
        fits = all(within(interval(bound, limits), _INSIDE) for bound in (loop.begin, loop.end))
        return _narrowed(loop, loop.fold) if fits and loop.var.type == I64 else (loop,)

    return replace(kernel, body=rewrite(kernel.body, narrowed))


def _narrowed(loop: ir.For, fold: ir.Fold) -> ir.Block:
    best, wide = fold.totals
    first, narrow = ir.Var("first", I32), replace(wide, type=I32)

    def compared(expr: ir.Expr) -> ir.Expr:
        """The loop reads its position only to compare it with its end."""
        if isinstance(expr, ir.Op) and expr.args[0] is wide:
            return build.op(expr.name, narrow, build.cast(expr.args[1], I32))
        return expr

    def changed(statement: ir.Statement) -> ir.Block:
        if isinstance(statement, ir.Assign) and statement.var is wide:
            return (ir.Assign(narrow, build.cast(statement.value, I32)),)
        return (map_expressions(statement, lambda expr: transform(expr, compared)),)

    return (
        ir.Let(first, build.cast(build.clamp(wide, I32.lowest, build.const(I32.highest)), I32)),
        ir.Let(narrow, first),
        replace(loop, body=rewrite(loop.body, changed), fold=replace(fold, totals=(best, narrow))),
        ir.Assign(wide, build.select(build.op("eq", narrow, first), wide, build.cast(narrow, I64))),
    )
