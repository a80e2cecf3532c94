"""Says what stays slow in a finished schedule, and why."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from krn.backends.cfamily.grid import Machine
from krn.backends.cfamily.lowering.layout import Layout, loop_counts
from krn.backends.cfamily.policy.facts import enough_threads
from krn.compiler import ir
from krn.compiler.nest.effects import Iterations, loops_in
from krn.compiler.nest.faults import REPLAY
from krn.compiler.nest.model import Stage
from krn.compiler.nest.order import fold_of, is_fold, ranges_of
from krn.compiler.nest.scheduler import Scheduler
from krn.compiler.nest.strides import Stride, Strides, buffer_accesses
from krn.compiler.traverse import usual_statements, walk

_FEW_THREADS = 64  # times fewer than enough
_MINOR_STAGE = 16  # times less work than another
_LONG_LOOP = 1 << 14  # operations


def add_notes(scheduler: Scheduler, machine: Machine) -> None:
    extents, stages = scheduler.extents, [stage for stage in scheduler.nest.stages if stage.name != REPLAY]
    works = [extents.points(stage.axes) * extents.work(stage) for stage in stages]
    for stage, work in zip(stages, works, strict=True):
        notes = [*_atomics(scheduler.nest.kernel, stage)]
        if not stage.staging:
            notes += _missed_units(stage)
            notes += _serial_loops(scheduler, stage, machine)
            notes += _far_accesses(stage, machine) if work * _MINOR_STAGE >= max(works) else ()
        for note in notes:
            scheduler.note(note)


def _missed_units(stage: Stage) -> Iterator[str]:
    for loop in walk(stage.body):
        if is_fold(loop) and fold_of(loop).order.block and len(ranges_of(loop)) == 1:
            yield f"fold {loop.var.name} is not tiled, and so imitates the rounding of the matrix units, slowly"


def _serial_loops(scheduler: Scheduler, stage: Stage, machine: Machine) -> Iterator[str]:
    extents, teams = scheduler.extents, loop_counts(stage, "thread")
    ordered = [axis for loop in scheduler.nest.around(stage.name) for axis in loop.axes if axis.ordered]
    if teams or extents.points(stage.axes) * _FEW_THREADS >= enough_threads(machine):
        return
    if any(isinstance(each, ir.Loop) for each in usual_statements(stage.body)):
        yield "a while loop stays serial: its iterations come in order"
    for loop in loops_in(stage.body):
        is_noted = any(f" {loop.var.name} " in note for note in scheduler.notes)
        work = extents.work(stage, (loop,)) * prod(extents.of(axis) // extents.trips(stage, loop) for axis in ordered)
        if work >= _LONG_LOOP and not is_noted:
            reason = Iterations(scheduler.nest.kernel, stage.body, loop).why_ordered()
            yield f"loop {loop.var.name} stays serial: {'its terms are added in order' if loop.fold else reason}"


def _atomics(kernel: ir.Kernel, stage: Stage) -> Iterator[str]:
    in_registers = {own.terms for own in kernel.accumulators if isinstance(own, ir.BinnedSum)}
    for access, _ in buffer_accesses(stage.body):
        memory = access.place.memory
        if isinstance(access, ir.Atomic) and not memory.name.startswith("launch."):
            yield f"{memory.name} is updated atomically"
        elif isinstance(access, ir.Reduce) and memory not in in_registers:
            yield f"{memory.name} is updated atomically: its updates are no fold"


def _far_accesses(stage: Stage, machine: Machine) -> Iterator[str]:
    body, teams = stage.usual_body, loop_counts(stage, "thread")
    shared = [(each.var, each.body) for each in walk(body) if isinstance(each, ir.For) and each.var.name in teams]
    axes = list(Layout.of(stage, machine.max_threads).threads)
    for var, block in shared or ([(axes[-1].var, body)] if axes and not stage.transposes else []):
        strides = Strides(body, var)
        for access, _ in buffer_accesses(block):
            name, stride = access.place.memory.name, strides.of(access.place)
            if stride == Stride.UNKNOWN and isinstance(access, ir.Load | ir.Store):
                verb = "gathered" if isinstance(access, ir.Load) else "scattered"
                yield f"{name} is {verb}: its index is not affine in {var.name}"
            elif stride == Stride.ROW and (shared or not loops_in(body)):  # loops have their own notes
                yield f"{name} is not coalesced: adjacent values of {var.name} are a row apart"
