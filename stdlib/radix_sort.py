"""Stable radix sort on one device."""

from __future__ import annotations

from typing import Any

import numpy as np

from krn.runtime.arrays.halves import kind_of
from krn.runtime.containers.buffer import Buffer
from krn.runtime.devices import host
from krn.stdlib.call import Array, Call
from krn.stdlib.tiles import RUN

# A tile must fit in the 32 KiB of local memory that every OpenCL device has.
_RUN_UNDER_FULL = 3  # its records of the local arrays lie beside them
_WIDE_PAIR, _RUN_OF_WIDE_PAIRS = 12, 11  # for more bytes than this in a key and its value
WIDEST_CARGO = 8  # bytes; a tile of wider values may not fit in local memory
_MIN_CHUNK, _CHUNKS_PER_THREAD = 1 << 15, 2  # on the CPU


def masks_of(dtype: np.dtype[Any]) -> dict[str, Any]:
    """The arguments that tell the kernels how keys of this type are ordered; see kernels/keys.krn."""
    bits = 8 * dtype.itemsize
    sign = 0 if dtype.kind == "u" else 1 << (bits - 1)
    return {"U": f"u{bits}", "negative_mask": (1 << bits) - 1 if kind_of(dtype) == "f" else sign, "positive_mask": sign}


def radix_sort(call: Call, keys: Array, values: Array | None, made: tuple[Buffer, Buffer], bits: int) -> None:
    """Fills `made`, which has no holes, with the keys and values. The keys' ordinals differ only in the last `bits`."""
    (length,), key_type, value_type = made[0].shape, made[0].dtype, made[1].dtype
    carried = int(values is not None)
    values = call.temporary((0,), value_type) if values is None else values
    if call.device is host():
        chunks = max(1, min(length // _MIN_CHUNK, _CHUNKS_PER_THREAD * host().threads))
        call.kernels("sort_cpu").sort(keys, values, *made, chunks, carried=carried, **masks_of(key_type))
        return
    run = _RUN_OF_WIDE_PAIRS if key_type.itemsize + carried * value_type.itemsize > _WIDE_PAIR else RUN
    run = _RUN_UNDER_FULL if call.options.kernel_check == "full" else run
    greatest = np.nan if kind_of(key_type) == "f" else np.iinfo(key_type).max
    spares = (call.overwritten(own.shape, own.dtype) for own in made)  # a program's own would be cleared first
    call.kernels("sort").sort(
        keys, values, *made, *spares, greatest, RUN=run, carried=carried, bits=max(bits, 1), **masks_of(key_type)
    )
