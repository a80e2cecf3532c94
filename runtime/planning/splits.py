"""Chooses each rank's part of a domain. The choice depends only on what all ranks know."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from krn.compiler.boxes import Shape, describe, disjoint, extents, find_overlap, total_volume, volume, without
from krn.compiler.signature import Box
from krn.runtime.planning import grids
from krn.runtime.planning.alignment import Alignment, align
from krn.runtime.planning.placement import Layout
from krn.runtime.planning.uses import Footprints, Use

if TYPE_CHECKING:
    from krn.runtime.compiled.launch_shape import LaunchShape

_EXACT_UP_TO = 16  # ranks; with more, one inner part stands for all when candidates are compared
_LOPSIDED = 1.5  # a home whose largest part is this much above the even share is not worth keeping
_UNEVEN_WORK = 1.1  # nor is one that gives a rank this much of its share of a triangular domain


class Reach(NamedTuple):
    """What the inspector has made of some sites of an accessor; see `indirect`. Boxes are in its coordinates."""

    sites: frozenset[int]
    boxes: Layout  # around what each rank touches, or else the ranks' homes
    axes: int = 0  # that number the rows of its lists, if it has any
    near: Box | None = None  # of this rank: its home, and the ghosts that lie in the same block
    table: tuple[int, int] | None = None  # if kernels look others up: for how many there is room, and the buckets

    @property
    def is_listed(self) -> bool:
        return self.axes > 0


@dataclass(frozen=True, eq=False)
class Split:
    parts: Layout
    footprints: tuple[Footprints | None, ...]  # of each part
    homes: tuple[Layout | None, ...]  # for each use: the home that this launch gives it, if any
    unsplit: str | None = None  # why one rank runs it all
    reaches: Mapping[str, Reach] = field(default_factory=dict)  # of the inspected accessors
    found: tuple[Footprints, ...] = ()  # for each rank: what those have added to its footprints

    @property
    def is_repeated(self) -> bool:
        """Whether each of several ranks runs the one work-item that there is."""
        return self.parts[1:2] == self.parts[:1] == ((),)


def grid_of(parts: Layout) -> Shape:
    """How many different ranges the parts have on each axis."""
    return tuple(len(set(axis)) for axis in zip(*(part for part in parts if part is not None), strict=True))


def conflict(uses: Sequence[Use], footprints: Sequence[Footprints | None], find_races: bool) -> str | None:
    """Why parts with these footprints cannot run apart.

    A part may read where another might store: without a race it reads other elements than are stored. But only one
    rank can tell whether that is so.
    """
    for use in uses:
        if not use.is_written or use.is_reduced:
            continue
        stores = [(rank, box) for rank, own in enumerate(footprints) if own for box in use.writes(own)]
        if (common := find_overlap(stores)) is not None:
            return f"different parts may store to {use.name}{describe(common)}"
        if find_races:
            for rank, own in enumerate(footprints):
                loads = [(rank, box) for box in use.reads(own)] if own else []
                if (common := find_overlap(stores + loads)) is not None:
                    return f'check="full" must see all that may read and store {use.name}{describe(common)}'
    return None


def on_one_rank(launch_shape: LaunchShape, uses: Sequence[Use], ranks: int, reason: str | None) -> Split:
    footprints = (launch_shape.whole_footprints, *[None] * (ranks - 1))
    return Split(grids.on_first_rank(launch_shape.domain, ranks), footprints, (None,) * len(uses), reason)


def choose_split(
    launch_shape: LaunchShape, uses: Sequence[Use], ranks: int, axes: tuple[int, ...] | None, find_races: bool
) -> Split:
    """`axes` are those that the user named."""
    if ranks == 1 or axes == ():
        return on_one_rank(launch_shape, uses, ranks, None)
    if _may_repeat(launch_shape, uses) and not find_races:
        return Split(((),) * ranks, (launch_shape.whole_footprints,) * ranks, (None,) * len(uses))
    chooser = _Chooser(launch_shape, tuple(uses), ranks, axes)
    if prod(chooser.units) > 1 and (reason := _whole_for_atomics(uses)) is not None:
        return on_one_rank(launch_shape, uses, ranks, reason)
    if prod(chooser.units) == 1 < volume(launch_shape.domain) and any(
        own == 0 for _, own in launch_shape.signature.quanta
    ):
        return on_one_rank(launch_shape, uses, ranks, "a float `reduce` adds each element's terms in one order")
    scattered = {name for name, own in launch_shape.inspected.items() if own.scatters}
    reason, known = None, [use for use in uses if scattered.isdisjoint(own.name for own in use.accessors)]
    for parts in chooser.candidates():
        footprints = tuple(None if part is None else launch_shape.footprints(part) for part in parts)
        found = conflict(known, footprints, find_races)
        if found is None and (reason is None or prod(grid_of(parts)) > 1):
            return Split(parts, footprints, tuple(chooser.new_home(index, parts) for index in range(len(uses))))
        reason = reason or found
    return on_one_rank(launch_shape, uses, ranks, reason)


def _may_repeat(launch_shape: LaunchShape, uses: Sequence[Use]) -> bool:
    """Arithmetic on single values, as between a solver's sums, takes less time than a message with its results."""
    signature = launch_shape.signature
    return (
        not (launch_shape.domain or launch_shape.may_fault or signature.prints)
        and sum(len(use.accessors) for use in uses) == len(signature.accessors)
        and not any(use.placement.shape or use.placement.tracked or use.is_private for use in uses)
    )


def _whole_for_atomics(uses: Sequence[Use]) -> str | None:
    for use in uses:
        for accessor in (accessor for accessor in use.accessors if accessor.mode == "atomic"):
            if not accessor.reduce_op:
                return f"the atomics on {accessor.name} are no reduction, which has one operator and uses no result"
            if use.placement.tracked:  # a rank's private copy has no marks
                return f"the atomics on {accessor.name} may meet elements that were never written"
    return None


def _largest(layout: Layout) -> int:
    return max((volume(box) for box in layout if box is not None), default=0)


def is_even(home: Layout, shape: Shape) -> bool:
    return _largest(home) <= _LOPSIDED * _largest(grids.default_layout(shape, len(home)))


@dataclass(frozen=True)
class _Chooser:
    launch_shape: LaunchShape
    uses: tuple[Use, ...]
    ranks: int
    axes: tuple[int, ...] | None

    @cached_property
    def units(self) -> Shape:
        return tuple(
            -(-n // size) for n, size in zip(extents(self.launch_shape.domain), self.launch_shape.quanta, strict=True)
        )

    @cached_property
    def alignments(self) -> tuple[Alignment | None, ...]:
        return tuple(map(self._align, self.uses))

    def _align(self, use: Use) -> Alignment | None:
        launch_shape, touched = self.launch_shape, use.writes if use.is_written else use.reads
        found = align(
            launch_shape.domain,
            launch_shape.group,
            use.placement.shape,
            lambda part: touched(launch_shape.footprints(part)),
        )
        return found if found is not None and (found.links or prod(self.units) == 1) else None

    @cached_property
    def touched_volumes(self) -> tuple[int, ...]:
        return tuple(total_volume(disjoint(use.touched(self.launch_shape.whole_footprints))) for use in self.uses)

    def _is_mostly_touched(self, index: int) -> bool:
        return 2 * self.touched_volumes[index] > self.uses[index].elements

    def _following(self, index: int) -> Layout | None:
        alignment, home = self.alignments[index], self.uses[index].placement.home
        if alignment is None or home is None or (parts := alignment.parts_along(home)) is None:
            return None
        rounded = self._rounded(parts)
        return rounded if _largest(rounded) <= _LOPSIDED * _largest(parts) else None

    def _rounded(self, parts: Layout) -> Layout:
        launch_shape = self.launch_shape
        return (
            parts
            if launch_shape.quanta == launch_shape.group
            else grids.rounded(parts, launch_shape.domain, launch_shape.quanta)
        )

    def candidates(self) -> Iterator[Layout]:
        """Best first."""
        by_size = sorted(range(len(self.uses)), key=lambda index: -self.touched_volumes[index])
        followed = [(index, parts) for index in by_size if (parts := self._following(index)) is not None]
        if self.axes is not None:
            followed = []
        followed = [(index, parts) for index, parts in followed if self._shares_work_evenly(parts)]
        settled: list[Layout] = []
        provisional: dict[Shape, Layout] = {}
        for index, parts in followed:
            use, mostly = self.uses[index], self._is_mostly_touched(index)
            if use.is_written and not use.is_reduced and (use.placement.settled or not mostly):
                yield parts
            elif mostly and use.placement.settled:
                settled.append(parts)
            elif mostly:
                provisional.setdefault(grid_of(parts), parts)
        if not self.units:
            yield grids.on_first_rank((), self.ranks)
            return

        every_grid = grids.grids(self.units, self.ranks, self.axes or range(len(self.units)))
        if self.axes is not None:
            most_cut = max(sum(count > 1 for count in grid) for grid in every_grid)
            every_grid = [grid for grid in every_grid if sum(count > 1 for count in grid) == most_cut]
        even = grids.by_preference(extents(self.launch_shape.domain), grids.balanced(self.units, every_grid))
        even.sort(key=lambda grid: grid not in provisional)
        costs = {grid: self._cost_of_grid(grid) for grid in even}
        least = min(costs.values())
        yield from sorted((parts for parts in settled if self._cost_of_parts(parts) <= least), key=self._cost_of_parts)
        uneven = sorted((grid for grid in every_grid if grid not in even), key=prod, reverse=True)
        for grid in sorted(even, key=costs.__getitem__) + uneven:
            yield provisional.get(grid) or self._blocks(grid)

    def _shares_work_evenly(self, parts: Layout) -> bool:
        """Equal parts of the box around a triangular domain do not."""
        if (work := self.launch_shape.work) is None:
            return True
        largest = max((work.items_in(part) for part in parts if part is not None), default=0)
        return largest * self.ranks <= _UNEVEN_WORK * work.items_in(self.launch_shape.domain)

    def _blocks(self, grid: Shape) -> Layout:
        if work := self.launch_shape.work:
            return self._rounded(work.blocks(grid, self.ranks))
        return grids.blocks_of(self.launch_shape.domain, grid, self.launch_shape.quanta, self.ranks)

    def _cost_of_parts(self, parts: Layout) -> Fraction:
        busy = [(rank, part) for rank, part in enumerate(parts) if part is not None]
        return self._cost(busy if len(busy) <= _EXACT_UP_TO else [busy[len(busy) // 2]])

    def _cost_of_grid(self, grid: Shape) -> Fraction:
        if prod(grid) <= _EXACT_UP_TO or self.launch_shape.work:
            return self._cost_of_parts(self._blocks(grid))
        middle = [count // 2 for count in grid]
        rank = sum(index * prod(grid[axis + 1 :]) for axis, index in enumerate(middle))
        return self._cost([(rank, grids.block_at(self.launch_shape.domain, grid, self.launch_shape.quanta, middle))])

    def _cost(self, sample: Sequence[tuple[int, Box]]) -> Fraction:
        """The bytes that each such launch would move, once the buffers without a settled home have followed it."""
        scale = Fraction(volume(self.launch_shape.domain), total_volume(part for _, part in sample))
        footprints = [(rank, self.launch_shape.footprints(part)) for rank, part in sample]
        cost = Fraction(0)
        for use, touched_volume in zip(self.uses, self.touched_volumes, strict=True):
            home = use.placement.home if use.placement.settled else None
            away = 0
            for rank, own in footprints:
                kept = None if home is None else home[rank]
                away += total_volume(without(disjoint(use.touched(own)), [] if kept is None else [kept]))
            size = (
                use.copy_bytes(sample[0][1], self.launch_shape)
                if use.accessors[0].cuts
                else use.placement.dtype.itemsize
            )
            cost += scale * away * size - (touched_volume if home is None else 0) * use.placement.dtype.itemsize
        return cost

    def new_home(self, index: int, parts: Layout) -> Layout | None:
        use, alignment = self.uses[index], self.alignments[index]
        is_free = not use.placement.settled or (self.axes is not None and use.is_written)
        if alignment is None or not is_free or not self._is_mostly_touched(index):
            return None
        current = use.placement.home
        if current is not None and alignment.parts_along(current) == parts:
            return current
        home = alignment.home_under(parts)
        return home if home is not None and is_even(home, use.placement.shape) else None
