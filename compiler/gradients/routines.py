"""Writes a small program, such as the adjoint of one launch, into the draft."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from krn.compiler.formula import Formula, substituted
from krn.compiler.gradients.draft import Draft
from krn.compiler.gradients.jumps import normalised
from krn.compiler.gradients.moves import moved, whole
from krn.compiler.program import host
from krn.compiler.program.instance import ProgramInstance


def inlined(
    draft: Draft,
    routine: ProgramInstance,
    scalars: Mapping[str, Formula],
    operands: Mapping[str, host.Operand],
    loops: host.Loops = (),
) -> host.Block:
    """`operands` has at least the accessors that it uses. Its checks do not run."""
    names = {own.name: f"{own.name}.given" for own in routine.signature.accessors}  # unlike this program's
    body = normalised(draft, draft.adopted(routine, scalars, names, routine.program.body))
    given = {names[name]: own for name, own in operands.items() if name in names}
    before, after = list[host.Statement](), list[host.Statement]()
    for accessor in routine.signature.accessors:
        if (name := names[accessor.name]) in given and not _can_take(body, name, given[name]):
            dims = tuple(substituted(dim, scalars) for dim in accessor.dims)
            outer, given[name] = given[name], whole(copy := draft.buffer(accessor.name, accessor.element, dims))
            before += *draft.allocation(copy), moved(draft, "copy", outer, given[name], dims)
            after += [moved(draft, "copy", given[name], outer, dims)] * (name in draft.writes(body))

    def operand(inner: host.Operand) -> host.Operand:
        if (outer := given.get(inner.buffer)) is None:
            return inner
        subscripts = draft.region(outer).sliced(inner.subscripts).subscripts if inner.subscripts else outer.subscripts
        return host.Operand(inner.accessor, outer.buffer, subscripts, inner.is_reshaped or outer.is_reshaped)

    def statement(node: host.Statement) -> host.Statement:
        match node:
            case host.Launch():
                return replace(node, operands=tuple(map(operand, node.operands)), loops=loops + node.loops)
            case host.Guard():
                return replace(node, loops=loops + node.loops)
            case host.Swap():
                first, second = (operand(whole(own)) for own in (node.first, node.second))
                return host.Swap(
                    first.buffer, second.buffer, node.is_reshaped or first.is_reshaped or second.is_reshaped
                )
            case host.Fill():
                return replace(node, buffer=operand(whole(node.buffer)).buffer)
        return host.map_blocks(node, lambda inner: tuple(map(statement, inner)))

    return *before, *map(statement, body), *after


def without_stand_ins(draft: Draft, block: host.Block) -> host.Block:
    out: list[host.Statement] = []
    for node in block:
        if isinstance(node, host.Launch) and (stage := draft.stages[node.kernel]).ruled:
            scalars, operands = dict(node.scalars), {own.accessor: own for own in node.operands}
            out += normalised(draft, draft.adopted(stage.original, scalars, {}, stage.original.program.checks))
            out += inlined(draft, stage.original, scalars, operands, node.loops)
        else:
            out.append(host.map_blocks(node, lambda inner: without_stand_ins(draft, inner)))
    return tuple(out)


def _can_take(body: host.Block, name: str, given: host.Operand) -> bool:
    """A slice has no memory of its own, and a reshaped buffer cannot be sliced."""
    for node in host.walk(body):
        if isinstance(node, host.Launch):
            uses = [own for own in node.operands if own.buffer == name]
            if any((own.is_reshaped and given.subscripts) or (own.subscripts and given.is_reshaped) for own in uses):
                return False
        elif given.subscripts and isinstance(node, host.Swap | host.Fill) and name in vars(node).values():
            return False
    return True
