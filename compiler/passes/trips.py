"""Spells out the number of iterations of a loop with a step."""

from __future__ import annotations

from krn.compiler import build, ir
from krn.compiler.interval_arithmetic import whole, within
from krn.compiler.intervals import interval, launch_limits
from krn.compiler.traverse import map_bodies, rewrite_expressions, subexpressions, transform
from krn.dsl.types import I32, I64, U64


def has_step(end: ir.Expr) -> bool:
    """Whether a loop's end counts the turns of one with a step. That cannot bound a stage's axis."""
    return any(isinstance(node, ir.Op) and node.name == "trips" for node in subexpressions(end))


def expand_trips(kernel: ir.Kernel) -> ir.Kernel:
    limits = launch_limits(kernel)

    def expanded(expr: ir.Expr) -> ir.Expr:
        if not isinstance(expr, ir.Op) or expr.name != "trips":
            return expr
        begin, end, step = expr.args
        rises = build.op("gt", step, 0)
        low, high = build.select(rises, begin, end), build.select(rises, end, begin)
        runs = build.op("and", build.op("lt", low, high), build.op("ne", step, 0))
        # The distance between two i64s may need all 64 bits.
        type_ = I64 if all(within(interval(arg, limits), whole(I32)) for arg in expr.args) else U64
        last = build.cast(build.sub(build.sub(high, low), 1), type_)
        steps = build.op("div", last, build.cast(build.op("abs", step), type_))
        if type_ == U64:
            steps = build.op("min", steps, I64.highest - 1)
        return build.select(runs, build.add(build.cast(steps, I64), 1), 0)

    return map_bodies(kernel, lambda block: rewrite_expressions(block, lambda expr: transform(expr, expanded)))
