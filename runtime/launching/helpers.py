"""Kernels of one work-item that keep krn's own records on a device, so that the host need not wait for it."""

from __future__ import annotations

import struct
from functools import cache
from pathlib import Path

from krn.backends.device import Allocation, Device
from krn.compiler.program.launches import LaunchForm, dense_address
from krn.compiler.records import FAULT_OWNER, FAULT_WORDS, NONE_REFUSED, STACK_CURSOR, STACK_REFUSED_AT, STACK_WORDS
from krn.compiler.signature import Conditions, Variant
from krn.dsl.source import Source
from krn.runtime.binding.binder import Binder
from krn.runtime.compiled.checked import CheckedSource
from krn.runtime.launching.runs import Code, choose_code

_SOURCE = f"""
// Takes back the requests that did not fit.
kernel settle_stack(words: readwrite i64[{STACK_WORDS}]) {{
    words[{STACK_CURSOR}] = min(words[{STACK_CURSOR}], words[{STACK_REFUSED_AT}]);
    words[{STACK_REFUSED_AT}] = {NONE_REFUSED};
}}

// The launches of a graph have the same ids in each replay, so a fault among them gets another id after it.
kernel relabel_fault(words: readwrite u64[{FAULT_WORDS}], first: u64, last: u64, shift: u64) {{
    if first <= words[{FAULT_OWNER}] && words[{FAULT_OWNER}] <= last {{ words[{FAULT_OWNER}] += shift; }}
}}
"""


@cache
def _code(kernel: str, device: Device) -> Code:
    checked = CheckedSource(Source("<krn>", _SOURCE), Path())
    specialization = Binder(checked, checked.kernels[kernel]).specialize({})
    (words,) = specialization.signature.accessors
    form = LaunchForm(specialization.signature, Conditions(), Variant(), {words.name: dense_address(words)}, False)
    return choose_code(specialization, device, form, {}, {}, pins=False)


def launch_helper(kernel: str, device: Device, words: Allocation, *values: int) -> None:
    code = _code(kernel, device)
    code.launcher(code.pack(1, b"", struct.pack(f"={len(values)}Q", *values)), [words.handle] * 2, None)
