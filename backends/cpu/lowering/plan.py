"""What a thread does in a launch, as IR.

Here a local array belongs to a thread. Its size may depend on the kernel's scalars and on the number of threads.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from krn.backends.cpu.lowering.outputs import Output
from krn.compiler import build, ir
from krn.compiler.interval_arithmetic import Interval
from krn.compiler.nest.interleaving import Shares
from krn.dsl.types import I64, ElementType, Scalar


@dataclass(frozen=True)
class Lanes(ir.For):
    """A loop whose iterations run `width` at a time, one in each lane.

    It assigns and exits to nothing outside itself, except that it defines and combines its `shares`.
    """

    lane: ir.Var = field(kw_only=True)
    width: int = field(kw_only=True)  # a power of two, at most 64
    whole: bool = field(kw_only=True, default=False)  # the count is a multiple of the width
    is_ragged: bool = field(kw_only=True, default=False)  # the count is short, and differs from one time to the next
    peels: bool = field(kw_only=True, default=False)  # whole vectors get code of their own
    # With this, the range holds a vector at least, and a point may run twice. The second vector begins here, and the
    # last one ends with the range.
    second: ir.Expr | None = field(kw_only=True, default=None)
    shares: Shares | None = field(kw_only=True, default=None)
    mask_bits: int = field(kw_only=True, default=32)  # the size of the values that most branches choose between


class Opaque(ir.Let):
    """Of an i64 whose origin LLVM must not see. It would compute all that follows from a quotient anew in each loop."""


@dataclass(frozen=True, eq=False, kw_only=True)
class View(ir.Memory):
    """The bytes of a thread's array, as elements of another type."""

    base: ir.Memory


@dataclass(frozen=True)
class Plan:
    """Of one phase."""

    tasks: ir.Expr  # how many pieces it has
    cost: ir.Expr  # a guess at its cycles, as an f64
    run: ir.Block  # the tasks from `FIRST` up to `LAST`
    setup: ir.Block = ()  # before a thread's first task
    finish: ir.Block = ()  # after its last, one thread at a time
    outputs: tuple[Output, ...] = ()
    opening: ir.Block = ()  # defines what `tasks` needs of memory
    shared_words: int = 0  # how many of `reductions.SHARED` it uses


@dataclass(frozen=True)
class Launch:
    kernel: ir.Kernel
    phases: tuple[Plan, ...]
    limits: Mapping[ir.Var, Interval]
    workspaces: tuple[ir.Memory, ...] = ()


def index(name: str) -> ir.Var:
    return ir.Var(name, I64)


FIRST, LAST, THREADS = index("first"), index("last"), index("threads")


def let(block: list[ir.Statement], name: str, value: ir.Expr) -> ir.Var:
    var = ir.Var(name, value.type)
    block.append(ir.Let(var, value))
    return var


def load(block: list[ir.Statement], memory: ir.Memory, *indices: ir.Expr) -> ir.Var:
    assert isinstance(memory.element, Scalar)
    var = ir.Var(memory.name, memory.element)
    block.append(ir.Load(var, ir.Place(memory, indices)))
    return var


def store(memory: ir.Memory, *indices: ir.Expr, value: ir.Expr) -> ir.Store:
    return ir.Store(ir.Place(memory, indices), value)


def thread_array(name: str, element: ElementType, *shape: ir.Expr | int) -> ir.Memory:
    extents = tuple(build.const(extent) if isinstance(extent, int) else extent for extent in shape)
    return ir.Memory(name, ir.Space.LOCAL, element, extents, build.dense_strides(extents))
