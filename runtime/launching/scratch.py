"""The memory that a kernel takes beside its accessors': for full checks, for stacks and for `print`."""

from __future__ import annotations

from typing import Any

from krn.backends.device import Allocation, whole_region
from krn.compiler import arguments
from krn.runtime.faults.watch import Watch
from krn.runtime.launching.arrangement import Arrangement, Operands
from krn.runtime.launching.plans import Plan
from krn.runtime.launching.slots import Integers
from krn.runtime.launching.stacks import prepare_to_push


def with_scratch(
    arrangement: Arrangement,
    watch: Watch,
    plan: Plan,
    layout: arguments.Arguments,
    integers: Integers,
    operands: Operands,
    handles: list[Any],
) -> tuple[list[Any], list[Allocation]]:
    """All the handles that the code takes, from the accessors', and the memory that must outlive its call."""
    device, accessors = arrangement.setting.device, arrangement.signature.accessors
    found = dict(zip([*(accessor.name for accessor in accessors), *plan.more_pointers], handles, strict=False))
    found |= {arguments.marks(name): handle for name, handle in plan.marks(operands).items()}
    for number in arrangement.stacks:
        name, (slots, counters) = accessors[number].name, prepare_to_push(operands[number], device)
        found |= {name: slots.handle, arguments.counters(name): counters.handle}
    if arguments.PRINTS in layout.pointers:
        found[arguments.PRINTS] = watch.log(device).handle
    held, history_bytes = [], dict(layout.history_bytes)
    same: dict[object, list[str]] = {}  # the accessors that have the same elements
    for number, slot in enumerate(arrangement.slots) if history_bytes else ():
        same.setdefault((slot.first, arrangement.slicing(number, integers)), []).append(accessors[number].name)
    for names in same.values():
        if size := max(history_bytes.get(name, 0) * plan.elements(name, integers) for name in names):
            held.append(device.allocate(size))
            device.fill(whole_region(held[-1], size), b"\0")
            found |= {arguments.history(name): held[-1].handle for name in names}
    return [found.get(name, handles[-1]) for name in layout.pointers], held
