"""Where the work-items of a triangular domain lie in the box around it, and how to share them out evenly."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from krn.compiler.boxes import Shape, is_empty, with_axis
from krn.compiler.formula import Values, evaluate, names_in
from krn.compiler.signature import AxisBounds, Box

_MAX_CELLS = 1024


class Work:
    """The domain as a staircase of boxes. Along a long axis, the middle of each step stands for all of it."""

    def __init__(self, bounds: Sequence[AxisBounds], box: Box, values: Values) -> None:
        self._bounds, self._box = bounds, box
        self._used = {name for own in bounds for name in names_in(own.begin) | names_in(own.end)}
        self.is_exact = True
        cells = [] if is_empty(box) else list(self._cells((), dict(values), _MAX_CELLS))
        self._begins, self._ends = np.array(cells, np.int64).reshape(-1, len(box), 2).transpose(2, 0, 1)

    def _cells(self, outer: Box, values: dict[str, int], count: int) -> Iterator[Box]:
        if len(outer) == len(self._box):
            yield outer
            return
        own, (first, last) = self._bounds[len(outer)], self._box[len(outer)]
        begin, end = max(first, evaluate(own.begin, values)), min(last, evaluate(own.end, values))
        if end <= begin:
            return
        steps = 1
        if own.name in self._used:
            sharing = sum(later.name in self._used for later in self._bounds[len(outer) :])
            steps = min(end - begin, max(1, round(count ** (1 / sharing))))
            self.is_exact &= steps == end - begin
        for low, high in pairwise(begin + (end - begin) * step // steps for step in range(steps + 1)):
            yield from self._cells((*outer, (low, high)), values | {own.name: (low + high - 1) // 2}, count // steps)

    def items_in(self, part: Box) -> int:
        begins, ends = np.array(part, np.int64).T
        lengths = np.minimum(self._ends, ends) - np.maximum(self._begins, begins)
        return int(np.maximum(lengths, 0).prod(axis=1).sum())

    def blocks(self, grid: Shape, ranks: int) -> tuple[Box | None, ...]:
        """Cuts the first axis, then each slab along the second, and so on. The parts fill the box."""
        parts = [self._box]
        for axis, count in enumerate(grid):
            parts = [slab for part in parts for slab in self._slabs(part, axis, count)]
        return (*parts, *[None] * (ranks - len(parts)))

    def _slabs(self, part: Box, axis: int, count: int) -> list[Box]:
        (begin, end), total = part[axis], self.items_in(part)

        def before(cut: int) -> int:
            return self.items_in(with_axis(part, axis, begin, cut)) * count

        def nearest(share: int) -> int:
            cut = begin + bisect_left(range(begin, end), share, key=before)
            return min(max(begin, cut - 1), cut, key=lambda own: abs(before(own) - share))

        cuts = sorted({begin, end, *(nearest(total * number) for number in range(1, count))})
        return [with_axis(part, axis, *bounds) for bounds in pairwise(cuts)]
