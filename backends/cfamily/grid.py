"""How a phase's axes are cut into tiles for blocks of threads. This is the host's side of `lowering.tiles`."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from krn.dsl.types import I64, U32, Struct, Type

MAX_TILES = 1 << 30  # in one launch
# OpenCL does not say how many threads a compute unit holds. This is a few times any, so that the last turn is short.
THREADS_FOR_EACH_UNIT = 6144


@dataclass(frozen=True)
class Machine:
    """What a schedule may count on, on every device of one kind."""

    shuffles: bool = False  # the threads of a warp can exchange values
    max_threads: int = 256  # in a block
    local_bytes: int = 30 << 10  # for the arrays of a block, less a little for its collectives
    processors: int = 128  # about; each runs blocks of its own
    f64_matrices: bool = False  # it has matrix units for f64 that are faster than its others
    serial: bool = False  # a CPU: few threads, and no gain from adjacent ones working together
    has_f64: bool = True


ANY_GPU, PROCESSOR = Machine(), Machine(serial=True)
CUDA_GPU = Machine(shuffles=True, max_threads=1024, local_bytes=62 << 10)
CUDA_SERVER = Machine(shuffles=True, max_threads=1024, local_bytes=96 << 10, f64_matrices=True)  # as an A100 or H100
NVIDIA_OPENCL = Machine(shuffles=True, local_bytes=46 << 10)


def grid_struct(axes: int) -> Struct:
    """What a launch tells its blocks. `magic` and `shift` divide by `tiles`."""
    fields: list[tuple[str, Type]] = [("tiles", U32), ("partials", U32)]
    for axis in range(axes):
        fields += [(f"first{axis}", I64), *((f"{name}{axis}", U32) for name in ("tiles", "magic", "shift"))]
    return Struct("grid", tuple(fields))


def _divider(divisor: int) -> tuple[int, int]:
    """`n // divisor == (mulhi(n, magic) + n) >> shift` for each `n` below 2^31."""
    shift = (divisor - 1).bit_length()
    return (1 << 32 + shift) // divisor + 1 - (1 << 32), shift


@dataclass(frozen=True)
class Grid:
    """Plain data; each sequence has an item for each axis."""

    threads: int  # in a block
    tile: Sequence[int] = ()  # 0 where an axis is not cut
    alignment: Sequence[int] = ()  # tiles start at multiples of these
    tiles_in_block: int = 1  # 1, or `threads` where each thread takes a tile
    max_blocks: int = 0  # if not 0, a block goes on to further tiles

    def launches(self, bounds: Sequence[tuple[int, int]], max_blocks: int) -> Iterator[tuple[int, bytes]]:
        """The blocks that give each tile a place, and the `grid_struct`, for each launch that a phase takes."""
        if any(begin >= end for begin, end in bounds):
            return
        firsts = [begin - begin % multiple for (begin, _), multiple in zip(bounds, self.alignment, strict=True)]
        axes = zip(firsts, bounds, self.tile, strict=True)
        pending = [(firsts, [-((first - end) // size) if size else 1 for first, (_, end), size in axes])]
        while pending:
            firsts, tiles = pending.pop()
            if (count := prod(tiles)) <= min(MAX_TILES, max_blocks * self.tiles_in_block):
                fields = (struct.pack("<q3I4x", first, n, *_divider(n)) for first, n in zip(firsts, tiles, strict=True))
                yield -(-count // self.tiles_in_block), struct.pack("<2I", count, 0) + b"".join(fields)
                continue
            axis = tiles.index(max(tiles))
            half = tiles[axis] // 2
            later_firsts, later_tiles = firsts.copy(), tiles.copy()
            later_firsts[axis] += half * self.tile[axis]
            later_tiles[axis] -= half
            tiles[axis] = half
            pending += [(later_firsts, later_tiles), (firsts, tiles)]


def with_partials(grid: bytes, partials: int) -> bytes:
    """For the launch that merges what this many blocks have accumulated."""
    return grid[:4] + struct.pack("<I", partials)
