"""Counting values in bins."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from krn.runtime.arrays.halves import computed_in, kind_of
from krn.runtime.errors import UsageError
from krn.runtime.process import refuse_while_recording
from krn.stdlib.call import Array, Call
from krn.stdlib.reductions import extreme


def histogram(
    x: Array, bins: int | ArrayLike = 10, range: tuple[float, float] | None = None, **options: Any
) -> tuple[Array, NDArray[Any]]:
    """As `numpy.histogram`: the counts, and the bins' edges. `bins` is a number of equal bins, or the edges."""
    call = Call("histogram", options, x=x)
    if isinstance(bins, str):
        raise UsageError(f"histogram: bins must be a number of bins or their edges, not {bins!r}")
    dtype, values, even = computed_in(call.number_type("x")), call.flat("x"), np.ndim(bins) == 0
    ends = np.empty(0, dtype)
    if even and range is None and math.prod(call.shape("x")) > 0:
        refuse_while_recording("histogram without a range")
        ends = np.array([extreme(call, which, values).item() for which in ("least", "greatest")], dtype)
    try:
        edges = np.histogram_bin_edges(ends, bins, range)
    except (TypeError, ValueError) as error:
        raise UsageError(f"histogram: {error}") from None
    if len(edges) < 2:
        raise UsageError(f"histogram: bins needs at least two edges, but has {len(edges)}")

    kernels = call.kernels("histogram")
    kernel = kernels.even_bins if even else kernels.uneven_bins
    return kernel(values, call.table(edges.astype(np.result_type(dtype, edges.dtype))), B=len(edges) - 1), edges


def bincount(x: Array, length: int, **options: Any) -> Array:
    """How often each integer in `0..length` occurs in `x`. Any other value is out of bounds."""
    call = Call("bincount", options, x=x)
    if kind_of(call.number_type("x")) == "f":
        raise UsageError(f"bincount: x must hold integers, not {call.dtype('x')}; for floats there is histogram")
    return call.kernels("histogram").bincount(call.flat("x"), B=length)
