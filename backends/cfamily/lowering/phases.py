"""Gives each phase of a nest an entry, with a block for each tile, and runs its stages in turn between barriers.

Where no stage binds threads, and always on a processor, each thread takes a whole tile instead.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from math import prod

from krn.backends.cfamily.entry import WARP, Entry, Lowered, underlying
from krn.backends.cfamily.grid import Grid, Machine, March
from krn.backends.cfamily.lowering.accumulators import Merging
from krn.backends.cfamily.lowering.bins import bins_of, room_for_bins, with_bins
from krn.backends.cfamily.lowering.broadcasts import lower_broadcasts
from krn.backends.cfamily.lowering.groups import lower_groups
from krn.backends.cfamily.lowering.layout import Layout
from krn.backends.cfamily.lowering.matrices import lower_matrices
from krn.backends.cfamily.lowering.points import lower_points
from krn.backends.cfamily.lowering.products import lower_product
from krn.backends.cfamily.lowering.rows import lower_rows, team_size
from krn.backends.cfamily.lowering.temporaries import Temporaries
from krn.backends.cfamily.lowering.tiles import PhaseWriter
from krn.backends.cfamily.lowering.transposes import lower_transposed
from krn.compiler import build, ir
from krn.compiler.interval_arithmetic import whole, within
from krn.compiler.intervals import interval, launch_limits
from krn.compiler.nest.effects import accumulators_of
from krn.compiler.nest.faults import if_suspect
from krn.compiler.nest.model import Loop, Nest, Node, Stage, loops_of, stages_in
from krn.compiler.passes.narrow import narrow_block
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.reductions.accumulators import binned_sums_in
from krn.compiler.traverse import MemoryAccess, assigned_in, rewrite
from krn.dsl.types import I32, I64

_THREADS = 128  # where each takes a tile
_FINISH_THREADS = 256
_MAX_BLOCKS = 4096  # where blocks keep totals or bins
_STEPPING_BLOCKS, _STEPPING_THREADS = (
    4,
    1024,
)  # on a multiprocessor, where few of a block's threads run its ordered loop
_REPLAY_BLOCKS = 256  # they mostly just start and end


def lower(nest: Nest, machine: Machine) -> Lowered:
    kernel = nest.kernel
    nests = [nest if nest.has_groups(own) else replace(nest, kernel=replace(kernel, group=None)) for own in nest.phases]
    grids = [_grid(own.kernel, phase, machine) for own, phase in zip(nests, nest.phases, strict=True)]
    finish_threads = 1 if machine.serial else _FINISH_THREADS
    threads = max([finish_threads, *(grid.threads for grid in grids)])
    merging = Merging(kernel, threads, _MAX_BLOCKS, shuffles=machine.shuffles) if kernel.accumulators else None
    temporaries, entries = Temporaries(nest, merging.scratch_bytes if merging else 0), []
    for number, (phase, grid) in enumerate(zip(nest.phases, grids, strict=True)):
        body = tuple(statement for stage in stages_in(phase) for statement in stage.body)
        room = room_for_bins(phase, machine)
        has_bins = bool(phase.axes and bins_of(kernel, body, room))
        own = merging if binned_sums_in(kernel, body) or accumulators_of(kernel) & assigned_in(body) else None
        max_blocks = own.max_blocks if own else _MAX_BLOCKS if has_bins else _REPLAY_BLOCKS * phase.replays
        local_bytes = machine.local_bytes - room * has_bins
        grid, arrays, local_bytes = temporaries.allocate(phase, replace(grid, max_blocks=max_blocks), local_bytes)
        writer = PhaseWriter(nests[number], machine, grid, phase, local_bytes)
        writer.emit(*map(ir.Allocate, arrays))
        for child in phase.children:
            _lower_node(writer, child, temporaries, is_alone=len(list(stages_in(phase))) == 1)
        if any(axis.ordered for loop in loops_of(phase) for axis in loop.axes) and not any(
            stage.staging for stage in stages_in(phase)
        ):
            writer.min_blocks = max(writer.min_blocks, min(_STEPPING_BLOCKS, _STEPPING_THREADS // grid.threads))
        suffix = "replay" if phase.replays else f"phase{number}" if number else "kernel"
        entry = writer.entry(suffix)
        if phase.replays:
            entry = replace(entry, body=if_suspect(kernel, entry.body), replays=True)
        if has_bins:
            entry = with_bins(entry, bins_of(kernel, entry.body, room))
        entries.append(own.around(entry) if own else entry)
        if own and phase.axes:
            entries.append(replace(own.finish(finish_threads), suffix=f"{suffix}_finish", merges=True))
    return _lowered(kernel, entries, temporaries.scratch_bytes)


def lower_pipeline(kernel: ir.Kernel, march: March, machine: Machine) -> Lowered:
    from krn.backends.cfamily.lowering.pipelines.marching import march_entry

    assert kernel.pipeline
    return _lowered(kernel, [march_entry(kernel, kernel.pipeline, march, machine)], build.ZERO)


def _lowered(kernel: ir.Kernel, entries: list[Entry], scratch_bytes: ir.Expr) -> Lowered:
    limits = launch_limits(kernel)
    short = {own for own in kernel.scalars if own.type == I64 and within(interval(own, limits), whole(I32))}
    fields = {scalar: ir.Var(scalar.name, I32 if scalar in short else scalar.type) for scalar in kernel.scalars}
    finished = tuple(_finished(kernel, entry, fields) for entry in entries)
    return Lowered(kernel, finished, {field: var.name for var, field in fields.items()}, scratch_bytes)


def _grid(kernel: ir.Kernel, phase: Loop, machine: Machine) -> Grid:
    assert not any(axis.ordered for axis in phase.axes)
    ones, stages = [1] * len(phase.axes), list(stages_in(phase))
    if kernel.group:
        return Grid(1 if machine.serial else prod(kernel.group), kernel.group, ones)
    tile = [phase.tile(axis) for axis in phase.axes]
    if machine.serial:
        return Grid(1, tile, ones)
    layouts, teams = [Layout.of(stage, machine.max_threads) for stage in stages], [team_size(kernel, s) for s in stages]
    threads = max((team * layout.thread_count for team, layout in zip(teams, layouts, strict=True)), default=1)
    threads = min(threads, machine.max_threads)
    if max(teams, default=1) > 1:
        threads = max(WARP, 1 << (threads - 1).bit_length())
    alignment = ones
    if len(stages) == 1 and len(list(loops_of(phase))) == 1 and not (stages[0].staging or stages[0].transposes):
        (layout,), sizes = layouts, layouts[0].sizes
        if (
            layout.vector > 1
            and teams == [1]
            and not stages[0].broadcasts
            and phase.tile(last := list(sizes)[-1]) == sizes[last]
        ):
            alignment = [layout.vector if axis is last else 1 for axis in phase.axes]
    if threads == 1 and phase.axes:
        return Grid(_THREADS, tile, alignment, tiles_in_block=_THREADS)
    return Grid(threads, tile, alignment)


def _lower_node(writer: PhaseWriter, node: Node, temporaries: Temporaries, is_alone: bool) -> None:
    if isinstance(node, Loop):
        with ExitStack() as stack:
            for axis in node.axes:
                stack.enter_context(writer.loop(axis, node.tile(axis)))
            for child in node.children:
                _lower_node(writer, child, temporaries, is_alone and not any(axis.ordered for axis in node.axes))
        return
    with writer.into() as own:
        _lower_stage(writer, node)
    writer.emit(*temporaries.addressed(own.block, writer.at({})))
    if not is_alone:
        writer.shares_writes |= writer.threads > 1
        writer.barrier()


def _lower_stage(writer: PhaseWriter, stage: Stage) -> None:
    """What a stage asks for beyond its own points needs a block, and room in it."""
    if writer.kernel.group:
        return lower_groups(writer, stage)
    if writer.machine.serial:
        stage = replace(stage, bindings=())
    if writer.threads > 1:
        if stage.staging and (lower_matrices(writer, stage) or lower_product(writer, stage)):
            return None
        if (size := team_size(writer.kernel, stage)) > 1:
            return lower_rows(writer, stage, min(size, writer.threads))
        if (stage.transposes and lower_transposed(writer, stage)) or (
            stage.broadcasts and lower_broadcasts(writer, stage)
        ):
            return None
    return lower_points(writer, stage)


def _with_strides(statement: ir.Statement) -> ir.Block:
    """The printer multiplies and adds these itself, as it knows that the results fit."""
    if not isinstance(statement, MemoryAccess):
        return (statement,)
    place, memory = statement.place, underlying(statement.place.memory)
    indices = (*place.indices, memory.shift, *place.memory.strides, build.ONE)  # `simplify` reads a table's first ones
    return (replace(statement, place=replace(place, indices=indices)),)


def _finished(kernel: ir.Kernel, entry: Entry, fields: Mapping[ir.Var, ir.Var]) -> Entry:
    limits = {**entry.limits, **{field: entry.limits[var] for var, field in fields.items() if var in entry.limits}}
    body = rewrite(simplify_block(entry.body), _with_strides)
    body = (*(ir.Let(scalar, build.cast(field, scalar.type)) for scalar, field in fields.items()), *body)
    body, narrowed_limits = narrow_block(body, limits, kernel.small)
    return replace(entry, body=simplify_block(body), limits=narrowed_limits)
