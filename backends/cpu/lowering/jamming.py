"""Unroll-and-jam of row folds: a few rows share one loop, so that memory serves several streams at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from krn.backends.cpu.lowering.plan import index
from krn.backends.cpu.lowering.stages import lane_axis
from krn.compiler import build, ir
from krn.compiler.nest.effects import accumulators_of, has_loop
from krn.compiler.nest.model import Stage
from krn.compiler.nest.order import fold_of
from krn.compiler.traverse import assigned_in, clone, exits_of, variables_in, walk


def can_jam(kernel: ir.Kernel, stage: Stage) -> bool:
    """Whether its loops are plain folds without checks, which every point runs over the same range."""
    loops = [each for each in stage.body if has_loop((each,))]
    return (
        bool(stage.axes and loops)
        and not exits_of(stage.body)
        and accumulators_of(kernel).isdisjoint(assigned_in(stage.body))
        and all(
            isinstance(loop, ir.For)
            and loop.fold is not None
            and loop.fold.op in ("add", "mul", "min", "max")
            and variables_in(loop.begin, loop.end) <= {*kernel.scalars}
            and not has_loop(loop.body)
            and not any(isinstance(each, ir.If) and each.rare for each in walk(loop.body))
            for loop in loops
        )
    )


def jammed(kernel: ir.Kernel, stage: Stage) -> Stage:
    """A stage that is bound so runs the tile of that axis itself, and no longer has the axis."""
    axis = next((axis for own in stage.bound("unroll") for axis in stage.axes if axis.name == own.axis), None)
    if axis is None or lane_axis(stage) or stage.staging or not can_jam(kernel, stage):
        return stage
    count, group, (begin, end) = max(1, stage.bound("unroll")[0].count), index("group"), axis.tile
    first, groups = build.add(begin, build.mul(group, count)), build.quotient(build.sub(end, begin), count)
    copies = [clone(stage.body, {axis.var: build.add(first, row)}) for row in range(count)]
    together = tuple(new for statements in zip(*copies, strict=True) for new in _fused(statements))
    rest = ir.For(axis.var, build.add(begin, build.mul(groups, count)), end, stage.body)
    body = (ir.For(group, build.ZERO, groups, together), rest)
    return replace(stage, axes=tuple(own for own in stage.axes if own is not axis), body=body, interior=None)


def _fused(copies: Sequence[ir.Statement]) -> ir.Block:
    loops = [each for each in copies if isinstance(each, ir.For)]
    if not loops:
        return tuple(copies)
    first, totals = loops[0], tuple(total for loop in loops for total in fold_of(loop).totals)
    body = tuple(each for loop in loops for each in clone(loop.body, {loop.var: first.var}))
    return (replace(first, body=body, fold=replace(fold_of(first), totals=totals)),)
