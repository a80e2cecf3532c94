"""The blocks that a rank needs of a buffer for one launch: one box around all that it touches, unless that wastes room.

Else each site's elements get a box, and boxes that lie close together join. So `a[i, j] -= a[k, j]` needs a rank's rows
and the pivot's. A site that touches both ends of an axis, as `a[(i + 1) % N]` does, gets a box that wraps around.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

from krn.compiler.boxes import Boxes, disjoint, meet, total_volume, volume
from krn.compiler.signature import AccessorParameter, Box, Footprint
from krn.runtime.planning.moves import Room
from krn.runtime.planning.placement import cover, encloses, pieces
from krn.runtime.planning.splits import Split
from krn.runtime.planning.uses import Footprints, Use, joined

if TYPE_CHECKING:
    from krn.runtime.compiled.launch_shape import LaunchShape

FEW_BYTES = 1 << 15  # are not worth a second block
_TOLERATED_WASTE = 1.1
_MAX_ROOMS = 8


class Member(NamedTuple):
    """Some sites of an accessor, which are addressed alike."""

    accessor: AccessorParameter
    sites: frozenset[int]  # none stands for all
    footprint: Footprint
    circular: frozenset[int] = frozenset()  # the accessor's axes without a border, past whose ends the box runs on


class Lodging(NamedTuple):
    room: Room
    members: tuple[Member, ...]  # at most one for each accessor


def lodgings(launch_shape: LaunchShape, use: Use, split: Split, rank: int, is_full: bool) -> list[Lodging]:
    """The largest comes first. Marks and the history of `is_full` checks follow a single block."""
    if (footprints := split.footprints[rank]) is None:
        return []
    near = {name: Footprint((own.near,)) for name, own in split.reaches.items() if own.near is not None}
    members = [
        Member(own, frozenset(), joined(footprints[own.name], near.get(own.name, Footprint()))) for own in use.accessors
    ]
    if (together := _lodging(use, members)) is None:
        return []
    placement, part = use.placement, split.parts[rank]
    home = placement.home and placement.home[rank]
    if (
        placement.ranks == 1
        or placement.tracked
        or (is_full and use.is_written)
        or (home and placement.settled and encloses(home, together.room.box, placement.shape))
        or _is_compact(use, together.room.box, together.room.touched)
    ):
        return [together]
    apart = []
    for member in members:
        accessor, name = member.accessor, member.accessor.name
        sites = launch_shape.specialization.access_sites.get(name)
        if not sites or accessor.reduce_op or accessor.mode == "atomic" or part is None:
            apart.append(_circular(use, member) if accessor.reduce_op and name not in split.reaches else member)
            continue
        found = split.reaches[name].sites if name in split.reaches else frozenset()
        selection = {site: (name, frozenset({site})) for site in sorted(sites - found)}
        apart += [
            _circular(use, Member(accessor, frozenset({site}), footprint))
            for site, footprint in launch_shape.select(part, selection).items()
        ]
        if found:
            apart.append(Member(accessor, found, joined(split.found[rank][name], near.get(name, Footprint()))))
    return _clustered(use, [own for member in apart if (own := _lodging(use, [member]))])


def private_lodging(use: Use, footprints: Footprints, is_full: bool) -> Lodging | None:
    """The one block of a rank's private copy."""
    members = [Member(own, frozenset(), footprints[own.name]) for own in use.accessors]
    together = _lodging(use, members)
    if together is None or is_full or _is_compact(use, together.room.box, together.room.touched):
        return together
    return _lodging(use, [_circular(use, member) for member in members])


def _is_compact(use: Use, box: Box, touched: Boxes) -> bool:
    slack = volume(box) - FEW_BYTES // use.placement.dtype.itemsize
    if slack <= _TOLERATED_WASTE * max(map(volume, touched)):
        return True
    return slack <= _TOLERATED_WASTE * total_volume(disjoint(touched))


def _circular(use: Use, member: Member) -> Member:
    accessor, (reads, writes) = member.accessor, (member.footprint.reads, member.footprint.writes)
    if accessor.borders or len(reads + writes) < 2:
        return member
    axes = [axis for axis in use.whole_axes(accessor) if axis < len(accessor.dims) - accessor.whole_axes]
    for axis in axes:
        wider = member._replace(circular=member.circular | {axis})
        linear, wrapped = (use.room_of(accessor, member.footprint, own.circular) for own in (member, wider))
        if linear and wrapped and _TOLERATED_WASTE * volume(wrapped) < volume(linear):
            member = wider
    return member


def _lodging(use: Use, members: Sequence[Member]) -> Lodging | None:
    shape, by_name = use.placement.shape, dict[str, Member]()
    for member in members:
        if (other := by_name.get(name := member.accessor.name)) is not None:
            footprint = joined(other.footprint, member.footprint)
            member = Member(member.accessor, other.sites | member.sites, footprint, other.circular | member.circular)
        by_name[name] = member
    touched, writes, boxes, circular = Boxes(), Boxes(), Boxes(), frozenset[int]()
    for accessor, _, footprint, axes in by_name.values():
        if (room := use.room_of(accessor, footprint, axes)) is not None:
            stored = use.in_store(accessor, footprint)
            touched, writes, boxes = (
                touched + stored.reads + stored.writes,
                writes + stored.writes,
                boxes + pieces(room, shape),
            )
            circular |= use.circular_axes(accessor, axes)
    return Lodging(Room(cover(boxes, shape, circular), touched, writes), tuple(by_name.values())) if boxes else None


def _clustered(use: Use, apart: Sequence[Lodging]) -> list[Lodging]:
    """Sites must share a block where one writes what the other touches."""
    shape = use.placement.shape

    def join(one: Lodging, other: Lodging) -> Lodging:
        both = _lodging(use, one.members + other.members)
        assert both is not None
        return both

    def belong_together(one: Lodging, other: Lodging) -> bool:
        if meet(one.room.writes, other.room.touched) or meet(other.room.writes, one.room.touched):
            return True
        return _is_compact(use, join(one, other).room.box, pieces(one.room.box, shape) + pieces(other.room.box, shape))

    clusters: list[Lodging] = []
    pending = sorted(apart, key=lambda own: volume(own.room.box))
    while pending or len(clusters) > _MAX_ROOMS:
        if not pending:
            pair = min(combinations(clusters, 2), key=lambda pair: volume(join(*pair).room.box))
            clusters, pending = [own for own in clusters if all(own is not each for each in pair)], [join(*pair)]
        new = pending.pop()
        if (at := next((at for at, own in enumerate(clusters) if belong_together(own, new)), None)) is None:
            clusters.append(new)
        else:
            pending.append(join(clusters.pop(at), new))
    return sorted(clusters, key=lambda own: -volume(own.room.box))


def held_elements(found: Sequence[Lodging]) -> int:
    return sum(volume(own.room.box) for own in found)
