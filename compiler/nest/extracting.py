"""Hoists a loop out of another, and out of the axes that it does not use. That parts two chained products.

stage body over i, l:     y[i, l] = sum(sum(a[i, k] * b[k, j] for k) * c[j, l] for j)

stage k over i, j.terms:  total[i, j] = sum(a[i, k] * b[k, j] for k)
stage body over i, l:     y[i, l] = sum(total[i, j] * c[j, l] for j)
"""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import ir
from krn.compiler.nest.affine import Affine
from krn.compiler.nest.distribution import in_range, lead_up, retargeted, saved
from krn.compiler.nest.effects import carried_by, changed_arrays, find_loop, has_effect, in_place_of, writes_in
from krn.compiler.nest.faults import movable
from krn.compiler.nest.model import Axis, Loop, Nest, Refused, Stage, temporary, unannotated, used_axes
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import exits_of, used_in
from krn.dsl.types import I64


def extract(nest: Nest, name: str, outer_name: str, inner_name: str) -> Nest:
    """The new stage has the inner loop's name, and the new axis is `inner.terms`."""
    nest = movable(nest, name)
    kernel, stage = nest.kernel, unannotated(nest.stage(name))
    position, outer = find_loop(stage.body, outer_name)
    at, inner = find_loop(outer.body, inner_name)
    if writes_in((outer,)) or has_effect(kernel, (outer,)) or changed_arrays((outer,)) or changed_arrays((inner,)):
        raise Refused(f"loop {outer_name} writes")
    if outer.var.type != I64 or exits_of(outer.body) or any(other.name == inner_name for other in nest.stages):
        raise Refused(f"loop {outer_name} may end early, or {inner_name} already has a stage")
    results, carried = carried_by(kernel, inner), carried_by(kernel, outer)
    stand_ins = [temporary(var.name, var.type, ()) for var in results]
    one_term = lead_up(kernel, outer.body, at, (inner, *saved(results, stand_ins)))
    if not {*carried}.isdisjoint(used_in(one_term) | {*results}):
        raise Refused(f"loop {inner_name} depends on what loop {outer_name} carries")
    (begin, end), is_exact = Affine(kernel, stage.body).hull(outer, stage.axes)
    axis = Axis(ir.Var(f"{inner_name}.terms", I64), begin, end, (begin, end))
    each = (ir.Let(outer.var, axis.var), *(one_term if is_exact else (ir.If(in_range(outer), one_term),)))
    body = lead_up(kernel, stage.body, position, each)
    axes = (*used_axes(stage.axes, body), axis)
    kept = [temporary(var.name, var.type, axes) for var in results]
    first = Stage(inner_name, axes, retargeted(body, dict(zip(stand_ins, kept, strict=True))))

    loads = [
        ir.Load(ir.Var(own.name, var.type), own.at(axis, outer.var)) for var, own in zip(results, kept, strict=True)
    ]
    taken: ir.Block = (*loads, *map(ir.Assign, results, (load.var for load in loads)))
    rest = in_place_of(stage.body, position, (replace(outer, body=in_place_of(outer.body, at, taken)),))
    return nest.replaced(stage, Loop((axis,), (first,)), replace(stage, body=simplify_block(rest)))
