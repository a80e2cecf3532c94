"""Stages: IR over a domain, on buffers that count by their names.

In a stage there are no checks and no exits. A loop that may end early is *guarded*: its whole body is under a condition
that only that body can change. A `while` is a guarded loop up to `FOREVER`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from krn.compiler import build, ir
from krn.compiler.lowering import domains, values
from krn.compiler.traverse import accesses_in, assigned_in, defined_by, variables_in, walk, without_lines
from krn.dsl.types import I64, Scalar, Type

FOREVER = build.const(I64.highest)
MAX_AXES = 6
Storage: TypeAlias = str | ir.Memory


class Range(NamedTuple):
    """The bounds may use the ranges before it."""

    var: ir.Var
    begin: ir.Expr
    end: ir.Expr

    @property
    def length(self) -> ir.Expr:
        return build.op("max", build.sub(self.end, self.begin), 0)


class Group(NamedTuple):
    sizes: tuple[int, ...]
    local_ids: tuple[ir.Var, ...]
    group_ids: tuple[ir.Var, ...]


@dataclass(frozen=True)
class Stage:
    """One launch."""

    name: str
    domain: tuple[Range, ...]
    body: ir.Block
    group: Group | None = None


def storage(memory: ir.Memory) -> Storage:
    """Equal for the memories of one parameter or temporary, which may differ in their borders."""
    return memory.name if memory.space in (ir.Space.BUFFER, ir.Space.ARGUMENT) else memory


def is_private(memory: ir.Memory) -> bool:
    return memory.space in (ir.Space.PRIVATE, ir.Space.TABLE)


def moved(place: ir.Place, memory: ir.Memory) -> ir.Place:
    """The same element of another memory of that shape, under the same border."""
    borders = place.memory.borders
    return replace(place, memory=replace(memory, borders=borders) if borders != memory.borders else memory)


def guard_of(loop: ir.For) -> ir.If | None:
    match () if loop.fold else without_lines(loop.body):
        case [ir.If(condition, then, ()) as guard] if loop.var not in (used := variables_in(condition)):
            return guard if loop.end == FOREVER or not used.isdisjoint(assigned_in(then)) else None
    return None


def carried_by(block: ir.Block) -> list[ir.Var]:
    """The outer variables that it assigns, in order."""
    statements = list(walk(block))
    own = set(map(defined_by, statements))
    return list({each.var: None for each in statements if isinstance(each, ir.Assign) and each.var not in own})


def outer_arrays(block: ir.Block, kind: type = object) -> list[ir.Memory]:
    """The private arrays from outside that it touches with that kind of statement, in order."""
    own = {each.memory for each in walk(block) if isinstance(each, ir.Allocate)}
    memories = (each.place.memory for each in accesses_in(block) if isinstance(each, kind))
    return list({memory: None for memory in memories if memory.space == ir.Space.PRIVATE and memory not in own})


def over_elements(memory: ir.Memory) -> tuple[tuple[Range, ...], tuple[ir.Expr, ...]]:
    """A domain with a work-item for each element, and its indices."""
    domain = tuple(Range(ir.Var(name, I64), build.ZERO, n) for name, n in zip("ijklmn", memory.extents, strict=False))
    return domain, tuple(own.var for own in domain)


def columns(type_: Type) -> Iterator[tuple[tuple[str, ...], tuple[int, ...], Scalar]]:
    """Each chain of fields that leads to floats, with the axes along it."""
    return (column for column in values.columns(type_) if column[2].is_float)


def has_floats(type_: Type) -> bool:
    return any(True for _ in columns(type_))


def extremes(expr: ir.Expr, ranges: Sequence[Range], fixed: Iterable[ir.Var]) -> tuple[ir.Expr, ir.Expr] | None:
    """Bounds on an i64, both included, from the `fixed` variables alone and in a form that the host can evaluate."""
    known = set(fixed)
    if is_formula(expr, known):
        return expr, expr
    if isinstance(expr, ir.Var):
        own = next((own for own in ranges if own.var is expr), None)
        low, high = (extremes(bound, ranges, known) for bound in own[1:]) if own else (None, None)
        return (low[0], build.sub(high[1], 1)) if low and high else None
    assert isinstance(expr, ir.Op)
    if expr.type != I64 or expr.name not in ("add", "sub", "neg", "mul", "div", "min", "max"):
        return None
    a, b = (extremes(arg, ranges, known) for arg in (expr.args[0], expr.args[-1]))
    if not a or not b or (expr.name == "div" and (build.integer_value(expr.args[1]) or 0) <= 0):
        return None
    if expr.name == "neg":
        return build.op("neg", a[1]), build.op("neg", a[0])
    if expr.name == "mul":
        (factor, same), ends = (a, b) if a[0] == a[1] else (b, a)
        first, last = (build.mul(end, factor) for end in ends)
        if (number := build.integer_value(factor)) is not None and factor == same:
            return (first, last) if number >= 0 else (last, first)
        return (build.op("min", first, last), build.op("max", first, last)) if factor == same else None
    b = b[::-1] if expr.name == "sub" else b
    return build.op(expr.name, a[0], b[0]), build.op(expr.name, a[1], b[1])


_ON_THE_HOST = frozenset({"add", "sub", "mul", "neg", "abs", "min", "max", "cast", "select", "and", "or", "xor", "not"})
_ON_THE_HOST |= {"shl", "shr", "eq", "ne", "lt", "le", "gt", "ge"}


def is_formula(expr: ir.Expr, fixed: set[ir.Var]) -> bool:
    """Whether the host can evaluate it, with no fault."""
    if expr.type.is_float or not isinstance(expr, ir.Op):
        return not expr.type.is_float and (isinstance(expr, ir.Const) or expr in fixed)
    divides = expr.name in ("div", "mod") and bool(build.integer_value(expr.args[1]))
    return (divides or expr.name in _ON_THE_HOST) and all(is_formula(arg, fixed) for arg in expr.args)


def box_of(domain: Sequence[Range]) -> tuple[Range, ...]:
    """Fixed bounds around those of a kernel's domain."""
    box = list[Range]()
    for own in domain:
        box.append(Range(own.var, *domains.around(box, own.begin, own.end)))
    return tuple(box)
