"""Launches the small kernels of `compiler.companions`: one finds windows from data, and one folds with a function."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from krn.compiler.companions import WINDOW_BEGIN, WINDOW_END
from krn.compiler.signature import AccessorParameter, Box
from krn.dsl.layout import dtype_of, layout_of, size_of
from krn.dsl.types import I64
from krn.runtime.arrays.host import Array
from krn.runtime.faults.watch import Watch
from krn.runtime.launching.agreement import UNKNOWN
from krn.runtime.launching.arrangement import Arrangement, Operands
from krn.runtime.launching.slots import Integers, Slot
from krn.runtime.launching.staging import stage
from krn.runtime.planning.launches import Windows
from krn.runtime.planning.splits import Split
from krn.runtime.ranks.world import SOLO


@dataclass(frozen=True, eq=False)
class Inspection:
    windows: Windows


def inspect(
    make_site: Callable[..., Any],
    outer: Arrangement,
    split: Split,
    values: bytes,
    integers: Integers,
    operands: Operands,
    checksums: Integers,
) -> Inspection:
    """Collective, unless the answer is known from an earlier launch with the same inputs."""
    communicator, accessors = outer.communicator, outer.signature.accessors
    windowed = [accessors[number] for number, _ in outer.stores if accessors[number].window_inputs]
    inputs = {name for accessor in windowed for name in accessor.window_inputs}
    states = tuple(
        (operands[number].number, operands[number].version) if slot.kind == "store" else checksums[number]
        for number, slot in enumerate(outer.slots)
        if accessors[number].name in inputs
    )
    block = outer.specialization.value_block
    used = tuple(
        values[offset : offset + size_of(type_)]
        for (name, type_), offset in zip(block.fields, layout_of(block).offsets, strict=True)
        if any(name in accessor.window_names for accessor in windowed)
    )
    key = outer.digest, integers[: len(outer.names.fixed + outer.names.free)], used, split.digest, states
    known: Inspection | None = communicator.windows.get(key)
    if known is not None and UNKNOWN not in states:
        return known
    mine = [_window(make_site, outer, accessor, split, values, integers, operands) for accessor in windowed]
    found = (json.loads(payload) for payload in communicator.share(json.dumps(mine).encode()))
    names = [accessor.name for accessor in windowed]
    windows = tuple({name: tuple(map(tuple, box)) for name, box in zip(names, own, strict=True)} for own in found)
    inspection: Inspection = communicator.windows.add(key, Inspection(windows))
    return inspection


def _window(
    make_site: Callable[..., Any],
    outer: Arrangement,
    accessor: AccessorParameter,
    split: Split,
    values: bytes,
    integers: Integers,
    operands: Operands,
) -> Box:
    inspector, axes = outer.specialization.helper("inspector", accessor.name), len(accessor.dims)
    bounds = {WINDOW_BEGIN: np.full(axes, I64.highest, np.int64), WINDOW_END: np.full(axes, I64.lowest, np.int64)}
    numbers = {own.name: number for number, own in enumerate(outer.signature.accessors)}
    slots, given, staged, firsts = [], [], [], dict[int, int]()
    for number, own in enumerate(inspector.signature.accessors):
        if own.name in bounds:
            staged.append(stage(bounds[own.name], [own], outer.setting.device))
            slots.append(Slot("pointer", number))
            given.append(staged[-1].allocation.handle)
        else:
            slot = outer.slots[numbers[own.name]]
            slots.append(slot._replace(first=firsts.setdefault(slot.first, number)))
            given.append(operands[numbers[own.name]])
    setting = replace(outer.setting, check="off" if outer.setting.check == "off" else "bounds", finds_unwritten=False)
    arrangement, block = (
        Arrangement(inspector, setting, outer.communicator, tuple(slots)),
        outer.specialization.value_block,
    )
    record = np.frombuffer(values, dtype_of(block))[0] if block.fields else {}
    known = {name: int(record[name]) for name, _ in block.fields if name in inspector.signature.shaping}
    known |= outer.named(integers)
    # A fault here is one that the kernel itself will make and report, so it goes to a record that nobody reads.
    site = make_site(arrangement, Watch(0))
    site.launch_parts(values, tuple(known[name] for name in arrangement.names.all), given, split.parts)
    for each in staged:
        each.write_back()
    shape = outer.launch_shape(integers).shapes[accessor.name]
    spans = zip(bounds[WINDOW_BEGIN].tolist(), bounds[WINDOW_END].tolist(), shape, strict=True)
    if accessor.borders:  # a window applies to the index as written
        return tuple((low, high) if low < high else (0, 0) for low, high, _ in spans)
    return tuple((max(low, 0), min(high, n)) if max(low, 0) < min(high, n) else (0, 0) for low, high, n in spans)


def merge(
    site_for: Callable[..., Any], outer: Arrangement, accessor: AccessorParameter, total: Array, parts: Sequence[Array]
) -> None:
    """Folds with the user's function."""
    merger, setting = outer.specialization.helper("merger", accessor.name), replace(outer.setting, axes=None)
    arrays = np.array(parts, total.dtype), total.reshape(1)
    staged = [
        stage(array, [own], setting.device) for array, own in zip(arrays, merger.signature.accessors, strict=True)
    ]
    site = site_for(Arrangement(merger, setting, SOLO, (Slot("pointer", 0), Slot("pointer", 1))))
    site.launch(b"", (len(parts),), [own.allocation.handle for own in staged])
    staged[1].write_back()
    SOLO.settle()
