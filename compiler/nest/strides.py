"""Facts to schedule by: how each access moves through memory when one variable steps, and what depends on what."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Set
from enum import Enum

from krn.compiler import build, ir
from krn.compiler.linear import linear
from krn.compiler.traverse import (
    MemoryAccess,
    blocks_of,
    has_more_nodes,
    place_expressions,
    substitute,
    variables_in,
    walk,
)
from krn.compiler.uniformity import variation
from krn.dsl.layout import scalars_in
from krn.dsl.types import I64, Complex

NEAR = 4  # scalars; up to this distance, shuffles beat single accesses
_MAX_INLINED_NODES = 64
_LOOP_WEIGHT = 8


class Stride(Enum):
    ZERO = "zero"
    UNIT = "unit"  # one scalar, or one complex number
    NEAR = "near"  # a few scalars, or backwards
    CONSTANT = "constant"  # further
    ROW = "row"  # a distance that the launch fixes
    UNKNOWN = "unknown"


class Strides:
    """Along one variable."""

    def __init__(self, body: ir.Block, var: ir.Var) -> None:
        self.var = var
        self.variation = variation(body, [var])
        self._definitions: dict[ir.Var, ir.Expr] = {}
        for statement in walk(body):
            if isinstance(statement, ir.Let) and statement.var.type == I64 and not statement.var.mutable:
                value = self.inlined(statement.value)
                if not has_more_nodes(value, _MAX_INLINED_NODES) and not any(v.mutable for v in variables_in(value)):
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

    def step(self, index: ir.Expr) -> ir.Expr | None:
        """By how much an index grows, if always by the same."""
        total: ir.Expr = build.ZERO
        for term, factor in linear(self.inlined(index)).terms.items():
            if (step := self._step_of_term(term)) is None:
                return None
            total = build.add(total, build.mul(step, factor))
        return total

    def _step_of_term(self, term: ir.Expr) -> ir.Expr | None:
        if term is self.var:
            return build.ONE
        if not self.variation.varies(term):
            return build.ZERO
        match term:
            case ir.Op("mul", (a, b)) if not (self.variation.varies(a) and self.variation.varies(b)):
                moving, factor = (a, b) if self.variation.varies(a) else (b, a)
                step = self.step(moving)
                return step and build.mul(step, factor)
            # A border's clamp holds an index still only past an edge.
            case ir.Op("min" | "max", (a, b)) if not self.variation.varies(b):
                return self.step(a)
        return None

    def of(self, place: ir.Place) -> Stride:
        steps = [step for step in map(self.step, place.indices) if step is not None]
        inside = [step for step in place.path if not isinstance(step, str)]
        if len(steps) < len(place.indices) or any(map(self.variation.varies, inside)):
            return Stride.UNKNOWN
        elements = build.integer_value(build.total(map(build.mul, place.memory.strides, steps)))
        if elements is None:
            return Stride.ROW
        distance = elements * scalars_in(place.memory.element)
        if distance in (0, 1) or (elements == 1 and isinstance(place.memory.element, Complex)):
            return Stride.UNIT if distance else Stride.ZERO
        return Stride.NEAR if abs(distance) <= NEAR else Stride.CONSTANT


class Dependence:
    """Which of some variables each value depends on, through data or control."""

    def __init__(self, body: ir.Block, seeds: Iterable[ir.Var]) -> None:
        self._variations = {seed: variation(body, [seed]) for seed in seeds}

    def of(self, *exprs: ir.Expr) -> frozenset[ir.Var]:
        used = variables_in(*exprs)
        return frozenset(seed for seed, own in self._variations.items() if not used.isdisjoint(own.varying))

    def of_place(self, place: ir.Place) -> frozenset[ir.Var]:
        return self.of(*place_expressions(place))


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


def crossing_loads(
    kernel: ir.Kernel, body: ir.Block, along: ir.Var, across: ir.Var, known: Set[ir.Var]
) -> list[ir.Load]:
    """The loads that are far apart along one variable and adjacent along another, in terms of `known`.

    They can be made ahead of the body: each is always made, from a buffer that the kernel does not change.
    """
    if kernel.aliased:
        return []
    lanes, other = Strides(body, along), Strides(body, across)
    changed = {access.place.memory for access, _ in buffer_accesses(body) if not isinstance(access, ir.Load)}
    found = []
    for load in body:
        if not isinstance(load, ir.Load) or load.place.memory.space != ir.Space.BUFFER or load.place.memory in changed:
            continue
        crosses = lanes.of(load.place) in (Stride.ROW, Stride.CONSTANT) and other.of(load.place) == Stride.UNIT
        if crosses and (place := lanes.closed(load.place, known)):
            found.append(ir.Load(load.var, place))
    return found
