"""How a phase's axes are cut into tiles for blocks of threads. `lowering.tiles` and `dispatch` both follow it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Grid:
    """Plain data; each sequence has an item for each axis."""

    threads: int  # in a block
    tile: Sequence[int] = ()  # 0 where an axis is not cut
    alignment: Sequence[int] = ()  # tiles start at multiples of these
    tiles_in_block: int = 1  # 1, or `threads` where each thread takes a tile
    max_blocks: int = 0  # if not 0, a block goes on to further tiles
