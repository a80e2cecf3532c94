"""Covers a set of elements with a few boxes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

from krn.compiler.analysis.sets import ask
from krn.compiler.boxes import total_volume, volume
from krn.compiler.signature import Box

Cover = tuple[tuple[Box, bool], ...]  # each box, and whether all of it is in the set
_MAX_CUTS = 2  # in depth
_KEPT_COVERS = 1024


@lru_cache(maxsize=_KEPT_COVERS)
def cover(text: str) -> Cover | None:
    """The set is bounded and has no parameters. None if it is too much work."""
    return ask(lambda points: _cover(points, _MAX_CUTS), text)


def _within(points: Any, axis: int, begin: int, end: int) -> Any:
    import islpy

    low, high = (islpy.Val.read_from_str(points.get_ctx(), str(value)) for value in (begin, end - 1))
    return points.lower_bound_val(islpy.dim_type.set, axis, low).upper_bound_val(islpy.dim_type.set, axis, high)


def _cover(points: Any, cuts: int) -> Cover:
    import islpy

    if points.is_empty():
        return ()
    axes = range(points.dim(islpy.dim_type.set))
    box = tuple((points.dim_min_val(axis).to_python(), points.dim_max_val(axis).to_python() + 1) for axis in axes)
    filled = islpy.Set.universe(points.get_space())
    for axis, bounds in enumerate(box):
        filled = _within(filled, axis, *bounds)
    best: Cover = ((box, filled.is_subset(points)),)
    if best[0][1] or not cuts:
        return best
    for axis, edges in _cuts(box):
        pieces = [_within(points, axis, *bounds) for bounds in pairwise(edges)]
        found = tuple(each for piece in pieces for each in _cover(piece, 0))
        if all(is_full for _, is_full in found):
            return found
        if 4 * total_volume(own for own, _ in found) <= 3 * volume(box):
            return tuple(each for piece in pieces for each in _cover(piece, cuts - 1))
    return best


def _cuts(box: Box) -> Iterator[tuple[int, list[int]]]:
    """Cutting off the ends finds rims and unfinished rows; cutting in the middle finds the gap of a wrap-around."""
    for axis, (begin, end) in enumerate(box):
        if end - begin > 1:
            yield axis, [begin, (begin + end) // 2, end]
        if end - begin > 2:
            yield axis, [begin, begin + 1, end - 1, end]
