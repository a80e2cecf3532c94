"""What a launch does with one buffer, which it may reach through several accessors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from krn.compiler.boxes import Boxes, Shape, disjoint, extents, whole, without
from krn.compiler.signature import AccessorParameter, Box, Footprint
from krn.runtime.planning.placement import Placement, cover, pieces

if TYPE_CHECKING:
    from krn.runtime.compiled.geometry import Geometry

Footprints: TypeAlias = Mapping[str, Footprint]


def accessor_room(accessor: AccessorParameter, footprint: Footprint, shape: Shape) -> Box | None:
    """The least block through which an accessor can be addressed."""
    touched = footprint.reads + footprint.writes
    if not touched:
        return None
    cut = len(shape) - accessor.whole_axes
    return cover(touched, shape, circular_axes(accessor))[:cut] + whole(shape)[cut:]


def circular_axes(accessor: AccessorParameter) -> frozenset[int]:
    return frozenset(axis for axis, border in enumerate(accessor.borders) if border == "wrap")


@dataclass(frozen=True)
class Use:
    accessors: tuple[AccessorParameter, ...]
    placement: Placement

    @property
    def name(self) -> str:
        return self.accessors[0].name

    @property
    def is_written(self) -> bool:
        return any(accessor.mode != "read" for accessor in self.accessors)

    @property
    def is_reduced(self) -> bool:
        return all(accessor.reduce_op for accessor in self.accessors)

    def copy_bytes(self, part: Box, geometry: Geometry) -> int:
        """For an element of a rank's private copy; see `launching.partials`. A row may have more runs than this."""
        accessor, runs = self.accessors[0], 0
        for axis in accessor.cuts:
            is_cut = axis is not None and part[axis] != geometry.domain[axis]
            runs += -(-extents(part)[axis] // geometry.quanta[axis]) if axis is not None and is_cut else 1
        return (
            8 * accessor.binning.words
            if accessor.binning and not runs
            else max(runs, 1) * self.placement.dtype.itemsize
        )

    @property
    def has_window(self) -> bool:
        """Whether its footprint depends on data, and so is known only after the inspector has run."""
        return any(accessor.window_inputs for accessor in self.accessors)

    def reads(self, footprints: Footprints) -> Boxes:
        return tuple(box for accessor in self.accessors for box in footprints[accessor.name].reads)

    def writes(self, footprints: Footprints) -> Boxes:
        return disjoint(box for accessor in self.accessors for box in footprints[accessor.name].writes)

    def touched(self, footprints: Footprints) -> Boxes:
        return self.reads(footprints) + self.writes(footprints)

    def needs(self, footprints: Footprints, may_fault: bool) -> Boxes:
        """Where the old contents matter. A launch that faults may skip stores that it was certain to make."""
        covered = [box for accessor in self.accessors for box in footprints[accessor.name].covered]
        return self.reads(footprints) + without(self.writes(footprints), () if may_fault else covered)

    def room(self, footprints: Footprints) -> Box | None:
        shape = self.placement.shape
        rooms = (accessor_room(accessor, footprints[accessor.name], shape) for accessor in self.accessors)
        boxes = tuple(piece for room in rooms if room is not None for piece in pieces(room, shape))
        return cover(boxes, shape, frozenset().union(*map(circular_axes, self.accessors))) if boxes else None
