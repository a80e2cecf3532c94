"""The syntax tree: what was written, before names and types are resolved. Equality ignores positions."""

from __future__ import annotations

from dataclasses import dataclass, field
from fractions import Fraction
from typing import TypeAlias

from krn.dsl.source import Span


@dataclass(frozen=True)
class Node:
    span: Span = field(compare=False)


@dataclass(frozen=True)
class Expr(Node):
    depth: int = field(default=0, compare=False, kw_only=True)  # how deeply it nests


@dataclass(frozen=True)
class Name(Expr):
    text: str


@dataclass(frozen=True)
class Imaginary:
    factor: Fraction


@dataclass(frozen=True)
class Literal(Expr):
    value: bool | int | Fraction | Imaginary | str


@dataclass(frozen=True)
class Array(Expr):
    items: tuple[Expr, ...]


@dataclass(frozen=True)
class Several(Expr):
    """`(a, b)`."""

    items: tuple[Expr, ...]


@dataclass(frozen=True)
class Unary(Expr):
    symbol: str
    operand: Expr


@dataclass(frozen=True)
class Chain(Expr):
    """Binary operators of one precedence. A `**` stands alone."""

    symbols: tuple[str, ...]
    operands: tuple[Expr, ...]


@dataclass(frozen=True)
class Conditional(Expr):
    """`a ? b : c ? d : e` has two conditions and three values."""

    conditions: tuple[Expr, ...]
    values: tuple[Expr, ...]


@dataclass(frozen=True)
class Member(Expr):
    base: Expr
    name: Name


@dataclass(frozen=True)
class Index(Expr):
    base: Expr
    subscripts: tuple[Expr, ...]


@dataclass(frozen=True)
class Interval(Expr):
    """`a..b` as a subscript. A bare `..` has no bounds."""

    bounds: tuple[Expr, ...]


@dataclass(frozen=True)
class Call(Expr):
    callee: Expr
    arguments: tuple[Expr, ...]


@dataclass(frozen=True)
class Named(Expr):
    """`name = value` as an argument."""

    name: Name
    value: Expr


@dataclass(frozen=True)
class Range(Node):
    name: Name
    begin: Expr
    end: Expr
    step: Expr | None


@dataclass(frozen=True)
class Fold(Expr):
    callee: Expr
    arguments: tuple[Expr, ...]  # the last is the one that the ranges follow
    ranges: tuple[Range, ...]
    condition: Expr | None


@dataclass(frozen=True)
class Dimension(Node):
    size: Expr
    by: Type | None


@dataclass(frozen=True)
class Type(Node):
    path: tuple[Name, ...]
    dims: tuple[Dimension, ...] | None  # None without brackets


@dataclass(frozen=True)
class Results(Node):
    """`-> (f32, i64)`."""

    types: tuple[Type, ...]


@dataclass(frozen=True)
class Declare(Node):
    keyword: str  # let var local const
    name: Name
    type: Type | None
    value: Expr | None


@dataclass(frozen=True)
class Unpack(Node):
    """`let (a, b) = value;`."""

    keyword: str  # let var
    names: tuple[Name, ...]
    value: Expr


@dataclass(frozen=True)
class Assign(Node):
    target: Expr
    symbol: str  # without its `=`
    value: Expr


@dataclass(frozen=True)
class Evaluate(Node):
    value: Expr


@dataclass(frozen=True)
class Block(Node):
    statements: tuple[Statement, ...]


@dataclass(frozen=True)
class If(Node):
    conditions: tuple[Expr, ...]
    blocks: tuple[Block, ...]  # one more than the conditions if there is an `else`


@dataclass(frozen=True)
class Loop(Node):
    head: Range | Expr  # of a `for`, or of a `while`
    body: Block


@dataclass(frozen=True)
class Jump(Node):
    keyword: str
    value: Expr | None


@dataclass(frozen=True)
class Buffer(Node):
    name: Name
    type: Type
    border: Clause | None


@dataclass(frozen=True)
class Over(Node):
    domain: tuple[Range, ...]
    group: Clause | None
    body: Block


Statement: TypeAlias = Declare | Unpack | Assign | Evaluate | Block | If | Loop | Jump | Buffer | Over


@dataclass(frozen=True)
class Clause(Node):
    """A mode, a window, a border, a default, a group or a list of type parameters."""

    kind: str
    name: Name | None
    arguments: tuple[Expr, ...]


@dataclass(frozen=True)
class Parameter(Node):
    """Also a struct's field."""

    name: Name
    type: Type
    qualifier: str = ""  # const inout
    mode: Clause | None = None
    window: Clause | None = None
    border: Clause | None = None
    default: Expr | None = None


@dataclass(frozen=True)
class Routine(Node):
    keyword: str  # kernel program fn
    name: Name
    generics: tuple[Name, ...]
    parameters: tuple[Parameter, ...]
    result: Type | Results | None
    domain: tuple[Range, ...]
    group: Clause | None
    body: Block


@dataclass(frozen=True)
class TypeDefinition(Node):
    name: Name
    fields: tuple[Parameter, ...] | None  # None for an id


@dataclass(frozen=True)
class Import(Node):
    name: Name
    path: str  # a file's, or a standard module's name
    standard: bool


Item: TypeAlias = Routine | TypeDefinition | Import | Declare


@dataclass(frozen=True)
class File:
    items: tuple[Item, ...]
    comments: tuple[Span, ...]  # those that start their line


def names_in(expression: Expr) -> list[Name]:
    """The names that stand alone, in the order written. A callee is not one, nor is `a` in `a.b`."""
    parts: tuple[Expr, ...] = ()
    match expression:
        case Name():
            return [expression]
        case Unary(_, _, part) | Named(_, _, part):
            parts = (part,)
        case Array(_, items) | Chain(_, _, items) | Interval(_, items) | Call(_, _, items):
            parts = items
        case Conditional(_, conditions, values):
            parts = (*[part for arm in zip(conditions, values, strict=False) for part in arm], values[-1])
        case Index(_, base, subscripts):
            parts = (base, *subscripts)
    return [name for part in parts for name in names_in(part)]


def joined(first: Span, last: Span) -> Span:
    return Span(first.source, first.line, first.column, last.end_line, last.end_column)
