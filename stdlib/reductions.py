"""Reductions of a whole array. Each gives the same bits on any number of ranks."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from krn.runtime.arrays.halves import computed_in, is_half, kind_of
from krn.runtime.containers.buffer import Buffer
from krn.runtime.errors import UsageError
from krn.stdlib.call import Array, Call
from krn.stdlib.tiles import TILE, tiles_for

Extreme = Literal["least", "greatest"]


def sum(x: Array, dtype: Any = None, **options: Any) -> Array:
    """The sum of all elements. As in NumPy, integers and bools are summed in 64 bits unless `dtype` says otherwise."""
    call = Call("sum", options, x=x)
    own = call.number_type("x", or_bool=True, or_complex=True)
    usual = own if kind_of(own) in "fc" else np.dtype(np.uint64 if own.kind == "u" else np.int64)
    return _total(call, call.flat("x"), math.prod(call.shape("x")), call.sum_type(dtype, usual))


def dot(x: Array, y: Array, **options: Any) -> Array:
    """The sum of the products of two arrays of one shape. Neither is conjugated."""
    call = Call("dot", options, x=x, y=y)
    dtype = call.number_type("x", or_complex=True)
    total = call.templates("x", "y").dot(x, y, A=computed_in(dtype))
    return call.kernels("arrays").convert(_as_array(total), T=dtype) if is_half(dtype) else total


def _total(call: Call, x: Array, length: int, dtype: np.dtype[Any]) -> Array:
    kernels = call.kernels("scan")
    while length > TILE:
        length = tiles_for(length)
        sums = call.temporary((length,), computed_in(dtype))
        kernels.tile_sums(x, sums)
        x = sums
    result = call.temporary((), dtype)
    kernels.last_sum(x, result, A=computed_in(dtype))
    return call.finish(result)


def min(x: Array, **options: Any) -> Array:
    """The least element, or NaN if there is one."""
    call = Call("min", options, x=x)
    return call.finish(extreme(call, "least", call.flat("x")))


def max(x: Array, **options: Any) -> Array:
    """The greatest element, or NaN if there is one."""
    call = Call("max", options, x=x)
    return call.finish(extreme(call, "greatest", call.flat("x")))


def argmin(x: Array, **options: Any) -> Array:
    """The first place of the least element, or of a NaN, counted in row-major order."""
    return _first_place(Call("argmin", options, x=x), "least")


def argmax(x: Array, **options: Any) -> Array:
    """The first place of the greatest element, or of a NaN, counted in row-major order."""
    return _first_place(Call("argmax", options, x=x), "greatest")


def extreme(call: Call, which: Extreme, values: Array) -> Buffer:
    """`values` is the call's argument `x` as a vector."""
    if 0 in call.shape("x"):
        raise UsageError(f"{call.name}: x is empty, so it has no {which} element")
    kernels, result = call.kernels("extremes"), call.temporary((), call.number_type("x"))
    kernels.join(*map(_as_array, kernels[which](values)), result)
    return result


def _as_array(result: Array) -> Array:
    return np.asarray(result) if isinstance(result, np.generic) else result


def _first_place(call: Call, which: Extreme) -> Array:
    values = call.flat("x")
    return call.finish(call.kernels("extremes").first_place(values, extreme(call, which, values)))
