"""Asks for each input's lines ahead of time: one core's own prefetcher cannot keep the memory busy."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, replace
from itertools import takewhile

from krn.compiler import build, ir
from krn.compiler.linear import linear
from krn.compiler.nest.effects import has_loop
from krn.compiler.nest.strides import Stride, Strides
from krn.compiler.traverse import defined_in, rewrite, substitute, variables_in
from krn.dsl.types import I64

_DISTANCE, _ROW_DISTANCE = 1024, 256  # bytes
_REGULAR = (Stride.UNIT, Stride.NEAR, Stride.CONSTANT)


@dataclass(frozen=True)
class Prefetch(ir.Load):
    """Of a later vector's elements, at least `distance` bytes further on; at a fixed place, of that one.

    It defines nothing, and cannot fault.
    """

    distance: int = _DISTANCE
    is_early: bool = False  # it is not needed for a while, so the second cache will do


def with_prefetches(body: ir.Block, var: ir.Var, known: Set[ir.Var], fixed: Set[ir.Var]) -> ir.Block:
    return (*(Prefetch(ir.Var("ahead", I64), place) for place in leading_places(body, var, known, fixed)), *body)


def leading_places(body: ir.Block, var: ir.Var, known: Set[ir.Var], fixed: Set[ir.Var] = frozenset()) -> list[ir.Place]:
    """Of a stencil's loads, only the one that leads meets new lines. A plane at a constant index has its own.

    A row that only `fixed` variables choose stays in the cache.
    """
    strides = Strides(body, var)
    leaders: dict[tuple[object, ...], tuple[list[int], ir.Place]] = {}
    for load in body:
        if not isinstance(load, ir.Load) or load.place.memory.space != ir.Space.BUFFER:
            continue
        if strides.of(load.place) in _REGULAR and (place := strides.closed(load.place, known)):
            moving = sum(not variables_in(index) <= fixed for index in place.indices)
            offsets = [moving, *(linear(index).constant for index in place.indices)]
            stream = place.memory, *takewhile(lambda index: isinstance(index, ir.Const), place.indices[:-1])
            if stream not in leaders or offsets > leaders[stream][0]:
                leaders[stream] = offsets, place
    return [place for _, place in leaders.values()]


def with_gathered_rows(body: ir.Block, var: ir.Var) -> ir.Block:
    """For lanes along rows that a loop picks by data: they are too many and too short for a processor to follow."""
    along = Strides(body, var)

    def fetching(loop: ir.Statement) -> ir.Block:
        if not isinstance(loop, ir.For) or has_loop(loop.body):
            return (loop,)
        steps, block = Strides(loop.body, loop.var), list[ir.Statement]()
        for load in loop.body:
            if isinstance(load, ir.Load) and (along.of(load.place), steps.of(load.place)) == (
                Stride.UNIT,
                Stride.UNKNOWN,
            ):
                block.append(Prefetch(ir.Var("ahead", load.var.type), replace(load.place, when=ir.TRUE), _ROW_DISTANCE))
            block.append(load)
        return (replace(loop, body=tuple(block)),)

    return rewrite(body, fetching) if has_loop(body) else body


def with_each_prefetched(body: ir.Block, var: ir.Var, fixed: Set[ir.Var]) -> ir.Block:
    """For a loop along a work-item's own row, whose loads each have their own lines.

    Beside such rows, one that only `fixed` variables choose stays in the cache, as the vector of a product does.
    """
    strides = Strides(body, var)
    loads = [own for own in body if isinstance(own, ir.Load) and own.place.memory.space == ir.Space.BUFFER]
    loads = [own for own in loads if strides.of(own.place) == Stride.UNIT]
    moving = [own for own in loads if not variables_in(*map(strides.inlined, own.place.indices)) <= {*fixed, var}]
    fetched, block = set(map(id, moving or loads)), list[ir.Statement]()
    for statement in body:
        if isinstance(statement, ir.Load) and id(statement) in fetched:
            block.append(Prefetch(ir.Var("ahead", statement.var.type), statement.place))
        block.append(statement)
    return tuple(block)


def with_later_step(body: ir.Block, var: ir.Var, counter: ir.Var, steps: int) -> ir.Block:
    """For lanes along `var` in a loop whose every step starts a new row, which no processor foresees."""
    strides, later = Strides(body, var), {counter: build.add(counter, steps)}
    prefetches = []
    for load in body:
        if isinstance(load, ir.Load) and load.place.memory.space == ir.Space.BUFFER:
            indices = tuple(map(strides.inlined, load.place.indices))
            used = variables_in(*indices)
            if strides.of(load.place) == Stride.UNIT and counter in used and used.isdisjoint(defined_in(body)):
                path = load.place.path
                place = ir.Place(load.place.memory, tuple(substitute(index, later) for index in indices), path)
                prefetches += [Prefetch(ir.Var("ahead", load.var.type), place, 0)] * (path in ((), ("re",)))
    return (*prefetches, *body)
