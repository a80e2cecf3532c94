"""Which launches of its entries a kernel takes, with what grids. This is the host's side of `lowering.tiles`.

It is stated once, in formulas of the argument block's fields. `executable` prints it as Python, and the export as C.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from krn.backends.cfamily.grid import MAX_TILES, Grid
from krn.compiler.formula import Formula, bounds
from krn.compiler.interval_arithmetic import Interval

_MAX_THREADS = (1 << 31) - 1  # in one launch: some drivers count them in 32 bits


@dataclass(frozen=True)
class Let:
    name: str
    value: Formula


@dataclass(frozen=True)
class Branch:
    condition: Formula
    then: Steps
    otherwise: Steps = ()


@dataclass(frozen=True)
class Repeat:
    """From 0 up to `end`."""

    name: str
    end: Formula
    step: Formula
    body: Steps


@dataclass(frozen=True)
class Enqueue:
    entry: int
    blocks: Formula
    grid: tuple[Formula, ...]  # the fields of its `grid_struct`


Steps: TypeAlias = tuple[Let | Branch | Repeat | Enqueue, ...]


def resident(entry: int) -> str:
    """Names how many of its blocks keep the device busy. Only an entry with `Grid.max_blocks` asks."""
    return f"entry{entry}.resident"


def _formula(data: Any) -> Formula:
    """JSON has made lists of its tuples."""
    return tuple(map(_formula, data)) if isinstance(data, list | tuple) else data


class Dispatch:
    """Of the kernel that has this `Generated.info`."""

    def __init__(self, info: dict[str, Any]) -> None:
        self._entries = info["entries"]
        # Of each name, where it is read.
        self.ranges: dict[str, Interval] = {name: tuple(limits) for name, _, _, limits in info["fields"]}
        self.scratch_bytes = _formula(info["scratch_bytes"])
        phases = [number for number, entry in enumerate(self._entries) if not entry["merges"]]
        self.steps: Steps = tuple(step for number in phases for step in self._phase(number))

    def _let(self, steps: list[Any], name: str, value: Formula, within: Interval | None = None) -> Formula:
        low, high = bounds(value, self.ranges)
        if not isinstance(value, tuple):
            return value
        if low == high:
            return low
        name = f"{name}.{len(self.ranges)}"
        self.ranges[name] = (max(low, within[0]), min(high, within[1])) if within else (low, high)
        steps.append(Let(name, value))
        return name

    def _phase(self, number: int) -> Steps:
        grid, outer, steps = Grid(**self._entries[number]["grid"]), list[Any](), list[Any]()
        axes = [[self._let(outer, "bound", _formula(own)) for own in pair] for pair in self._entries[number]["bounds"]]
        firsts, tiles = [], []
        for (begin, end), size, multiple in zip(axes, grid.tile, grid.alignment, strict=True):
            first = self._let(steps, "first", ("sub", begin, ("mod", begin, multiple)) if multiple > 1 else begin)
            firsts.append(first)
            tiles.append(self._let(steps, "tiles", _pieces(("sub", end, first), size) if size else 1))
        self.ranges[resident(number)] = 1, _MAX_THREADS
        limit = min(MAX_TILES, _MAX_THREADS // grid.threads * grid.tiles_in_block)
        count = self._let(steps, "count", ("mul", 1, *tiles))
        at_once = self._enqueue(number, grid, firsts, tiles, count)
        steps.append(Branch(("le", count, limit), at_once, self._in_boxes(number, grid, firsts, tiles, limit)))
        return (*outer, Branch(("and", 1, *(("lt", begin, end) for begin, end in axes)), tuple(steps)))

    def _in_boxes(self, number: int, grid: Grid, firsts: list[Formula], tiles: list[Formula], limit: int) -> Steps:
        """A launch for each box of at most `limit` tiles. The boxes are longest on the last axes."""
        outer, inner, sizes, firsts, counts = list[Any](), list[Any](), list[Formula](), firsts.copy(), list[Formula]()
        for own in reversed(tiles):
            sizes.insert(0, self._let(outer, "box", ("min", own, ("div", limit, ("mul", 1, *sizes))), (1, limit)))
        starts = [f"entry{number}.start{axis}" for axis in range(len(tiles))]
        for axis, start in enumerate(starts):
            self.ranges[start] = 0, max(0, bounds(tiles[axis], self.ranges)[1])
            firsts[axis] = ("add", firsts[axis], ("mul", start, grid.tile[axis]))
            counts.append(self._let(inner, "tiles", ("min", sizes[axis], ("sub", tiles[axis], start)), (1, limit)))
        count = self._let(inner, "count", ("mul", 1, *counts), (1, limit))
        body = (*inner, *self._enqueue(number, grid, firsts, counts, count))
        for start, end, size in reversed(list(zip(starts, tiles, sizes, strict=True))):
            body = (Repeat(start, end, size, body),)
        return (*outer, *body)

    def _enqueue(
        self, number: int, grid: Grid, firsts: Sequence[Formula], tiles: Sequence[Formula], count: Formula
    ) -> Steps:
        steps: list[Any] = []
        fields: list[Formula] = [count, 0]
        for first, own in zip(firsts, tiles, strict=True):
            # n // own == (mulhi(n, magic) + n) >> shift, for each n below 2^31.
            shift = self._let(steps, "shift", ("bit_length", ("sub", own, 1)), (0, 30))
            magic = ("sub", ("div", ("typed", "shl", "i64", 1 << 32, shift), own), (1 << 32) - 1)
            fields += [first, own, magic, shift]
        blocks = self._let(steps, "blocks", _pieces(count, grid.tiles_in_block))
        if grid.max_blocks:
            blocks = self._let(steps, "blocks", ("min", blocks, resident(number), grid.max_blocks))
        steps.append(Enqueue(number, blocks, tuple(fields)))
        if any(later["merges"] for later in self._entries[number + 1 : number + 2]):
            steps.append(Branch(("gt", blocks, 1), (Enqueue(number + 1, 1, (count, blocks)),)))
        return tuple(steps)


def _pieces(length: Formula, size: int) -> Formula:
    return length if size == 1 else ("div", ("add", length, size - 1), size)
