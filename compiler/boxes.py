"""Boxes of elements, and regions made of them. A box with no axes is one element, so test for None, not for truth."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, starmap
from math import prod
from typing import TypeAlias

from krn.compiler.signature import Box

Shape: TypeAlias = tuple[int, ...]
Boxes: TypeAlias = tuple[Box, ...]


def whole(shape: Shape) -> Box:
    return tuple([(0, extent) for extent in shape])


def extents(box: Box) -> Shape:
    return tuple(end - begin for begin, end in box)


def volume(box: Box) -> int:
    return prod([end - begin for begin, end in box])


def total_volume(boxes: Iterable[Box]) -> int:
    return sum(map(volume, boxes))


def is_empty(box: Box) -> bool:
    return any(end <= begin for begin, end in box)


def with_axis(box: Box, axis: int, begin: int, end: int) -> Box:
    return (*box[:axis], (begin, end), *box[axis + 1 :])


def slices(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """The index of a box in an array that holds `within`, or else that starts at 0."""
    if within is None:
        return tuple(starmap(slice, box))
    return tuple(slice(begin - origin, end - origin) for (begin, end), (origin, _) in zip(box, within, strict=True))


def describe(box: Box) -> str:
    return f"[{', '.join(f'{begin}..{end}' for begin, end in box)}]"


def intersect(first: Box, second: Box) -> Box | None:
    common = []
    for (begin, end), (other_begin, other_end) in zip(first, second, strict=True):
        if other_begin > begin:
            begin = other_begin
        if other_end < end:
            end = other_end
        if end <= begin:
            return None
        common.append((begin, end))
    return tuple(common)


def clip(boxes: Iterable[Box], limit: Box) -> Boxes:
    return tuple(common for box in boxes if (common := intersect(box, limit)) is not None)


def meet(boxes: Iterable[Box], others: Sequence[Box]) -> bool:
    return any(intersect(box, other) is not None for box in boxes for other in others)


def hull(boxes: Sequence[Box]) -> Box:
    """The least box around some, of which there is at least one."""
    return tuple((min(begin for begin, _ in axis), max(end for _, end in axis)) for axis in zip(*boxes, strict=True))


def _subtract(box: Box, cut: Box) -> list[Box]:
    common = intersect(box, cut)
    if common is None:
        return [box]
    rest = []
    for axis, ((begin, end), (cut_begin, cut_end)) in enumerate(zip(box, common, strict=True)):
        if begin < cut_begin:
            rest.append((*common[:axis], (begin, cut_begin), *box[axis + 1 :]))
        if cut_end < end:
            rest.append((*common[:axis], (cut_end, end), *box[axis + 1 :]))
    return rest


def without(boxes: Iterable[Box], cuts: Iterable[Box]) -> Boxes:
    rest = list(boxes)
    for cut in cuts:
        if not rest:
            break
        rest = [piece for box in rest for piece in _subtract(box, cut)]
    return tuple(rest)


def disjoint(boxes: Iterable[Box]) -> Boxes:
    """The same elements in boxes that do not overlap."""
    apart: Boxes = ()
    for box in sorted(boxes, key=volume, reverse=True):
        apart += without([box], apart)
    return coalesce(apart)


def coalesce(boxes: Iterable[Box]) -> Boxes:
    """Join boxes that touch along one axis and agree on the others. The order of the result is always the same."""
    joined = list(boxes)
    before = 0
    while 1 < len(joined) != before:
        before = len(joined)
        for axis in reversed(range(len(joined[0]))):
            joined = _join_along(joined, axis)
    return tuple(sorted(set(joined)))


def _join_along(boxes: list[Box], axis: int) -> list[Box]:
    lines: dict[Box, list[tuple[int, int]]] = {}
    for box in boxes:
        lines.setdefault(box[:axis] + box[axis + 1 :], []).append(box[axis])
    return [(*rest[:axis], run, *rest[axis:]) for rest, spans in lines.items() for run in runs(spans)]


def runs(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Ranges in order, with those that touch joined."""
    joined: list[tuple[int, int]] = []
    for begin, end in sorted(spans):
        if joined and begin <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((begin, end))
    return joined


def find_overlap(boxes: Sequence[tuple[int, Box]], axis: int = 0) -> Box | None:
    """Where two boxes with different labels overlap. Blocks of a grid are told apart by sorting, not by pairs."""
    if len(boxes) < 2:
        return None
    if axis == len(boxes[0][1]):
        pairs = (intersect(one, other) for (a, one), (b, other) in combinations(boxes, 2) if a != b)
        return next((common for common in pairs if common is not None), None)
    clusters: list[list[tuple[int, Box]]] = []
    reach = 0
    for labelled in sorted(boxes, key=lambda labelled: labelled[1][axis]):
        begin, end = labelled[1][axis]
        if not clusters or begin >= reach:
            clusters.append([])
        clusters[-1].append(labelled)
        reach = max(reach, end)
    found = (find_overlap(cluster, axis + 1) for cluster in clusters)
    return next((common for common in found if common is not None), None)


def flat_range(shape: Shape, begin: int, end: int) -> Iterator[Box]:
    """The boxes that hold a range of positions in row-major order, one after another."""
    if not shape and begin < end:
        yield ()
    while shape and begin < end:
        row = prod(shape[1:])
        index, offset = divmod(begin, row)
        if offset == 0 and (rows := (end - begin) // row):
            yield ((index, index + rows), *whole(shape[1:]))
            begin += rows * row
        else:
            size = min(end - begin, row - offset)
            yield from (((index, index + 1), *rest) for rest in flat_range(shape[1:], offset, offset + size))
            begin += size


def slabs(box: Box, most: int) -> Iterator[Box]:
    """A box in row-major pieces of at most this many elements, or of one."""
    if volume(box) <= max(most, 1):
        yield box
        return
    axis = next(axis for axis, extent in enumerate(extents(box)) if extent > 1)
    begin, end = box[axis]
    step = max(1, most // volume(box[axis + 1 :]))
    for start in range(begin, end, step):
        yield from slabs(with_axis(box, axis, start, min(start + step, end)), most)
