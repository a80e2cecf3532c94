"""From an inspector's set of rows to their owners, to the box in which a rank keeps the near ones, and to a table.

`compiler.ghosts` has the formats. All of it takes time and room for the rows that are listed, and none for the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from krn.compiler.boxes import Shape, extents, volume
from krn.compiler.ghosts import ENTRIES_PER_BUCKET, MULTIPLIER, PAGE_ROWS, PAGE_SHIFT
from krn.compiler.signature import Box
from krn.runtime.arrays.host import Array
from krn.runtime.planning.indirect import with_margins
from krn.runtime.planning.placement import Layout

_HALF = np.uint64(32)
_THIN = 10  # the rows that a near box takes in for nothing are at most this fraction of it
_SPARSE = 64  # and at most so many for each ghost


def merged_pages(*sets: Array) -> Array:
    """Their words in order, with one for each page."""
    words = np.sort(np.concatenate([own[own != 0] for own in sets]))
    return np.bitwise_or.reduceat(words, _starts(words >> _HALF)) if len(sets) > 1 and words.size else words


def _starts(values: Array) -> Array:
    """Of the runs of equal values."""
    return np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))


def _bits(pages: Array) -> Array:
    return np.unpackbits(pages.astype("<u4").view(np.uint8), bitorder="little").view(bool)


def count_rows(pages: Array) -> int:
    return int(np.count_nonzero(_bits(pages)))


def rows_of(pages: Array) -> Array:
    places = np.flatnonzero(_bits(pages))
    shifts = (pages >> _HALF).astype(np.int64) - np.arange(1, pages.size + 1) << PAGE_SHIFT
    places += shifts[places >> PAGE_SHIFT]
    return places


def indices_of(rows: Array, shape: Shape) -> Sequence[Array]:
    return (rows,) if len(shape) == 1 else np.unravel_index(rows, shape)


@lru_cache(maxsize=64)
def _grid_of(homes: Layout, axes: int) -> tuple[list[Array], Array]:
    """The cuts on each axis, and the owner of each cell between them."""
    cuts = [np.unique([box[axis][0] for box in homes if box]) for axis in range(axes)]
    owners = np.empty([len(own) for own in cuts], np.int16 if len(homes) < 1 << 15 else np.int32)
    for rank, box in enumerate(homes):
        if box:
            owners[tuple(slice(*own.searchsorted(span)) for own, span in zip(cuts, box, strict=False))] = rank
    return cuts, owners


def owners_of(indices: Sequence[Array], homes: Layout) -> Array:
    cuts, owners = _grid_of(homes, len(indices))
    found: Array = owners[tuple(own[1:].searchsorted(index, "right") for own, index in zip(cuts, indices, strict=True))]
    return found


def are_inside(indices: Sequence[Array], box: Box) -> Array:
    inside = np.ones(len(indices[0]), bool)
    for index, (begin, end) in zip(indices, box, strict=False):
        inside &= (index >= begin) & (index < end)
    return inside


def near_box(indices: Sequence[Array], home: Box | None, shape: Shape) -> Box | None:
    """A home with the ghosts that lie thickly around it, which then need no look-up. They are in order."""
    if home is None or not len(indices[0]):
        return home
    axes, margins = len(indices), extents(home)[: len(indices)]
    rows = volume(home[:axes])
    while any(margins):
        around = tuple((begin - margin, end + margin) for (begin, end), margin in zip(home, margins, strict=False))
        first, end = indices[0].searchsorted(around[0])
        indices = [own[first:end] for own in indices]
        if axes > 1:
            inside = are_inside(indices, around)
            indices = [own[inside] for own in indices]
        if not (count := len(indices[0])):
            break
        ends = [(indices[0][0], indices[0][-1]), *((own.min(), own.max()) for own in indices[1:])]
        box = tuple(
            (min(int(low), begin), max(int(high) + 1, end))
            for (low, high), (begin, end) in zip(ends, home, strict=False)
        )
        if volume(box) - rows - count <= min((rows + count) // _THIN, _SPARSE * count):
            return with_margins(box + home[axes:], home, shape)
        reached = (max(begin - low, high - end) for (low, high), (begin, end) in zip(box, home, strict=False))
        margins = tuple(3 * min(margin, own) // 4 for margin, own in zip(margins, reached, strict=True))
    return home


def table_of(rows: Array) -> Array:
    """A ghost's place is that in `rows`, which are in order."""
    if not rows.size:
        return np.zeros(1 + ENTRIES_PER_BUCKET, np.uint64)
    starts = _starts(rows >> PAGE_SHIFT)
    bits = np.bitwise_or.reduceat(np.left_shift(1, rows & PAGE_ROWS - 1), starts)
    pages, entries = (rows[starts] >> PAGE_SHIFT).astype(np.uint32), (starts << 32 | bits).astype(np.uint64)
    count = 1 << pages.size.bit_length()
    table = np.zeros((1 + ENTRIES_PER_BUCKET) * count, np.uint64)
    seeds, slots = table[:count], table[count:]
    buckets, seed = _hashed(pages * np.uint32(MULTIPLIER), count), MULTIPLIER
    claims = np.empty(slots.size, np.int64)
    # All buckets try one seed at a time, and keep it if each of their pages then has a free slot to itself.
    while pages.size:
        seed = (seed * 1664525 + 1013904223) % (1 << 32)
        odd, numbers = np.uint32(seed | 1), np.arange(pages.size)
        places = _hashed((pages + odd) * odd, slots.size)
        claims[places] = numbers
        seeds[buckets] = odd
        seeds[buckets[(claims[places] != numbers) | (slots[places] != 0)]] = 0
        is_placed = seeds[buckets] != 0
        slots[places[is_placed]] = entries[is_placed]
        pages, entries, buckets = (own[~is_placed] for own in (pages, entries, buckets))
    return table


def _hashed(products: Array, count: int) -> Array:
    return (products.astype(np.uint64) * np.uint64(count) >> _HALF).astype(np.int64)
