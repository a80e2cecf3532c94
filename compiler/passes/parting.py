"""Lets a rank keep far-apart pieces of a buffer in blocks of their own, and those at both ends of an axis in one.

a[i, j] -= a[k, j];            a[i, j] -= a.1[k, j];         with a pointer and an origin for each
b[i] = a[(i + 1) % N];         b[i] = a[i + 1];              with `border wrap`
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from krn.compiler import ir
from krn.compiler.linear import Definitions, Linear, expression
from krn.compiler.signature import Variant
from krn.compiler.traverse import MemoryAccess, map_bodies, replace_memories, rewrite


def with_parts(kernel: ir.Kernel, variant: Variant) -> ir.Kernel:
    buffers = {memory.name: memory for memory in kernel.buffers}
    parts = {part.name: replace(buffers[part.accessor], name=part.name) for part in variant.parts}
    homes = {(buffers[part.accessor], site): parts[part.name] for part in variant.parts for site in part.sites}

    def parted(access: ir.Statement) -> ir.Block:
        if isinstance(access, MemoryAccess) and (key := (access.place.memory, access.place.site or 0)) in homes:
            return (replace(access, place=replace(access.place, memory=homes[key])),)
        return (access,)

    kernel = map_bodies(kernel, lambda block: rewrite(block, parted))
    kernel = replace(kernel, buffers=(*kernel.buffers, *parts.values()))
    for name, axes in variant.circular:
        kernel = _wrapping(kernel, (buffers | parts)[name], axes)
    return kernel


def _wrapping(kernel: ir.Kernel, memory: ir.Memory, axes: Sequence[int]) -> ir.Kernel:
    def in_body(body: ir.Block) -> ir.Block:
        definitions = Definitions(body, kernel.scalars)

        def unreduced(access: ir.Statement) -> ir.Block:
            if not isinstance(access, MemoryAccess) or access.place.memory is not memory:
                return (access,)
            pairs = enumerate(zip(access.place.indices, memory.extents, strict=True))
            indices = (_dividend(definitions, index, n) if axis in axes else index for axis, (index, n) in pairs)
            return (replace(access, place=replace(access.place, indices=tuple(indices))),)

        return rewrite(body, unreduced)

    borders = tuple("wrap" if axis in axes else None for axis in range(len(memory.extents)))
    return replace_memories(map_bodies(kernel, in_body), {memory: replace(memory, borders=borders)})  # type: ignore[arg-type]


def _dividend(definitions: Definitions, index: ir.Expr, extent: ir.Expr) -> ir.Expr:
    """`i - 1` for `(i + N - 1) % N`, so that peeling finds an interior where the index is plain."""
    form, period = definitions.form(index), definitions.form(extent)
    match list(form.terms):
        case [ir.Op("mod", (dividend, divisor)) as term] if form == Linear({term: 1}):
            if definitions.form(divisor) == period:
                whole = definitions.form(dividend)
                return expression(min(whole, whole - period, key=lambda own: (len(own.terms), abs(own.constant))))
    return index
