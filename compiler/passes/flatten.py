"""Gives every place one index, which counts elements from the start of its memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.traverse import MemoryAccess, map_bodies, rewrite


def flat_index(place: ir.Place) -> ir.Expr:
    return build.add(build.total(map(build.mul, place.indices, place.memory.strides)), place.memory.shift)


def flatten_place(place: ir.Place) -> ir.Place:
    """The result's index already includes the memory's strides: flatten a place only once."""
    return replace(place, indices=(flat_index(place),))


def flatten_block(block: ir.Block) -> ir.Block:
    def flattened(statement: ir.Statement) -> Iterable[ir.Statement]:
        if isinstance(statement, MemoryAccess):
            return (replace(statement, place=flatten_place(statement.place)),)
        return (statement,)

    return rewrite(block, flattened)


def flatten(kernel: ir.Kernel) -> ir.Kernel:
    accumulators = tuple(replace(each, places=tuple(map(flatten_place, each.places))) for each in kernel.accumulators)
    return map_bodies(replace(kernel, accumulators=accumulators), flatten_block)
