"""How a body's accesses move through memory when one variable steps."""

from __future__ import annotations

from collections.abc import Iterator, Set
from enum import Enum
from itertools import islice

from krn.compiler import build, ir
from krn.compiler.linear import linear
from krn.compiler.traverse import MemoryAccess, blocks_of, subexpressions, substitute, variables_in, walk
from krn.compiler.uniformity import variation
from krn.dsl.layout import scalars_in
from krn.dsl.types import I64

NEAR = 4  # scalars; up to this distance, shuffles beat single accesses
_MAX_INLINED_NODES = 64
_LOOP_WEIGHT = 8


class Stride(Enum):
    FIXED = "fixed"
    CONTIGUOUS = "contiguous"
    NEAR = "near"  # a few scalars apart, or backwards
    RECORDS = "records"  # further, but by a constant
    ROWS = "rows"  # by a distance that the launch fixes
    SCATTERED = "scattered"


class Strides:
    def __init__(self, body: ir.Block, var: ir.Var) -> None:
        self.var = var
        self.variation = variation(body, [var])
        self._definitions: dict[ir.Var, ir.Expr] = {}
        for statement in walk(body):
            if isinstance(statement, ir.Let) and statement.var.type == I64 and not statement.var.mutable:
                value = self.inlined(statement.value)
                is_short = next(islice(subexpressions(value), _MAX_INLINED_NODES, None), None) is None
                if is_short and not any(used.mutable for used in variables_in(value)):
                    self._definitions[statement.var] = value

    def inlined(self, expr: ir.Expr) -> ir.Expr:
        return substitute(expr, self._definitions)

    def closed(self, place: ir.Place, known: Set[ir.Var]) -> ir.Place | None:
        """The place in terms of `known` alone, if it is always touched."""
        indices = tuple(map(self.inlined, place.indices))
        steps = [step for step in place.path if not isinstance(step, str)]
        if place.when == ir.TRUE and variables_in(*indices, *steps) <= known:
            return ir.Place(place.memory, indices, place.path)
        return None

    def step(self, index: ir.Expr) -> int | None:
        form = linear(self.inlined(index))
        if any(map(self.variation.varies, form.without(self.var).terms)):
            return None
        return form.coefficient(self.var)

    def pattern(self, place: ir.Place) -> Stride:
        steps = [step for step in map(self.step, place.indices) if step is not None]
        inside = [step for step in place.path if not isinstance(step, str)]
        if len(steps) < len(place.indices) or any(map(self.variation.varies, inside)):
            return Stride.SCATTERED
        elements = build.integer_value(build.total(map(build.mul, place.memory.strides, steps)))
        if elements is None:
            return Stride.ROW
        distance = elements * scalars_in(place.memory.element)
        if distance in (0, 1):
            return Stride.UNIT if distance else Stride.ZERO
        return Stride.NEAR if abs(distance) <= NEAR else Stride.CONSTANT


def weighted(block: ir.Block, weight: int = 1) -> Iterator[tuple[ir.Statement, int]]:
    """Each statement outside the rare paths, with a guess at how often it runs."""
    for statement in block:
        yield statement, weight
        if not (isinstance(statement, ir.If) and statement.rare):
            for inner in blocks_of(statement):
                yield from weighted(inner, weight * (_LOOP_WEIGHT if isinstance(statement, ir.For | ir.Loop) else 1))


def buffer_accesses(block: ir.Block) -> Iterator[tuple[MemoryAccess, int]]:
    for statement, weight in weighted(block):
        if isinstance(statement, MemoryAccess) and statement.place.memory.space == ir.Space.BUFFER:
            yield statement, weight
