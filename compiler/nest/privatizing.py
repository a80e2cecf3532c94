"""Steps on a fold's runs: `privatize` makes them a parallel axis, and `bound` drops those that a launch cannot reach.

    stage body over j:          y[j] = sum(x[k, j] for k in 0..K)

    stage k.runs over j, run:   part[j, run] = sum(x[k, j] for k in that run)
    stage body over j:          y[j] = sum(part[j, run] for run)

The fold's order already adds whole runs, so the bits stay.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from krn.compiler import build, ir
from krn.compiler.linear import expression, linear
from krn.compiler.nest.affine import Affine
from krn.compiler.nest.distribution import lead_up, retargeted, saved
from krn.compiler.nest.effects import carried_by, find_loop, in_place_of
from krn.compiler.nest.extents import Extents
from krn.compiler.nest.faults import movable
from krn.compiler.nest.model import Axis, Loop, Nest, Refused, Stage, temporary, unannotated, used_axes, with_body
from krn.compiler.nest.order import (
    bounded,
    flattened,
    fold_of,
    fresh,
    is_fold,
    merged,
    ranges_of,
    run_numbers,
    run_of,
    starts,
    with_accumulators,
)
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import rewrite, walk
from krn.dsl.types import I64


def privatize(nest: Nest, name: str, loop_name: str) -> Nest:
    """The new stage, and the loop that combines its results, are named `loop.runs` and `loop.sums`."""
    nest = movable(nest, name)
    kernel, stage = nest.kernel, unannotated(nest.stage(name))
    position, loop = find_loop(stage.body, loop_name)
    if not loop.fold or not loop.fold.order.runs:
        raise Refused(f"loop {loop_name} is not a long fold")
    if loop.fold.order.block and loop.fold.aligned:
        raise Refused(f"the bounds of loop {loop_name} differ between work-items")
    fold, affine, ranges = loop.fold, Affine(kernel, stage.body), ranges_of(loop)
    body = ranges[-1].body
    for inner in reversed(ranges):
        begin, end = affine.closed(inner.begin), affine.closed(inner.end)
        if begin is None or end is None or {*carried_by(kernel, loop)} != {*fold.totals}:
            raise Refused(f"the bounds of loop {loop_name} differ between work-items")
        body = (closed := replace(inner, begin=begin, end=end, body=body),)
    loop = flattened(closed)
    first, last = run_numbers(loop)
    axis = Axis(ir.Var(f"{loop_name}.run", I64), first, last, (first, last))
    own, block = fresh(fold.totals), list[ir.Statement]()
    one_run = run_of(loop, axis.var, block)
    if len(ranges) > 1:
        one_run = _from_its_first_term(one_run, ranges_of(closed), block)
    one_run = with_accumulators(one_run, own)
    one_run = replace(one_run, fold=replace(fold_of(one_run), aligned=False))
    stand_ins = [temporary(var.name, var.type, ()) for var in own]
    statements = (*block, *map(ir.Let, own, starts(fold)), one_run, *saved(own, stand_ins))
    body = lead_up(kernel, stage.body, position, statements)
    axes = (*used_axes(stage.axes, body), axis)
    parts = [temporary(var.name, var.type, axes) for var in own]
    runs = Stage(f"{loop_name}.runs", axes, retargeted(body, dict(zip(stand_ins, parts, strict=True))))

    counter, values = ir.Var(f"{loop_name}.sums", I64), fresh(fold.totals, mutable=False)
    loads = (ir.Load(var, part.at(axis, counter)) for var, part in zip(values, parts, strict=True))
    upper = replace(fold, kind="plain", of_halves=False, factors=None, order=ir.Order(1, fold.order.runs[1:]))
    combine = ir.For(counter, first, last, (*loads, *merged(fold, fold.totals, values)), upper)
    rest = replace(stage, body=simplify_block(in_place_of(stage.body, position, (combine,))))
    return nest.replaced(stage, Loop((axis,), (runs,)), rest)


def _from_its_first_term(run: ir.For, ranges: Sequence[ir.For], block: list[ir.Statement]) -> ir.For:
    """A run of flattened ranges. Only finding its first term then takes divisions of large numbers."""
    step, body = replace(run.var), list[ir.Statement]()
    rest, carry = run.begin, cast(ir.Expr, step)
    for own in reversed(ranges[1:]):
        length, first, moved, above = (ir.Var(name, I64) for name in ("length", "first", "moved", "above"))
        block += ir.Let(length, build.op("max", build.length(own), 1)), ir.Let(first, build.op("mod", rest, length))
        block.append(ir.Let(above, build.op("div", rest, length)))
        body += (
            ir.Let(moved, build.add(first, carry)),
            ir.Let(own.var, build.add(own.begin, build.op("mod", moved, length))),
        )
        # The minimum only tells interval analysis that it is small.
        rest, carry = above, build.op("min", build.op("div", moved, length), step)
    body.append(ir.Let(ranges[0].var, build.add(ranges[0].begin, build.add(rest, carry))))
    count = expression(linear(run.end) - linear(run.begin))
    return ir.For(step, build.ZERO, count, (*body, *ranges[-1].body), run.fold)


def max_terms(extents: Extents, stage: Stage, loop: ir.For) -> int:
    count = 1
    for own in ranges_of(loop):
        count *= extents.max_trips(stage.body, own)
    return count


def bound(nest: Nest, name: str, loop_name: str, terms: int) -> Nest:
    """For launches in which a fold, at any depth, has at most this many terms."""
    stage = unannotated(nest.stage(name))
    loop = next((each for each in walk(stage.body) if is_fold(each) and each.var.name == loop_name), None)
    if loop is None:
        raise Refused(f"there is no fold {loop_name}")
    if nest.sizes and max_terms(Extents(nest.kernel, nest.sizes), stage, loop) > terms:
        raise Refused(f"fold {loop_name} may have more than {terms} terms")
    fold, counters = bounded(fold_of(loop), terms), {own.var for own in ranges_of(loop)}
    if fold == loop.fold:
        raise Refused(f"fold {loop_name} needs all of its levels")

    def shortened(each: ir.Statement) -> ir.Block:
        return (replace(each, fold=fold) if isinstance(each, ir.For) and each.var in counters else each,)

    return nest.replaced(stage, with_body(stage, lambda body: rewrite(body, shortened)))
