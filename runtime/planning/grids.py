"""Ways to cut a box into near-equal blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod

from krn.compiler.boxes import Shape, extents, is_empty, whole
from krn.compiler.signature import Box
from krn.runtime.planning.placement import Layout

_TOLERATED_IMBALANCE = 1.34
_ROWS_PREFERENCE = 2  # rows are the cheapest to pack, so other cuts must be this much shorter to be worth it


def _factorizations(count: int, places: int) -> Iterator[Shape]:
    """With the first places' factors largest first."""
    if places == 1:
        yield (count,)
        return
    for factor in range(count, 0, -1):
        if count % factor == 0:
            yield from ((factor, *rest) for rest in _factorizations(count // factor, places - 1))


def grids(units: Shape, ranks: int, axes: Sequence[int]) -> list[Shape]:
    """The blocks on each axis, for every way to deal `units` out over `axes`."""
    found = []
    for factors in _factorizations(ranks, len(axes)):
        counts = dict(zip(axes, factors, strict=True))
        found.append(tuple(min(counts.get(axis, 1), extent) for axis, extent in enumerate(units)))
    return list(dict.fromkeys(found))


def largest_block(units: Shape, grid: Shape) -> int:
    return prod(-(-extent // count) for extent, count in zip(units, grid, strict=True))


def balanced(units: Shape, candidates: Sequence[Shape]) -> list[Shape]:
    """Those that keep as many ranks busy as any does, and about as evenly."""
    least = min(largest_block(units, grid) for grid in candidates)
    even = [grid for grid in candidates if largest_block(units, grid) <= _TOLERATED_IMBALANCE * least]
    busiest = max(map(prod, even))
    return [grid for grid in even if prod(grid) == busiest]


def by_preference(shape: Shape, candidates: Sequence[Shape]) -> list[Shape]:
    """Best first, for when it is not yet known what will cross the cuts."""

    def cut_area(grid: Shape) -> int:
        return sum((count - 1) * prod(shape) // extent for extent, count in zip(shape, grid, strict=True))

    rows = candidates[0]
    return sorted(candidates, key=lambda grid: cut_area(grid) * (1 if grid == rows else _ROWS_PREFERENCE))


def block_at(box: Box, grid: Shape, group: Shape, position: Sequence[int]) -> Box:
    spans = []
    for (begin, end), count, size, index in zip(box, grid, group, position, strict=True):
        units = -((begin - end) // size)
        spans.append((begin + units * index // count * size, min(begin + units * (index + 1) // count * size, end)))
    return tuple(spans)


def blocks_of(box: Box, grid: Shape, group: Shape, ranks: int) -> Layout:
    """In whole groups, for the ranks in row-major order."""
    blocks = [block_at(box, grid, group, position) for position in product(*map(range, grid))]
    return (*blocks, *[None] * (ranks - len(blocks)))


def rounded(layout: Layout, box: Box, quanta: Shape) -> Layout:
    """Moves each cut of a box to the nearest multiple of a quantum from its begin, or to its end."""

    def nearest(cut: int, axis: int) -> int:
        (begin, end), size = box[axis], quanta[axis]
        below = cut - (cut - begin) % size
        return min(min(below + size, end), below, key=lambda own: abs(own - cut))

    parts = (
        part and tuple((nearest(a, axis), nearest(b, axis)) for axis, (a, b) in enumerate(part)) for part in layout
    )
    return tuple(None if part is None or is_empty(part) else part for part in parts)


def on_first_rank(box: Box, ranks: int) -> Layout:
    return (None if is_empty(box) else box, *[None] * (ranks - 1))


@lru_cache(maxsize=256)
def default_layout(shape: Shape, ranks: int) -> Layout:
    """Where a buffer's elements wait until a launch shows what is best."""
    box = whole(shape)
    if not shape or is_empty(box):
        return on_first_rank(box, ranks)
    candidates = balanced(shape, grids(extents(box), ranks, range(len(shape))))
    return blocks_of(box, by_preference(shape, candidates)[0], (1,) * len(shape), ranks)
