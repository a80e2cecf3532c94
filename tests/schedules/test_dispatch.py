"""The grids of a launch give each tile one place, however many tiles there are."""

import struct
from math import prod
from types import SimpleNamespace

import numpy as np
import pytest

from krn.backends.cfamily.executable import Function, GridExecutable
from krn.backends.cfamily.grid import MAX_TILES

TILE, ALIGNMENT = (2, 3, 8), (1, 1, 4)


def launches(box):
    found = []

    class Recorder(Function):
        local_bytes = 0

        def resident_blocks(self, dynamic_bytes):
            return 1

        def runner(self, dynamic_bytes):
            return lambda blocks, grid, *_: found.append((blocks, grid))

    grid = {"threads": 1, "tile": TILE, "alignment": ALIGNMENT, "tiles_in_block": 1, "max_blocks": 0}
    entry = {"grid": grid, "bounds": ["ab", "cd", "ef"], "merges": False, "leading_bytes": 0}
    fields = [(name, 8 * number, "q", (-(1 << 62), 1 << 62)) for number, name in enumerate("abcdef")]
    info = {"name": "k", "entries": [entry], "fields": fields, "scratch_bytes": 0, "indirect": False}
    device = SimpleNamespace(limits=SimpleNamespace(local_bytes=0))
    GridExecutable(device, info, Recorder).launcher(0)(np.array(box, "i8").tobytes(), [], None)
    return found


@pytest.mark.parametrize(
    "box",
    [
        [(0, 5), (-7, 9), (-3, 100)],
        [(0, 1), (0, 1), (5, 1 << 35)],
        [(-9, 1 << 20), (1, 40000), (0, 17)],
        [(0, 5), (0, 3 << 30), (3, 20)],
    ],
)
def test_the_launches_cover_the_box_once(box):
    parts = []
    for blocks, grid in launches(box):
        axes = list(struct.iter_unpack("<q3I4x", grid[8:]))
        assert blocks == struct.unpack_from("<I", grid)[0] == prod(tiles for _, tiles, _, _ in axes) <= MAX_TILES
        for _, tiles, magic, shift in axes:
            for n in (0, tiles - 1, tiles, 7 * tiles % (1 << 31), (1 << 31) - 1):
                assert ((n * magic >> 32) + n) >> shift == n // tiles
        spans = [(first, first + tiles * size) for (first, tiles, _, _), size in zip(axes, TILE, strict=True)]
        assert all(first % multiple == 0 for (first, _), multiple in zip(spans, ALIGNMENT, strict=True))
        parts.append([(max(a, c), min(b, d)) for (a, b), (c, d) in zip(spans, box, strict=True)])
    assert sum(prod(b - a for a, b in part) for part in parts) == prod(b - a for a, b in box)
    for number, part in enumerate(parts):
        for other in parts[:number]:
            assert any(b <= c or d <= a for (a, b), (c, d) in zip(part, other, strict=True))


def test_an_empty_phase_is_not_launched():
    assert launches([(0, 5), (3, 3), (0, 9)]) == []
