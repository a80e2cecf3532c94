"""What a thread does in a launch, as IR.

Here a local array belongs to a thread. Its size may depend on the kernel's scalars and on the number of threads.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from krn.compiler import build, ir
from krn.dsl.types import I64, U64, ElementType, Scalar


@dataclass(frozen=True)
class Lanes(ir.For):
    """A loop whose iterations run `width` at a time, one in each lane. It assigns and exits to nothing outside itself."""

    lane: ir.Var = field(kw_only=True)
    width: int = field(kw_only=True)  # a power of two, at most 64
    whole: bool = field(kw_only=True, default=False)  # the count is a multiple of the width
    mask_bits: int = field(kw_only=True, default=32)  # the size of the values that most branches choose between


@dataclass(frozen=True)
class Plan:
    kernel: ir.Kernel
    tasks: ir.Expr  # how many pieces the launch has
    cost: ir.Expr  # a guess at its cycles, as an f64
    threads: ir.Var
    first: ir.Var
    last: ir.Var
    run: ir.Block  # the tasks from `first` up to `last`
    setup: ir.Block = ()  # before a thread's first task
    finish: ir.Block = ()  # after its last, one thread at a time


def index(name: str) -> ir.Var:
    return ir.Var(name, I64)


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


def quotient(dividend: ir.Expr, divisor: ir.Expr | int) -> ir.Expr:
    """Of counts, which are not negative."""
    unsigned = divisor if isinstance(divisor, int) else build.cast(divisor, U64)
    return build.cast(build.op("div", build.cast(dividend, U64), unsigned), I64)


def pieces(count: ir.Expr, size: ir.Expr | int) -> ir.Expr:
    """How many it takes to cover a count."""
    return quotient(build.sub(build.add(count, size), 1), size)


def unravel(block: list[ir.Statement], number: ir.Expr, extents: list[ir.Expr]) -> list[ir.Expr]:
    """The indices that have a row-major number."""
    indices: list[ir.Expr] = []
    for extent in reversed(extents[1:]):
        rest = let(block, "rest", quotient(number, extent))
        indices.append(build.sub(number, build.mul(rest, extent)))
        number = rest
    return [number, *reversed(indices)] if extents else []


def extent_of(axis: ir.Axis) -> ir.Expr:
    return build.sub(axis.part_end, axis.part_begin)
