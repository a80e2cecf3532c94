"""Finds the loops that are products: some operands depend on one set of axes, and some on another."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

from krn.compiler import ir
from krn.compiler.nest.effects import (
    MAX_LOOPS,
    carried_by,
    has_loop,
    loops_in,
    writes_in,
)
from krn.compiler.nest.faults import REPLAY
from krn.compiler.nest.model import Axis, Stage
from krn.compiler.nest.scheduler import Scheduler
from krn.compiler.nest.strides import Dependence
from krn.compiler.traverse import accesses_in, perfect_nest, rewrite

MIN_TERMS = 4


@dataclass(frozen=True)
class Sides:
    """Of a product. The columns have the axis along which its results lie side by side."""

    loop: str
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]

    @property
    def names(self) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
        """As `stage_operands` takes them."""
        return self.loop, tuple(axis.name for axis in self.rows), tuple(axis.name for axis in self.columns)


def unguarded(block: ir.Block) -> ir.Block:
    def opened(statement: ir.Statement) -> ir.Block:
        is_guard = isinstance(statement, ir.If) and has_loop((statement,))
        return (*statement.then, *statement.otherwise) if isinstance(statement, ir.If) and is_guard else (statement,)

    return rewrite(block, opened)


def _operand_uses(stage: Stage, loop: ir.For, seeds: list[ir.Var]) -> set[frozenset[ir.Var]]:
    """For each load that moves with an innermost loop, which of the seeds it depends on."""
    nest = perfect_nest(loop)
    if has_loop(nest[-1].body):
        return set()
    # Out of their loops, counters do not take on what the bounds depend on.
    opened = rewrite(unguarded(stage.body), lambda each: each.body if isinstance(each, ir.For) else (each,))
    counters = {own.var for own in nest}
    dependence = Dependence(opened, (*seeds, *counters))
    uses = (dependence.of_place(each.place) for each in accesses_in(nest[-1].body) if isinstance(each, ir.Load))
    return {own - counters for own in uses if own & counters}


def _two_sides(uses: set[frozenset[ir.Var]], seeds: list[ir.Var]) -> Iterator[tuple[set[ir.Var], set[ir.Var]]]:
    for a, b in combinations(sorted(uses, key=lambda own: [seed in own for seed in seeds]), 2):
        if a - b and b - a and not any(own & (a - b) and own & (b - a) for own in uses):
            yield {*(a - b)}, {*(b - a)}


def product_sides(scheduler: Scheduler, stage: Stage, loop: ir.For) -> Sides | None:
    """If the loop combines values that depend on some of the stage's axes with values that depend on others."""
    extents, seeds = scheduler.extents, [axis.var for axis in stage.axes]
    terms = 1
    for own in perfect_nest(loop):
        terms *= extents.trips(stage, own)
    if terms < MIN_TERMS or not carried_by(scheduler.nest.kernel, loop) or writes_in((loop,)):
        return None
    found = [
        tuple(tuple(axis for axis in stage.axes if axis.var in own) for own in pair)
        for pair in _two_sides(_operand_uses(stage, loop, seeds), seeds)
    ]
    if not found:
        return None
    pair = max(found, key=lambda own: min(map(extents.points, own)))
    rows, columns = sorted(pair, key=lambda axes: stage.axes.index(axes[-1]))
    return Sides(loop.var.name, rows, columns)


def products_in(scheduler: Scheduler, stage: Stage) -> list[Sides]:
    loops = loops_in(stage.body)
    if stage.name == REPLAY or len(loops) > MAX_LOOPS:
        return []
    return [sides for loop in loops if (sides := product_sides(scheduler, stage, loop))]


def surrounds_product(stage: Stage, loop: ir.For, outer: list[ir.Var]) -> bool:
    """Whether a loop inside it would be a product, with its counter on one side."""
    seeds = [*outer, loop.var]
    for inner in loops_in(loop.body):
        if any(loop.var in a | b for a, b in _two_sides(_operand_uses(stage, inner, seeds), seeds)):
            return True
    return any(surrounds_product(stage, inner, seeds) for inner in loops_in(loop.body))
