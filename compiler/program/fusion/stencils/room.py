"""Shadows take memory that the launches as written do not, so a call is fused only if all surely fits."""

from __future__ import annotations

from collections.abc import Iterable

from krn.compiler.formula import Formula
from krn.compiler.nest.model import Refused
from krn.compiler.program import host
from krn.compiler.program.fusion.context import Context
from krn.dsl.layout import size_of

_SMALL_BYTES = 4 << 20  # a compiler's own needs are larger


def bytes_of(context: Context, buffer: str, dims: Iterable[Formula]) -> Formula:
    elements = {own.name: own.element for own in context.program.signature.accessors}
    elements |= {own.name: own.element for own in context.temporaries.values()}
    return ("mul", size_of(elements[buffer]), *(("max", dim, 0) for dim in dims))


def require_known_sizes(context: Context) -> None:
    for statement in host.walk(context.program.body):
        if isinstance(statement, host.Allocate) and not context.is_fixed(*statement.dims):
            raise Refused(f"it needs more memory, and how much {statement.buffer} takes is not known at the call")


def free_bytes_needed(context: Context) -> Formula:
    """See `host.Program.room`."""
    if not context.shadow_bytes:
        return 0
    program, shadows = context.program, ("add", 0, *context.shadow_bytes)
    allocations = dict.fromkeys(own for own in host.walk(program.body) if isinstance(own, host.Allocate))
    own: Formula = ("add", shadows, *(bytes_of(context, own.buffer, own.dims) for own in allocations))
    # A pool rounds sizes up by an eighth.
    return ("select", ("gt", shadows, _SMALL_BYTES), ("add", own, ("div", own, 8)), 0)
