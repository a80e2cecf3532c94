"""What a launch does with one buffer, which it may reach through several accessors."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, TypeAlias

from krn.compiler.boxes import Boxes, disjoint, extents, with_axis, without
from krn.compiler.signature import AccessorParameter, Box, Footprint
from krn.dsl.layout import scalars_in
from krn.runtime.arrays.halves import computed_in
from krn.runtime.planning.placement import Placement, cover, pieces
from krn.runtime.planning.slicing import Sliced, ends_of, in_store, whole_axes_of

if TYPE_CHECKING:
    from krn.runtime.compiled.launch_shape import LaunchShape

Footprints: TypeAlias = Mapping[str, Footprint]


@dataclass(frozen=True)
class Use:
    """Footprints come in the coordinates of each accessor, and the boxes that result are the store's."""

    accessors: tuple[AccessorParameter, ...]
    placement: Placement
    slicings: tuple[Sliced | None, ...] = ()  # for each accessor, if some are given views
    is_private: bool = False  # it must be reduced in private copies, since another use has the store's memory

    @property
    def name(self) -> str:
        return self.accessors[0].name

    @property
    def is_written(self) -> bool:
        return any(accessor.mode != "read" for accessor in self.accessors)

    @property
    def is_reduced(self) -> bool:
        return all(accessor.reduce_op for accessor in self.accessors) and len(set(self.slicings)) <= 1

    def copy_bytes(self, part: Box, launch_shape: LaunchShape) -> int:
        """For an element of a rank's private copy; see `launching.partials`. A row may have more runs than this."""
        accessor, runs = self.accessors[0], 0
        for axis in accessor.cuts:
            is_cut = axis is not None and part[axis] != launch_shape.domain[axis]
            runs += -(-extents(part)[axis] // launch_shape.quanta[axis]) if axis is not None and is_cut else 1
        if runs:
            return runs * computed_in(self.placement.dtype).itemsize
        return (
            8 * accessor.binning.words * scalars_in(accessor.element)
            if accessor.binning
            else self.placement.dtype.itemsize
        )

    @property
    def elements(self) -> int:
        """Of the store, less the axes that a view drops. The other indices of those are likely to be used alike."""
        return prod(extent for axis, extent in enumerate(self.placement.shape) if axis not in self._dropped_axes)

    @cached_property
    def _dropped_axes(self) -> frozenset[int]:
        steps = (ends_of(own).first.steps for own in self.slicings if own is not None)
        return frozenset(axis for own in steps for axis, step in enumerate(own) if not step)

    def slicing_of(self, accessor: AccessorParameter) -> Sliced | None:
        return next((own for each, own in zip(self.accessors, self.slicings, strict=False) if each is accessor), None)

    def in_store(self, accessor: AccessorParameter, footprint: Footprint) -> Footprint:
        sliced = self.slicing_of(accessor) if self.slicings else None
        return footprint if sliced is None else in_store(footprint, sliced, self.placement.shape)

    def footprint_of(self, accessor: AccessorParameter, footprints: Footprints) -> Footprint:
        return self.in_store(accessor, footprints[accessor.name])

    def reads(self, footprints: Footprints) -> Boxes:
        return tuple(box for accessor in self.accessors for box in self.footprint_of(accessor, footprints).reads)

    def writes(self, footprints: Footprints) -> Boxes:
        return disjoint(box for accessor in self.accessors for box in self.footprint_of(accessor, footprints).writes)

    def touched(self, footprints: Footprints) -> Boxes:
        return self.reads(footprints) + self.writes(footprints)

    def needs(self, footprints: Footprints, may_fault: bool) -> Boxes:
        """Where the old contents matter. A launch that faults may skip stores that it was certain to make."""
        covered = [box for accessor in self.accessors for box in self.footprint_of(accessor, footprints).covered]
        return self.reads(footprints) + without(self.writes(footprints), () if may_fault else covered)

    def whole_axes(self, accessor: AccessorParameter) -> dict[int, int]:
        """The store's axis for each of the accessor's that is all of one."""
        shape, sliced = self.placement.shape, self.slicing_of(accessor)
        return {axis: axis for axis in range(len(shape))} if sliced is None else dict(whole_axes_of(sliced, shape))

    def circular_axes(self, accessor: AccessorParameter, also: Collection[int] = ()) -> frozenset[int]:
        """The store's, for the accessor's that wrap and `also` some others.

        A view that wraps around less than an axis of the store needs one block from its one end to its other.
        """
        wrapping = [*also, *(axis for axis, border in enumerate(accessor.borders) if border == "wrap")]
        return frozenset(axis for own, axis in self.whole_axes(accessor).items() if own in wrapping)

    def room_of(self, accessor: AccessorParameter, footprint: Footprint, circular: Collection[int] = ()) -> Box | None:
        """The least block through which an accessor can be addressed."""
        footprint, shape = self.in_store(accessor, footprint), self.placement.shape
        if not (touched := footprint.reads + footprint.writes):
            return None
        room = cover(touched, shape, self.circular_axes(accessor, circular))
        for own, axis in self.whole_axes(accessor).items() if accessor.whole_axes else ():
            if own >= len(accessor.dims) - accessor.whole_axes:
                room = with_axis(room, axis, 0, shape[axis])
        return room

    def room(self, footprints: Footprints) -> Box | None:
        """Of one block for all."""
        shape = self.placement.shape
        rooms = (self.room_of(accessor, footprints[accessor.name]) for accessor in self.accessors)
        boxes = tuple(piece for room in rooms if room is not None for piece in pieces(room, shape))
        return cover(boxes, shape, frozenset().union(*map(self.circular_axes, self.accessors))) if boxes else None

    def lasting(self, room: Box, home: Box | None) -> Box:
        """With all of the rank's home on the axes that views drop, so that `h[t]` does not get a block for each `t`."""
        for axis in self._dropped_axes:
            if home and home[axis][0] <= room[axis][0] and room[axis][1] <= home[axis][1]:
                room = with_axis(room, axis, *home[axis])
        return room


def joined(first: Footprint, second: Footprint) -> Footprint:
    return Footprint(first.reads + second.reads, first.writes + second.writes, first.covered + second.covered)


def uses_of(
    accessors: Sequence[AccessorParameter], slicings: Sequence[Sliced | None], placement: Placement
) -> list[Use]:
    """What a launch does with one store. All uses but one are private.

    On several ranks, a view that is reduced is parted from the other views, with which it shares no element.
    """
    groups: dict[Sliced | None, list[AccessorParameter]] = {}
    for accessor, slicing in zip(accessors, slicings, strict=True):
        groups.setdefault(slicing, []).append(accessor)
    if set(groups) == {None}:
        return [Use(tuple(accessors), placement)]
    may_part = placement.ranks > 1 and len(groups) > 1
    private = {key: own for key, own in groups.items() if may_part and all(each.mode == "reduce" for each in own)}
    rest = [(accessor, own) for accessor, own in zip(accessors, slicings, strict=True) if own not in private]
    shared = [Use(tuple(own for own, _ in rest), placement, tuple(own for _, own in rest))] if rest else []
    return shared + [Use(tuple(own), placement, (key,) * len(own), is_private=True) for key, own in private.items()]
