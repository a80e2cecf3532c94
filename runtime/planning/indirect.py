"""Plans for indices from data: which accessors to inspect, and what to make of what their inspector finds.

The split follows only the other accesses. Then each inspected accessor gets one of three reaches:

| The ranks touch | Reach | What moves |
|---|---|---|
| Most of what their footprints allow | Those footprints | Boxes |
| Most of a smaller box each, as CSR rows do | Those boxes | Boxes |
| Anything else | Their homes, and lists of ghosts | The listed rows, from and to their homes |
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from krn.compiler.boxes import (
    Boxes,
    Shape,
    clip,
    disjoint,
    find_overlap,
    hull,
    intersect,
    total_volume,
    volume,
    whole,
    with_axis,
    without,
)
from krn.compiler.ghosts import MAX_ROWS
from krn.compiler.signature import AccessorParameter, Box, Footprint, Indirection
from krn.runtime.planning.directory import EVERYONE
from krn.runtime.planning.grids import default_layout
from krn.runtime.planning.placement import Layout
from krn.runtime.planning.slicing import ends_of
from krn.runtime.planning.splits import Reach, Split, choose_split, conflict, on_one_rank
from krn.runtime.planning.uses import Footprints, Use, joined

if TYPE_CHECKING:
    from krn.runtime.compiled.launch_shape import LaunchShape

FEW_BYTES = 1 << 15  # every rank may as well have a table of this size
_EXCESS = 1.4  # times its share of what the launch may touch: a part that may touch less is not inspected
_MOST = 0.5  # of a footprint
_MOST_OF_A_BOX = 0.66
_MAX_GHOSTS = 1 << 30  # of one rank


def regular_split(
    launch_shape: LaunchShape,
    uses: Sequence[Use],
    ranks: int,
    axes: tuple[int, ...] | None,
    find_races: bool,
    indirections: Mapping[str, Indirection],
) -> tuple[LaunchShape, Split]:
    """The launch without the sites that are worth inspecting, and its split."""
    plain = choose_split(launch_shape, uses, ranks, axes, find_races)
    regular, split = launch_shape, plain
    while more := {
        accessor.name: own
        for use in uses
        for accessor in use.accessors
        if (own := indirections.get(accessor.name)) and accessor.name not in regular.inspected
        if _is_worth_inspecting(launch_shape, use, accessor, own, split)
    }:
        regular = launch_shape.without({**regular.inspected, **more})
        split = choose_split(regular, uses, ranks, axes, find_races)
    return (regular, split) if split.unsplit is None else (launch_shape, plain)


def _irregular(launch_shape: LaunchShape, name: str, sites: frozenset[int], part: Box | None) -> Footprint:
    return Footprint() if part is None else launch_shape.select(part, {name: (name, sites)})[name]


def _is_worth_inspecting(
    launch_shape: LaunchShape, use: Use, accessor: AccessorParameter, indirection: Indirection, split: Split
) -> bool:
    def touched(part: Box | None) -> Boxes:
        footprint = use.in_store(accessor, _irregular(launch_shape, accessor.name, indirection.sites, part))
        return disjoint(footprint.reads + footprint.writes)

    everything, directory = total_volume(touched(launch_shape.domain)), use.placement.directory
    is_store = indirection.scatters and not use.is_reduced
    if accessor.window_inputs or (is_store and split.unsplit is not None):
        return everything > 0
    if everything * use.placement.dtype.itemsize <= FEW_BYTES:
        return False
    for rank, boxes in enumerate(map(touched, split.parts)):
        if total_volume(boxes) * len(split.parts) > _EXCESS * everything:
            held = (*directory.copies[rank], *directory.owned_by(rank), *directory.owned_by(EVERYONE))
            if use.is_written or without(boxes, held):
                return True
    return False


@dataclass(frozen=True)
class Subject:
    """An inspected accessor of a launch. Boxes are in its coordinates, and all but `written` is alike on all ranks."""

    accessor: AccessorParameter
    indirection: Indirection
    shape: Shape
    axes: int  # that number its rows
    homes: Layout
    allowed: Layout  # the box around each rank's footprint
    may_list: bool
    is_reduced: bool
    is_confined: bool  # work-items may touch what is not listed, so it needs the look-up of ghosts or all its footprint
    written: Box | None  # by this rank, at sites that are not listed

    @property
    def row(self) -> int:
        """In elements."""
        return prod(self.shape[self.axes :])


def subjects_of(
    launch_shape: LaunchShape, uses: Sequence[Use], split: Split, is_checked: bool, is_full: bool
) -> dict[str, Subject] | None:
    """None if one stands for views that lie on different ranks."""
    tracked = {accessor.name for use in uses for accessor in use.accessors if use.placement.tracked and is_full}
    subjects = {}
    for use, new_home in zip(uses, split.homes, strict=True):
        placement = use.placement
        home = new_home or placement.home or default_layout(placement.shape, placement.ranks)
        for accessor in (own for own in use.accessors if own.name in launch_shape.inspected):
            name, homes = accessor.name, home
            indirection, shape = launch_shape.inspected[name], launch_shape.shapes[name]
            if (sliced := use.slicing_of(accessor)) is not None:
                homes, last = (tuple(box and own.within(box) for box in home) for own in ends_of(sliced))
                if homes != last:
                    return None
            footprints = [_irregular(launch_shape, name, indirection.listed, part) for part in split.parts]
            allowed = tuple(hull(own.reads + own.writes) if own.reads or own.writes else None for own in footprints)
            axes, mine = _row_axes(accessor, indirection, shape, homes, allowed), split.footprints[placement.rank]
            may_list = (
                not (placement.tracked or use.is_private or (is_full and use.is_written and not use.is_reduced))
                and indirection.updates is not None
                and all(box is None or box[axes:] == whole(shape[axes:]) for box in homes)
                and prod(shape[:axes]) <= MAX_ROWS
            )
            may_stray = indirection.may_stray or (not accessor.window_inputs and bool(tracked & indirection.inputs))
            written = hull(mine[name].writes) if mine and mine[name].writes and not indirection.scatters else None
            subjects[name] = Subject(
                accessor,
                indirection,
                shape,
                axes,
                homes,
                allowed,
                may_list,
                use.is_reduced,
                is_checked and may_stray,
                written,
            )
    return subjects


def _row_axes(
    accessor: AccessorParameter, indirection: Indirection, shape: Shape, homes: Layout, allowed: Layout
) -> int:
    """A row has the last axes on which each rank touches about all, as in `table[token[i], d]`."""
    axes = len(shape) - accessor.whole_axes
    while axes > indirection.axes and all(
        (home is None or home[axes - 1] == (0, shape[axes - 1]))
        and (box is None or box[axes - 1][1] - box[axes - 1][0] > _MOST_OF_A_BOX * shape[axes - 1])
        for home, box in zip(homes, allowed, strict=True)
    ):
        axes -= 1
    return axes


class Survey(NamedTuple):
    """What one rank's part touches of an accessor."""

    box: Box | None
    ghosts: int  # the elements outside its home


def _abroad(box: Box | None, home: Box | None) -> int:
    return 0 if box is None else total_volume(without([box], [] if home is None else [home]))


def all_allowed(subject: Subject) -> Reach:
    return Reach(subject.indirection.sites, subject.allowed)


def listed(subject: Subject, near: Box | None = None, table: tuple[int, int] | None = None) -> Reach:
    return Reach(subject.indirection.listed, subject.homes, subject.axes, near, table)


def boxes_for(subject: Subject, surveys: Sequence[Survey], is_changing: bool) -> Reach | None:
    """None if lists are better. Where indices keep changing, boxes get margins, so that one plan serves for a while."""
    homes, boxes, indirection = subject.homes, tuple(own.box for own in surveys), subject.indirection
    may_list = subject.may_list and max(own.ghosts for own in surveys) <= _MAX_GHOSTS * subject.row
    present = [(rank, box) for rank, box in enumerate(boxes) if box is not None]
    is_tiling = find_overlap(present) is None and 2 * total_volume(box for _, box in present) > prod(subject.shape)
    is_dense = all(
        own.ghosts >= _MOST_OF_A_BOX * _abroad(own.box, home) for own, home in zip(surveys, homes, strict=True)
    )
    is_store = indirection.scatters and not subject.is_reduced
    is_most = sum(own.ghosts for own in surveys) > _MOST * sum(map(_abroad, subject.allowed, homes))
    if (is_most and not is_tiling and not is_store) or (subject.is_confined and not may_list):
        return all_allowed(subject)
    is_exact = is_tiling and not is_changing
    if may_list and (subject.is_confined or not is_dense or (indirection.scatters and not is_exact)):
        return None
    if is_changing and not indirection.scatters:
        boxes = tuple(with_margins(box, home, subject.shape) for box, home in zip(boxes, homes, strict=True))
    return Reach(indirection.sites, boxes)


def with_margins(box: Box | None, home: Box | None, shape: Shape) -> Box | None:
    """A box that meets a home takes in all of that, and how far it reaches past that is rounded up to four bits."""

    def rounded(distance: int) -> int:
        unit = 1 << max(distance.bit_length() - 4, 0)
        return max(-(-distance // unit) * unit, 0)

    if box is None or home is None or intersect(box, home) is None:
        return box
    axes = zip(box, home, shape, strict=True)
    return tuple(
        (max(begin - rounded(begin - low), 0), min(end + rounded(high - end), extent))
        for (low, high), (begin, end), extent in axes
    )


def with_reaches(
    launch_shape: LaunchShape, uses: Sequence[Use], split: Split, reaches: Mapping[str, Reach], find_races: bool
) -> Split:
    """Adds the inspected sites to a split. It may turn out that one rank must run it all."""
    nothing = {accessor.name: Footprint() for use in uses for accessor in use.accessors}
    footprints: list[Footprints | None] = []
    found: list[dict[str, Footprint]] = []
    for rank, (part, regular) in enumerate(zip(split.parts, split.footprints, strict=True)):
        found.append({})
        both = dict(regular or nothing)
        for name, reach in reaches.items():
            scatters, boxes = launch_shape.inspected[name].scatters, (box,) if (box := reach.boxes[rank]) else ()
            if reach.is_listed:
                own = Footprint(boxes, boxes * scatters)
            else:
                own = _irregular(launch_shape, name, reach.sites, part if box else None)
                own = Footprint(clip(own.reads, box or ()), clip(own.writes, box or ()))
            found[rank][name], both[name] = own, own if reach.is_listed and scatters else joined(both[name], own)
        footprints.append(both)
    inspected = [any(accessor.name in reaches for accessor in use.accessors) for use in uses]
    if reason := conflict([use for use, own in zip(uses, inspected, strict=True) if own], footprints, find_races):
        return on_one_rank(launch_shape.without({}), uses, len(split.parts), reason)
    homes = tuple(
        home or (_home_along(use, footprints) if own and _may_follow(use, reaches) else None)
        for use, own, home in zip(uses, inspected, split.homes, strict=True)
    )
    return replace(split, footprints=tuple(footprints), homes=homes, reaches=reaches, found=tuple(found))


def _may_follow(use: Use, reaches: Mapping[str, Reach]) -> bool:
    is_listed = any(own.name in reaches and reaches[own.name].is_listed for own in use.accessors)
    return not use.placement.settled and not is_listed


def _home_along(use: Use, footprints: Sequence[Footprints | None]) -> Layout | None:
    """Rows cut where the ranks' boxes begin, if those lie apart and in order, and have most of the buffer."""
    everything = whole(use.placement.shape)
    rooms = {rank: room for rank, own in enumerate(footprints) if own and (room := use.room(own)) is not None}
    if 2 * total_volume(rooms.values()) <= volume(everything):
        return None
    if any(one[0][1] > other[0][0] for one, other in pairwise(rooms.values())):
        return None
    rows = dict(zip(rooms, pairwise([0, *[room[0][0] for room in rooms.values()][1:], everything[0][1]]), strict=True))
    return tuple(with_axis(everything, 0, *rows[rank]) if rank in rows else None for rank in range(len(footprints)))


def without_ghosts(launch_shape: LaunchShape, uses: Sequence[Use], split: Split) -> Split:
    """For an explanation, which has no data: as if each rank's indices kept to its home."""
    subjects = subjects_of(launch_shape, uses, split, is_checked=False, is_full=False) or {}
    reaches = {name: listed(subject) for name, subject in subjects.items()}
    return with_reaches(launch_shape, uses, split, reaches, find_races=False) if reaches else split
