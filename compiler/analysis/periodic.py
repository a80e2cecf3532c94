"""Reads `s[(i - 1) % N] += x` as `s[i - 1]` with `border wrap`.

The footprint of a part at the edge is then its own rows and one at the far end, not all that lies between them.
"""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import ir
from krn.compiler.analysis.model import Access, Model
from krn.compiler.analysis.terms import Form
from krn.dsl.types import Border


def with_wrapped_updates(model: Model) -> Model:
    """Only for footprints, which may be too large: the border also applies to the buffer's other updates."""
    wrapped: dict[ir.Memory, ir.Memory] = {}
    for memory, extents in model.extents.items():
        updates = [own for own in model.accesses if own.memory is memory]
        if updates and all(own.kind == "reduce" for own in updates):
            rules: list[Border] = [
                "wrap" if any(_dividend(own.indices[axis], extent) != own.indices[axis] for own in updates) else "zero"
                for axis, extent in enumerate(extents)
            ]
            wrapped |= {memory: replace(memory, borders=tuple(rules))} if "wrap" in rules else {}

    def unwrapped(access: Access) -> Access:
        if access.memory not in wrapped:
            return access
        indices = tuple(map(_dividend, access.indices, model.extents[access.memory]))
        return replace(access, memory=wrapped[access.memory], indices=indices)

    lengths = {wrapped.get(memory, memory): own for memory, own in model.extents.items()}
    return replace(model, extents=lengths, accesses=tuple(map(unwrapped, model.accesses))) if wrapped else model


def _dividend(index: Form, extent: Form) -> Form:
    """Or the index itself, unless it is a remainder by the extent."""
    for variable in index.terms:
        operation = variable.operation
        if index == variable.form and operation and operation.name == "mod" and operation.operands[1] == extent:
            return operation.operands[0]
    return index
