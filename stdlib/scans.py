"""Prefix sums, and stream compaction.

A scan sums each tile, scans those sums, and then scans each tile from there. That reads the input twice. A single pass
would have groups wait for each other, which only some devices allow, and would make the rounding of floats depend on
their timing.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from krn.runtime.arrays.halves import computed_in
from krn.runtime.errors import UsageError
from krn.runtime.process import refuse_while_recording
from krn.stdlib.call import Array, Call
from krn.stdlib.tiles import tiles_for

COUNT = np.dtype(np.int64)


def inclusive_scan(x: Array, dtype: Any = None, out: Array | None = None, **options: Any) -> Array:
    """`out[i] = x[0] + ... + x[i]`, in the type of `x` unless `dtype` or `out` gives another. `out` may be `x`."""
    return _scan(Call("inclusive_scan", options, x=x, out=out), x, dtype, out, inclusive=True)


def exclusive_scan(x: Array, dtype: Any = None, out: Array | None = None, **options: Any) -> Array:
    """As `inclusive_scan`, but `out[i]` leaves out `x[i]`."""
    return _scan(Call("exclusive_scan", options, x=x, out=out), x, dtype, out, inclusive=False)


def _scan(call: Call, x: Array, asked_type: Any, out: Array | None, inclusive: bool) -> Array:
    length, own = call.length("x"), call.number_type("x", or_bool=True, or_complex=True)
    if out is None:
        dtype = call.sum_type(asked_type, COUNT if own.kind == "b" else own)
        out = call.output((length,), dtype)
    else:
        dtype = call.sum_type(asked_type, call.number_type("out", or_complex=True))
        if dtype != call.dtype("out"):
            raise UsageError(f"{call.name}: dtype is {dtype}, but out holds {call.dtype('out')}")
    if call.overlap("x", "out"):
        x, given = call.temporary((length,), own), x
        call.templates("x").copy(given, x)
    call.kernels("scan").scan(x, out, inclusive, 0, A=computed_in(dtype))
    return out


def compact(x: Array, keep: Array, **options: Any) -> Array:
    """`x[keep]` for a vector of any type and a vector of bools. It waits for the result's length."""
    refuse_while_recording("compact, which waits for its length,")
    call = Call("compact", options, x=x, keep=keep)
    length = call.length("x")
    if call.dtype("keep") != np.bool_ or call.length("keep") != length:
        came = f"{call.length('keep')} of {call.dtype('keep')}"
        raise UsageError(f"compact: keep must hold {length} bools, one for each element of x, not {came}")
    kernels, count = call.kernels("scan"), tiles_for(length)
    kernels.kept_starts(keep, starts := call.temporary((count + 1,), COUNT))
    out = call.output((int(starts[count]),), call.dtype("x"))
    kernels.compact_tiles(x, keep, starts, out)
    return out
