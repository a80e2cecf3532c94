"""Asks for each input's lines ahead of time: one core's own prefetcher cannot keep the memory busy."""

from __future__ import annotations

from dataclasses import dataclass

from krn.backends.cpu.schedule.indexing import Indexing, Pattern
from krn.compiler import ir
from krn.compiler.linear import linear

DISTANCE = 1024  # bytes
_REGULAR = (Pattern.CONTIGUOUS, Pattern.NEAR, Pattern.RECORDS)


@dataclass(frozen=True)
class Prefetch(ir.Load):
    """Of a later vector's elements, at least `DISTANCE` further on; at a fixed place, of that one.

    It defines nothing, and cannot fault.
    """


def with_prefetches(kernel: ir.Kernel, body: ir.Block, var: ir.Var) -> ir.Block:
    """Of a stencil's loads, only the one that leads meets new lines."""
    indexing, known = Indexing(body, var), {*kernel.scalars, *(axis.var for axis in kernel.axes)}
    leaders: dict[ir.Memory, tuple[list[int], Prefetch]] = {}
    for load in body:
        if not isinstance(load, ir.Load) or load.place.memory.space != ir.Space.BUFFER:
            continue
        if indexing.pattern(load.place) in _REGULAR and (place := indexing.closed(load.place, known)):
            offsets = [linear(index).constant for index in place.indices]
            if place.memory not in leaders or offsets > leaders[place.memory][0]:
                leaders[place.memory] = offsets, Prefetch(ir.Var("ahead", load.var.type), place)
    return (*(prefetch for _, prefetch in leaders.values()), *body)


def with_each_prefetched(body: ir.Block, var: ir.Var) -> ir.Block:
    """For a loop along a work-item's own row, whose loads each have their own lines."""
    indexing, block = Indexing(body, var), list[ir.Statement]()
    for statement in body:
        match statement:
            case ir.Load(loaded, place) if indexing.pattern(place) == Pattern.CONTIGUOUS:
                block.append(Prefetch(ir.Var("ahead", loaded.type), place))
        block.append(statement)
    return tuple(block)
