"""Bounds on the IR's expressions."""

from __future__ import annotations

from collections.abc import Mapping
from math import inf

from krn.compiler import ir
from krn.compiler.interval_arithmetic import Interval, unwrapped, whole, within
from krn.compiler.signature import SMALL


def interval(expr: ir.Expr, known: Mapping[ir.Var, Interval]) -> Interval:
    """Bounds on an integer or bool expression."""
    if isinstance(expr, ir.Const):
        return int(expr.value), int(expr.value)
    if isinstance(expr, ir.Var):
        return known.get(expr, whole(expr.type))
    operands = expr.args[expr.name == "select" :]
    if not expr.type.is_integer or operands[0].type.is_float:
        return whole(expr.type)
    result = unwrapped(expr.name, expr.type, [interval(operand, known) for operand in operands])
    return result if result and within(result, whole(expr.type)) else whole(expr.type)


def floor_of(expr: ir.Expr, known: Mapping[ir.Var, float]) -> float:
    """A float expression is at least this, or NaN. Only squares and sums are followed, which rounding cannot lower."""
    match expr:
        case ir.Const(value) if value >= 0:
            return value
        case ir.Var():
            return known.get(expr, -inf)
        case ir.Op("mul", (a, b)) if a == b:
            return 0.0
        case ir.Op("fma", (a, b, c)) if a == b:
            return floor_of(c, known)
        case ir.Op("add", operands) if min(floors := [floor_of(each, known) for each in operands]) >= 0:
            return max(floors)
    return -inf


def launch_limits(kernel: ir.Kernel) -> dict[ir.Var, Interval]:
    """What a launch guarantees of a kernel's scalars and axes."""
    limit = SMALL if kernel.small else (1 << 63) - 1
    known = dict.fromkeys(kernel.sizes, (0, limit))
    for number, axis in enumerate(kernel.axes):
        begin, end = interval(axis.begin, known)[0], interval(axis.end, known)[1]
        if kernel.small:
            begin, end = max(begin, -SMALL), min(end, SMALL)
        end = max(end, begin + 1)
        group = kernel.group[number] if kernel.group else 1
        known[axis.var] = known[axis.part_begin] = (begin, end - 1)
        known[axis.part_end] = (begin + 1, end)
        known[axis.local_id] = (0, group - 1)
        known[axis.group_id] = (0, min((end - 1 - begin) // group, (1 << 63) - 1))
    return known
