"""One rank's plan for a whole launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from krn.compiler.boxes import (
    Boxes,
    Shape,
    coalesce,
    find_overlap,
    meet,
    total_volume,
    volume,
    whole,
    with_axis,
    without,
)
from krn.compiler.signature import Box
from krn.runtime.planning.directory import EVERYONE, Entry
from krn.runtime.planning.moves import (
    Demand,
    Moves,
    Room,
    Transfer,
    plan,
    plan_handover,
    receives_of,
    room_for,
    sends_of,
)
from krn.runtime.planning.placement import Layout, Placement
from krn.runtime.planning.rooms import Lodging, lodgings, private_lodging
from krn.runtime.planning.splits import Split, grid_of
from krn.runtime.planning.uses import Use

if TYPE_CHECKING:
    from krn.runtime.compiled.launch_shape import LaunchShape

_OVERLAP_FROM = 1 << 17  # work-items; a smaller part gains less from overlap than its extra launches cost
_MARGINS = (1, 2, 3, 4, 8, 16)  # in groups


class Pointer(NamedTuple):
    """How some sites of an accessor reach a block."""

    target: int
    origin: Shape  # the index of the block's first element
    circular: frozenset[int]  # see `Variant.circular`
    sites: frozenset[int] = frozenset()


@dataclass(frozen=True, eq=False)
class SharedPlan:
    """The kernel works on the buffer's own memory."""

    before: Placement  # with its new home
    handover: Moves | None  # to the new home, of what the launch leaves alone
    moves: Moves
    pointers: Mapping[str, tuple[Pointer, ...]]  # for each accessor; the first serves all sites that no other has
    writes: Boxes  # this rank's
    is_written: bool
    writes_all: bool  # whether the ranks' writes together span the buffer
    # The sends and the receives that `moves` leaves out, since each step needs only some of them; see `sweeps`.
    stepwise: tuple[tuple[Transfer, ...], tuple[Transfer, ...]] = (), ()
    is_stepwise: bool = False  # for any rank


@dataclass(frozen=True, eq=False)
class PrivatePlan:
    """Each rank reduces into a copy of the box that it touches, and the copies are combined afterwards."""

    boxes: tuple[Box | None, ...]  # as a block's, one may run round the end of an axis
    pointers: Mapping[str, tuple[Pointer, ...]]  # this rank's: one for each accessor that touches anything
    writes: Boxes  # of all ranks
    home: Layout | None = None  # a new one for the buffer, where they are combined


@dataclass(frozen=True, eq=False)
class LaunchPlan:
    split: Split
    uses: tuple[SharedPlan | PrivatePlan, ...]
    early: Boxes  # of this rank's part: what can run while messages travel
    late: Boxes


def plan_launch(
    launch_shape: LaunchShape,
    uses: Sequence[Use],
    split: Split,
    rank: int,
    memory: str,
    stepwise: Sequence[bool] = (),
    is_full: bool = False,
) -> LaunchPlan:
    plans = tuple(
        plan_private(use, split, is_full, home)
        or _plan_shared(launch_shape, use, split, home, memory, is_stepwise, is_full)
        for use, home, is_stepwise in zip(uses, split.homes, stepwise or [False] * len(uses), strict=True)
    )
    part = split.parts[rank]
    if part is None:
        return LaunchPlan(split, plans, (), ())
    arriving = [
        (use, tuple(box for _, box in own.moves.receives))
        for use, own in zip(uses, plans, strict=True)
        if isinstance(own, SharedPlan) and own.moves.receives
    ]
    # A fold needs its runs whole, and a sum that is added to its element after each of several pieces rounds each time.
    is_whole = launch_shape.signature.quanta or any(
        use.accessors[0].binning and isinstance(own, SharedPlan) for use, own in zip(uses, plans, strict=True)
    )
    overlaps = arriving and volume(part) >= _OVERLAP_FROM and not is_whole and not split.reaches
    interior = _interior(launch_shape, part, arriving) if overlaps else None
    early = () if interior is None else (interior,)
    return LaunchPlan(split, plans, early, without([part], early))


def plan_private(use: Use, split: Split, is_full: bool = False, home: Layout | None = None) -> PrivatePlan | None:
    if not use.is_reduced or len(split.parts) == 1 or split.is_repeated:
        return None
    writes = [(rank, box) for rank, own in enumerate(split.footprints) if own for box in use.writes(own)]
    grid = grid_of(split.parts)
    is_cut = any(axis is not None and grid[axis] > 1 for axis in use.accessors[0].cuts)
    if find_overlap(writes) is None and not is_cut and not use.is_private:
        return None
    found = [private_lodging(use, own, is_full) if own else None for own in split.footprints]
    mine = [own] if (own := found[use.placement.rank]) else []
    pointers = _pointers(use, mine, [(0, own.room.box) for own in mine])
    boxes, written = tuple(own.room.box if own else None for own in found), tuple({box for _, box in writes})
    return PrivatePlan(boxes, pointers, written, None if use.is_private else home)


def demand_of(
    launch_shape: LaunchShape, use: Use, split: Split, rank: int, home: Layout | None, is_full: bool
) -> tuple[list[Lodging], tuple[Room, ...]]:
    """A rank's lodgings, and the rooms that it asks for them."""
    found = lodgings(launch_shape, use, split, rank, is_full)
    boxes = [room_for(use.placement, use.lasting(own.room.box, home[rank] if home else None)) or () for own in found]
    return found, tuple(own.room._replace(box=box) for own, box in zip(found, boxes, strict=True))


def _plan_shared(
    launch_shape: LaunchShape,
    use: Use,
    split: Split,
    home: Layout | None,
    memory: str,
    is_stepwise: bool,
    is_full: bool,
) -> SharedPlan:
    before = use.placement if home is None else use.placement.but(home=home, settled=True)
    needs = tuple(use.needs(own, launch_shape.may_fault) if own else () for own in split.footprints)
    writes = tuple(use.writes(own) if own else () for own in split.footprints)
    handover = None
    if home is not None and home != use.placement.home:
        owned = (box for box, holder in before.directory.owners if isinstance(holder, int) and holder != EVERYONE)
        if left := without(coalesce(owned), coalesce(box for own in writes for box in own)):
            handover = plan_handover(before, left, home, memory)
    start = before if handover is None else handover.after
    stepwise = SharedPlan.stepwise
    if is_stepwise:
        reads = [without(own, written) for own, written in zip(needs, writes, strict=True)]
        lacking = [receives_of(start.directory, own, rank) for rank, own in enumerate(reads)]
        needs = tuple(without(own, (box for _, box in later)) for own, later in zip(needs, lacking, strict=True))
        stepwise = sends_of(start.directory, reads, start.rank), lacking[start.rank]
    found, rooms = demand_of(launch_shape, use, split, start.rank, start.home, is_full)
    room, several = (rooms[0].box, ()) if len(rooms) == 1 else (None, rooms)
    entries: list[Entry] | None = [(box, EVERYONE) for box in writes[0]] if split.is_repeated else None
    moves = plan(start, Demand(needs, writes, memory, room, several, may_forget=not is_stepwise), entries)
    writes_all = total_volume(moves.changed) == volume(whole(start.shape))
    pointers = _pointers(use, found, [(target, moves.during.blocks[target].box) for target in moves.targets])
    return SharedPlan(
        before, handover, moves, pointers, writes[start.rank], use.is_written, writes_all, stepwise, is_stepwise
    )


def _pointers(use: Use, found: Sequence[Lodging], blocks: Sequence[tuple[int, Box]]) -> dict[str, tuple[Pointer, ...]]:
    """An accessor that does not wrap sees one end of a circular block. For the far end, the block starts below 0.

    One that wraps reaches both ends, but is fastest in the one that it sees directly, so that is the longer one.
    """
    shape = use.placement.shape
    sites: dict[str, dict[Pointer, frozenset[int]]] = {accessor.name: {} for accessor in use.accessors}
    for lodging, (target, block) in zip(found, blocks, strict=True):
        for member in lodging.members:
            accessor, whole_axes = member.accessor, use.whole_axes(member.accessor)
            room = use.room_of(accessor, member.footprint, member.circular) or block
            wraps = frozenset(axis for axis in member.circular if block[whole_axes[axis]][1] > shape[whole_axes[axis]])
            circular = use.circular_axes(accessor, wraps)
            origin = tuple(
                begin - extent * (begin + end > 2 * extent if axis in circular else room[axis][0] < begin)
                for axis, ((begin, end), extent) in enumerate(zip(block, shape, strict=True))
            )
            own, pointer = sites[accessor.name], Pointer(target, origin, wraps)
            own[pointer] = own.get(pointer, frozenset()) | member.sites
    return {name: tuple(pointer._replace(sites=each) for pointer, each in own.items()) for name, own in sites.items()}


def _interior(launch_shape: LaunchShape, part: Box, arriving: Sequence[tuple[Use, Boxes]]) -> Box | None:
    """Most of a part, such that it touches nothing that is still on its way."""

    def is_clear(box: Box) -> bool:
        footprints = launch_shape.footprints(box)
        return not any(meet(use.touched(footprints), boxes) for use, boxes in arriving)

    def shrunk(margin: int) -> Box:
        return tuple(
            (begin + margin * size, end - margin * size) if end - begin > 4 * margin * size else (begin, end)
            for (begin, end), size in zip(part, launch_shape.group, strict=True)
        )

    interior = next((box for box in map(shrunk, _MARGINS) if is_clear(box)), None)
    if interior is None:
        return None
    for axis, (begin, end) in enumerate(part):
        if is_clear(wider := with_axis(interior, axis, begin, interior[axis][1])):
            interior = wider
        if is_clear(wider := with_axis(interior, axis, interior[axis][0], end)):
            interior = wider
    return interior
