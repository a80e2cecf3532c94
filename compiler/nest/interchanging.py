"""Loop interchange, for a loop around one whose iterations each keep to elements of their own.

for k { let x = a[i, k];  for j { c[i, j] += x * b[k, j]; } }
for j { var c = c[i, j];  for k { c += a[i, k] * b[k, j]; }  c[i, j] = c; }
"""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import ir
from krn.compiler.nest.effects import Iterations, accumulators_of, find_loop, in_place_of, loaded, writes_in, written
from krn.compiler.nest.faults import movable
from krn.compiler.nest.model import Nest, Refused, unannotated
from krn.compiler.nest.normal_form import with_scalars
from krn.compiler.traverse import assigned_in, without_lines


def interchange(nest: Nest, name: str, loop_name: str) -> Nest:
    nest = movable(nest, name)
    kernel, stage = nest.kernel, unannotated(nest.stage(name))
    position, outer = find_loop(stage.body, loop_name)
    *before, inner = without_lines(outer.body)
    is_plain = all(isinstance(each, ir.Let | ir.Load) and not each.var.mutable for each in before)
    if not isinstance(inner, ir.For) or not is_plain or outer.fold or inner.fold:
        raise Refused(f"loop {loop_name} does more than run another")
    whole = Iterations(kernel, stage.body, outer)
    if not whole.is_invariant(inner.begin, inner.end) or not whole.is_invariant(outer.begin, outer.end):
        raise Refused(f"the bounds of loop {inner.var.name} change")
    stores = [each for each in writes_in(inner.body) if isinstance(each, ir.Store)]
    if stores != writes_in(inner.body) or loaded(kernel, tuple(before)) & written(kernel, inner.body):
        raise Refused(f"loop {inner.var.name} reduces, or changes what is read before it")
    if accumulators_of(kernel) & assigned_in(inner.body):
        raise Refused(f"loop {inner.var.name} adds to a total")
    turned = replace(inner, body=(replace(outer, body=(*before, *inner.body)),))
    body = in_place_of(stage.body, position, (turned,))
    if reason := Iterations(kernel, body, turned).why_ordered():
        raise Refused(reason)
    return nest.replaced(stage, replace(stage, body=with_scalars(kernel, body)))
