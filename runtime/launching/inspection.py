"""Finds the windows that depend on data, by running a small kernel over each rank's part."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from krn.compiler.signature import AccessorParameter, Box
from krn.dsl.types import I64
from krn.runtime.binding.binder import Call
from krn.runtime.containers.buffer import Buffer
from krn.runtime.containers.collection import Collection
from krn.runtime.containers.operands import Operand
from krn.runtime.faults.watch import Watch
from krn.runtime.launching.execution import Execution
from krn.runtime.launching.operands import add_operands
from krn.runtime.planning.launches import Windows, plan_launch
from krn.runtime.planning.splits import Split
from krn.runtime.ranks.checksums import checksum

_BEGIN, _END = "window.begin", "window.end"


@dataclass(frozen=True, eq=False)
class Inspection:
    windows: Windows


def _state(operand: Operand) -> object:
    """What changes when the contents do, alike on all ranks; None if there is no telling."""
    if isinstance(operand, Buffer):
        return operand.store.number, operand.store.version
    if isinstance(operand, Collection):
        return operand.checksum()
    return checksum(operand) if isinstance(operand, np.ndarray) else None


def inspect(execution: Execution, split: Split) -> Inspection:
    """Collective, unless the answer is known from an earlier launch with the same inputs."""
    call, team = execution.call, execution.team
    windowed = [accessor for _, accessors in execution.stores for accessor in accessors if accessor.window_inputs]
    states = tuple(_state(call.operands[name]) for accessor in windowed for name in accessor.window_inputs)
    names = tuple(accessor.name for accessor in windowed)
    key = (call.geometry.specialization.identity, tuple(call.geometry.values.values()), split.digest, names, states)
    known: Inspection | None = team.windows.get(key)
    if known is not None and None not in states:
        return known
    mine = [_window(execution, accessor, split) for accessor in windowed]
    found = (json.loads(payload) for payload in team.share(json.dumps(mine).encode()))
    windows = tuple({name: tuple(map(tuple, box)) for name, box in zip(names, own, strict=True)} for own in found)
    inspection: Inspection = team.windows.add(key, Inspection(windows))
    return inspection


def _window(outer: Execution, accessor: AccessorParameter, split: Split) -> Box:
    call = outer.call
    values: dict[str, Any] = call.values | call.geometry.values
    geometry = call.geometry.specialization.helper("inspector", accessor.name).geometry(values)
    axes = len(accessor.dims)
    begin, end = np.full(axes, I64.highest, np.int64), np.full(axes, I64.lowest, np.int64)
    operands = {name: call.operands[name] for name in accessor.window_inputs} | {_BEGIN: begin, _END: end}
    # A fault here is one that the kernel itself will make and report, so it goes to a record that nobody reads.
    setting = replace(outer.setting, check="off" if outer.setting.check == "off" else "bounds")
    execution = Execution(Call(geometry, call.values, operands, {}), setting, outer.team, Watch(0), full=False)
    add_operands(execution, local=(_BEGIN, _END))
    footprints = tuple(None if part is None else geometry.footprints(part) for part in split.parts)
    own = Split(split.parts, footprints, (None,) * len(execution.stores))
    execution.run(plan_launch(geometry, execution.uses, own, outer.team.rank, setting.device.name))
    shape = call.geometry.shapes[accessor.name]
    spans = zip(begin.tolist(), end.tolist(), shape, strict=True)
    if accessor.borders:  # a window applies to the index as written
        return tuple((low, high) if low < high else (0, 0) for low, high, _ in spans)
    return tuple((max(low, 0), min(high, n)) if max(low, 0) < min(high, n) else (0, 0) for low, high, n in spans)
