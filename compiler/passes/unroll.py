"""Unrolls short loops, so that their indices into tables and fixed arrays become constants."""

from __future__ import annotations

from functools import partial

from krn.compiler import build, ir
from krn.compiler.passes.fold_kinds import product_ranges
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import (
    accesses_in,
    clone,
    exits_of,
    has_barrier,
    map_bodies,
    rewrite,
    size,
    variables_in,
    walk,
)

_MAX_TRIPS, _MAX_STATEMENTS = 16, 256
_MAX_TRIPS_OVER_ARRAYS, _MAX_STATEMENTS_OVER_ARRAYS = 64, 2048


def unroll(kernel: ir.Kernel) -> ir.Kernel:
    # Kernels with groups get no gain from knowing a stencil, and `full` makes each copy of a local access long.
    unrolled = partial(_unrolled, plain_too=not kernel.group, rolled=product_ranges(kernel))
    return map_bodies(kernel, lambda block: rewrite(block, unrolled))


def _unrolled(loop: ir.Statement, plain_too: bool, rolled: set[ir.Var]) -> ir.Block:
    """The ranges of a product stay `rolled`: copies would multiply its operands."""
    if not isinstance(loop, ir.For):
        return (loop,)
    begin, end = build.integer_value(loop.begin), build.integer_value(loop.end)
    if begin is None or end is None or not _is_worth_it(loop, end - begin, plain_too and loop.var not in rolled):
        return (loop,)
    copies = (clone(loop.body, {loop.var: build.const(k, loop.var.type)}) for k in range(begin, end))
    return simplify_block(tuple(statement for copy in copies for statement in copy))


def _is_worth_it(loop: ir.For, trips: int, plain_too: bool) -> bool:
    if trips <= 1:
        return True
    if trips > _MAX_TRIPS_OVER_ARRAYS:
        return False
    statements = trips * size(loop.body)
    if _indexes_an_array(loop):
        return statements <= _MAX_STATEMENTS_OVER_ARRAYS
    has_loop = any(isinstance(inner, ir.For | ir.Loop) for inner in walk(loop.body))
    is_plain = not (has_loop or exits_of(loop.body) or has_barrier(loop.body))
    return plain_too and is_plain and trips <= _MAX_TRIPS and statements <= _MAX_STATEMENTS


def _indexes_an_array(loop: ir.For) -> bool:
    """Whether a table or a private array is indexed by what follows from the counter alone."""
    known = {loop.var}
    for statement in walk(loop.body):
        if isinstance(statement, ir.Let) and not statement.var.mutable and variables_in(statement.value) <= known:
            known.add(statement.var)
    return any(
        (used := variables_in(index)) and used <= known
        for access in accesses_in(loop.body)
        if access.place.memory.space in (ir.Space.TABLE, ir.Space.PRIVATE)
        for index in access.place.indices
    )
