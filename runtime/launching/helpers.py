"""Kernels of one work-item that keep krn's own records on a device, so that the host need not wait for it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from krn.backends.device import Allocation, Device
from krn.compiler.arguments import FAULTS
from krn.compiler.records import FAULT_OWNER, FAULT_WORDS, NONE_REFUSED, STACK_CURSOR, STACK_REFUSED_AT, STACK_WORDS
from krn.compiler.signature import Variant
from krn.dsl.source import Source
from krn.runtime.binding.binder import Binder
from krn.runtime.compiled.checked import CheckedSource
from krn.runtime.compiled.geometry import Geometry
from krn.runtime.faults.watch import SEALED
from krn.runtime.launching.runs import pack_ticket, prepare
from krn.runtime.ranks.world import SOLO

_SOURCE = f"""
// Takes back the requests that did not fit.
kernel settle_stack(words: readwrite i64[{STACK_WORDS}]) {{
    words[{STACK_CURSOR}] = min(words[{STACK_CURSOR}], words[{STACK_REFUSED_AT}]);
    words[{STACK_REFUSED_AT}] = {NONE_REFUSED};
}}

// Keeps a later launch with the same ticket from adding to a fault.
kernel seal_fault(words: readwrite u64[{FAULT_WORDS}]) {{
    if words[{FAULT_OWNER}] != 0 {{ words[{FAULT_OWNER}] |= {SEALED}; }}
}}
"""


@cache
def _geometry(kernel: str) -> Geometry:
    checked = CheckedSource(Source("<krn>", _SOURCE), Path())
    return Binder(checked, checked.kernels[kernel]).describe({})


def helper_launch(kernel: str, device: Device, words: Allocation) -> Callable[[], None]:
    run = prepare(_geometry(kernel), device, Variant(), {}, ())
    pointers = {"words": words, FAULTS: SOLO.watch.nowhere(device)}
    handles = [pointers[name].handle for name in run.arguments.pointers]
    return partial(run.launcher, pack_ticket(1) + run.fixed + run.padding, handles, None)
