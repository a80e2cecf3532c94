"""Which elements of a store a view has."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from math import gcd
from typing import NamedTuple, TypeAlias

from krn.compiler.boxes import Boxes, Shape, extents, intersect, whole
from krn.compiler.signature import AccessorParameter, Box, Footprint
from krn.compiler.slices import Pattern, SliceAddress, slice_address


class Slicing(NamedTuple):
    """On each axis of the store, index `i` of the view is at `begin + i * step`. A step of 0 drops the axis."""

    begins: tuple[int, ...]
    steps: tuple[int, ...]
    shape: Shape  # the view's

    @staticmethod
    def of(axes: Iterable[int | range]) -> Slicing:
        """Views with the same elements in the same order get equal slicings."""
        begins, steps, shape = [], [], []
        for axis in axes:
            if isinstance(axis, range):
                shape.append(len(axis))
            begins.append(axis if isinstance(axis, int) else axis.start if axis else 0)
            steps.append(0 if isinstance(axis, int) else axis.step if len(axis) > 1 else 1)
        return Slicing(tuple(begins), tuple(steps), tuple(shape))

    @staticmethod
    def whole(shape: Shape) -> Slicing:
        return Slicing((0,) * len(shape), (1,) * len(shape), shape)

    @property
    def axes(self) -> tuple[int, ...]:
        """The store's axis for each of the view's."""
        return tuple(axis for axis, step in enumerate(self.steps) if step)

    @property
    def ranges(self) -> tuple[range, ...]:
        """The indices on each axis of the store."""
        lengths = iter(self.shape)
        return tuple(
            range(begin, begin + next(lengths) * step, step) if step else range(begin, begin + 1)
            for begin, step in zip(self.begins, self.steps, strict=True)
        )

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def is_box(self) -> bool:
        """Whether it takes all of its hull, in order."""
        return all(step in (0, 1) for step in self.steps)

    @property
    def has_gaps(self) -> bool:
        return any(abs(step) > 1 for step in self.steps)

    def pattern(self, store_shape: Shape) -> Pattern:
        return tuple(
            "index" if not step else "stepped" if step != 1 else "whole" if own == range(extent) else "range"
            for step, own, extent in zip(self.steps, self.ranges, store_shape, strict=True)
        )

    def then(self, inner: Slicing) -> Slicing:
        """The view that `inner` takes of this view."""
        taken = zip(inner.ranges, inner.steps, strict=True)
        axes: list[int | range] = []
        for begin, step in zip(self.begins, self.steps, strict=True):
            own, is_kept = next(taken) if step else (range(1), 0)
            first = begin + own.start * step
            axes.append(range(first, begin + own.stop * step, own.step * step) if is_kept else first)
        return Slicing.of(axes)

    def part(self, box: Box) -> Slicing:
        """The view of a box of this view."""
        spans = iter(box)
        begins = (begin + next(spans)[0] * step if step else begin for begin, step in zip(*self[:2], strict=True))
        return Slicing(tuple(begins), self.steps, extents(box))

    def hull(self, box: Box | None = None) -> Box:
        """The least box of the store around a box of the view, or around all of it. That is not empty."""
        spans = iter(whole(self.shape) if box is None else box)
        found = []
        for begin, step in zip(self.begins, self.steps, strict=True):
            first, end = next(spans) if step else (0, 1)
            low, high = sorted((begin + first * step, begin + (end - 1) * step))
            found.append((low, high + 1))
        return tuple(found)

    def within(self, box: Box) -> Box | None:
        """The box of the view whose elements lie in a box of the store."""
        found = []
        for own, step, (begin, end) in zip(self.ranges, self.steps, box, strict=True):
            near, far = (begin, end) if own.step > 0 else (end - 1, begin - 1)
            first, stop = (min(max(-((own.start - at) // own.step), 0), len(own)) for at in (near, far))
            if first >= stop:
                return None
            if step:
                found.append((first, stop))
        return tuple(found)

    def describe(self) -> str:
        items = (
            f"{own.start}:{own.stop if own.stop >= 0 else ''}{f':{step}' * (step != 1)}" if step else str(own.start)
            for own, step in zip(self.ranges, self.steps, strict=True)
        )
        return f"[{', '.join(items)}]"

    def meets(self, other: Slicing) -> bool:
        """Whether two views of one store share an element."""
        return all(map(_ranges_meet, self.ranges, other.ranges))

    def address(
        self, accessor: AccessorParameter, store_shape: Shape, block: Box, origin: Shape | None = None
    ) -> SliceAddress:
        """In integers. `origin` is where the accessor sees a circular block begin."""
        spans = tuple(zip(origin or (begin for begin, _ in block), extents(block), strict=True))
        held = None if block == whole(store_shape) else spans
        return slice_address(accessor, self.pattern(store_shape), *self, store_shape, held)


def _ranges_meet(first: range, second: range) -> bool:
    if not (first and second):
        return False
    a, b = (own if own.step > 0 else own[::-1] for own in (first, second))
    common = gcd(a.step, b.step)
    if (b.start - a.start) % common:
        return False
    # By the Chinese remainder theorem, the two have one number in common in each period.
    modulus = b.step // common
    shared = a.start + a.step * ((b.start - a.start) // common * pow(a.step // common, -1, modulus))
    low = max(a.start, b.start)
    return low + (shared - low) % (a.step * modulus) <= min(a[-1], b[-1])


class Sweep(NamedTuple):
    """All the slicings whose begins lie between those of two, ends included. The two agree in all else."""

    first: Slicing
    last: Slicing

    @staticmethod
    def of(begins: Sequence[int | tuple[int, int]], steps: tuple[int, ...], shape: Shape) -> Sweep:
        spans = [(begin, begin) if isinstance(begin, int) else begin for begin in begins]
        return Sweep(*(Slicing(tuple(span[end] for span in spans), steps, shape) for end in (0, 1)))


Sliced: TypeAlias = Slicing | Sweep


def ends_of(sliced: Sliced) -> Sweep:
    return sliced if isinstance(sliced, Sweep) else Sweep(sliced, sliced)


def whole_axes_of(sliced: Sliced, store_shape: Shape) -> Iterator[tuple[int, int]]:
    """The axes of the view that are all of an axis of the store, each with that axis."""
    first, last = ends_of(sliced)
    patterns = first.pattern(store_shape), last.pattern(store_shape)
    return ((own, axis) for own, axis in enumerate(first.axes) if all(each[axis] == "whole" for each in patterns))


def swept_hull(sliced: Sliced, box: Box) -> Box:
    first, last = ends_of(sliced)
    return tuple((low, high) for (low, _), (_, high) in zip(first.hull(box), last.hull(box), strict=True))


def in_store(footprint: Footprint, sliced: Sliced, store_shape: Shape) -> Footprint:
    """A footprint on a view, in the coordinates of its store."""
    first, last = ends_of(sliced)
    everything = whole(store_shape)

    def hulls(boxes: Boxes) -> Boxes:
        return tuple(own for box in boxes if (own := intersect(swept_hull(sliced, box), everything)) is not None)

    def without_gaps(box: Box) -> Box:
        """Its first slab, on each axis whose indices are not adjacent."""
        steps = (first.steps[axis] for axis in first.axes)
        return tuple(
            (begin, end if abs(step) == 1 else begin + 1) for (begin, end), step in zip(box, steps, strict=True)
        )

    if first != last:
        return Footprint(hulls(footprint.reads), hulls(footprint.writes))
    covered = tuple(box for box in footprint.covered if without_gaps(box) == box)
    certain = tuple((site, first.hull(without_gaps(box))) for site, box in footprint.certain_reads)
    return Footprint(hulls(footprint.reads), hulls(footprint.writes), hulls(covered), certain)
