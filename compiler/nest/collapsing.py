"""Steps that change which axes a phase has: `collapse` joins two, `unflatten` parts one, and `reorder` permutes them.

Collapsing gives lanes long rows where the last axis is short, as an image's channels are. `a[y, x + 1, c]` becomes
`a[y, 1, j]` with `j = x * C + c`. That is the same element, though `j` passes its axis's end.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.flat_indices import unflattened
from krn.compiler.linear import Definitions, expression
from krn.compiler.nest.extents import Extents
from krn.compiler.nest.model import Axis, Interior, Loop, Nest, Node, Refused, Stage, unannotated
from krn.compiler.passes.dead_code import remove_dead_code
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.signature import SMALL
from krn.compiler.traverse import MemoryAccess, rewrite, used_in
from krn.dsl.types import I64


def _factors(expr: ir.Expr) -> tuple[int, Counter[ir.Expr]]:
    if isinstance(expr, ir.Op) and expr.name == "mul":
        (a, first), (b, second) = map(_factors, expr.args)
        return a * b, first + second
    return (int(expr.value), Counter()) if isinstance(expr, ir.Const) else (1, Counter([expr]))


def collapsed_place(
    place: ir.Place, definitions: Definitions, outer: ir.Var, inner: ir.Var, length: ir.Expr, joined: ir.Expr
) -> ir.Place | None:
    """The place in terms of `joined = outer * length + inner`, if its memory is laid out so."""
    if place.memory.space != ir.Space.BUFFER:
        return None
    forms, strides = list(map(definitions.form, place.indices)), place.memory.strides
    for p in (p for p, form in enumerate(forms) if form.coefficient(outer) == 1):
        for q in (q for q, form in enumerate(forms) if q != p and form.coefficient(inner) == 1):
            if _factors(strides[p]) == _factors(build.mul(strides[q], length)):
                indices = list(place.indices)
                indices[p] = expression(forms[p].without(outer))
                indices[q] = build.add(joined, expression(forms[q].without(inner)))
                return replace(place, indices=tuple(indices))
    return None


def joined_ranges(
    kernel: ir.Kernel, ranges: Sequence[ir.For], body: ir.Block, values: Sequence[ir.Var]
) -> tuple[list[ir.For], ir.Block]:
    """Makes one range of the last two, for as long as each load of a body that computes `values` is laid out so."""
    if len(ranges) < 2:
        return list(ranges), body
    *before, outer, inner = ranges
    definitions, var = Definitions(body, kernel.scalars), ir.Var("step", I64)

    def moved(load: ir.Statement) -> ir.Block:
        if not isinstance(load, ir.Load):
            return (load,)
        place = collapsed_place(load.place, definitions, outer.var, inner.var, inner.end, var)
        return (replace(load, place=place or load.place),)

    joined = remove_dead_code(rewrite(body, moved), values)
    if inner.begin != build.ZERO or used_in(joined) & {outer.var, inner.var}:
        return list(ranges), body
    both = ir.For(var, build.mul(outer.begin, inner.end), build.mul(outer.end, inner.end), ())
    return joined_ranges(kernel, [*before, both], joined, values)


def alone(nest: Nest, name: str) -> tuple[Loop, Stage]:
    stage, phase = nest.stage(name), nest.around(name)[0]
    unannotated(replace(stage, interior=None))
    if nest.kernel.group or len(phase.children) > 1 or phase.children[0] is not stage or phase.tiles:
        raise Refused(f"stage {name} is not alone in its phase, or that is already tiled")
    if stage.axes != phase.axes:
        raise Refused(f"stage {name} does not use all of its phase's axes")
    return phase, stage


def is_whole(nest: Nest, axis: Axis) -> bool:
    """Whether the launch runs all of it. A schedule that is replayed has been checked."""
    return nest.sizes is None or {*nest.sizes.split}.isdisjoint(axis.sources)


def collapse(nest: Nest, name: str, fits: bool) -> Nest:
    """Joins the last two axes. With `fits`, the joined one is known to stay within ±2^30."""
    phase, stage = alone(nest, name)
    if len(stage.axes) < 2 or not nest.kernel.small or (stage.interior and stage.interior.along):
        raise Refused("it has only one axis, or is huge")
    (*others, outer, inner), interior = stage.axes, stage.interior
    length = inner.domain[1]
    if inner.domain[0] != build.ZERO or not is_whole(nest, inner):
        raise Refused(f"axis {inner.name} does not start at 0, or is split over ranks")
    if interior and interior.bounds[-1] != inner.domain:
        raise Refused(f"axis {inner.name} has a border")
    if fits and nest.sizes:
        ranges = [Extents(nest.kernel, nest.sizes).range_of(build.mul(own, length)) for own in outer.domain]
        if ranges[0][0] < -SMALL or ranges[1][1] > SMALL:
            raise Refused("the joined axis could be huge")
    var = ir.Var(f"{outer.name}*{inner.name}", I64)

    def scaled(bound: ir.Expr) -> ir.Expr:
        return build.clamp(build.mul(bound, length), -SMALL, build.const(SMALL)) if fits else build.mul(bound, length)

    def joined(body: ir.Block) -> ir.Block:
        definitions = Definitions(body, nest.kernel.scalars)

        def moved(access: ir.Statement) -> ir.Block:
            if not isinstance(access, MemoryAccess):
                return (access,)
            place = collapsed_place(access.place, definitions, outer.var, inner.var, length, var)
            return (replace(access, place=place or access.place),)

        parts = ir.Let(outer.var, build.op("div", var, length)), ir.Let(inner.var, build.op("mod", var, length))
        return simplify_block((*parts, *rewrite(body, moved)))

    if interior:
        begin, end = (scaled(build.clamp(bound, *outer.domain)) for bound in interior.bounds[-2])
        interior = Interior((*interior.bounds[:-2], (begin, end)), joined(interior.body))
    domain = build.mul(outer.domain[0], length), build.mul(outer.domain[1], length)
    axes = (*others, Axis(var, scaled(outer.begin), scaled(outer.end), domain, sources=outer.sources))
    stage = Stage(name, axes, joined(stage.body), interior)
    return nest.replaced(phase, replace(phase, axes=axes, children=(stage,)))


def unflatten(nest: Nest, name: str, axis_name: str, whole: bool) -> Nest:
    """Makes axes of `n / W` and `n % W`. With `whole`, the launch is known to run all of the axis."""
    phase, stage = alone(nest, name)
    axis = unannotated(stage).axis(axis_name)
    found = unflattened(stage.body, axis.var, set(nest.kernel.scalars))
    if found is None or stage.temporaries(ir.Load) or stage.temporaries(ir.Store):
        raise Refused(f"axis {axis_name} is not taken apart")
    (count, factors), (own_count, own_factors) = _factors(axis.domain[1]), _factors(found.length)
    sizes = {*nest.kernel.sizes}
    # A work-item exists, so a factor of the axis's end is positive.
    if axis.domain[0] != build.ZERO or own_count <= 0 or count % own_count or not own_factors <= factors:
        raise Refused(f"axis {axis_name} is not whole rows")
    if not {*factors} <= sizes or (whole and not is_whole(nest, axis)):
        raise Refused(f"axis {axis_name} is not a product of sizes, or is split over ranks")
    rows = build.mul(build.product((factors - own_factors).elements()), count // own_count)
    begin, end, body = build.ZERO, rows, found.body
    if not whole:
        begin, end = build.quotient(axis.begin, found.length), build.pieces(axis.end, found.length)
        number = build.add(build.mul(found.outer, found.length), found.inner)
        body = (ir.If(build.op("and", build.op("ge", number, axis.begin), build.op("lt", number, axis.end)), body),)
    outer = Axis(found.outer, begin, end, (build.ZERO, rows), sources=() if whole else axis.sources)
    inner = Axis(found.inner, build.ZERO, found.length, (build.ZERO, found.length))
    axes = tuple(new for old in stage.axes for new in ((outer, inner) if old is axis else (old,)))
    return nest.replaced(phase, replace(phase, axes=axes, children=(Stage(name, axes, body),)))


def reorder(nest: Nest, name: str, order: Sequence[str]) -> Nest:
    """Permutes the axes of a stage's phase; the last moves fastest."""
    phase = nest.around(name)[0]
    if nest.kernel.group or sorted(order) != sorted(axis.name for axis in phase.axes):
        raise Refused("those are not the phase's axes")

    def position(axis: Axis) -> int:
        return order.index(axis.name) if axis in phase.axes else len(order)

    def sorted_in(node: Node) -> Node:
        if isinstance(node, Stage):
            unannotated(replace(node, bindings=(), transposes=False))  # those name their axes
            return replace(node, axes=tuple(sorted(node.axes, key=position)))
        return replace(node, axes=tuple(sorted(node.axes, key=position)), children=tuple(map(sorted_in, node.children)))

    return nest.replaced(phase, sorted_in(phase))
