"""What a stack needs before and after a launch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from krn.backends.device import Allocation, Device
from krn.compiler.boxes import coalesce
from krn.compiler.records import NONE_REFUSED, STACK_CURSOR, STACK_REFUSED_AT, STACK_WORDS
from krn.runtime.containers.stack import Stack
from krn.runtime.devices import host
from krn.runtime.launching.helpers import launch_helper
from krn.runtime.memory import access
from krn.runtime.memory.exchange import carry_out
from krn.runtime.memory.plane import Plane
from krn.runtime.memory.store import DATA, Store
from krn.runtime.planning.moves import plan_handover
from krn.runtime.planning.placement import Layout


def _settle(counters: Allocation, device: Device) -> None:
    """Take back the requests that did not fit. A GPU does that itself, so that the host need not wait."""
    if device is host():
        words = np.ndarray(STACK_WORDS, np.int64, counters.host)
        words[STACK_CURSOR] = min(words[STACK_CURSOR], words[STACK_REFUSED_AT])
        words[STACK_REFUSED_AT] = NONE_REFUSED
    else:
        launch_helper("settle_stack", device, [counters.handle])


def prepare_to_push(stack: Stack, device: Device) -> tuple[Allocation, Allocation]:
    """Its slots and its counters."""
    slots, counters = (access.resident(own, device, True).allocation for own in (stack.slots, stack.counters))
    if stack.may_have_refused:
        _settle(counters, device)
    stack.note_push()
    return slots, counters


def store_back(items: Store, home: Layout | None, chunks: Sequence[list[Plane]], device: Device) -> None:
    """After a kernel has changed a stack's items, bring each back to the slot that it came from."""
    assert home is not None
    device.wait()
    owned = coalesce(box for box, _ in items.placement.directory.owners)
    moves = plan_handover(items.placement, owned, home, device.name)
    carry_out(items, moves, device)
    if moves.target is not None and (current := items.chunks[moves.target][DATA]) is not (slots := chunks[0][DATA]):
        slots.copy_from(current, slots.box)
