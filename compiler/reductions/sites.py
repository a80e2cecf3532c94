"""The statements that update a `reduce` buffer, and what their indices follow from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from krn.compiler import build, ir
from krn.compiler.linear import linear
from krn.compiler.traverse import (
    accesses_in,
    assigned_in,
    blocks_of,
    has_more_nodes,
    substitute,
    variables_in,
    walk,
)
from krn.compiler.uniformity import variation
from krn.compiler.writer import Writer
from krn.dsl.types import Scalar, is_half

MAX_UPDATES, MAX_FOLDS = 128, 32  # of one buffer, if its updates are to be folds
_MAX_NODES = 400


def reductions_in(block: ir.Block) -> dict[ir.Memory, list[ir.Reduce]]:
    found: dict[ir.Memory, list[ir.Reduce]] = {}
    for access in accesses_in(block):
        if isinstance(access, ir.Reduce):
            found.setdefault(access.place.memory, []).append(access)
    return found


def is_float(sites: Sequence[ir.Reduce], *ops: str) -> bool:
    """Whether a buffer's updates apply one of these operators to floats."""
    return sites[0].op in ops and sites[0].value.type.is_float


def part_number(place: ir.Place) -> int:
    """Which scalar of its element it is. A `reduce` has scalars or complex numbers."""
    return int(place.path == ("im",))


def old_value(out: Writer, place: ir.Place, type_: Scalar) -> ir.Expr:
    """In the type of the terms, which for halves is f32."""
    element = place.memory.element
    return build.cast(out.load("old", element if is_half(element) else type_, place), type_)


def as_element(place: ir.Place, total: ir.Expr) -> ir.Expr:
    return build.cast(total, element) if is_half(element := place.memory.element) else total


def surely_differ(a: Sequence[ir.Expr], b: Sequence[ir.Expr]) -> bool:
    """Whether two lists of indices are a constant apart."""
    pairs = zip(map(linear, a), map(linear, b), strict=True)
    return any(first.terms == second.terms and first != second for first, second in pairs)


def with_loops(block: ir.Block, loops: tuple[ir.For | ir.Loop, ...] = ()) -> Iterator[Site]:
    for statement in block:
        yield Site(statement, loops)
        around = (*loops, statement) if isinstance(statement, ir.For | ir.Loop) else loops
        for inner in blocks_of(statement):
            yield from with_loops(inner, around)


@dataclass(frozen=True)
class Site:
    statement: ir.Statement
    loops: tuple[ir.For | ir.Loop, ...]  # around it, from the outermost


class Indices:
    """Looks through a kernel's `let`s."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self._kernel, self._values = kernel, dict[ir.Var, ir.Expr]()
        assigned = assigned_in(kernel.body)
        for statement in walk(kernel.body):
            if isinstance(statement, ir.Let) and statement.var not in assigned:
                value = self.inlined(statement.value)
                if not has_more_nodes(value, _MAX_NODES) and assigned.isdisjoint(variables_in(value)):
                    self._values[statement.var] = value

    def inlined(self, expr: ir.Expr) -> ir.Expr:
        return substitute(expr, self._values)

    def of(self, site: ir.Reduce) -> tuple[ir.Expr, ...]:
        return tuple(map(self.inlined, site.place.indices))

    def are_fixed(self, *exprs: ir.Expr) -> bool:
        """Whether they have one value throughout a launch."""
        return variables_in(*map(self.inlined, exprs)) <= {*self._kernel.scalars}

    def follow_data(self, sites: Sequence[ir.Reduce]) -> bool:
        """Whether what a buffer holds decides where some update goes."""
        from_data = variation(self._kernel.body, self._kernel.buffers)
        return any(from_data.varies(index) for site in sites for index in site.place.indices)
