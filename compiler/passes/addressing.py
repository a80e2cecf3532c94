"""Turns the indices that a user wrote into places in the memory that a launch is given: borders, then origins."""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import arguments, build, ir
from krn.compiler.borders import bordered_index
from krn.compiler.reductions.sites import Indices
from krn.compiler.signature import Signature, Variant
from krn.compiler.traverse import MemoryAccess, map_bodies, replace_memories, rewrite
from krn.compiler.writer import Writer
from krn.dsl.types import I64


def address(kernel: ir.Kernel, signature: Signature, variant: Variant) -> ir.Kernel:
    scalars, sizes = list(kernel.scalars), list(kernel.sizes)
    origins: dict[ir.Memory, list[ir.Expr]] = {}
    final = {memory: replace(memory, borders=()) for memory in kernel.buffers if memory.borders}
    by_name = {memory.name: memory for memory in kernel.buffers}
    for accessor in arguments.with_parts(signature, variant):
        name, addressing = accessor.name, dict(variant.addressing).get(accessor.name, "dense")
        if addressing == "dense" and name not in variant.shifted:
            continue
        with_origin, with_stride = arguments.addressing_fields(accessor, addressing)
        own_origins = [ir.Var(arguments.origin(name, axis), I64) for axis in with_origin]
        own_extents = [ir.Var(arguments.extent(name, axis), I64) for axis in with_origin]
        own_strides = {axis: ir.Var(arguments.stride(name, axis), I64) for axis in with_stride}
        scalars += [*own_origins, *own_extents, *own_strides.values()]
        shift: ir.Expr = build.ZERO
        if name in variant.shifted:
            scalars.append(shift := ir.Var(arguments.offset(name), I64))
        sizes += [*own_extents, *(own_strides.values() if addressing == "part" else ())]
        for memory in filter(None, map(by_name.get, (name, arguments.marks(name), arguments.history(name)))):
            origins[memory] = list(own_origins)
            packed = [build.ONE] * len(memory.strides) if addressing == "columns" else memory.strides
            strides = tuple(own_strides.get(axis, stride) for axis, stride in enumerate(packed))
            extents = (*own_extents, *memory.extents[len(own_extents) :])
            final[memory] = replace(memory, extents=extents, strides=strides, shift=shift, borders=())

    known = Indices(kernel) if variant.circular else None

    def addressed(statement: ir.Statement) -> ir.Block:
        if not isinstance(statement, MemoryAccess) or statement.place.memory not in final:
            return (statement,)
        out, place = Writer(), statement.place
        is_update = isinstance(statement, ir.Reduce) and place.memory.borders
        fixed = [index for index in place.indices if known.are_fixed(index)] if known and is_update else []
        out.emit(replace(statement, place=_mapped(out, place, origins.get(place.memory, []), fixed)))
        return out.draft.block

    kernel = replace(kernel, block=arguments.block_of(signature, variant), scalars=tuple(scalars), sizes=tuple(sizes))
    return replace_memories(map_bodies(kernel, lambda block: rewrite(block, addressed)), final)


def _mapped(out: Writer, place: ir.Place, origins: list[ir.Expr], fixed: list[ir.Expr]) -> ir.Place:
    """The `fixed` indices stay formulas of the launch's scalars, as a sum in registers needs."""
    memory, indices, when = place.memory, [], place.when
    for axis, index in enumerate(place.indices):
        origin = origins[axis] if axis < len(origins) else build.ZERO
        rule = memory.borders[axis] if memory.borders else None
        if rule == "wrap":
            # A part may run on past the end, so the origin comes off first.
            index, origin = build.sub(index, origin), build.ZERO
            if place.indices[axis] in fixed:
                index, rule = build.op("mod", index, memory.extents[axis]), None
        if rule:
            index, exists = bordered_index(out, rule, out.shared(index), memory.extents[axis])
            when = build.op("and", when, exists)
        indices.append(build.sub(index, origin))
    return replace(place, indices=tuple(indices), when=when)
