"""`fuse_rows` runs a phase over rows inside the strips of a fold down columns, so that a row is fetched once.

loop run, j                                         loop run, j (whole)
    loop i.tiles (ordered)                              loop i.tiles (ordered)
        stage i.steps over run, j                           stage i.steps over run, j
loop i                                                      stage body over run, i.tiles:  i = run * 512 + i.tiles
    stage body over i
"""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.nest.collapsing import is_whole
from krn.compiler.nest.effects import loaded, written
from krn.compiler.nest.extents import Extents
from krn.compiler.nest.faults import movable
from krn.compiler.nest.model import WHOLE, Axis, Loop, Nest, Refused, Stage, stages_in, unannotated
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import clone


def fuse_rows(nest: Nest, name: str, steps_name: str) -> Nest:
    nest = movable(nest, name)
    stage, source, (target, *inner) = unannotated(nest.stage(name)), nest.around(name)[0], nest.around(steps_name)
    if source.children != (stage,) or stage.axes != source.axes or nest.kernel.group or source is target:
        raise Refused(f"stage {name} is not alone in its phase")
    if len(inner) != 1 or not (strips := inner[0].axes[0]).ordered or strips.begin != build.ZERO:
        raise Refused(f"stage {steps_name} is not the strips of a run")
    _require_independent(nest, source, target)
    common = {own.var: axis for own in stage.axes[1:] for axis in target.axes if _is_same(nest, own, axis)}
    rows = [axis for axis in stage.axes if axis.var not in common]
    length = build.integer_value(strips.end) or 0
    run = next((axis for axis in target.axes if len(rows) == 1 and _holds_runs(axis, rows[0], length)), None)
    if run is None or run.var in common:
        raise Refused(f"stage {name} does not run over the same rows")
    others = [axis for axis in target.axes if axis is not run and axis.var not in common]
    counted = [axis for axis in others if all(axis.var is not own.var for own in nest.kernel.axes)]
    if nest.sizes and any(Extents(nest.kernel, nest.sizes).range_of(axis.length)[0] < 1 for axis in counted):
        raise Refused("the fold may have no columns")
    (row,) = rows
    position = build.add(row.begin, build.add(build.mul(run.var, length), strips.var))
    body = ir.Let(row.var, position), ir.If(build.op("lt", row.var, row.end), stage.body)
    axes = (*(axis for axis in target.axes if axis not in others), strips)
    loop = replace(inner[0], children=(*inner[0].children, Stage(name, axes, simplify_block(clone(body)))))
    children = tuple(loop if child is inner[0] else child for child in target.children)
    tiles = dict(target.tiles) | {axis.name: WHOLE for axis in others}
    fused = replace(target, children=children, tiles=tuple(tiles.items()))
    return replace(nest, phases=tuple(fused if own is target else own for own in nest.phases if own is not source))


def _is_same(nest: Nest, a: Axis, b: Axis) -> bool:
    return a.var is b.var and (b.begin, b.end) in ((a.begin, a.end), a.domain if is_whole(nest, a) else None)


def _holds_runs(run: Axis, row: Axis, length: int) -> bool:
    """Whether it has enough runs of this length for all rows."""
    counts = (build.length(ir.For(row.var, *bounds, ())) for bounds in ((row.begin, row.end), row.domain))
    is_power = length > 0 and length & length - 1 == 0
    return is_power and run.begin == build.ZERO and any(run.end == build.parts(count, length) for count in counts)


def _require_independent(nest: Nest, source: Loop, target: Loop) -> None:
    """A phase may then move to another, past those between them."""
    first, last = sorted(at for at, phase in enumerate(nest.phases) if phase is source or phase is target)
    passed = (phase for phase in nest.phases[first : last + 1] if phase is not source)
    kernel, others = nest.kernel, tuple(each for stage in stages_in(*passed) for each in stage.body)
    body = next(stages_in(source)).body
    changed = written(kernel, others)
    if written(kernel, body) & (changed | loaded(kernel, others)) or changed & loaded(kernel, body):
        raise Refused("one of them reads what the other writes")
