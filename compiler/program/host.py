"""The host IR: what a program does between its kernels. All of it is plain data.

The host computes only with integers and bools, as `Formula`s of the program's symbols, its integer and bool parameters,
and its own variables. Any other scalar lies in a cell, which is a temporary that kernels load and store. No two
parameters, symbols, constants, variables or temporaries share a name, and a variable is set before it is read.

`runtime.programs` prints this as Python or compiles it, and `backends.export` prints it as C.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from krn.compiler.formula import Formula
from krn.compiler.signature import Signature
from krn.dsl.source import Span
from krn.dsl.types import ElementType, Type, Value

# The enclosing `for` loops, outermost first: each one's variable as the source names it, and as the host does.
Loops: TypeAlias = tuple[tuple[str, str], ...]
# A constant that is true. Both sides of a branch on it do the same, and on ranks fusion keeps only the second.
ON_ONE_RANK = "ranks.one"


@dataclass(frozen=True)
class Set:
    name: str
    value: Formula


@dataclass(frozen=True)
class Fetch:
    """Waits for a cell of an integer or a bool, and sets a variable to it. A pending fault ends the program here."""

    name: str
    cell: str


@dataclass(frozen=True)
class Guard:
    """Ends the program unless it holds: with a `LaunchError` before anything has run, and later with a fault."""

    condition: Formula
    text: tuple[str, ...]  # the message: a value stands between each two pieces
    values: tuple[Formula, ...]
    span: Span
    kind: Literal["out-of-bounds", "division-by-zero", "assert"] = "assert"
    loops: Loops = ()


@dataclass(frozen=True)
class Allocate:
    """Gives a temporary a shape and undefined contents. In a loop it may keep its memory from the last turn."""

    buffer: str
    dims: tuple[Formula, ...]


@dataclass(frozen=True)
class Free:
    """The temporary is not used again before its next `Allocate`. The program's end frees the rest."""

    buffer: str


@dataclass(frozen=True)
class Fill:
    buffer: str
    value: Value | None = None  # of each element; None is all zeros


@dataclass(frozen=True)
class Swap:
    """Two buffers of one type and shape trade their memory. The program's end restores the parameters."""

    first: str
    second: str
    is_reshaped: bool = False  # then they only have as many elements, and each keeps its shape


@dataclass(frozen=True)
class Subscript:
    begin: Formula
    end: Formula | None = None  # None for one index, whose axis is dropped


@dataclass(frozen=True)
class Operand:
    accessor: str  # of the kernel
    buffer: str  # a parameter or a temporary
    subscripts: tuple[Subscript, ...] = ()  # none for all of it, or else one for each of its axes
    is_reshaped: bool = False  # all of it, but with the kernel's dimensions


@dataclass(frozen=True)
class Launch:
    """Earlier guards make sure that the kernel takes these shapes, slices and scalars. Its domain may be empty."""

    kernel: int  # its number in the program
    # For each symbol and value parameter of the kernel. Any but an integer or a bool names a parameter or a constant.
    scalars: tuple[tuple[str, Formula], ...]
    operands: tuple[Operand, ...]  # in the order of the kernel's accessors
    span: Span
    loops: Loops = ()
    aliased: bool = False  # two operands may be the same elements, and one of them is written; see `Variant.aliased`


@dataclass(frozen=True)
class If:
    condition: Formula
    then: Block
    otherwise: Block = ()


@dataclass(frozen=True)
class For:
    """As Python's `range`, evaluated once. The step is not 0, and the body does not set the variable."""

    name: str
    begin: Formula
    end: Formula
    step: Formula
    body: Block


@dataclass(frozen=True)
class Loop:
    """Repeats until a `break`."""

    body: Block


@dataclass(frozen=True)
class Jump:
    kind: Literal["break", "continue", "return"]  # of the innermost loop, or of the whole program


Statement: TypeAlias = Set | Fetch | Guard | Allocate | Free | Fill | Swap | Launch | If | For | Loop | Jump
Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True)
class Temporary:
    name: str
    label: str  # as the source names it
    element: ElementType
    axes: int
    is_cell: bool = False  # it holds a scalar variable, or one of a struct or a fixed array


@dataclass(frozen=True)
class Constant:
    """Passed as a value parameter is."""

    name: str
    type: Type
    value: Value


@dataclass(frozen=True)
class Note:
    """What fusion did from a line on, or why it did not."""

    line: int
    text: str
    is_fused: bool


@dataclass(frozen=True)
class Program:
    """The programs that it calls have been written into it."""

    signature: Signature  # without a domain or sites
    kernels: tuple[Signature, ...]
    temporaries: tuple[Temporary, ...]
    constants: tuple[Constant, ...]
    # The guards that the arguments alone decide, with the `Set`s and control flow that they need. It runs first.
    checks: Block
    body: Block
    overwritten: frozenset[str] = frozenset()  # the parameters whose old contents can never matter
    applies: Formula = 1  # of the arguments, once the checks have passed: a fused program serves only such calls
    # Likewise: unless this is 0, the device must have so many bytes free beside the arguments, or all ranks together.
    room: Formula = 0
    notes: tuple[Note, ...] = ()
    origins: tuple[str, ...] = ()  # of the first kernels; see `tree.Kernel.origin`
    keyword: str = "program"  # in messages; a kernel's derivative speaks as the kernel does


def blocks_of(statement: Statement) -> tuple[Block, ...]:
    if isinstance(statement, If):
        return statement.then, statement.otherwise
    return (statement.body,) if isinstance(statement, For | Loop) else ()


def map_blocks(statement: Statement, function: Callable[[Block], Block]) -> Statement:
    if isinstance(statement, If):
        return If(statement.condition, function(statement.then), function(statement.otherwise))
    return replace(statement, body=function(statement.body)) if isinstance(statement, For | Loop) else statement


def walk(block: Block) -> Iterator[Statement]:
    """Each statement, before those inside it."""
    pending = list(reversed(block))
    while pending:
        yield (statement := pending.pop())
        for inner in reversed(blocks_of(statement)):
            pending += reversed(inner)
