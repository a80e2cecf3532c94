"""Counts what a pipeline moves and computes, for the device that is to judge it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from math import prod

from krn.compiler import build, ir
from krn.compiler.nest.extents import Extents
from krn.compiler.nest.pipelines import Carry, Stage, hull, margins_of
from krn.compiler.outline import Outline
from krn.compiler.program.fusion.binding import buffers_in
from krn.compiler.program.fusion.stencils.region import MAX_COMPONENTS, Region
from krn.compiler.program.fusion.stencils.stages import gap
from krn.compiler.traverse import blocks_of, expressions_of, subexpressions
from krn.dsl.layout import size_of
from krn.dsl.types import BOOL, F64, I64


def outline_of(
    region: Region, stages: tuple[Stage, ...], carries: Sequence[Carry], position: Collection[ir.Var], is_loop: bool
) -> Outline:
    margins, target = margins_of(stages, region.axes), region.context.target
    fields = [carry.field for carry in carries] if is_loop else margins
    wide = [stage for stage in stages if not any(own and gap(own[1], own[0]) == 1 for own in stage.box)]
    bodies = (tuple(map(_without_rim, stage.body)) if is_loop else stage.body for stage in wide)
    statements = tuple(own for body in bodies for own in _at_most_positions(body, position))
    nodes = (node for own in statements for expr in expressions_of(own) for node in subexpressions(expr))
    computed = [node for node in nodes if isinstance(node, ir.Op)]
    return Outline(
        is_loop=is_loop,
        reach=hull((margins[own] for own in fields if own in margins), region.axes),
        stages=sum(bool(stage.body) for stage in stages),
        field_bytes=sum(size_of(own.element) for stage in stages for own in stage.writes),
        carried_bytes=sum(size_of(carry.field.element) for carry in carries),
        streamed_bytes=_moved(region, tuple(own for own in statements if not blocks_of(own))),
        unfused_bytes=sum(_moved(region, sweep.body) for sweep in region.dense if len(sweep.axes) == region.axes),
        operations=sum(map(Extents.operations, statements)),
        forced_depth=target.forced_depth,
        forced_tile=target.forced_tile,
        arithmetic=sum(Extents.weight(own) for own in computed if own.type not in (I64, BOOL)),
        f64_arithmetic=sum(Extents.weight(own) for own in computed if own.type == F64),
    )


def _without_rim(statement: ir.Statement) -> ir.Statement:
    """A stage loads little to pass it on outside its launch's box."""
    match statement:
        case ir.If(condition, then, (ir.Load(), ir.Assign(), *rest)) if all(
            isinstance(own, ir.Load | ir.Assign) for own in rest
        ):
            return ir.If(condition, then)
    return statement


def _at_most_positions(block: ir.Block, position: Collection[ir.Var]) -> Iterator[ir.Statement]:
    """At any depth, but for what only one row or column runs."""
    for statement in block:
        match statement:
            case ir.If(ir.Op("eq", (var, _)), _, otherwise) if var in position:
                yield from _at_most_positions(otherwise, position)
            case _:
                yield statement
                for inner in blocks_of(statement):
                    yield from _at_most_positions(inner, position)


def _moved(region: Region, block: ir.Block) -> int:
    """For a position. A buffer with fewer axes than the grid stays in the cache."""
    total = 0
    for view in (region.names.views[own] for kind in (ir.Load, ir.Store) for own in buffers_in(block, kind)):
        if (extra := len(view.extents) - region.axes) >= 0:
            constants = sorted(filter(None, map(build.integer_value, view.extents)))
            # A long constant axis is more likely one of turns, as in `frames[t, y, x]`, than one of components.
            total += size_of(view.element) * prod(count for count in constants[:extra] if count <= MAX_COMPONENTS)
    return total
