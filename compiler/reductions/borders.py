"""Applies the borders of `reduce` buffers, before their methods are chosen, in the form that suits each index.

| The index | Becomes |
|---|---|
| Stays inside | Itself |
| Has `zero` | Itself, under a test |
| Comes from data | A branch, so that only what is past the edge divides |
| Has `wrap` | `i % N`, which still gives each work-item an element of its own. In a stencil only the rim takes that. |
| Is `i + c`, with `clamp` or `mirror` | An update at `i + d` for each `d` that the rule can lead to, under a test |

So what is a fold without its border is one with it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import prod

from krn.compiler import build, ir
from krn.compiler.borders import bordered_expression, bordered_index
from krn.compiler.linear import linear
from krn.compiler.passes.simplify import simplify
from krn.compiler.reductions.sites import MAX_FOLDS, MAX_UPDATES, Indices, reductions_in
from krn.compiler.traverse import replace_memories, rewrite
from krn.compiler.writer import Writer
from krn.dsl.types import I64, Border

_MAX_OFFSET = 4
_Case = tuple[ir.Expr, ir.Expr]  # an index, and when the update goes there


def apply_reduce_borders(kernel: ir.Kernel) -> ir.Kernel:
    bordered = [memory for memory in kernel.buffers if memory.borders and memory.writable]
    if not bordered:
        return kernel
    indices, body = Indices(kernel), kernel.body
    for memory, updates in reductions_in(body).items():
        if memory.borders:
            body = _Mapping(kernel, indices, memory, updates).applied_in(body)
    plain = {memory: replace(memory, borders=()) for memory in bordered}
    return simplify(replace_memories(replace(kernel, body=body), plain))


class _Mapping:
    def __init__(self, kernel: ir.Kernel, indices: Indices, memory: ir.Memory, updates: Sequence[ir.Reduce]) -> None:
        self.axes, self.indices, self.memory = kernel.axes, indices, memory
        self.follows_data, self.splits = indices.follow_data(updates), True
        cases = sum(prod(map(len, self.axes_of(Writer(), own.place))) for own in updates)
        self.splits = cases <= MAX_UPDATES
        # Updates at constant distances share one pass through the buffer, and those at remainders do not.
        self.parts_rim = not self.follows_data and 2 < len(updates) <= cases <= MAX_FOLDS // 2

    def applied_in(self, block: ir.Block) -> ir.Block:
        def applied(update: ir.Statement) -> ir.Block:
            if not isinstance(update, ir.Reduce) or update.place.memory is not self.memory:
                return (update,)
            out = Writer()
            places = list(self.places(out, update.place))
            value = out.named("term", update.value) if len(places) > 1 else update.value
            return (*out.draft.block, *(ir.Reduce(update.op, place, value) for place in places))

        return rewrite(block, applied)

    def axes_of(self, out: Writer, place: ir.Place) -> list[list[_Case]]:
        axes = zip(self.memory.borders, place.indices, self.memory.extents, strict=True)
        return [self.cases(out, *axis) for axis in axes]

    def places(self, out: Writer, place: ir.Place) -> Iterator[ir.Place]:
        for cases in product(*self.axes_of(out, place)):
            indices, tests = zip(*cases, strict=True)
            when, plain, inside = build.all_of((place.when, *tests)), list(indices), list[ir.Expr]()
            for axis, (index, extent) in enumerate(zip(place.indices, self.memory.extents, strict=True)):
                is_wrapped = indices[axis] == ir.Op("mod", (index, extent), I64)
                if self.parts_rim and is_wrapped and self.offset(index, extent):
                    plain[axis] = index
                    inside.append(build.op("inside", index, extent))
            if inside:
                yield replace(place, indices=tuple(plain), when=build.all_of((when, *inside)))
                when = build.op("and", when, build.negate(build.all_of(inside)))
            yield replace(place, indices=indices, when=when)

    def cases(self, out: Writer, rule: Border, index: ir.Expr, extent: ir.Expr) -> list[_Case]:
        inside, offset = build.op("inside", index, extent), self.offset(index, extent)
        if inside == ir.TRUE or offset == 0:
            return [(index, ir.TRUE)]
        if rule == "zero" or self.follows_data:
            return [bordered_index(out, rule, out.shared(index), extent)]
        if rule == "wrap":
            return [(build.op("mod", index, extent), ir.TRUE)]
        mapped = out.named("mapped", bordered_expression(rule, index, extent))
        if offset is None or not self.splits:
            return [(mapped, ir.TRUE)]
        # Both rules keep the position itself, and bring no two indices further apart.
        cases, step = [(index, inside)], 1 if offset > 0 else -1
        for back in range(step, offset * (2 if rule == "mirror" else 1) + step, step):
            near = build.sub(index, back)
            tests = build.negate(inside), build.op("inside", near, extent), build.op("eq", mapped, near)
            cases.append((near, build.all_of(tests)))
        return cases

    def offset(self, index: ir.Expr, extent: ir.Expr) -> int | None:
        """From a position of the domain that is surely inside the axis, if that is a small constant."""
        form = linear(self.indices.inlined(index))
        for axis in self.axes:
            gaps = linear(axis.begin), linear(extent) - linear(axis.end)
            if form.terms == {axis.var: 1} and all(not gap.terms and gap.constant >= 0 for gap in gaps):
                is_inside = -gaps[0].constant <= form.constant <= gaps[1].constant
                return 0 if is_inside else form.constant if abs(form.constant) <= _MAX_OFFSET else None
        return None
