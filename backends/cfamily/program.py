"""Launches compiled entries: checks the device's limits, chooses an entry and lays out its grid."""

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

_MOST_PLANS = 256
_Plan = list[tuple[int, bytes]]  # the blocks and the grid's struct, for each launch


class Function(ABC):
    """One entry, loaded. `info` is its part of the artifact's."""

    most_tiles: int  # in one launch
    local_bytes: int  # that it takes whatever the launch

    def __init__(self, info: dict[str, Any]) -> None:
        self.info = info
        self.grid = Grid(**info["grid"])

    @abstractmethod
    def resident_blocks(self, dynamic_bytes: int) -> int:
        """How many blocks keep the whole device busy."""

    @abstractmethod
    def runner(self, dynamic_bytes: int) -> Callable[[int, bytes, Any, Sequence[Any], Stream], None]:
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


class GridProgram(Program):
    def __init__(self, device: DriverDevice, info: dict[str, Any], load: Callable[[dict[str, Any]], Function]) -> None:
        self.device, self.info = device, info
        self.is_replayable = not info["indirect"]
        self.functions = list(map(load, info["entries"]))
        self.finish = load(info["finish"]) if info["finish"] else None

    def launcher(self, extents: tuple[int, ...], dynamic_local_bytes: int) -> Launcher:
        function = next((each for each in self.functions[:-1] if each.grid.suits(extents)), self.functions[-1])
        dynamic_bytes = function.info["leading_bytes"] + dynamic_local_bytes
        _check_local_bytes(self.device, self.info["name"], function.local_bytes + dynamic_bytes)
        run = function.runner(dynamic_bytes)
        most_blocks = function.most_tiles
        if function.grid.most_blocks:
            most_blocks = min(function.grid.most_blocks, function.resident_blocks(dynamic_bytes))
        # Tiles are aligned in the domain, so the grid depends on the part's bounds, which only the block has.
        where = slice(self.info["bounds_at"], self.info["bounds_at"] + 16 * len(extents))
        plans: dict[bytes, _Plan] = {}

        def planned(key: bytes) -> _Plan:
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            launches = function.grid.launches(list(struct.iter_unpack("<2q", key)), function.most_tiles)
            plan = plans[key] = [(min(tiles, most_blocks), grid) for tiles, grid in launches]
            return plan

        def launch(block: bytes, pointers: Sequence[Any], stream: Stream) -> None:
            key = block[where]
            for blocks, grid in plans.get(key) or planned(key):
                run(blocks, grid, block, pointers, stream)

        device, indirect, scratch_bytes = self.device, self.info["indirect"], self.info["scratch_bytes"]
        finish = self.finish.runner(0) if self.finish else None

        def launch_with_memory(block: bytes, pointers: Sequence[Any], stream: Stream) -> None:
            key, argument = block[where], block
            if indirect:
                held = device.allocate(len(block))
                device.write(held, 0, np.frombuffer(block, np.uint8))
                argument = held.handle
            with device.lock:
                if scratch_bytes:
                    pointers = [*pointers, device.scratch(scratch_bytes).handle]
                for blocks, grid in plans.get(key) or planned(key):
                    run(blocks, grid, argument, pointers, stream)
                    if finish and blocks > 1:
                        finish(1, with_partials(grid, blocks), argument, pointers, stream)

        return launch_with_memory if indirect or scratch_bytes else launch
