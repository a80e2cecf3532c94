"""Loop fusion: two launches over one domain become one, in which each work-item runs the first and then the second.

That is right if, in each buffer that one writes and the other touches, every work-item keeps to its own elements.
Domains that differ by a few points at the edges are merged over the box around both.
"""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.instance import Instance
from krn.compiler.linear import linear
from krn.compiler.nest.effects import has_loop
from krn.compiler.nest.model import Refused
from krn.compiler.program.fusion.binding import Bounds, buffers_in, with_memories
from krn.compiler.program.fusion.parts import Part, conflicts, without_borders
from krn.compiler.program.fusion.sharing import shared
from krn.compiler.reductions.accumulators import has_few_elements
from krn.compiler.reductions.sites import reductions_in
from krn.compiler.traverse import accesses_in, clone, size, variables_in

HAS_LOOP = "has a loop, which gets a schedule of its own"
MAX_STATEMENTS = 500
_MAX_ARRAYS = 16  # more streams than this outrun a processor's prefetchers
_MAX_UNRELATED_ARRAYS = 6  # for launches that share none
_MAX_SUMS = 4  # buffers that one launch reduces into
_MAX_MARGIN = 8


def obstacle_in(part: Part, instance: Instance) -> str:
    """Why a launch needs a schedule of its own, if it does."""
    kernel = instance.prepared
    if size(part.body) > MAX_STATEMENTS:
        return "is too long"
    # Only these reductions give the same bits in any company.
    if instance.methods.stages or not all(has_few_elements(kernel, own) for own in reductions_in(kernel.body)):
        return "reduces into an array, or in a fixed order"
    if instance.methods.direct or instance.methods.notes:
        return "reduces in a fixed order"
    if has_loop(part.body):
        return HAS_LOOP
    for access in (own for own in accesses_in(part.body) if own.place.memory.space == ir.Space.BUFFER):
        if isinstance(access, ir.Store) and not part.has_own_elements([access.place]):
            return "does not store point by point"
        order = [at for own in access.place.indices for at, axis in enumerate(part.axes) if axis in variables_in(own)]
        if order != sorted(order):
            return "transposes"
    return ""


def merged(first: Part, second: Part, *, allows_margins: bool) -> Part:
    """Raises `Refused`."""
    domain = _box_around(first, second, _MAX_MARGIN * allows_margins)
    second = replace(second, axes=first.axes, body=clone(second.body, dict(zip(second.axes, first.axes, strict=True))))
    memories: dict[ir.Memory, ir.Memory] = {}
    for buffer in sorted(conflicts(first, second)):
        memories |= _one_view(first, second, buffer)
    arrays, most = first.arrays | second.arrays, max(len(first.arrays), len(second.arrays))
    is_related = bool(first.arrays & second.arrays)
    if not is_related and first.domain != second.domain:
        raise Refused("their domains differ")
    if len(arrays) > max(most, _MAX_ARRAYS if is_related else _MAX_UNRELATED_ARRAYS):
        raise Refused("they would walk through too many arrays at once")
    body = shared(with_memories((*_within(first, domain), *_within(second, domain)), memories), first.names)
    if size(body) > MAX_STATEMENTS or len(buffers_in(body, ir.Reduce)) > _MAX_SUMS:
        raise Refused("the kernel would be too long")
    return replace(first.with_body(body, *second.origins), domain=domain)


def _box_around(first: Part, second: Part, margin: int) -> tuple[Bounds, ...]:
    if len(first.axes) != len(second.axes):
        raise Refused("their domains differ")
    box = []
    for one, other in zip(first.domain, second.domain, strict=True):
        begins, ends = (linear(a) - linear(b) for a, b in zip(one, other, strict=True))
        is_long = all((linear(end) - linear(begin)).terms for begin, end in (one, other))
        if begins.terms or ends.terms or max(abs(begins.constant), abs(ends.constant)) > margin * is_long:
            raise Refused("their domains differ")
        box.append(((one if begins.constant <= 0 else other)[0], (one if ends.constant >= 0 else other)[1]))
    return tuple(box)


def _within(part: Part, box: tuple[Bounds, ...]) -> ir.Block:
    axes = zip(part.axes, part.domain, box, strict=True)
    inside = build.all_of(
        build.op("inside", build.sub(axis, own[0]), build.sub(own[1], own[0]))
        for axis, own, all_ in axes
        if own != all_
    )
    return part.body if inside == ir.TRUE else (ir.If(inside, part.body),)


def _one_view(first: Part, second: Part, buffer: str) -> dict[ir.Memory, ir.Memory]:
    """Of a buffer that fixes their order. No border applies to it."""
    accesses = [(part, own) for part in (first, second) for own in part.accesses(buffer)]
    if any(isinstance(own, ir.Reduce) for _, own in accesses):
        raise Refused(f"the reduction into {buffer} must end first")
    memories = {own.place.memory: without_borders(first.names, own.place.memory) for _, own in accesses}
    if len(set(memories.values())) > 1:
        raise Refused(f"they take different slices of {buffer}")
    stored = {own.place.indices for own in first.body if isinstance(own, ir.Store) and own.place.memory in memories}
    stored = stored if first.domain == second.domain and _stores_surely(first, memories) else set()
    may_leave = (
        own.place.indices not in stored and not part.is_inside(own.place, axis)
        for part, own in accesses
        for axis, rule in enumerate(own.place.memory.borders)
        if rule
    )
    if not first.has_own_elements([own.place for _, own in accesses]) or any(may_leave):
        raise Refused(f"a work-item would need another's elements of {buffer}")
    return memories


def _stores_surely(part: Part, memories: dict[ir.Memory, ir.Memory]) -> bool:
    """Then its proofs show that the places of its outermost stores exist."""
    stores = (own for own in part.body if isinstance(own, ir.Store) and own.place.memory in memories)
    return all(own.place.when == ir.TRUE for own in stores)
