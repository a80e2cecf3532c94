"""The planner: from a placement and what each rank will touch, to this rank's transfers and the next placement."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from typing import NamedTuple

from krn.compiler.boxes import (
    Boxes,
    Shape,
    clip,
    coalesce,
    disjoint,
    hull,
    intersect,
    total_volume,
    volume,
    whole,
    without,
)
from krn.compiler.signature import Box
from krn.runtime.planning.directory import EVERYONE, Directory, Entry
from krn.runtime.planning.placement import Block, Layout, Placement, cover, encloses, pieces

_TOLERATED_GROWTH = 1.4  # two blocks become one if that is at most this much larger than the larger of them
_SIDE_FRACTION = 2
_SPARE_FRACTION, _SPARE_BLOCKS = 32, 4  # so many empty blocks stay, if each is at most this fraction of one that does
_COPIES_FRACTION, FEW_BYTES = 8, 1 << 18  # a rank may keep old copies up to this fraction of its share, or these bytes
_LITTLE = 8  # and up to so many times what it fetches
_MAX_COPIES = 128  # boxes


class Room(NamedTuple):
    """What one block of this rank must enclose, and what is done there."""

    box: Box
    touched: Boxes
    writes: Boxes


@dataclass(frozen=True)
class Demand:
    """What all ranks are about to do with one buffer."""

    needs: tuple[Boxes, ...]  # for each rank: where it must see the present contents
    writes: tuple[Boxes, ...]  # for each rank: what it owns afterwards; all disjoint
    memory: str
    room: Box | None  # what one block of this rank must enclose; None if it touches nothing
    rooms: tuple[Room, ...] = ()  # in the place of `room`, if it needs several blocks
    may_forget: bool = False  # ranks need none of their other copies to stay


class Transfer(NamedTuple):
    peer: int
    box: Box


@dataclass(frozen=True, eq=False)
class Moves:
    """One rank's work. Blocks are numbered as in `during`."""

    during: Placement  # with the blocks that the demand asked for, and without those that they absorbed
    after: Placement
    targets: tuple[int, ...]  # the block that encloses each room
    # The last blocks must be allocated. For each: the blocks of the old placement whose contents go to it.
    new: tuple[tuple[int, ...], ...]
    copies: tuple[tuple[int, int, Box], ...]  # from another block into a target
    fills: tuple[tuple[bytes, int, Box], ...]
    sends: tuple[Transfer, ...]
    receives: tuple[Transfer, ...]
    kept: tuple[int, ...]  # the blocks that are in `after`
    changed: Boxes  # what all ranks write
    forgotten: tuple[Boxes, ...]  # the copies that each rank gives up
    demand: Demand

    @property
    def target(self) -> int | None:
        """Of a demand with one room."""
        return self.targets[0] if self.targets else None

    @cached_property
    def only_messages(self) -> bool:
        """Whether it allocates, copies, fills and frees nothing, as in the steps of a time loop."""
        return not (self.new or self.copies or self.fills) and len(self.kept) == len(self.during.blocks)

    def destinations(self, box: Box) -> list[tuple[int, Box]]:
        """The blocks that take a box that is received, each with its piece."""
        if not self.demand.rooms:
            return [(self.targets[0], box)]
        pairs = zip(self.targets, self.demand.rooms, strict=True)
        return [(target, piece) for target, room in pairs for piece in disjoint(clip(room.touched, box))]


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


def make_rooms(
    shape: Shape, old: Sequence[Block], memory: str, rooms: Sequence[Box]
) -> tuple[list[Block], tuple[int, ...], tuple[tuple[int, ...], ...]]:
    """The blocks, and `Moves.targets` and `Moves.new`."""
    blocks: list[tuple[Block, tuple[int, ...], bool]] = [(block, (at,), False) for at, block in enumerate(old)]

    def enclosing(room: Box) -> list[int]:
        return [at for at, (own, _, _) in enumerate(blocks) if own.memory == memory and encloses(own.box, room, shape)]

    for room in rooms:
        if enclosing(room):
            continue
        rest, absorbed, valid = [], tuple[int, ...](), Boxes()
        for block, numbers, is_new in blocks:
            circular = frozenset(
                axis for axis, extent in enumerate(shape) if max(room[axis][1], block.box[axis][1]) > extent
            )
            merged = cover((*pieces(room, shape), *pieces(block.box, shape)), shape, circular)
            is_aside = len(rooms) > 1 and _SIDE_FRACTION * volume(room) < volume(block.box)  # else a block would creep
            if (
                block.memory == memory
                and not is_aside
                and volume(merged) <= _TOLERATED_GROWTH * max(volume(room), volume(block.box))
            ):
                room, absorbed, valid = merged, absorbed + numbers, disjoint([*valid, *block.valid])
            else:
                rest.append((block, numbers, is_new))
        blocks = [*rest, (Block(memory, room, valid), absorbed, True)]
    # Several rooms take the largest blocks, so that a small one copies nothing that the rank has anyway.
    targets = (max(enclosing(room), key=lambda at: volume(blocks[at][0].box) * (len(rooms) > 1)) for room in rooms)
    return [block for block, _, _ in blocks], tuple(targets), tuple(own for _, own, is_new in blocks if is_new)


def kept_blocks(
    blocks: Sequence[Block], targets: Sequence[int], has_lost: bool, exported: str | None
) -> tuple[int, ...]:
    """A block goes once it has lost all its contents, but for a few small ones that a loop is likely to need again."""
    kept = [at for at, own in enumerate(blocks) if own.valid or at in targets or not has_lost or own.memory == exported]
    if len(kept) == len(blocks):
        return tuple(kept)
    limits = {(blocks[at].memory, volume(blocks[at].box) // _SPARE_FRACTION) for at in kept}
    spare = [
        at
        for at, own in enumerate(blocks)
        if at not in kept and any(own.memory == memory and volume(own.box) <= limit for memory, limit in limits)
    ]
    return tuple(sorted(kept + spare[-_SPARE_BLOCKS:]))


def _forgotten(placement: Placement, needs: Boxes, rank: int) -> Boxes:
    """A rank that fetches a little in each step, as a pivot's row, gives up its older copies once they add up."""
    directory, copies = placement.directory, placement.directory.copies[rank]
    limit = max(prod(placement.shape) // placement.ranks // _COPIES_FRACTION, FEW_BYTES // placement.dtype.itemsize)
    if not needs or (total_volume(copies) <= limit and len(copies) <= _MAX_COPIES):
        return ()
    if not (fetched := total_volume(box for _, box in receives_of(directory, needs, rank))):
        return ()
    kept = (*needs, *directory.owned_by(rank), *directory.owned_by(EVERYONE))
    stale = disjoint(without(copies, kept))
    return stale if total_volume(stale) > max(limit, _LITTLE * fetched) or len(copies) > _MAX_COPIES else ()


def plan(placement: Placement, demand: Demand, entries: Sequence[Entry] | None = None) -> Moves:
    """`entries` say who holds the written boxes afterwards, where that is not just the rank that writes them."""
    rank, directory, needs = placement.rank, placement.directory, demand.needs[placement.rank]
    rooms = demand.rooms or (() if demand.room is None else (Room(demand.room, needs, demand.writes[rank]),))
    blocks, targets, new = make_rooms(placement.shape, placement.blocks, demand.memory, [own.box for own in rooms])
    during = placement.but(blocks=tuple(blocks))
    receives = receives_of(directory, needs, rank)
    copies: list[tuple[int, int, Box]] = []
    fills: list[tuple[bytes, int, Box]] = []
    for target, room in zip(targets, rooms, strict=True):
        wanted, gained = needs, [box for _, box in receives]
        if demand.rooms:
            wanted, gained = (
                _common(wanted, room.touched),
                list(without(_common(gained, room.touched), blocks[target].valid)),
            )
        for stale in without(disjoint(wanted), [*blocks[target].valid, *gained]):
            for box, holder in directory.entries_in(stale):
                if isinstance(holder, bytes):
                    fills.append((holder, target, box))
                    gained.append(box)
                else:
                    found = sources(during.blocks, box, demand.memory)
                    copies += [(source, target, piece) for source, piece in found]
                    gained += [piece for _, piece in found]
        blocks[target] = blocks[target]._replace(valid=coalesce([*blocks[target].valid, *gained]))

    if entries is None:
        entries = [(box, writer) for writer, boxes in enumerate(demand.writes) for box in boxes]
    changed, forgotten = coalesce(box for box, _ in entries), (Boxes(),) * placement.ranks
    if demand.may_forget and placement.ranks > 1:
        forgotten = tuple(_forgotten(placement, own, peer) for peer, own in enumerate(demand.needs))
    lost = changed + forgotten[rank]
    for index, block in enumerate(blocks):
        own = [box for target, room in zip(targets, rooms, strict=True) if target == index for box in room.writes]
        blocks[index] = block._replace(
            valid=coalesce([*without(block.valid, lost), *(disjoint(own) if demand.rooms else own)])
        )
    kept = kept_blocks(blocks, targets, bool(lost), placement.exported)
    after = placement.but(
        directory=directory.forgetting(forgotten).after_reads(demand.needs).after_writes(entries),
        blocks=tuple(blocks[index] for index in kept),
    )
    sends = sends_of(directory, demand.needs, rank)
    return Moves(
        during, after, targets, new, tuple(copies), tuple(fills), sends, receives, kept, changed, forgotten, demand
    )


def _common(boxes: Sequence[Box], others: Boxes) -> Boxes:
    return disjoint(piece for other in others for piece in clip(boxes, other))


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
def plan_replicas(placement: Placement, box: Box, memory: str) -> Moves:
    """Every rank writes all of a box."""
    demand = Demand(((),) * placement.ranks, ((box,),) * placement.ranks, memory, room_for(placement, box))
    return plan(placement, demand, [(box, EVERYONE if placement.ranks > 1 else 0)])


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
