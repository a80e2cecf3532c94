"""Walks a program's host IR for time loops and chains, and notes why any that looks like one stays as it is."""

from __future__ import annotations

from collections.abc import Callable

from krn.compiler.nest.model import Refused
from krn.compiler.program import host
from krn.compiler.program.fusion.context import Context
from krn.compiler.program.fusion.stencils.chains import fuse_chain, launched_on
from krn.compiler.program.fusion.stencils.loops import tile_loop
from krn.compiler.program.fusion.stencils.region import RefusedAt

_MAX_LAUNCHES = 16  # in a chain
_IN_CHAINS = host.Launch | host.Allocate | host.Fill | host.Free | host.Guard


def find_pipelines(body: host.Block, context: Context) -> host.Block:
    return _block(body, {own.name for own in context.program.signature.accessors}, context)


def _used(block: host.Block) -> set[str]:
    """The buffers whose contents may matter to it."""
    found = launched_on(block)
    for own in host.walk(block):
        found |= {own.first, own.second} if isinstance(own, host.Swap) else set()
        found |= {own.cell} if isinstance(own, host.Fetch) else set()
    return found


def _launches(block: host.Block) -> list[host.Launch]:
    return [own for own in host.walk(block) if isinstance(own, host.Launch)]


def _block(block: host.Block, later: set[str], context: Context, repeats: bool = False) -> host.Block:
    """`later` has the buffers that are needed outside the block. One that `repeats` is inside a loop."""

    def live(begin: int, end: int) -> set[str]:
        return later | _used(block[end:]) | _used(block[:begin] if repeats else ())

    out, at = list[host.Statement](), 0
    while at < len(block):
        statement, end = block[at], at + 1
        if isinstance(statement, host.For | host.Loop):
            out += _loop(statement, live(at, end), context)
        elif isinstance(statement, host.If):
            # A loop may come round to the other branch, or to this one again.
            needed = live(at, end) | _used((statement,) if repeats else ())
            out.append(host.map_blocks(statement, lambda inner: _block(inner, needed, context, repeats)))  # noqa: B023
        else:
            fused, end = _longest_chain(block, at, live, context, repeats)
            out += fused
        at = end
    return tuple(out)


def _loop(loop: host.For | host.Loop, live: set[str], context: Context) -> host.Block:
    launches = [own for own in loop.body if isinstance(own, host.Launch) and context.program.kernels[own.kernel].domain]
    try:
        if launches and isinstance(loop, host.For):
            return tile_loop(loop, live, context)
    except Refused as refusal:
        context.note(launches[0].span.line, f"this loop takes one turn at a time: {refusal}")
    return (host.map_blocks(loop, lambda inner: _block(inner, live, context, repeats=True)),)


def _longest_chain(
    block: host.Block, begin: int, live: Callable[[int, int], set[str]], context: Context, repeats: bool
) -> tuple[host.Block, int]:
    """That begins there, and its end. If there is none, the statements up to the next launch's end as they are."""
    end = next((at for at in range(begin, len(block)) if not isinstance(block[at], _IN_CHAINS)), len(block))
    places = [at for at in range(begin, end) if isinstance(block[at], host.Launch)][:_MAX_LAUNCHES]
    after_first, reason = places[0] + 1 if places else max(end, begin + 1), ""
    while len(places) > 1:
        end = places[-1] + 1
        while end < len(block) and isinstance(block[end], host.Free):
            end += 1
        try:
            return fuse_chain(block[begin:end], live(begin, end), context, repeats), end
        except RefusedAt as refusal:
            reason = str(refusal)
            culprit = next((at for at in range(begin, end) if block[at] is refusal.statement), end - 1)
            places = [at for at in places[:-1] if at < culprit]
        except Refused as refusal:
            reason = str(refusal)
            break
    if reason:
        context.note(_launches(block[begin:])[0].span.line, f"no pipeline begins here: {reason}")
    return block[begin:after_first], after_first
