"""For a loop in which all work-items load the same elements: a block fetches them together, into local memory.

That pays where a launch has too few threads to hide the wait for each load.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from krn.backends.cfamily.entry import THREAD
from krn.backends.cfamily.lowering.addresses import buffer_accesses, cost
from krn.backends.cfamily.lowering.layout import Layout
from krn.backends.cfamily.lowering.loops import in_batches
from krn.backends.cfamily.lowering.tiles import PhaseWriter
from krn.compiler import build, ir
from krn.compiler.nest.effects import has_effect, writes_in
from krn.compiler.nest.model import Stage
from krn.compiler.nest.order import (
    by_runs,
    fold_of,
    fresh,
    is_exact,
    ranges_of,
    starts,
    with_accumulators,
    without_folds,
)
from krn.compiler.traverse import clone, exits_of, expressions_of, usual_statements, variables_in
from krn.compiler.uniformity import variation
from krn.dsl.layout import size_of
from krn.dsl.types import I64

_LOCAL_BYTES = 12 << 10
_FETCHES = (4, 2, 1)  # of one load, by each thread, for one chunk of the loop
_RESIDENT_THREADS = 512  # without a stated aim, the compiler saves registers and overlaps few iterations
_UNROLLED_COST = 1400
_MAX_UNROLLED = 16


def broadcast_loop(kernel: ir.Kernel, body: ir.Block, threads: int) -> tuple[int, ir.Block] | None:
    """The position of the first loop that can, and what takes its place."""
    common = set(kernel.scalars)
    for position, statement in enumerate(body):
        head = body[: position + 1]
        if (
            isinstance(statement, ir.For)
            and not writes_in(head)
            and not has_effect(kernel, head)
            and not exits_of(head)
        ):
            lets = _common((each for each in head if isinstance(each, ir.Let)), common)
            if chunks := _in_chunks(kernel, statement, common | {let.var for let in lets}, threads):
                return position, chunks
    return None


def lower_broadcasts(writer: PhaseWriter, stage: Stage) -> bool:
    """All threads must reach the barriers, so one outside the tile repeats a nearby point up to the loop's end."""
    layout, kernel = Layout.of(stage, writer.threads), writer.kernel
    found = broadcast_loop(kernel, stage.body, writer.threads) if writer.local_bytes >= _LOCAL_BYTES else None
    if not found or layout.thread_count != writer.threads:
        return False
    position, chunks = found
    writer.local_bytes -= _LOCAL_BYTES
    writer.min_blocks = max(writer.min_blocks, _RESIDENT_THREADS // writer.threads)
    offsets = writer.positions(writer.thread, layout.threads, writer.threads)[0]
    with writer.cut(layout.threads):
        values = writer.nearest(offsets)
        values |= {axis.var: writer.let(axis.name, values[axis.var]) for axis in stage.axes}
        rest = ir.If(writer.holds(offsets), stage.body[position + 1 :])
        writer.emit(*clone(without_folds((*stage.body[:position], ir.Barrier(), *chunks, rest)), values))
    return True


def _common(statements: Iterable[ir.Let | ir.Load], given: set[ir.Var]) -> list[ir.Let | ir.Load]:
    """Those that follow from the given variables alone."""
    known, found = set(given), []
    for each in statements:
        if not each.var.mutable and variables_in(*expressions_of(each)) <= known:
            known.add(each.var)
            found.append(each)
    return found


def _in_chunks(kernel: ir.Kernel, loop: ir.For, common: set[ir.Var], threads: int) -> ir.Block:
    """Empty, unless every load that moves with the loop is common to all work-items."""
    definitions = [
        each
        for each in loop.body
        if isinstance(each, ir.Let)
        or (isinstance(each, ir.Load) and each.place.memory.space == ir.Space.BUFFER and not each.place.memory.writable)
    ]
    fetching, moving = _common(definitions, common | {loop.var}), variation(loop.body, [loop.var]).varying
    loads = [each for each in buffer_accesses(loop.body) if isinstance(each, ir.Load) and each.var in moving]
    row = threads * sum(size_of(load.var.type) for load in loads)
    fetches = next((count for count in _FETCHES if count * row <= _LOCAL_BYTES), 0)
    trips = build.integer_value(build.sub(loop.end, loop.begin))
    if (
        kernel.aliased
        or not (loads and fetches and set(loads) <= set(fetching))
        or not variables_in(loop.begin, loop.end) <= common
        or (trips is not None and trips < threads)
    ):
        return ()
    if loop.fold and not is_exact(loop.fold):
        if loop.fold.order.lanes > 1 or loop.fold.order.block or len(ranges_of(loop)) > 1:
            return ()

        def one_run(run: ir.For) -> tuple[ir.Block, Sequence[ir.Expr]]:
            own = fresh(fold_of(run).totals)
            plain = replace(with_accumulators(run, own), fold=None)
            bounds = variables_in(plain.begin, plain.end)
            return (*map(ir.Let, own, starts(fold_of(run))), *_in_chunks(kernel, plain, common | bounds, threads)), own

        return by_runs(loop, one_run)
    size = fetches * threads
    length, chunk, first, count, step = (ir.Var(name, I64) for name in ("length", "chunk", "first", "count", "step"))
    arrays = _columns(loads, size)
    staging: list[ir.Statement] = []
    for offset in range(0, size, threads):
        slot = build.add(build.cast(THREAD, I64), offset)
        stores = (ir.Store(ir.Place(array, (slot, at)), load.var) for load, (array, at) in arrays.items())
        # A slot past the end repeats the last one, so that all loads can be in flight at once.
        staging += clone((*fetching, *stores), {loop.var: build.add(first, build.op("min", slot, build.sub(count, 1)))})
    body = (
        *(replace(load, place=ir.Place(array, (step, at))) for load, (array, at) in arrays.items()),
        *(each for each in loop.body if not (isinstance(each, ir.Load) and each in arrays)),
    )
    has_loop = any(isinstance(each, ir.For | ir.Loop) for each in usual_statements(body))
    copies = 1 if has_loop else min(_MAX_UNROLLED, 1 << (max(1, _UNROLLED_COST // cost(body)).bit_length() - 1))
    each_chunk = (
        ir.Let(first, build.add(loop.begin, build.mul(chunk, size))),
        ir.Let(count, build.op("min", build.sub(length, build.mul(chunk, size)), size)),
        *staging,
        ir.Barrier(),
        *in_batches(ir.For(step, build.ZERO, count, (ir.Let(loop.var, build.add(first, step)), *body)), copies),
        ir.Barrier(),
    )
    return (ir.Let(length, build.length(loop)), ir.For(chunk, build.ZERO, build.parts(length, size), each_chunk))


def _columns(loads: list[ir.Load], rows: int) -> dict[ir.Load, tuple[ir.Memory, ir.Expr]]:
    """Loads of one type lie side by side, so that one access can take several."""
    found: dict[ir.Load, tuple[ir.Memory, ir.Expr]] = {}
    for type_ in dict.fromkeys(load.var.type for load in loads):
        alike = [load for load in loads if load.var.type == type_]
        extents = (build.const(rows), build.const(len(alike)))
        array = ir.Memory("chunk", ir.Space.LOCAL, type_, extents, build.dense_strides(extents))
        found |= {load: (array, build.const(column)) for column, load in enumerate(alike)}
    return found
