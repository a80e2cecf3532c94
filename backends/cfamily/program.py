"""Launches compiled entries: checks the device's limits, and lays out each phase's grid."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from krn.backends.cfamily.device import DriverDevice
from krn.backends.cfamily.grid import Grid, with_partials
from krn.backends.device import Launcher, Program, Stream
from krn.backends.errors import LaunchError
from krn.compiler.formula import Formula, closure

_MAX_PLANS = 256
_Runner = Callable[[int, bytes, Any, Sequence[Any], Stream], None]
_Plan = tuple[list[tuple[_Runner, int, bytes]], int]  # each launch with its blocks and grid; and the scratch bytes


class Function(ABC):
    """One entry, loaded. `info` is its part of the artifact's."""

    max_blocks: int  # in one launch
    local_bytes: int  # that it takes whatever the launch

    def __init__(self, info: dict[str, Any]) -> None:
        self.info = info
        self.grid = Grid(**info["grid"])

    @abstractmethod
    def resident_blocks(self, dynamic_bytes: int) -> int:
        """How many blocks keep the whole device busy."""

    @abstractmethod
    def runner(self, dynamic_bytes: int) -> _Runner:
        """Takes the number of blocks, the grid's struct, the argument block or a handle to it, pointers, a stream."""


def check_limits(device: DriverDevice, info: dict[str, Any]) -> None:
    """Those that would fail a build or a load, whatever the launch."""
    limits, name = device.limits, info["name"]
    for entry in info["entries"]:
        threads = max(entry["grid"]["threads"], prod(info["group"] or ()))
        if threads > limits.threads:
            group = ", ".join(map(str, info["group"] or [threads]))
            raise LaunchError(
                f"kernel {name}: group ({group}) has {threads} work-items, "
                f"but the limit on {device.name} is {limits.threads}"
            )
        _check_local_bytes(device, name, entry["local_bytes"] + entry["leading_bytes"])
        private_bytes = entry["private_bytes"] * entry["grid"]["threads"]
        if limits.private_bytes is not None and private_bytes > limits.private_bytes:
            raise LaunchError(
                f"kernel {name} needs {private_bytes} bytes for its variables, "
                f"but the limit on {device.name} is {limits.private_bytes}, which follows from `ulimit -s`"
            )
    if info["parameter_bytes"] > limits.parameter_bytes:
        raise LaunchError(
            f"kernel {name}: its {len(info['pointers'])} buffers take {info['parameter_bytes']} bytes of arguments, "
            f"but the limit on {device.name} is {limits.parameter_bytes}"
        )


def _check_local_bytes(device: DriverDevice, name: str, size: int) -> None:
    if size > device.limits.local_bytes:
        raise LaunchError(
            f"kernel {name} needs {size} bytes of local memory for each group, "
            f"but the limit on {device.name} is {device.limits.local_bytes}"
        )


def _formula(data: Any) -> Formula:
    """JSON has made lists of its tuples."""
    return tuple(map(_formula, data)) if isinstance(data, list | tuple) else data


class GridProgram(Program):
    def __init__(self, device: DriverDevice, info: dict[str, Any], load: Callable[[dict[str, Any]], Function]) -> None:
        self.device, self.info = device, info
        self.is_replayable = not info["indirect"]
        self.functions = list(map(load, info["entries"]))
        bounds = (("tuple", *(("tuple", *axis) for axis in entry["bounds"])) for entry in info["entries"])
        self._shape = closure(_formula(("tuple", info["scratch_bytes"], *bounds)))
        # Reads from an argument block the fields that those formulas use.
        layout, position = "<", 0
        for _, offset, letter in info["fields"]:
            layout += f"{offset - position}x{letter}"
            position = struct.calcsize(layout)
        self._key = struct.Struct(layout).unpack_from

    def _phase(self, function: Function, dynamic_local_bytes: int) -> tuple[_Runner, int]:
        """With the most blocks that one launch of it gets."""
        dynamic_bytes = function.info["leading_bytes"] + dynamic_local_bytes * (not function.info["merges"])
        _check_local_bytes(self.device, self.info["name"], function.local_bytes + dynamic_bytes)
        limit = function.grid.max_blocks and min(function.grid.max_blocks, function.resident_blocks(dynamic_bytes))
        return function.runner(dynamic_bytes), limit or function.max_blocks

    def _plan(self, phases: Sequence[tuple[_Runner, int]], key: tuple[int, ...]) -> _Plan:
        scratch_bytes, *bounds = self._shape({name: n for (name, *_), n in zip(self.info["fields"], key, strict=True)})
        launches = []
        for number, (function, (run, max_blocks)) in enumerate(zip(self.functions, phases, strict=True)):
            if function.info["merges"]:
                continue
            is_merged = any(later.info["merges"] for later in self.functions[number + 1 : number + 2])
            for wanted, grid in function.grid.launches(bounds[number], function.max_blocks):
                launches.append((run, blocks := min(wanted, max_blocks), grid))
                if is_merged and blocks > 1:
                    launches.append((phases[number + 1][0], 1, with_partials(grid, blocks)))
        return launches, scratch_bytes

    def launcher(self, extents: tuple[int, ...], dynamic_local_bytes: int) -> Launcher:
        phases, key_of = [self._phase(function, dynamic_local_bytes) for function in self.functions], self._key
        plans: dict[tuple[int, ...], _Plan] = {}

        def planned(key: tuple[int, ...]) -> _Plan:
            if len(plans) >= _MAX_PLANS:
                plans.clear()
            plan = plans[key] = self._plan(phases, key)
            return plan

        def launch(block: bytes, pointers: Sequence[Any], stream: Stream) -> None:
            key = key_of(block)
            for run, blocks, grid in (plans.get(key) or planned(key))[0]:
                run(blocks, grid, block, pointers, stream)

        device, indirect, has_scratch = self.device, self.info["indirect"], bool(self.info["scratch_bytes"])

        def launch_with_memory(block: bytes, pointers: Sequence[Any], stream: Stream) -> None:
            key, argument = key_of(block), block
            launches, scratch_bytes = plans.get(key) or planned(key)
            if indirect:
                held = device.allocate(len(block))
                device.write(held, 0, np.frombuffer(block, np.uint8))
                argument = held.handle
            with device.lock:
                if has_scratch:
                    pointers = [*pointers, device.scratch(scratch_bytes).handle]
                for run, blocks, grid in launches:
                    run(blocks, grid, argument, pointers, stream)

        return launch_with_memory if indirect or has_scratch else launch
