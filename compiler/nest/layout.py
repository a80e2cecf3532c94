"""Steps that say how a stage runs, and leave its body as it is."""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import ir
from krn.compiler.nest.effects import Iterations, has_effect
from krn.compiler.nest.extents import Extents
from krn.compiler.nest.interleaving import can_interleave
from krn.compiler.nest.model import WHOLE, Binding, Nest, Refused, Role, stages_in
from krn.compiler.nest.order import is_exact
from krn.compiler.traverse import walk


def split(nest: Nest, name: str, axis_name: str, size: int) -> Nest:
    """Sets the size of the tiles of an axis around a stage."""
    loop = next((loop for loop in nest.around(name) if any(axis.name == axis_name for axis in loop.axes)), None)
    if loop is None or nest.kernel.group:
        raise Refused(f"no loop around stage {name} has the axis {axis_name}")
    for stage in stages_in(loop) if size != WHOLE and dict(loop.tiles).get(axis_name) == WHOLE else ():
        if all(axis.name != axis_name for axis in stage.axes) and has_effect(nest.kernel, stage.body):
            raise Refused(f"stage {stage.name} would run once for each tile")
    return nest.replaced(loop, replace(loop, tiles=tuple((dict(loop.tiles) | {axis_name: size}).items())))


def bind(nest: Nest, name: str, target: str, role: Role, count: int) -> Nest:
    """Runs the points of an axis, or the iterations of a loop at any depth, at once."""
    stage = nest.stage(name)
    if any((binding.axis, binding.role) == (target, role) for binding in stage.bindings):
        raise Refused(f"{target} is already bound")
    if stage.interior and stage.interior.along not in ("", target):
        raise Refused(f"its border is found along {stage.interior.along}")
    if all(axis.name != target for axis in stage.axes):
        loops = [each for each in walk(stage.body) if isinstance(each, ir.For) and each.var.name == target]
        if not loops:
            raise Refused(f"stage {name} has no axis or loop {target}")
        for loop in loops if role != "unroll" else ():  # copies of a body keep its order
            _require_parallel(nest.kernel, stage.body, loop)
    return nest.replaced(stage, replace(stage, bindings=(*stage.bindings, Binding(target, role, count))))


def _require_parallel(kernel: ir.Kernel, body: ir.Block, loop: ir.For) -> None:
    if not loop.fold:
        if reason := Iterations(kernel, body, loop).why_ordered():
            raise Refused(reason)
    elif not is_exact(loop.fold) and loop.fold.order.lanes == 1:
        raise Refused("its terms are added in order")
    elif not can_interleave(loop, loop.fold.order.lanes):
        raise Refused("its terms do more than load")


def transpose(nest: Nest, name: str) -> Nest:
    stage = nest.stage(name)
    if len(stage.axes) < 2 or stage.interior or stage.staging:
        raise Refused("it has one axis, a border or a product")
    return nest.replaced(stage, replace(stage, transposes=True))


def broadcast(nest: Nest, name: str) -> Nest:
    stage = nest.stage(name)
    if not stage.axes or stage.interior or stage.staging:
        raise Refused("it has no axis, a border or a product")
    return nest.replaced(stage, replace(stage, broadcasts=True))


def limit(nest: Nest, name: str, loop_name: str, trips: int) -> Nest:
    """For launches in which a loop, at any depth, has at most this many iterations."""
    stage = nest.stage(name)
    loops = [each for each in walk(stage.body) if isinstance(each, ir.For) and each.var.name == loop_name]
    extents = nest.sizes and Extents(nest.kernel, nest.sizes)
    if not loops or (extents and any(extents.max_trips(stage.body, loop) > trips for loop in loops)):
        raise Refused(f"loop {loop_name} may have more than {trips} iterations")
    return nest.replaced(stage, replace(stage, lengths=(*stage.lengths, (loop_name, trips))))
