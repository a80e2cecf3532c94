"""How a phase's axes are cut into tiles for blocks of threads. `lowering.tiles` and `dispatch` both follow it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from krn.compiler.outline import Reach
from krn.dsl.layout import round_up
from krn.dsl.types import I64, U32, Struct, Type

MAX_TILES = 1 << 30  # in one launch
# OpenCL does not say how many threads a compute unit holds. This is a few times any, so that the last turn is short.
THREADS_FOR_EACH_UNIT = 6144
_LANES = 4  # a pipeline's tiles and halos on the last axis are multiples of this many points, at most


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


@dataclass(frozen=True)
class March:
    """The schedule of a pipeline. `threads` and `points` leave out the first axis, unless it is the only one."""

    depth: int
    threads: tuple[int, ...]
    points: tuple[int, ...]  # of each thread
    rows: int = 1  # of a tile
    batch: int = 1  # the steps in an iteration of the interior's loop; with one, each would copy all its windows
    ahead: int = 0  # a step loads for the one this much later; with 0, an iteration begins with all its loads
    edge_batch: int = 1  # for the other loop, which loads one step ahead
    min_blocks: int = 1

    @property
    def lanes(self) -> int:
        return min(self.points[-1], _LANES)

    def skirts(self, halo: Reach) -> list[tuple[int, int]]:
        """The points that a block has before and after its tile, on each axis that has threads."""
        *others, (low, high) = halo[-len(self.points) :]
        return [*((-a, b) for a, b in others), (round_up(-low, self.lanes), round_up(high, self.lanes))]

    def tile(self, halo: Reach) -> list[int]:
        widths = zip(self.threads, self.points, self.skirts(halo), strict=True)
        return [self.rows] * (len(halo) > 1) + [threads * points - sum(skirt) for threads, points, skirt in widths]
