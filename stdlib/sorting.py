"""Stable radix sort. Keys are in NumPy's order: NaNs come last, and -0.0 equals 0.0."""

from __future__ import annotations

from typing import Any

import numpy as np

from krn.runtime.containers.buffer import Buffer
from krn.runtime.errors import UsageError
from krn.stdlib.call import Array, Call
from krn.stdlib.scans import COUNT
from krn.stdlib.tiles import RUN

# A tile must fit in the 32 KiB of local memory that every OpenCL device has.
_RUN_UNDER_FULL = 3  # its records of the local arrays lie beside them
_WIDE_PAIR, _RUN_OF_WIDE_PAIRS = 12, 11  # for more bytes than this in a key and its value
_WIDEST_CARGO = 8  # bytes; a tile of wider values may not fit in local memory


def sort(keys: Array, **options: Any) -> Array:
    """A sorted copy of a vector of integers or floats."""
    call = _call("sort", options, keys=keys)
    return call.finish(_radix_sort(call, keys, None, COUNT)[0])


def argsort(keys: Array, **options: Any) -> Array:
    """The indices that sort `keys`. Equal keys keep their order."""
    call = _call("argsort", options, keys=keys)
    return call.finish(_with_order(call, keys)[1])


def sort_by_key(keys: Array, values: Array, **options: Any) -> tuple[Array, Array]:
    """Copies of `keys`, sorted, and of `values`, of any type, in the same order. Equal keys keep their order."""
    call = _call("sort_by_key", options, keys=keys, values=values)
    length, dtype = call.length("keys"), call.dtype("values")
    if call.length("values") != length:
        raise UsageError(f"sort_by_key: there are {length} keys, but {call.length('values')} values")
    if dtype.itemsize <= _WIDEST_CARGO and not (dtype.names and call.options.kernel_check == "full"):
        keys, moved = _radix_sort(call, keys, values, dtype)
        return call.finish(keys), call.finish(moved)
    keys, order = _with_order(call, keys)
    gathered = call.output((length,), dtype)
    call.kernels("arrays").take(values, order, gathered)
    return call.finish(keys), gathered


def _call(name: str, options: dict[str, Any], **arrays: Array) -> Call:
    """Fast math could drop the tests for NaN and -0.0."""
    return Call(name, options | {"fast_math": False}, **arrays)


def _with_order(call: Call, keys: Array) -> tuple[Buffer, Buffer]:
    indices = call.temporary((call.length("keys"),), COUNT)
    call.kernels("arrays").count_up(indices)
    return _radix_sort(call, keys, indices, COUNT)


def _ordering(dtype: np.dtype[Any]) -> dict[str, Any]:
    """The arguments that tell the kernels how keys of this type are ordered."""
    bits = 8 * dtype.itemsize
    sign = 0 if dtype.kind == "u" else 1 << (bits - 1)
    return {
        "U": f"u{bits}",
        "bits": bits,
        "greatest": np.nan if dtype.kind == "f" else np.iinfo(dtype).max,
        "negative_mask": (1 << bits) - 1 if dtype.kind == "f" else sign,
        "positive_mask": sign,
    }


def _radix_sort(call: Call, keys: Array, values: Array | None, value_type: np.dtype[Any]) -> tuple[Buffer, Buffer]:
    length, key_type = call.length("keys"), call.number_type("keys")
    carried = int(values is not None)
    run = _RUN_OF_WIDE_PAIRS if key_type.itemsize + carried * value_type.itemsize > _WIDE_PAIR else RUN
    run = _RUN_UNDER_FULL if call.options.kernel_check == "full" else run
    made = call.zeros((length,), key_type), call.zeros((length * carried,), value_type)
    values = call.temporary((0,), value_type) if values is None else values
    # A pass may store any key anywhere, so it cannot be split. Counting on that same rank saves moving the keys again.
    call.kernels("sort").sort.on(split=())(keys, values, *made, RUN=run, carried=carried, **_ordering(key_type))
    return made
