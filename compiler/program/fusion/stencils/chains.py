"""Chains: launches in a row, of which later ones load earlier ones' results around their own position."""

from __future__ import annotations

from collections.abc import Collection

from krn.compiler.nest.model import Refused
from krn.compiler.program import host
from krn.compiler.program.facts import joined
from krn.compiler.program.fusion.context import Context
from krn.compiler.program.fusion.stencils.assembly import Plan
from krn.compiler.program.fusion.stencils.region import Region

_MAX_TRAFFIC = 0.8  # of what the launches move one at a time


def launched_on(block: host.Block) -> set[str]:
    return {own.buffer for launch in host.walk(block) if isinstance(launch, host.Launch) for own in launch.operands}


def fuse_chain(block: host.Block, live: Collection[str], context: Context, repeats: bool) -> host.Block:
    """The block has launches, guards and the upkeep of temporaries. It `repeats` inside a loop.

    Raises `Refused`, which has no text where the launches are no chain at all.
    """
    passed_on, early, inner = _passed_on(block, context), list[host.Statement](), list[host.Statement]()
    for at, statement in enumerate(block):
        is_upkeep = isinstance(statement, host.Allocate | host.Fill)
        is_early = is_upkeep and statement.buffer not in passed_on | launched_on(block[:at])  # type: ignore[union-attr]
        (early if is_early else inner).append(statement)
    if not passed_on:
        raise Refused("")
    region = Region(context, tuple(inner))
    plan = Plan(region, live, is_loop=False, repeats=repeats)
    outline = plan.outline
    if not any(low or high for low, high in outline.reach):
        raise Refused("")  # merging serves these
    copies = sum(region.layouts[buffer].bytes for buffer in plan.shadows) * 2
    if outline.streamed_bytes + copies > _MAX_TRAFFIC * outline.unfused_bytes and not context.target.forced_tile:
        raise Refused("most of their results are needed later, so a pass would save little")
    is_large = plan.is_large
    allocations, (launch,) = plan.launches(1, is_large)
    # A temporary that only the chain uses gets no memory.
    gone = region.allocated - launched_on(launch) - set(live)
    kept = [own for own in inner if isinstance(own, host.Allocate) and own.buffer not in gone]
    frees = [own for own in inner if isinstance(own, host.Free) and own.buffer not in gone | set(plan.shadows)]
    lines = ", ".join(dict.fromkeys(str(sweep.launch.span.line) for sweep in region.sweeps))
    plan.note(f"the {len(region.sweeps)} launches at line{'s' * (',' in lines)} {lines} run as one pipeline")
    holds = joined("and", [is_large, *region.holds])
    return (host.If(holds, (*early, *kept, *allocations, *launch, *frees), block),)


def _passed_on(block: host.Block, context: Context) -> set[str]:
    modes: dict[str, set[str]] = {}
    for launch in (own for own in block if isinstance(own, host.Launch)):
        for operand, accessor in zip(launch.operands, context.kernels[launch.kernel].signature.accessors, strict=True):
            modes.setdefault(operand.buffer, set()).add(accessor.mode)
    return {buffer for buffer, own in modes.items() if own not in ({"read"}, {"write"})}
