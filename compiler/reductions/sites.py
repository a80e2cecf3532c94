"""The statements that update a `reduce` buffer, and what their indices follow from."""

from __future__ import annotations

from collections.abc import Sequence

from krn.compiler import ir
from krn.compiler.traverse import accesses_in, assigned_in, has_more_nodes, substitute, variables_in, walk

_MAX_NODES = 400


def reductions_in(block: ir.Block) -> dict[ir.Memory, list[ir.Reduce]]:
    found: dict[ir.Memory, list[ir.Reduce]] = {}
    for access in accesses_in(block):
        if isinstance(access, ir.Reduce):
            found.setdefault(access.place.memory, []).append(access)
    return found


def fixed_indices(kernel: ir.Kernel, sites: Sequence[ir.Reduce]) -> list[tuple[ir.Expr, ...] | None]:
    """Each site's indices in terms of the kernel's scalars, where they follow from those alone."""
    scalars, assigned, values = set(kernel.scalars), assigned_in(kernel.body), dict[ir.Var, ir.Expr]()
    for statement in walk(kernel.body):
        if isinstance(statement, ir.Let) and statement.var not in assigned:
            value = substitute(statement.value, values)
            if not has_more_nodes(value, _MAX_NODES) and variables_in(value) <= scalars:
                values[statement.var] = value
    found = (tuple(substitute(index, values) for index in site.place.indices) for site in sites)
    return [indices if variables_in(*indices) <= scalars else None for indices in found]
