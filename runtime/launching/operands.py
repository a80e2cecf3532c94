"""Sorts a call's operands into the stores that ranks share and the arrays that each rank holds whole."""

from __future__ import annotations

from collections.abc import Callable
from collections.abc import Collection as Names
from functools import partial

from krn.backends.errors import LaunchError
from krn.compiler import arguments
from krn.compiler.boxes import whole
from krn.runtime.arrays.dtypes import native
from krn.runtime.arrays.host import Array
from krn.runtime.binding.binder import Call
from krn.runtime.containers.base import Container
from krn.runtime.containers.buffer import Buffer
from krn.runtime.containers.collection import Collection
from krn.runtime.containers.operands import DeviceArray, Operand
from krn.runtime.containers.stack import Stack
from krn.runtime.launching.execution import Accessors, Execution
from krn.runtime.launching.runs import dense_address
from krn.runtime.launching.stacks import prepare_to_push, store_back
from krn.runtime.launching.staging import Staged, stage
from krn.runtime.memory import access
from krn.runtime.memory.store import Store
from krn.runtime.ranks.team import Team
from krn.runtime.ranks.world import SOLO

Afterwards = list[Callable[[], object]]


def team_for(call: Call) -> Team:
    teams = {
        operand.team: name
        for name, operand in call.operands.items()
        if isinstance(operand, Container) and operand.team is not None
    }
    if len(teams) > 1:
        (one, first), (other, second), *_ = teams.items()
        raise LaunchError(
            f"kernel {call.geometry.signature.name}: {first} and {second} belong to different communicators, of "
            f"{one.size} and {other.size} ranks; a buffer that a local launch returned belongs to its process alone"
        )
    return next(iter(teams), SOLO)


def grouped(call: Call) -> list[tuple[Operand, Accessors]]:
    """Each different operand, with the accessors that it is passed for."""
    groups: dict[int, list[str]] = {}
    accessors = {accessor.name: accessor for accessor in call.geometry.signature.accessors}
    for name in filter(call.operands.__contains__, accessors):
        groups.setdefault(id(call.operands[call.aliases.get(name, name)]), []).append(name)
    found = []
    for names in groups.values():
        # Of two views of one array, only one may be writable.
        written = next((name for name in names if accessors[name].mode != "read"), names[0])
        found.append((call.operands[written], tuple(accessors[name] for name in names)))
    return found


def add_operands(execution: Execution, local: Names[str] = ()) -> Afterwards:
    """Returns what is left to do after the launch. The arrays named in `local` stay each rank's own, though written."""
    afterwards: Afterwards = []
    for operand, accessors in grouped(execution.call):
        is_written = any(accessor.mode != "read" for accessor in accessors)
        if isinstance(operand, Buffer):
            access.adopt_outside_writes(operand.store)
            access.tidy(operand.store, execution.setting.device)
            execution.stores.append((operand.store, accessors))
        elif isinstance(operand, Stack):
            afterwards += _add_stack(execution, operand, accessors, is_written)
        elif isinstance(operand, Collection) and not is_written:
            plane = access.resident(operand.as_store(), execution.setting.device, written=False)
            execution.arrays.append((Staged(plane.allocation, dense_address(operand.shape)), accessors))
        elif isinstance(operand, Collection):
            items = operand.numpy()
            afterwards += [*_add_array(execution, items, accessors, shared=True), partial(operand.replace, items)]
        else:
            assert not isinstance(operand, Container)
            afterwards += _add_array(execution, operand, accessors, is_written and accessors[0].name not in local)
    return afterwards


def _add_stack(execution: Execution, stack: Stack, accessors: Accessors, is_written: bool) -> Afterwards:
    device = execution.setting.device
    if accessors[0].mode == "push":
        slots, counters = prepare_to_push(stack, execution.setting)
        execution.arrays.append((Staged(slots, dense_address((stack.capacity,))), accessors))
        execution.pointers[arguments.counters(accessors[0].name)] = counters
        return []
    items = stack.as_store(device, is_written)
    execution.stores.append((items, accessors))
    return [partial(store_back, items, items.placement.home, list(items.chunks), device)] if is_written else []


def _add_array(execution: Execution, array: Array | DeviceArray, accessors: Accessors, shared: bool) -> Afterwards:
    """What a split launch writes to an array must reach every rank's, so it goes through a buffer."""
    if execution.team.size == 1 or not shared:
        staged = stage(execution.call.geometry, array, accessors, execution.setting.device, execution.full)
        execution.arrays.append((staged, accessors))
        return []
    data, copy = array.to_host() if isinstance(array, DeviceArray) else (array, array)
    store = Store(copy.shape, native(copy.dtype), execution.team)
    execution.stores.append((store, accessors))
    if not copy.size:
        return []
    access.write_replicas(store, whole(copy.shape), copy)

    def read_back() -> None:
        store.team.share(b"")
        copy[...] = access.read_everywhere(store, whole(copy.shape)).view(store.dtype)
        if isinstance(array, DeviceArray):
            array.from_host(data)

    return [read_back]
