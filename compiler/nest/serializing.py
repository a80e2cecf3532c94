"""`serialize` makes a loop of an axis, after all that does not depend on it.

stage body over i, j:   total = sum(a[i, k] for k);  c[i, j] = a[i, j] / total

stage body over i:      total = sum(a[i, k] for k);  for j { c[i, j] = a[i, j] / total }
"""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import ir
from krn.compiler.checks.faults import FAULTED
from krn.compiler.nest.collapsing import alone, is_whole
from krn.compiler.nest.effects import accumulators_of, has_effect, loaded, writes_in, written
from krn.compiler.nest.model import Nest, Refused, Stage, unannotated
from krn.compiler.traverse import accesses_in, assigned_in, clone, defined_in, exits_of, used_in


def serialize(nest: Nest, name: str, axis_name: str) -> Nest:
    """The launch must run all of the axis, so that the loop has the same bounds as others over the row."""
    phase, stage = alone(nest, name)
    kernel, axis = nest.kernel, unannotated(stage).axis(axis_name)
    if phase.replays or FAULTED in assigned_in(stage.body) or exits_of(stage.body):
        raise Refused("it has checks in order, or may end early")
    if not is_whole(nest, axis) or stage.temporaries(ir.Load) or stage.temporaries(ir.Store):
        raise Refused(f"axis {axis_name} is split over ranks, or other stages share it")
    before, inside = list[ir.Statement](), list[ir.Statement]()
    varying, used, changed = {axis.var}, set[ir.Var](), written(kernel, stage.body)
    for statement in stage.body:
        own = (statement,)
        stays = (
            isinstance(statement, ir.Allocate)
            or has_effect(kernel, own)
            or writes_in(own)
            or loaded(kernel, own) & changed
            or any(access.place.memory.space == ir.Space.PRIVATE for access in accesses_in(own))
            or used_in(own) & varying
            or assigned_in(own) & (varying | used)
        )
        if stays:
            varying |= defined_in(own) | assigned_in(own)
            used |= used_in(own)
        if stays or isinstance(statement, ir.Line):
            inside.append(statement)
        if not stays:
            before.append(statement)
    if carried := assigned_in(tuple(inside)) - defined_in(tuple(inside)) - accumulators_of(kernel):
        raise Refused(f"the loop would carry {min(var.name for var in carried)}")
    counter, axes = replace(axis.var), tuple(own for own in stage.axes if own is not axis)
    loop = ir.For(counter, *axis.domain, clone(tuple(inside), {axis.var: counter}))
    return nest.replaced(phase, replace(phase, axes=axes, children=(Stage(name, axes, (*before, loop)),)))
