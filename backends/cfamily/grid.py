"""How a phase's axes are cut into tiles for blocks of threads. `lowering.tiles` and `dispatch` both follow it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from krn.compiler.outline import Reach
from krn.dsl.layout import round_up
from krn.dsl.types import I64, U32, Struct, Type

MAX_TILES = 1 << 30  # in one launch
# OpenCL does not say how many threads a compute unit holds. This is a few times any, so that the last turn is short.
THREADS_FOR_EACH_UNIT = 6144
_LANES = 4  # a pipeline's tiles and halos on the last axis are multiples of this many points, at most


@dataclass(frozen=True)
class MatrixUnits:
    """NVIDIA's, from Ampere on. All take halves and 8-bit integers."""

    local_bytes: int  # that a block which uses them may have
    terms: int  # of an `ir.BlockSum`
    fraction_bits: int
    has_warpgroups: bool = False  # four warps multiply together, straight from local memory


@dataclass(frozen=True)
class Machine:
    """What a schedule may count on, on every device of one kind."""

    shuffles: bool = False  # the threads of a warp can exchange values
    max_threads: int = 256  # in a block
    local_bytes: int = 30 << 10  # for the arrays of a block, less a little for its collectives
    processors: int = 128  # about; each runs blocks of its own
    matrices: MatrixUnits | None = None
    f64_matrices: bool = False  # they take f64 too, and are faster than its other units
    serial: bool = False  # a CPU: few threads, and no gain from adjacent ones working together
    has_f64: bool = True


ANY_GPU, PROCESSOR = Machine(), Machine(serial=True)
CUDA_GPU = Machine(shuffles=True, max_threads=1024, local_bytes=62 << 10)
CUDA_SERVER = replace(  # as an H100
    CUDA_GPU, local_bytes=96 << 10, matrices=MatrixUnits(225 << 10, 16, 25, has_warpgroups=True), f64_matrices=True
)
NVIDIA_OPENCL = Machine(shuffles=True, local_bytes=46 << 10)


def cuda_machine(major: int, minor: int) -> Machine:
    """By compute capability. How the units round is from Xie and others, "MMA-Sim" (2025)."""
    match major, minor:
        case 8, 0:
            return replace(CUDA_SERVER, matrices=MatrixUnits(161 << 10, 8, 24))
        case 8, _:
            return replace(CUDA_GPU, matrices=MatrixUnits(98 << 10, 8, 24))
        case 9, 0:
            return CUDA_SERVER
        case 10 | 11 | 12, _:
            return replace(CUDA_GPU, matrices=MatrixUnits((225 if major == 10 else 98) << 10, 16, 25))
    return CUDA_GPU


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
