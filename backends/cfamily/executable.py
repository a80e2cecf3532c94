"""Launches compiled entries from Python, and checks the device's limits."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from krn.backends.cfamily.device import DriverDevice
from krn.backends.cfamily.dispatch import Branch, Dispatch, Enqueue, Let, Repeat, Steps, resident
from krn.backends.cfamily.grid import Grid
from krn.backends.device import Executable, Launcher, Stream
from krn.backends.errors import LaunchError
from krn.compiler.formula import Formula, python, typed

_MAX_PLANS = 256
_Runner = Callable[[int, bytes, Any, Sequence[Any], Stream], None]
_Plan = tuple[list[tuple[_Runner, int, bytes]], int]  # each launch with its blocks and grid; and the scratch bytes


class Function(ABC):
    """One entry, loaded. `info` is its part of the artifact's."""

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


def _planner_text(info: dict[str, Any]) -> str:
    """Defines `plan`, which takes the fields that `info` lists, gives a `_Plan`, and keeps it in `plans`."""
    dispatch, entries = Dispatch(info), range(len(info["entries"]))
    names = {resident(number): f"resident{number}" for number in entries}

    def local(name: str) -> str:
        return names.setdefault(name, f"v{len(names)}")

    def text(formula: Formula) -> str:
        return python(formula, local, dispatch.ranges)

    def lines(steps: Steps, indent: str) -> Iterator[str]:
        for step in steps:
            match step:
                case Let(name, value):
                    yield f"{indent}{local(name)} = {text(value)}"
                case Branch(condition, then, otherwise):
                    yield from (f"{indent}if {text(condition)}:", *lines(then, indent + " "))
                    if otherwise:
                        yield from (f"{indent}else:", *lines(otherwise, indent + " "))
                case Repeat(name, end, size, body):
                    yield f"{indent}for {local(name)} in range(0, {text(end)}, {text(size)}):"
                    yield from lines(body, indent + " ")
                case Enqueue(number, blocks, grid):
                    packed = f"pack{number}({', '.join(map(text, grid))})"
                    yield f"{indent}launches.append((run{number}, {text(blocks)}, {packed}))"

    return "\n".join(
        [
            "def plan(key):",
            f" [{', '.join(local(name) for name, *_ in info['fields'])}] = key",
            " launches = []",
            *lines(dispatch.steps, " "),
            f" if len(plans) >= {_MAX_PLANS}: plans.clear()",
            f" found = plans[key] = launches, {text(dispatch.scratch_bytes)}",
            " return found",
        ]
    )


class GridExecutable(Executable):
    def __init__(self, device: DriverDevice, info: dict[str, Any], load: Callable[[dict[str, Any]], Function]) -> None:
        self.device, self.info = device, info
        self.is_replayable = not info["indirect"]
        self.functions = list(map(load, info["entries"]))
        self._planner = compile(_planner_text(info), "<krn grids>", "exec")
        # Reads from an argument block the fields that the grids depend on.
        layout, position = "<", 0
        for _, offset, letter, _ in info["fields"]:
            layout += f"{offset - position}x{letter}"
            position = struct.calcsize(layout)
        self._key = struct.Struct(layout).unpack_from

    def launcher(self, dynamic_local_bytes: int) -> Launcher:
        plans: dict[tuple[int, ...], _Plan] = {}
        scope: dict[str, Any] = {"plans": plans, "typed": typed}
        for number, function in enumerate(self.functions):
            dynamic_bytes = function.info["leading_bytes"] + dynamic_local_bytes * (not function.info["merges"])
            _check_local_bytes(self.device, self.info["name"], function.local_bytes + dynamic_bytes)
            scope[f"run{number}"] = function.runner(dynamic_bytes)
            scope[f"pack{number}"] = struct.Struct("<2I" + "q3I4x" * len(function.grid.tile)).pack
            scope[f"resident{number}"] = function.grid.max_blocks and function.resident_blocks(dynamic_bytes)
        exec(self._planner, scope)
        key_of, planned = self._key, scope["plan"]
        last: tuple[bytes | None, Any] = None, ()  # a block and its grids: to compare it is quicker than to read it

        def launch(block: bytes, pointers: Sequence[Any], stream: Stream) -> None:
            nonlocal last
            if (known := last)[0] != block:
                key = key_of(block)
                known = last = block, (plans.get(key) or planned(key))[0]
            for run, blocks, grid in known[1]:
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
