"""Asks for each input's lines ahead of time: one core's own prefetcher cannot keep the memory busy."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, replace

from krn.compiler import build, ir
from krn.compiler.linear import linear
from krn.compiler.nest.effects import defined_in, has_loop
from krn.compiler.nest.strides import Stride, Strides
from krn.compiler.traverse import rewrite, substitute, variables_in

_DISTANCE, _ROW_DISTANCE = 1024, 256  # bytes
_REGULAR = (Stride.UNIT, Stride.NEAR, Stride.CONSTANT)


@dataclass(frozen=True)
class Prefetch(ir.Load):
    """Of a later vector's elements, at least `distance` bytes further on; at a fixed place, of that one.

    It defines nothing, and cannot fault.
    """

    distance: int = _DISTANCE


def with_prefetches(body: ir.Block, var: ir.Var, known: Set[ir.Var], axes: Set[ir.Var]) -> ir.Block:
    """Of a buffer's loads, only the one that uses most axes, and leads in a stencil, meets new lines."""
    strides = Strides(body, var)
    leaders: dict[ir.Memory, tuple[list[int], Prefetch]] = {}
    for load in body:
        if not isinstance(load, ir.Load) or load.place.memory.space != ir.Space.BUFFER:
            continue
        if strides.of(load.place) in _REGULAR and (place := strides.closed(load.place, known)):
            offsets = [len(variables_in(*place.indices) & axes), *(linear(index).constant for index in place.indices)]
            if place.memory not in leaders or offsets > leaders[place.memory][0]:
                leaders[place.memory] = offsets, Prefetch(ir.Var("ahead", load.var.type), place)
    return (*(prefetch for _, prefetch in leaders.values()), *body)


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


def with_each_prefetched(body: ir.Block, var: ir.Var) -> ir.Block:
    """For a loop along a work-item's own row, whose loads each have their own lines."""
    strides, block = Strides(body, var), list[ir.Statement]()
    for statement in body:
        match statement:
            case ir.Load(loaded, place) if place.memory.space == ir.Space.BUFFER and strides.of(place) == Stride.UNIT:
                block.append(Prefetch(ir.Var("ahead", loaded.type), place))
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
                place = ir.Place(load.place.memory, tuple(substitute(index, later) for index in indices))
                prefetches += [Prefetch(ir.Var("ahead", load.var.type), place, 0)] * (not load.place.path)
    return (*prefetches, *body)
