"""Kernels of one work-item that keep krn's own records on a device, so that the host need not wait for it."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from krn.backends.device import Device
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

// A gate has a word that closes it, and the number of predictions that held before that. See `programs.speculation`.
kernel check_prediction(gate: readwrite u64[2], cell: read bool[1], predicted: u64) {{
    if gate[0] == 0 {{
        if u64(cell[0]) == predicted {{ gate[1] += 1; }} else {{ gate[0] = 1; }}
    }}
}}

kernel fill_cell(gate: read u64[2], cell: write u8[8], bytes: u64, bits: u64) {{
    if gate[0] == 0 {{
        for k in 0..8 {{
            if (bytes >> k & 1) != 0 {{ cell[k] = u8(bits >> 8 * k); }}
        }}
    }}
}}
"""


@cache
def _code(kernel: str, device: Device) -> Code:
    checked = CheckedSource(Source("<krn>", _SOURCE), Path())
    specialization = Binder(checked, checked.kernels[kernel]).specialize({})
    addresses = {accessor.name: dense_address(accessor) for accessor in specialization.signature.accessors}
    form = LaunchForm(specialization.signature, Conditions(), Variant(), addresses, False)
    return choose_code(specialization, device, form, {}, {}, pins=False)


def launch_helper(kernel: str, device: Device, handles: Sequence[Any], *values: int) -> None:
    code = _code(kernel, device)
    code.launcher(code.pack(1, b"", struct.pack(f"={len(values)}Q", *values)), [*handles, handles[0]], None)
