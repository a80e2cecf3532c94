"""What lowering hands to the printer: functions that say what one thread does, in the IR and a little more."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

from krn.backends.cfamily.grid import Grid, grid_struct
from krn.compiler import build, ir
from krn.compiler.interval_arithmetic import Interval
from krn.compiler.nest.allocation import Workspace
from krn.dsl.types import BOOL, U32, U64, Scalar

WARP = 32
ALL_THAT_FIT = 0  # as `Entry.min_blocks`: those that the number of threads allows
THREAD, BLOCK, BLOCKS = (ir.Var(name, U32) for name in ("thread", "block", "blocks"))
ALIGNED = ir.Var("aligned", BOOL)  # whether each buffer with a `Wide` access starts at a multiple of 16 bytes
PAIR = "pair of"  # with a half's name, an operation that rounds two f32s into a u32, the first into its low bits
SCRATCH = ir.Memory("scratch", ir.Space.BUFFER, U64, (build.const(1 << 30),), (build.ONE,))  # an extra pointer


@cache
def grid_fields(axes: int) -> Mapping[str, ir.Var]:
    return {name: ir.Var(name, type_) for name, type_ in grid_struct(axes).fields if isinstance(type_, Scalar)}


@dataclass(frozen=True, eq=False, kw_only=True)
class Wide(ir.Memory):
    """One aligned access to `lanes` adjacent values of type `element`.

    Adjacent loads or stores stand for it. Their indices are those of its start in `base`, and their path is the lane.
    """

    base: ir.Memory
    lanes: int


@dataclass(frozen=True, eq=False)
class TileArray(ir.Memory):
    """A local array with an element for each point of a tile. A thread's vectors lie aligned inside it."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Slice(Workspace):
    """An array in scratch memory."""

    offset: ir.Expr  # in bytes, from the kernel's scalars and the block's and thread's numbers


def underlying(memory: ir.Memory) -> ir.Memory:
    return memory.base if isinstance(memory, Wide) else memory


@dataclass(frozen=True, kw_only=True)
class Shuffle(ir.Collective):
    """The value of the thread whose number differs by the bits of `distance`. All `lanes` adjacent threads run it."""

    lanes: int

    @staticmethod
    def of(var: ir.Var, value: ir.Expr, distance: ir.Expr | int, lanes: int) -> Shuffle:
        distance = build.const(distance, U32) if isinstance(distance, int) else distance
        return Shuffle(var, "add", ir.Op("operands", (value, distance), value.type), lanes=lanes)


@dataclass(frozen=True, kw_only=True)
class Instruction(ir.Collective):
    """Calls a function of `templates/matrices.j2`, which whole warps run."""

    macro: str
    options: tuple[tuple[str, object], ...]
    has_result: bool

    @staticmethod
    def of(macro: str, *operands: ir.Expr, result: ir.Var | None = None, **options: object) -> Instruction:
        value = ir.Op("operands", operands, BOOL) if operands else ir.TRUE
        var = result or ir.Var("nothing", U32)
        return Instruction(var, "add", value, macro=macro, options=tuple(options.items()), has_result=bool(result))


@dataclass(frozen=True)
class AddressOf(ir.Load):
    """For an `Instruction`: a u64 in a buffer, a u32 in local memory, and a pointer of C's into a private array."""


@dataclass(frozen=True, kw_only=True)
class WarpBarrier(ir.Barrier):
    """For just `lanes` adjacent threads."""

    lanes: int


@dataclass(frozen=True)
class Unrolled(ir.For):
    """Its count is a constant, and the C compiler is asked for that many copies of the body."""


@dataclass(frozen=True)
class Rolled(ir.For):
    """The C compiler is asked for just one copy of the body."""


@dataclass(frozen=True)
class Entry:
    """One function that the host can launch."""

    suffix: str  # of its name
    grid: Grid
    body: ir.Block
    limits: Mapping[ir.Var, Interval] = field(default_factory=dict)
    min_blocks: int = 1  # that must fit on one multiprocessor
    bounds: tuple[tuple[ir.Expr, ir.Expr], ...] = ()  # of the grid's axes, from the kernel's scalars
    merges: bool = False  # it finishes the entry before it, on one block, if that took several
    replays: bool = False  # it has work only if a check has failed
    prefetched: frozenset[ir.Memory] = frozenset()  # buffers whose loads must not be delayed past a barrier
    shares_writes: bool = False  # a thread may touch an element of a buffer that another one has written


@dataclass(frozen=True)
class Lowered:
    """A launch runs the entries one after another."""

    kernel: ir.Kernel
    entries: tuple[Entry, ...]
    fields: Mapping[ir.Var, str]  # the variables that stand for fields of the argument block
    scratch_bytes: ir.Expr

    @property
    def halved(self) -> list[ir.Var]:
        """The i32s that stand for i64 fields whose values fit."""
        return [var for var, name in self.fields.items() if var.type != self.kernel.block.field(name)]
