"""A launch from beginning to end. `repeating` does the common ones again with less work, and to the same effect."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from zlib import crc32

import numpy as np

from krn.compiler.boxes import intersect, without
from krn.compiler.signature import AccessorParameter
from krn.dsl.layout import dtype_of
from krn.runtime.arrays.host import Array
from krn.runtime.binding.binder import Call
from krn.runtime.callers import user_stack_level
from krn.runtime.compiled.geometry import Geometry
from krn.runtime.containers.buffer import Buffer
from krn.runtime.containers.stack import Stack
from krn.runtime.devices import host
from krn.runtime.errors import UnsplitWarning
from krn.runtime.faults.reports import unwritten_total
from krn.runtime.launching.agreement import comparisons
from krn.runtime.launching.execution import Execution
from krn.runtime.launching.inspection import inspect
from krn.runtime.launching.operands import add_operands, team_for
from krn.runtime.launching.partials import partials_of
from krn.runtime.launching.reductions import combine
from krn.runtime.launching.setting import Setting
from krn.runtime.planning.launches import LaunchPlan, PrivatePlan, plan_launch, with_windows
from krn.runtime.planning.placement import Placement
from krn.runtime.planning.splits import choose_split
from krn.runtime.ranks.team import Team
from krn.runtime.ranks.world import SOLO


@dataclass(frozen=True)
class Launched:
    execution: Execution
    plan: LaunchPlan
    placements: tuple[Placement, ...]  # from which it was planned
    was_planned: bool  # before this launch, so that it is likely to come again


def describe_launch(detail: tuple[Geometry, bytes, tuple[int, ...]]) -> str:
    geometry, packed, numbers = detail
    block = geometry.specialization.value_block
    values = np.frombuffer(packed, dtype_of(block))[0] if packed else {}
    given = {name: str(values[name])[:40] for name, _ in block.fields}
    settings = ", ".join(f"{name}={value}" for name, value in (geometry.values | given).items())
    return f"kernel {geometry.signature.name}({settings}) on buffers {', '.join(map(str, numbers))}"


def setting_key(geometry: Geometry, setting: Setting) -> int:
    return crc32(ascii((setting.check, setting.axes)).encode(), geometry.digest)


def _note(team: Team, call: Call, setting: Setting) -> None:
    if team.size == 1:
        team.calls += 1
        return
    operands = [call.operands[accessor.name] for accessor in call.geometry.signature.accessors]
    shared = (operand for operand in operands if isinstance(operand, Buffer | Stack))
    numbers = tuple(operand.store.number if isinstance(operand, Buffer) else operand.number for operand in shared)
    packed = call.packed_values()
    key = crc32(packed, setting_key(call.geometry, setting))
    checksums = (of(call.operands[name]) for name, of in comparisons(call, setting).items())
    team.note(describe_launch, (key, numbers, *checksums), (call.geometry, packed, numbers))


def launch(call: Call, setting: Setting) -> Launched | None:
    """The call has all its outputs. None if its domain is empty."""
    team = team_for(call)
    _note(team, call, setting)
    has_host_arrays = any(isinstance(operand, np.ndarray) for operand in call.operands.values())
    if call.geometry.is_empty:
        return None
    if setting.check != "off":
        _require_written_totals(call, team)
    full = setting.check == "full" or (setting.check == "bounds" and _reads_unwritten(call))
    execution = Execution(call, setting, team, team.watch, full)
    afterwards = add_operands(execution)
    for store, _ in execution.stores if full else ():
        if store.placement.has_holes:
            store.track()
    placements = tuple(store.placement for store, _ in execution.stores)
    plan, was_planned = _plan(execution)
    if plan.split.unsplit is not None:
        _warn_once(call.geometry, team, plan.split.unsplit)
    pairs = zip(execution.stores, plan.uses, strict=True)
    private = [(store, accessor, own) for (store, (accessor, *_)), own in pairs if isinstance(own, PrivatePlan)]
    for _, accessor, _ in private:
        merge, parts = partial(_merge, call, accessor, setting), plan.split.parts
        execution.partials[accessor.name] = partials_of(accessor, merge, call, parts, setting.device)
    execution.run(plan)
    for store, accessor, own in private:
        copy, partials = execution.copies.get(accessor.name), execution.partials[accessor.name]
        combine(store, own.boxes, copy, partials, setting.device)
    for step in afterwards:
        step()
    if has_host_arrays:
        setting.device.wait()
    if has_host_arrays or (team is SOLO and setting.device is host()):
        team.settle()
    return Launched(execution, plan, placements, was_planned)


def _reads_unwritten(call: Call) -> bool:
    """Whether some load must, or all that an accessor may load is. All checks then find the work-item and element."""
    for accessor in call.geometry.signature.accessors:
        operand = call.operands[accessor.name]
        if isinstance(operand, Buffer) and operand.store.placement.has_holes:
            footprint, written = (
                call.geometry.whole_footprints[accessor.name],
                operand.store.placement.directory.written,
            )
            if without([box for _, box in footprint.certain_reads], written):
                return True
            loaded = () if accessor.mode in ("write", "readwrite") else footprint.reads + footprint.writes
            if loaded and all(intersect(box, other) is None for box in loaded for other in written):
                return True
    return False


def _require_written_totals(call: Call, team: Team) -> None:
    """A `reduce` without axes adds to its old value outside any work-item, where a kernel has no checks."""
    for accessor in call.geometry.signature.accessors:
        operand = call.operands[accessor.name]
        is_total = accessor.mode == "reduce" and not accessor.dims
        if is_total and isinstance(operand, Buffer) and not operand.store.placement.directory.written:
            team.settle()
            raise unwritten_total(call.geometry.signature, accessor)


def _plan(execution: Execution) -> tuple[LaunchPlan, bool]:
    geometry, setting, team = execution.call.geometry, execution.setting, execution.team
    find_races = setting.check == "full"

    def key(*rest: object) -> tuple[object, ...]:
        states = tuple((store.placement, *(own.name for own in accessors)) for store, accessors in execution.stores)
        return states, team.rank, team.size, setting.axes, find_races, *rest

    if (split := geometry.plans.get(key())) is None:
        split = geometry.plans.add(key(), choose_split(geometry, execution.uses, team.size, setting.axes, find_races))
    inspection = None
    if team.size > 1 and split.unsplit is None and any(use.has_window for use in execution.uses):
        inspection = inspect(execution, split)
    if (known := geometry.plans.get(plan_key := key(setting.device, inspection))) is not None:
        return known, True
    uses = execution.uses
    if inspection is not None:
        split = with_windows(geometry, uses, split, inspection.windows, find_races)
    return geometry.plans.add(plan_key, plan_launch(geometry, uses, split, team.rank, setting.device.name)), False


def _warn_once(geometry: Geometry, team: Team, reason: str) -> None:
    """Every rank warns, so that filters act alike on all, but only the first one's text is shown."""
    specialization = geometry.specialization
    if specialization.has_warned:
        return
    text = f"kernel {geometry.signature.name} runs on one of {team.size} ranks, because {reason}"
    formatter = warnings.formatwarning
    if team.rank != 0:
        warnings.formatwarning = lambda *_, **__: ""
    try:
        warnings.warn(text, UnsplitWarning, stacklevel=user_stack_level())
    finally:
        warnings.formatwarning = formatter
    specialization.has_warned = True


def _merge(call: Call, accessor: AccessorParameter, setting: Setting, total: Array, parts: Sequence[Array]) -> None:
    """Fold with the user's function."""
    merger = call.geometry.specialization.helper("merger", accessor.name)
    operands: dict[str, Any] = {"parts": np.array(parts, total.dtype), "total": total.reshape(1)}
    geometry = merger.geometry(dict.fromkeys(merger.signature.symbols, len(parts)))
    launch(Call(geometry, {}, operands, {}), replace(setting, axes=None))
