"""The IR: what one work-item does, in scalars, with structured control flow and no calls.

Expressions are pure and total, so they can be evaluated anywhere that their variables hold the same values. All that
touches memory is a statement. Variables, labels and memories compare by identity, and their names need not be unique.
Each variable and label has one definition, and is visible from there to the end of its block.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Literal, TypeAlias

from krn.compiler.binning import Binning
from krn.dsl.source import Span
from krn.dsl.types import BOOL, I64, Border, ElementType, Number, Scalar, Struct

if TYPE_CHECKING:
    from krn.compiler.nest.model import Stage
    from krn.compiler.nest.pipelines import Pipeline

# Expressions


@dataclass(frozen=True, eq=False)
class Var:
    name: str
    type: Scalar
    mutable: bool = False


@dataclass(frozen=True, eq=False)
class Const:
    value: Number
    type: Scalar

    # By text, so that 0.0 and -0.0 differ and a NaN equals itself.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and self.type == other.type and repr(self.value) == repr(other.value)

    def __hash__(self) -> int:
        return hash(repr(self.value))


@dataclass(frozen=True)
class Op:
    """An operation with the meaning that the language gives it; integer `div` and `mod` by zero give 0.

    Operands have the result's type, but for those noted:

    - `add sub mul div mod neg abs min max` on numbers; `and or xor not` on integers and bools
    - `shl shr`, whose count has any integer type; `popcount clz mulhi`
    - `eq ne lt le gt ge`, `isnan isinf`, and `inside(i, n)`, which is `0 <= i < n` for an `n` that is not negative
    - `select(condition, a, b)`; `cast` and `bitcast` from any type
    - `fma floor ceil round trunc sqrt copysign`, and those in `APPROXIMATE`
    - `trips(begin, end, step)`, the length of Python's `range`, which is gone before a back end sees the kernel

    On floats, `min` and `max` pass over a NaN and put -0.0 below 0.0, so the order of their operands does not matter.
    A half is only selected, bitcast, and cast to and from f32; `build.op` writes all else in those terms.
    A back end never fuses or reorders float operations by itself, unless the kernel has `fast_math`.
    """

    name: str
    args: tuple[Expr, ...]
    type: Scalar


Expr: TypeAlias = Var | Const | Op
TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)
APPROXIMATE = frozenset({
    "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "sin", "cos", "tan",
    "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "erf", "erfc", "lgamma", "cbrt", "hypot",
})  # fmt: skip


# Memory


class Space(Enum):
    BUFFER = "buffer"  # one of the kernel's pointers
    ARGUMENT = "argument"  # a struct or an array in the argument block, in the field of the memory's name
    TABLE = "table"  # constants
    LOCAL = "local"  # shared by a work-group
    PRIVATE = "private"  # a work-item's own


@dataclass(frozen=True, eq=False)
class Memory:
    """Elements in C layout. A bool takes one byte, and any but 0 loads as true.

    The expressions are i64, and use only the kernel's scalars. An element is at `shift + sum(indices * strides)`.
    """

    name: str
    space: Space
    element: ElementType  # a scalar in a table or a private array
    extents: tuple[Expr, ...]  # no index reaches these; constants in a table or a private array
    strides: tuple[Expr, ...]
    writable: bool = True
    values: tuple[Number, ...] = ()  # a table's, row-major
    # A local array whose size the launch fixes lies this many bytes into the group's dynamic local memory.
    dynamic_offset: Expr | None = None
    borders: tuple[Border, ...] = ()  # gone before a back end sees the kernel
    shift: Expr = Const(0, I64)


class GhostTable(Memory):
    """Leads from a row to its place among a rank's ghosts. Few accesses take a branch that loads from one."""


@dataclass(frozen=True)
class Place:
    """One scalar in memory. Where `when` is false nothing is touched, and a load or an atomic gives zero."""

    memory: Memory
    indices: tuple[Expr, ...]  # i64, one for each axis; after `flatten` just one, which `narrow` may make i32
    path: tuple[str | Expr, ...] = ()  # into a struct element: a field's name, or an index for one axis of an array
    when: Expr = TRUE
    site: int | None = field(default=None, compare=False)  # the user's access that this belongs to


# Statements


@dataclass(frozen=True, eq=False)
class Label:
    name: str


@dataclass(frozen=True)
class Let:
    var: Var
    value: Expr


@dataclass(frozen=True)
class Assign:
    var: Var
    value: Expr


@dataclass(frozen=True)
class Allocate:
    """Brings a private array into scope, with undefined contents."""

    memory: Memory


@dataclass(frozen=True)
class Load:
    var: Var
    place: Place


@dataclass(frozen=True)
class Store:
    place: Place
    value: Expr


@dataclass(frozen=True)
class Update(Store):
    """A store of the old value combined with a term. It must be indivisible if another work-item updates the place.

    It is gone before a back end sees the kernel.
    """

    op: str  # one of `UPDATE_OPERATORS`, or else a name for a user's function
    term: Expr  # for a function: the old value, which an earlier `Load` of this block defines


UPDATE_OPERATORS = frozenset({"add", "mul", "and", "or", "xor", "min", "max"})
STRUCT_FUNCTION = "fn of structs"  # No device makes such an update indivisible, so work-items must not share it.


@dataclass(frozen=True)
class Atomic:
    """On a scalar of a buffer or a local array, with relaxed order. `var` takes the old value."""

    var: Var
    op: str  # add mul min max and or xor exchange; cas(expected, value); load(), of 32 or 64 bits
    place: Place
    operands: tuple[Expr, ...]


@dataclass(frozen=True)
class Reduce:
    """Combines `value`, of any scalar type, into a buffer by the end of the launch.

    The kernel touches that buffer in no other way and with no other `op`, so a back end may work on private copies.
    The terms for a `reduce` of halves are f32s. By the time that a back end sees them, they have their memory's type.
    """

    op: str  # add mul and or xor min max add_bins, as `build.combined` has them
    place: Place
    value: Expr


@dataclass(frozen=True)
class If:
    condition: Expr
    then: Block
    otherwise: Block = ()
    rare: bool = False  # `then` is a fault's path: keep it out of the way
    kept: bool = False  # it is rare, but every copy of the code needs it


@dataclass(frozen=True)
class BlockSum:
    """How a matrix unit adds products of halves: `terms` of them and the accumulator at once.

    Each is cut off `fraction_bits` below the greatest exponent, and their sum is rounded toward zero.
    """

    terms: int
    fraction_bits: int


@dataclass(frozen=True)
class Order:
    """How a float fold combines its terms. Every accumulator starts from the identity.

    The terms of a run go to `lanes` accumulators in turn, `adjacent` at a time. Each lane then takes in the one half
    the count away, then a quarter, and so on. A run has `runs[0]` terms; their results are combined in order, in groups
    of `runs[1]`.
    """

    lanes: int = 1  # a power of two
    runs: tuple[int, ...] = ()  # empty if all terms are one run
    adjacent: int = 1  # a power of two
    block: BlockSum | None = None  # a run's terms are added by blocks, in order


@dataclass(frozen=True)
class Combiner:
    """A user's function of two values: `body` uses only their scalars, and leaves its result in `first`.

    Once a kernel is prepared, it has only `Let`, `Assign` and `If`.
    """

    first: tuple[Var, ...]
    second: tuple[Var, ...]
    body: Block


@dataclass(frozen=True)
class Fold:
    """Says that a loop only reads memory, and combines its terms into `totals` with `op`, in an order of krn's choice.

    A filter is an `If` around the updates.
    Checks may add a fault's path to the body, so it may still assign other variables and store to private memory.
    A float total gets the same bits in every variant and schedule: all the rest follows from the source alone, and
    `order` from that and the back end.
    """

    # add mul and or xor min max; or argmin and argmax, whose totals are the best value and its first position; or
    # "function", whose last total says whether the others hold a value yet
    op: str
    totals: tuple[Var, ...]
    # A row's terms lie side by side in memory. A product's come from operands that other work-items share.
    # Few work-items reach a seldom one, if any. So it stays where it is, behind its test.
    kind: Literal["plain", "row", "product", "seldom"] = "plain"
    ragged: bool = False  # its bounds come from data
    of_halves: bool = False  # it is a row that is not ragged, and loads halves that lie side by side
    aligned: bool = False  # runs begin at multiples of their length, so that work-items with other bounds share them
    factors: Scalar | None = None  # a half that holds both factors of each term, where matrix units may take the sum
    order: Order = Order()
    combiner: Combiner | None = None  # for "function"


@dataclass(frozen=True)
class For:
    """`var` goes from `begin` up to `end` in steps of 1. Both are evaluated once, and have its type."""

    var: Var
    begin: Expr
    end: Expr
    body: Block
    fold: Fold | None = None


@dataclass(frozen=True)
class Loop:
    """Repeats until an `Exit` leaves it."""

    body: Block
    always_ends: bool = field(default=False, kw_only=True)  # the compiler's own, so no fault can make it spin


@dataclass(frozen=True)
class Scope:
    """A block that `Exit(label)` leaves: around a loop for `break`, around its body for `continue`, and so on."""

    label: Label
    body: Block


@dataclass(frozen=True)
class Exit:
    label: Label


@dataclass(frozen=True)
class Barrier:
    """All of a group reach it, or none."""

    span: Span | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Collective:
    """A barrier that also combines a number over the group; `scan` is the inclusive sum in row-major order.

    The order of a float sum depends on the back end and the group's shape alone.
    """

    var: Var
    op: Literal["add", "min", "max", "scan"]
    value: Expr
    span: Span | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Require:
    """What the language demands here. `var` says whether it holds; the checks pass replaces this statement."""

    var: Var
    site: int
    condition: Expr
    evidence: tuple[Expr, ...] = ()  # integers for the report


@dataclass(frozen=True)
class Line:
    """The statements that follow come from here."""

    span: Span


Statement: TypeAlias = (
    Let | Assign | Allocate | Load | Store | Atomic | Reduce | If | For | Loop | Scope | Exit | Barrier | Collective
    | Require | Line
)  # fmt: skip
Block: TypeAlias = tuple[Statement, ...]


# Kernels


@dataclass(frozen=True)
class Axis:
    """One axis of the domain. A back end gives `var`, and in a kernel with groups `local_id` and `group_id`."""

    var: Var
    begin: Expr  # of the whole domain; `var - begin == group_id * group size + local_id`
    end: Expr
    part_begin: Var  # the part that this launch runs, which is whole groups and never empty
    part_end: Var
    local_id: Var
    group_id: Var


@dataclass(frozen=True)
class Accumulator:
    """One element of a `reduce` accessor, as mutable variables that the body updates but does not define.

    A back end keeps a set of `totals` for each thread or lane, starts it at `identity`, and lets it run on through any
    number of work-items. To merge two sets it defines `others` and runs `merge`, which assigns `totals`. In the end
    all sets, and the old values at `places`, are merged into `places`.
    """

    places: tuple[Place, ...]  # one for each scalar in the element
    totals: tuple[Var, ...]
    identity: tuple[Const, ...]
    others: tuple[Var, ...]
    merge: Block
    op: str | None  # what `merge` applies to each scalar, or None for a user's function


@dataclass(frozen=True)
class BinnedSum(Accumulator):
    """A float sum whose totals are words; see `binning`. The body leaves those alone, and reduces into `terms` instead.

    All sets are merged before their value is added to the one place. A rank's private copy has a place for each word.
    """

    form: Binning
    terms: Memory  # stands for the sum, and has no room


@dataclass(frozen=True)
class Kernel:
    """A launch passes one block of bytes, laid out as `block`, and a pointer for each of `buffers`."""

    name: str
    span: Span
    block: Struct
    scalars: tuple[Var, ...]  # each holds the block's field of its name
    buffers: tuple[Memory, ...]
    axes: tuple[Axis, ...]  # none for one work-item
    group: tuple[int, ...] | None
    body: Block
    sizes: tuple[Var, ...] = ()  # the scalars that are never negative: shape symbols and a part's strides
    locals: tuple[Memory, ...] = ()
    accumulators: tuple[Accumulator, ...] = ()
    stages: tuple[Stage, ...] = ()  # that run beside the body, each as a phase of its own; see `reductions.methods`
    pipeline: Pipeline | None = None  # runs in the place of the body, which is then empty
    notes: tuple[str, ...] = ()  # why a `reduce` is slow, for `krn explain`
    aliased: bool = False  # two buffers may be the same; each work-item then touches only its own elements of them
    small: bool = False  # shape symbols, domain bounds and every buffer's size in elements are within ±2^30
    fast_math: bool = False
