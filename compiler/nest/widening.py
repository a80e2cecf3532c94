"""`widen` adds a small array of f32 sums up in f64s, since no order can be fixed for indices from data.

    stage body over i:          h[bin[i]] += x[i]

    stage h.clear over b:       wide[b] = 0.0
    stage body over i:          wide[bin[i]] += f64(x[i])
    stage h.commit over b:      h[b] += f32(wide[b])

It is the one step that changes bits, and only those that any two launches may differ in.
"""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.nest.model import Loop, Nest, Refused, Temporary, unannotated
from krn.compiler.nest.normal_form import BODY
from krn.compiler.reductions.sites import is_float, part_number, reductions_in
from krn.compiler.reductions.workspaces import Shadow
from krn.compiler.traverse import rewrite
from krn.dsl.layout import scalars_in
from krn.dsl.types import C64, F32, F64

MAX_ELEMENTS = (64 << 10) // 4  # a larger array rounds at each update


def narrow_sums(nest: Nest) -> list[ir.Memory]:
    updates = reductions_in(next((stage.body for stage in nest.stages if stage.name == BODY), ())).items()
    sums = (own for own, sites in updates if own.element in (F32, C64) and is_float(sites, "add"))
    return [own for own in sums if own in nest.kernel.buffers or isinstance(own, Temporary)]  # the latter for halves


def widen(nest: Nest, buffer_name: str) -> Nest:
    buffer = next((own for own in narrow_sums(nest) if own.name == buffer_name), None)
    if buffer is None or nest.around(BODY)[0].children != (stage := unannotated(nest.stage(BODY)),):
        raise Refused(f"{buffer_name} is no f32 sum in a stage that is alone in its phase")
    shadow = Shadow(replace(nest.kernel, body=stage.body), buffer)
    is_small = build.op("le", build.product(shadow.extents), MAX_ELEMENTS // scalars_in(buffer.element))
    clear, wide, commit = shadow.stages(F64, 1, lambda _, words: build.cast(words[0], F32), is_small)

    def widened(update: ir.Statement) -> ir.Block:
        if not isinstance(update, ir.Reduce) or update.place.memory is not buffer:
            return (update,)
        part = build.const(part_number(update.place))
        place = ir.Place(wide, (*shadow.moving(update.place.indices), part), when=update.place.when)
        own = ir.Reduce("add", place, build.cast(update.value, F64))
        return (own if is_small == ir.TRUE else ir.If(is_small, (own,), (update,)),)

    nest = nest.replaced(stage, replace(stage, body=rewrite(stage.body, widened)))
    phase = nest.around(BODY)[0]
    return nest.replaced(phase, Loop(clear.axes, (clear,)), phase, Loop(commit.axes, (commit,)))
