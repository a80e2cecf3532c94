"""The planner: from a placement and what each rank will touch, to this rank's transfers and the next placement."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from krn.compiler.boxes import (
    Boxes,
    Shape,
    clip,
    coalesce,
    disjoint,
    hull,
    intersect,
    volume,
    whole,
    without,
)
from krn.compiler.signature import Box
from krn.runtime.planning.directory import EVERYONE, Directory, Entry
from krn.runtime.planning.placement import Block, Layout, Placement, cover, encloses, pieces

_TOLERATED_GROWTH = 1.4  # two blocks become one if that is at most this much larger than the larger of them


@dataclass(frozen=True)
class Demand:
    """What all ranks are about to do with one buffer."""

    needs: tuple[Boxes, ...]  # for each rank: where it must see the present contents
    writes: tuple[Boxes, ...]  # for each rank: what it owns afterwards; all disjoint
    memory: str
    room: Box | None  # what one block of this rank must enclose; None if it touches nothing


class Transfer(NamedTuple):
    peer: int
    box: Box


@dataclass(frozen=True, eq=False)
class Moves:
    """One rank's work. Blocks are numbered as in `during`."""

    during: Placement  # with the block that the demand asked for, and without those that it absorbed
    after: Placement
    target: int | None  # the block that encloses the room
    is_new: bool  # the target must be allocated; it is then the last block
    absorbed: tuple[int, ...]  # blocks of the old placement whose contents go to the new target, and which are freed
    copies: tuple[tuple[int, Box], ...]  # from other blocks into the target
    fills: tuple[tuple[bytes, Box], ...]
    sends: tuple[Transfer, ...]
    receives: tuple[Transfer, ...]
    kept: tuple[int, ...]  # the blocks that are in `after`
    changed: Boxes  # what all ranks write
    demand: Demand

    @cached_property
    def only_messages(self) -> bool:
        """Whether it allocates, copies, fills and frees nothing, as in the steps of a time loop."""
        return not (self.is_new or self.copies or self.fills) and len(self.kept) == len(self.during.blocks)


def sources(blocks: Sequence[Block], box: Box, memory: str) -> list[tuple[int, Box]]:
    """The blocks to take a box from, with those in `memory` first. What none of them has is left out."""
    found: list[tuple[int, Box]] = []
    rest: Boxes = (box,)
    for index in sorted(range(len(blocks)), key=lambda index: blocks[index].memory != memory):
        found += [(index, piece) for wanted in rest for piece in clip(blocks[index].valid, wanted)]
        rest = without(rest, blocks[index].valid)
    return found


def receives_of(directory: Directory, needs: Boxes, rank: int) -> tuple[Transfer, ...]:
    if not needs:
        return ()
    around = hull(needs)
    return tuple(
        Transfer(holder, box)
        for owned, holder in directory.owners
        if isinstance(holder, int) and holder not in (rank, EVERYONE) and intersect(owned, around) is not None
        for box in directory.missing(rank, needs, owned)
    )


def sends_of(directory: Directory, needs: Sequence[Boxes], rank: int) -> tuple[Transfer, ...]:
    mine = directory.owned_by(rank)
    return tuple(
        Transfer(peer, box)
        for peer, needed in enumerate(needs)
        if peer != rank and needed
        for owned in mine
        for box in directory.missing(peer, needed, owned)
    )


def make_room(
    shape: Shape, blocks: list[Block], memory: str, room: Box
) -> tuple[list[Block], int, bool, tuple[int, ...]]:
    """The blocks, the one of them that encloses the room, whether it is new, and the old ones that it replaces."""
    nearby = [index for index, block in enumerate(blocks) if block.memory == memory]
    for index in nearby:
        if encloses(blocks[index].box, room, shape):
            return blocks, index, False, ()
    absorbed: list[int] = []
    valid: Boxes = ()
    for index in nearby:
        both = (*pieces(room, shape), *pieces(blocks[index].box, shape))
        circular = frozenset(
            axis for axis, extent in enumerate(shape) if max(room[axis][1], blocks[index].box[axis][1]) > extent
        )
        merged = cover(both, shape, circular)
        if volume(merged) <= _TOLERATED_GROWTH * max(volume(room), volume(blocks[index].box)):
            room, valid = merged, disjoint([*valid, *blocks[index].valid])
            absorbed.append(index)
    rest = [block for index, block in enumerate(blocks) if index not in absorbed]
    return [*rest, Block(memory, room, valid)], len(rest), True, tuple(absorbed)


def plan(placement: Placement, demand: Demand, entries: Sequence[Entry] | None = None) -> Moves:
    """`entries` say who holds the written boxes afterwards, where that is not just the rank that writes them."""
    rank, directory = placement.rank, placement.directory
    blocks, target, is_new, absorbed = list(placement.blocks), None, False, tuple[int, ...]()
    copies: list[tuple[int, Box]] = []
    fills: list[tuple[bytes, Box]] = []
    if demand.room is not None:
        blocks, target, is_new, absorbed = make_room(placement.shape, blocks, demand.memory, demand.room)
    during = placement.but(blocks=tuple(blocks))
    receives = receives_of(directory, demand.needs[rank], rank)
    gained = [box for _, box in receives]
    if target is not None:
        for stale in without(disjoint(demand.needs[rank]), [*blocks[target].valid, *gained]):
            for box, holder in directory.entries_in(stale):
                if isinstance(holder, bytes):
                    fills.append((holder, box))
                else:
                    copies += sources(blocks, box, demand.memory)
        gained += [box for _, box in [*copies, *fills]]
        blocks[target] = blocks[target]._replace(valid=coalesce([*blocks[target].valid, *gained]))

    if entries is None:
        entries = [(box, writer) for writer, boxes in enumerate(demand.writes) for box in boxes]
    changed = coalesce(box for box, _ in entries)
    for index, block in enumerate(blocks):
        own = demand.writes[rank] if index == target else ()
        blocks[index] = block._replace(valid=coalesce([*without(block.valid, changed), *own]))
    kept = tuple(
        index
        for index, block in enumerate(blocks)
        if block.valid or index == target or not changed or block.memory == placement.exported
    )
    after = placement.but(
        directory=directory.after_reads(demand.needs).after_writes(entries),
        blocks=tuple(blocks[index] for index in kept),
    )
    sends = sends_of(directory, demand.needs, rank)
    return Moves(
        during, after, target, is_new, absorbed, tuple(copies), tuple(fills), sends, receives, kept, changed, demand
    )


def room_for(placement: Placement, box: Box | None) -> Box | None:
    """A rank that is alone holds all of a buffer, so that kernels see it dense and other libraries can share it."""
    return whole(placement.shape) if box is not None and placement.ranks == 1 else box


def plan_handover(placement: Placement, boxes: Boxes, home: Layout, memory: str) -> Moves:
    """Make each rank the owner of what its home has of some written boxes."""
    parts = tuple(() if part is None else clip(boxes, part) for part in home)
    room = home[placement.rank] if parts[placement.rank] else None
    return plan(placement, Demand(parts, parts, memory, room))


@lru_cache(maxsize=256)
def plan_residence(placement: Placement, memory: str, written: bool) -> Moves:
    """Bring all of a one-rank buffer to one memory."""
    box = whole(placement.shape)
    return plan(placement, Demand(((box,),), ((box,) if written else (),), memory, box))


@lru_cache(maxsize=256)
def claimed(placement: Placement, memory: str) -> Placement:
    """After all of a one-rank buffer has been written in one memory."""
    box = whole(placement.shape)
    return placement.but(directory=Directory(((box, 0),), ((),)), blocks=(Block(memory, box, (box,)),))


@lru_cache(maxsize=256)
def filled(placement: Placement, box: Box, pattern: bytes) -> Placement:
    """After one value is written all over a box. No memory is touched, and blocks stay for the next launch."""
    if placement.ranks == 1 and not placement.blocks and box == whole(placement.shape):  # as most new buffers are
        return placement.but(directory=Directory(((box, pattern),), ((),)))
    blocks = tuple(block._replace(valid=without(block.valid, [box])) for block in placement.blocks)
    return placement.but(directory=placement.directory.after_writes([(box, pattern)]), blocks=blocks)
