"""Temporaries hold memory only from their first use to their last, and then pass it on to others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from krn.compiler.formula import names_in
from krn.compiler.program import host
from krn.compiler.program.facts import Facts
from krn.compiler.program.fusion.context import Context
from krn.compiler.program.lifetimes import buffers_of
from krn.dsl.layout import size_of

_MAX_SLACK = 16  # elements along an axis


def with_upkeep(steps: Sequence[host.Statement], plain: host.Block, private: Collection[str]) -> host.Block:
    """Puts a run's allocations and frees around the steps that take its place. Only that run uses the `private`."""
    uses: dict[str, list[int]] = {}
    for at, step in enumerate(steps):
        for name in buffers_of(step):
            uses.setdefault(name, []).append(at)
    allocated = {own.buffer for own in plain if isinstance(own, host.Allocate)}
    gaps: list[list[host.Statement]] = [[] for _ in range(len(steps) + 1)]
    for own in plain:
        if isinstance(own, host.Free) and (own.buffer in uses or own.buffer not in allocated):
            gaps[uses.get(own.buffer, [-1])[-1] + 1].append(own)
    for own in plain:
        if isinstance(own, host.Allocate) and own.buffer in uses:
            gaps[uses[own.buffer][0]].append(own)
        elif isinstance(own, host.Allocate) and own.buffer not in private and host.Free(own.buffer) not in plain:
            gaps[-1].append(own)
    return (*(own for gap, step in zip(gaps, steps, strict=False) for own in (*gap, step)), *gaps[-1])


def needs_more_memory(
    fused: host.Block,
    plain: host.Block,
    allocations: Mapping[str, host.Allocate],
    temporaries: Mapping[str, host.Temporary],
) -> bool:
    """Unless each set of arrays that `fused` holds at once matches, size for size, some that `plain` does."""

    def held(block: host.Block) -> Iterator[Counter[object]]:
        sizes = Counter[object]()  # beyond those at the start
        yield sizes.copy()
        for own in block:
            if isinstance(own, host.Allocate | host.Free) and not temporaries[own.buffer].is_cell:
                size = size_of(temporaries[own.buffer].element), allocations[own.buffer].dims
                sizes[size] += 1 if isinstance(own, host.Allocate) else -1
                yield sizes.copy()

    peaks = list(held(plain))
    return not all(any(own <= peak for peak in peaks) for own in held(fused))


def shorten_lifetimes(body: host.Block, context: Context) -> host.Block:
    """Drops the temporaries that nothing uses. Each other is allocated after the frees that come before its use."""
    uses = (own for own in host.walk(body) if isinstance(own, host.Launch | host.Swap | host.Fetch))
    unused = set(context.temporaries).difference(*map(buffers_of, uses))

    def visit(block: host.Block) -> host.Block:
        kept = (own for own in block if isinstance(own, host.Launch) or unused.isdisjoint(buffers_of(own)))
        result = [host.map_blocks(own, visit) for own in kept]
        for own in [own for own in reversed(result) if isinstance(own, host.Allocate) and own.dims]:
            _sink(result, next(at for at, each in enumerate(result) if each is own))
        return tuple(result)

    return visit(body)


def share_memory(body: host.Block, context: Context) -> host.Block:
    """A temporary that is allocated as soon as one of like size is freed takes that one's name, and so its memory."""
    statements, temporaries = list(host.walk(body)), context.temporaries
    swapped = {name for own in statements if isinstance(own, host.Swap) for name in buffers_of(own)}
    dims = {own.buffer: own.dims for own in statements if isinstance(own, host.Allocate)}

    def are_alike(old: str, new: str) -> bool:
        if temporaries[old].element != temporaries[new].element or len(dims[old]) != len(dims[new]):
            return False
        gaps = (Facts({}).form(("sub", *pair), may_wrap=True) for pair in zip(dims[old], dims[new], strict=True))
        return swapped.isdisjoint((old, new)) and all(not gap.terms and 0 <= gap.constant <= _MAX_SLACK for gap in gaps)

    def visit(block: host.Block, ends_program: bool) -> host.Block:
        result = [
            host.map_blocks(
                own, partial(visit, ends_program=ends_program and own is block[-1] and type(own) is host.If)
            )
            for own in block
        ]
        at, freed = 0, list[host.Free]()
        while at < len(result):
            own, rest = result[at], tuple(result[at:])
            if isinstance(own, host.Allocate) and (ends_program or host.Free(own.buffer) in rest):
                named = {name for each in host.walk(rest) for name in buffers_of(each)}
                old = next((it for it in freed if it.buffer not in named and are_alike(it.buffer, own.buffer)), None)
                if old and own.dims:
                    freed.remove(old)
                    result = [
                        *(each for each in result[:at] if each is not old),
                        *_renamed(rest, own.buffer, old.buffer),
                    ]
                    continue  # the free is gone, so the next statement is now here
            freed = [*freed, own] if isinstance(own, host.Free) else freed * isinstance(own, host.Fill)
            at += 1
        return tuple(result)

    return visit(body, ends_program=True)


def _renamed(block: host.Block, old: str, new: str) -> host.Block:
    def renamed(own: host.Statement) -> host.Statement:
        if isinstance(own, host.Launch):
            operands = (replace(each, buffer=new) if each.buffer == old else each for each in own.operands)
            return replace(own, operands=tuple(operands))
        if isinstance(own, host.Allocate | host.Fill | host.Free) and own.buffer == old:
            return replace(own, buffer=new)
        return host.map_blocks(own, lambda inner: _renamed(inner, old, new))

    return tuple(map(renamed, block))


def _sink(block: list[host.Statement], start: int) -> None:
    """Moves an allocation, with its fills, past the last free that it can pass."""
    allocation = block[start]
    assert isinstance(allocation, host.Allocate)
    names, moved, end = names_in(*allocation.dims), [start], start
    for at in range(start + 1, len(block)):
        inside = list(host.walk((block[at],)))
        if isinstance(fill := block[at], host.Fill) and fill.buffer == allocation.buffer:
            moved.append(at)
        elif any(allocation.buffer in buffers_of(own) or getattr(own, "name", None) in names for own in inside):
            break
        elif isinstance(block[at], host.Free):
            end = at
    moved = [at for at in moved if at < end]
    block[start : end + 1] = [block[at] for at in (*(at for at in range(start, end + 1) if at not in moved), *moved)]
