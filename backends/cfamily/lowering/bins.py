"""Gives each block its own copy of a small `reduce` buffer, in local memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from krn.backends.cfamily.entry import THREAD, Entry
from krn.backends.cfamily.grid import Machine
from krn.compiler import build, ir
from krn.compiler.binning import ADD_BINS
from krn.compiler.lowering.values import scalar_paths
from krn.compiler.nest.model import Loop, Temporary, stages_in
from krn.compiler.reductions.accumulators import binned_sums_in
from krn.compiler.reductions.sites import reductions_in
from krn.compiler.traverse import rewrite
from krn.dsl import arithmetic
from krn.dsl.layout import size_of
from krn.dsl.types import F32, F64, I64, Complex, Scalar, part_of

_BINS_BYTES = 16 * 1024  # for all of a kernel's bins


@dataclass(frozen=True)
class Bins:
    buffer: ir.Memory
    copy: ir.Memory
    op: str
    identity: ir.Const
    count: ir.Expr  # of the buffer's elements
    fit: ir.Expr  # whether the copy has room for them, and so is used


def room_for_bins(phase: Loop, machine: Machine) -> int:
    """A sum that is widened keeps as many bins, where nothing else needs the room."""
    first, *others = stages_in(phase)
    is_wide = any(isinstance(own, Temporary) and own.element == F64 for own in reductions_in(first.body))
    is_free = not (others or first.staging or first.transposes or first.broadcasts)
    return _BINS_BYTES * (2 if is_wide and is_free and machine.local_bytes > 2.5 * _BINS_BYTES else 1)


def bins_of(kernel: ir.Kernel, body: ir.Block, room_bytes: int) -> list[Bins]:
    sums = {own.terms for own in binned_sums_in(kernel, body)}
    reductions = {own: sites[0].op for own, sites in reductions_in(body).items() if own not in sums}
    # A sum that is widened goes straight to its buffer only if that is large.
    widened = {own.name for own in reductions if own not in kernel.buffers and own.element == F64}
    reductions = {own: op for own, op in reductions.items() if own.element != F32 or own.name not in widened}
    if kernel.locals:  # they may need all the room
        return []
    found = []
    for buffer, op in reductions.items():
        element, count = buffer.element, build.product(buffer.extents)
        # Short types have no atomics of their own, in local memory either.
        if isinstance(element, Scalar | Complex) and (scalar := part_of(element)).bits >= 32:
            room = room_bytes // len(reductions) // size_of(element)
            fit = build.op("le", count, room)
            extents = (build.const(max(1, min(room, build.integer_value(count) or room))),)
            copy = ir.Memory(f"{buffer.name}_bins", ir.Space.LOCAL, element, extents, (build.ONE,))
            identity = build.const(-0.0 if op in ("add", ADD_BINS) else arithmetic.identity(op, scalar), scalar)
            found += [Bins(buffer, copy, op, identity, count, fit)] * (fit != ir.FALSE)
    return found


def with_bins(entry: Entry, all_bins: list[Bins]) -> Entry:
    threads = entry.grid.threads
    by_buffer = {bins.buffer: bins for bins in all_bins}

    def redirected(statement: ir.Statement) -> ir.Block:
        if not isinstance(statement, ir.Reduce) or statement.place.memory not in by_buffer:
            return (statement,)
        bins = by_buffer[statement.place.memory]
        place = replace(statement.place, memory=bins.copy)
        place = replace(place, indices=(build.row_major(place.indices, bins.buffer.extents),))
        update: ir.Block = (replace(statement, place=place),)
        if threads == 1:
            old = ir.Var("old", statement.value.type)
            update = (ir.Load(old, place), ir.Store(place, build.combined(statement.op, old, statement.value)))
        return (ir.If(bins.fit, update, (statement,)),)

    barrier = (ir.Barrier(),) * (threads > 1)
    cleared = (_each_bin(bins, threads, _cleared) for bins in all_bins)
    flushed = (_each_bin(bins, threads, _flushed) for bins in all_bins)
    return replace(entry, body=(*cleared, *barrier, *rewrite(entry.body, redirected), *barrier, *flushed))


def _each_bin(bins: Bins, threads: int, action: Callable[[Bins, ir.Var], ir.Block]) -> ir.Statement:
    turn, number = ir.Var("turn", I64), ir.Var("bin", I64)
    count = build.select(bins.fit, bins.count, 0)
    first = ir.Let(number, build.add(build.mul(turn, threads), build.cast(THREAD, I64)))
    body = (first, ir.If(build.op("lt", number, count), action(bins, number)))
    return ir.For(turn, build.ZERO, build.op("div", build.add(count, threads - 1), threads), body)


def _cleared(bins: Bins, number: ir.Var) -> ir.Block:
    return tuple(
        ir.Store(ir.Place(bins.copy, (number,), path), bins.identity) for path in scalar_paths(bins.copy.element)
    )


def _flushed(bins: Bins, number: ir.Var) -> ir.Block:
    """A bin that nothing changed is skipped, since this rank may not hold its element."""
    extents, block = bins.buffer.extents, list[ir.Statement]()
    indices = [build.op("div", number, stride) for stride in build.dense_strides(extents)]
    indices[1:] = [build.op("mod", index, extent) for index, extent in zip(indices[1:], extents[1:], strict=True)]
    for path in scalar_paths(bins.copy.element):
        value = ir.Var("value", bins.identity.type)
        place = ir.Place(bins.buffer, tuple(indices), path, build.op("ne", value, bins.identity))
        block += ir.Load(value, ir.Place(bins.copy, (number,), path)), ir.Reduce(bins.op, place, value)
    return tuple(block)
