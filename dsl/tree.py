"""The typed tree: one kernel or program with its types and `const` parameters fixed, and all that it calls.

Every name is resolved, every literal has a type, and constants stand as their values. Implicit conversions are
`Cast` nodes, except where a node says otherwise. Nodes compare by identity.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from krn.dsl.source import Span
from krn.dsl.types import Border, ElementType, Filled, Id, Mode, Type, Value

FoldOperator: TypeAlias = Literal["add", "mul", "min", "max", "or", "and"]

# A `local` array has the mode "local": it allows loads, stores and atomics.


@dataclass(frozen=True, eq=False)
class Node:
    span: Span


@dataclass(frozen=True, eq=False)
class Variable(Node):
    """A value parameter, a shape symbol, a domain or loop variable, a `let` or a `var`."""

    name: str
    type: Type
    mutable: bool = False


@dataclass(frozen=True, eq=False)
class Reduction:
    op: str | Function  # add mul and or xor min max, or the user's function
    identity: Value  # of one element


@dataclass(frozen=True, eq=False)
class Accessor(Node):
    """A name for memory: a kernel's or a function's parameter, a `local` array, or a span."""

    name: str
    mode: Mode
    element: ElementType
    # Each an i64. None for a stack's or a span's only axis, whose length is not declared.
    dims: tuple[Expr | None, ...]
    by: tuple[Id | None, ...]  # for each axis
    borders: tuple[Border | Filled, ...] = ()  # empty, or one for each axis
    # For each axis, the i64 range that one work-item may touch, or None for all of it. Named windows are expanded.
    window: tuple[tuple[Expr, Expr] | None, ...] | None = None
    reduction: Reduction | None = None


# Expressions


@dataclass(frozen=True, eq=False)
class Typed(Node):
    type: Type


@dataclass(frozen=True, eq=False)
class Constant(Typed):
    value: Value
    is_product: bool = False  # the result of a `*`


@dataclass(frozen=True, eq=False)
class Name(Typed):
    variable: Variable


@dataclass(frozen=True, eq=False)
class Element(Typed):
    """`a[i, j]`, or a bare `a` without axes. With fewer indices than axes, the type is a fixed array.

    An index keeps its own integer or id type.
    """

    accessor: Accessor
    indices: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Index(Typed):
    """Into a fixed array, with some or all of its axes."""

    base: Expr
    indices: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Field(Typed):
    base: Expr
    name: str


@dataclass(frozen=True, eq=False)
class Construct(Typed):
    """An array from its items along the first axis, or a struct; `parts` are in the order written."""

    parts: tuple[tuple[int | str, Expr], ...]  # each with its position or its field's name


@dataclass(frozen=True, eq=False)
class Cast(Typed):
    """Between scalars and ids, to a complex type, or element by element between arrays of one shape."""

    operand: Expr


@dataclass(frozen=True, eq=False)
class Link(Typed):
    """One step of a `Chain`.

    The value so far is first widened to the element type in `type`, which `operand` has already, unless it is a
    shift's count. Where `type` is an array, either side may be a scalar. `span` covers the chain up to here.
    """

    op: str  # add sub mul div mod and or xor shl shr
    operand: Expr


@dataclass(frozen=True, eq=False)
class Chain(Typed):
    """Binary operators applied from the left. It is flat, so that its length costs no depth."""

    first: Expr
    links: tuple[Link, ...]


@dataclass(frozen=True, eq=False)
class Logical(Typed):
    """`&&` or `||`, which stop at the first operand that decides."""

    op: Literal["and", "or"]
    operands: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Conditional(Typed):
    condition: Expr
    then: Expr
    otherwise: Expr


@dataclass(frozen=True, eq=False)
class Builtin(Typed):
    """A pure built-in by its name in the language, or `neg`, `not` (both ! and ~), `eq ne lt le gt ge`.

    All operands share one element type; `min` and `max` have two. Each is a scalar or an array of one shape,
    and all but `dot`, `cross` and `norm` work element by element. `bitcast` has one operand.

    `fold add` and so on, for each `FoldOperator`, combine the elements of one array in row-major order. `whole_power`
    is a `**` whose second operand is an i64 constant, which is not negative for integers. `rounded` is its operand,
    with no trace of how that was computed, as if it were a parameter. `re` and `im` take complex arrays.

    `spread` repeats one value, of any type, into an array. `select` is a `?:` whose condition is an array: it has that
    and two values of any type, which are both evaluated. `stop_gradient` is its operand, of any type.
    `recalled` is its first operand, and has the derivative of its second.
    """

    name: str
    operands: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Length(Typed):
    """`len` of a span, or of an accessor's axis."""

    view: View
    axis: int = 0


@dataclass(frozen=True, eq=False)
class Position(Typed):
    kind: Literal["local_id", "group_id"]
    axis: int


@dataclass(frozen=True, eq=False)
class Range:
    """The bounds and the step are i64."""

    variable: Variable
    begin: Expr
    end: Expr
    step: Expr | None = None


@dataclass(frozen=True, eq=False)
class Fold(Typed):
    """Over scalars or, element by element, arrays. A range may use the variables of those before it.

    `argmin` and `argmax` have one range and scalar values. A function takes values of any type, and has an `identity`.
    """

    op: FoldOperator | Literal["argmin", "argmax"] | Function
    ranges: tuple[Range, ...]
    value: Expr
    condition: Expr | None = None  # `value` is evaluated only where this holds
    identity: Expr | None = None


@dataclass(frozen=True, eq=False)
class Call(Typed):
    """An `inout` parameter's argument is a place: a `Name` or an `Element`, under any `Field`s and `Index`es."""

    function: Function  # which has a result
    arguments: tuple[Expr | View, ...]


@dataclass(frozen=True, eq=False)
class Atomic(Typed):
    op: str  # add min max and or xor exchange cas load
    target: Expr  # a scalar place in an `Element`
    operands: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Collective(Typed):
    """`group_sum`, `group_min`, `group_max` or `group_scan` of a number."""

    op: Literal["add", "min", "max", "scan"]
    operand: Expr


@dataclass(frozen=True, eq=False)
class Push(Typed):
    stack: Accessor
    value: Expr


Expr: TypeAlias = (
    Constant | Name | Element | Index | Field | Construct | Cast | Chain | Logical | Conditional | Builtin
    | Length | Position | Fold | Call | Atomic | Collective | Push
)  # fmt: skip


# Views: what a span's name, a function's accessor parameter or `len` is given


@dataclass(frozen=True, eq=False)
class Whole(Node):
    accessor: Accessor


@dataclass(frozen=True, eq=False)
class Row(Node):
    """`a[i]`, with fewer indices than axes. `row[j]` is `a[i, j]`, with its borders, and is checked only then."""

    accessor: Accessor
    indices: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Slice(Node):
    """`a[r]`, `a[2..5]` or `a[i, 2..5]`: a range of the last axis."""

    base: View
    leading: tuple[Expr, ...]  # an index for each axis but the last
    bounds: Expr  # of type `range`


@dataclass(frozen=True, eq=False)
class Alloc(Node):
    stack: Accessor
    count: Expr  # an i64


View: TypeAlias = Whole | Row | Slice | Alloc


# Statements


@dataclass(frozen=True, eq=False)
class Let(Node):
    variable: Variable
    value: Expr | None  # None zeroes it


@dataclass(frozen=True, eq=False)
class LetView(Node):
    accessor: Accessor
    view: View


@dataclass(frozen=True, eq=False)
class Local(Node):
    accessor: Accessor


@dataclass(frozen=True, eq=False)
class Assign(Node):
    """`target = value`, or `target op= value`. The target's indices are evaluated first, and once.

    With an `op`, `value` is as a `Link`'s operand.
    """

    target: Expr  # a place
    value: Expr
    op: str | None = None
    # In `a[j] = f(a[j], v)` without side effects, where `f` is `min`, `max` or a function: which argument is `a[j]`.
    reread: int | None = None


@dataclass(frozen=True, eq=False)
class Contribute(Node):
    """An update of a `reduce` accessor. A scalar `value` goes to each element of an array `target`."""

    target: Expr  # a place in an `Element`
    value: Expr


@dataclass(frozen=True, eq=False)
class If(Node):
    arms: tuple[tuple[Expr, Block], ...]  # the `if` and each `else if`
    otherwise: Block


@dataclass(frozen=True, eq=False)
class For(Node):
    range: Range
    body: Block


@dataclass(frozen=True, eq=False)
class While(Node):
    condition: Expr
    body: Block


@dataclass(frozen=True, eq=False)
class Jump(Node):
    kind: Literal["break", "continue", "return"]
    value: Expr | None = None


@dataclass(frozen=True, eq=False)
class Invoke(Node):
    """A call of a function without a result."""

    function: Function
    arguments: tuple[Expr | View, ...]


@dataclass(frozen=True, eq=False)
class Discard(Node):
    """A call whose result is not used."""

    value: Expr


@dataclass(frozen=True, eq=False)
class Assert(Node):
    condition: Expr
    message: str | None


@dataclass(frozen=True, eq=False)
class Print(Node):
    items: tuple[str | Expr, ...]


@dataclass(frozen=True, eq=False)
class Barrier(Node):
    pass


# Statements of programs


@dataclass(frozen=True, eq=False)
class Buffer(Node):
    """A temporary of zeros. Its dimensions are any i64s, and are evaluated here."""

    accessor: Accessor


@dataclass(frozen=True, eq=False)
class Subscript(Node):
    """Of i64s: `begin..end`; without an end one index, whose axis is dropped; without either, the whole axis."""

    begin: Expr | None = None
    end: Expr | None = None


@dataclass(frozen=True, eq=False)
class Region(Node):
    """What a launch passes for an accessor."""

    base: Accessor | Variable
    subscripts: tuple[Subscript, ...] = ()  # none for all of it, or else one for each axis
    shape: tuple[Expr, ...] = ()  # i64s: all of it, with these dimensions in the place of its own


@dataclass(frozen=True, eq=False)
class Launch(Node):
    callee: Kernel | Program
    arguments: tuple[Expr | Region, ...]  # for each parameter
    symbols: tuple[Expr | None, ...]  # for each symbol; None takes it from the arguments' shapes
    prologue: Block = ()  # `Let`s that the arguments use, and that each work-item evaluates


@dataclass(frozen=True, eq=False)
class Over(Node):
    """A kernel written in place, which sees the program's names. A bound is as a kernel's, but over any fixed i64s."""

    name: str  # of the program that it is written in
    domain: tuple[Range, ...]
    group: tuple[int, ...] | None
    body: Block


@dataclass(frozen=True, eq=False)
class Swap(Node):
    first: Accessor
    second: Accessor


# Only `compiler.program` makes the next three.


@dataclass(frozen=True, eq=False)
class Alias(Node):
    """Names a region, as an inlined program's parameter does. The shapes must agree."""

    accessor: Accessor
    region: Region
    callee: str
    apart: tuple[Accessor, ...] = ()  # those that it must not overlap


@dataclass(frozen=True, eq=False)
class Fetch(Node):
    """Defines a variable of the host as a value that lies on the device."""

    variable: Variable
    cell: Accessor | Variable


@dataclass(frozen=True, eq=False)
class Fill(Node):
    accessor: Accessor
    value: Constant  # of each element


Statement: TypeAlias = (
    Let | LetView | Local | Assign | Contribute | If | For | While | Jump | Invoke | Discard | Assert | Print | Barrier
    | Buffer | Launch | Over | Swap | Alias | Fetch | Fill
)  # fmt: skip
Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Function(Node):
    """A shape symbol takes the length of the first axis where it stands alone; each access is checked by itself."""

    name: str
    parameters: tuple[Variable | Accessor, ...]  # an `inout` one is mutable
    symbols: tuple[Variable, ...]
    result: Type | None
    body: Block


@dataclass(frozen=True, eq=False)
class Kernel(Node):
    """Dimensions and domain bounds use only integer constants, parameters and symbols, in `Chain`, `Cast`,
    `Conditional`, `Logical` and `Builtin` nodes. Without a group, a bound may also add multiples of earlier axes, and
    take `min`, `max` and `clamp` of those, or divide them by a positive constant.
    """

    name: str
    parameters: tuple[Variable | Accessor, ...]  # without the `const` ones
    symbols: tuple[Variable, ...]  # in order of appearance
    domain: tuple[Range, ...]
    group: tuple[int, ...] | None  # one size for each axis of the domain
    body: Block
    # Of an imported one: stands for its sources, types and constants, in any module and process. A copy has none.
    origin: str = field(default="", init=False)

    @property
    def is_standard(self) -> bool:
        return self.origin.startswith("std.")


@dataclass(frozen=True, eq=False)
class Program(Node):
    """Its parameters are as a kernel's, but have no windows. A border applies to its own loads, in any mode."""

    name: str
    parameters: tuple[Variable | Accessor, ...]
    symbols: tuple[Variable, ...]
    body: Block
    # Of a standard one that is linear: gives its sibling `NAME_adjoint`. A copy has none.
    adjoint: Callable[[], Kernel | Program] | None = field(default=None, init=False)
