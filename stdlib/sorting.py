"""Stable sorts. Keys are in NumPy's order: NaNs come last, and -0.0 equals 0.0."""

from __future__ import annotations

from typing import Any

import numpy as np

from krn.runtime.containers.buffer import Buffer
from krn.runtime.errors import UsageError
from krn.runtime.process import Step, recorded_steps
from krn.stdlib.call import Array, Call
from krn.stdlib.radix_sort import WIDEST_CARGO, radix_sort
from krn.stdlib.sample_sort import layout_for, sample_sort, spread
from krn.stdlib.scans import COUNT

_NARROW = np.dtype(np.uint32)


def sort(keys: Array, **options: Any) -> Array:
    """A sorted copy of a vector of integers or floats."""
    call = _call("sort", options, keys=keys)
    return call.finish(_on_ranks(call)[0] if _is_split(call) else _sorted(call, None, COUNT)[0])


def argsort(keys: Array, **options: Any) -> Array:
    """The indices that sort `keys`. Equal keys keep their order."""
    call = _call("argsort", options, keys=keys)
    if _is_split(call):
        return _on_ranks(call)[1]
    order = _with_order(call)[1]
    widened = call.output(order.shape, COUNT, is_overwritten=True)
    call.kernels("arrays").widen(order, widened)
    return widened


def sort_by_key(keys: Array, values: Array, **options: Any) -> tuple[Array, Array]:
    """Copies of `keys`, sorted, and of `values`, in the same order. Equal keys keep their order.

    `values` has an element or a row of any type for each key.
    """
    call = _call("sort_by_key", options, keys=keys, values=values)
    length, shape, dtype = call.length("keys"), call.shape("values"), call.dtype("values")
    if shape[:1] != (length,):
        came = f"{shape[0]} values" if shape else "values has no axes"
        raise UsageError(f"sort_by_key: there are {length} keys, but {came}")
    if _is_split(call):
        keys, moved = _on_ranks(call)
        return keys, moved
    is_full = call.options.kernel_check == "full"
    if len(shape) == 1 and dtype.itemsize <= WIDEST_CARGO and not (dtype.names and is_full):
        keys, moved = _sorted(call, values, dtype)
        return call.finish(keys), call.finish(moved)
    keys, order = _with_order(call)
    gathered = call.output(shape, dtype)
    call.templates("values").take(values, order, gathered)
    return call.finish(keys), gathered


def _call(name: str, options: dict[str, Any], **arrays: Array) -> Call:
    """Fast math could drop the tests for NaN and -0.0."""
    call = Call(name, options | {"fast_math": False}, **arrays)
    call.number_type("keys")
    return call


def _with_order(call: Call) -> tuple[Buffer, Buffer]:
    """The indices move in every pass, so they are narrow if they can be."""
    length = call.length("keys")
    indices = call.overwritten((length,), _NARROW if length <= np.iinfo(_NARROW).max else COUNT)
    call.kernels("arrays").count_up(indices, 0)
    return _sorted(call, indices, indices.dtype)


def _sorted(call: Call, values: Array | None, value_type: Any) -> tuple[Buffer, Buffer]:
    length, key_type = call.length("keys"), call.dtype("keys")
    made = call.overwritten((length,), key_type), call.overwritten((0 if values is None else length,), value_type)
    radix_sort(call, call.given("keys"), values, made, 8 * key_type.itemsize)
    return made


def _is_split(call: Call) -> bool:
    return call.communicator.size > 1


def _on_ranks(call: Call) -> list[Buffer]:
    """The sorted keys, and then any values or indices."""
    layout, shape = layout_for(call), (call.length("keys"),)
    made = [spread(call, layout, shape, call.dtype("keys"))]
    call.templates("keys").copy(call.given("keys"), made[0])
    if call.name == "argsort":
        made.append(spread(call, layout, shape, COUNT))
        call.kernels("arrays").count_up(made[1], 0)
    elif call.name == "sort_by_key":
        made.append(spread(call, layout, call.shape("values"), call.dtype("values")))
        call.templates("values").copy(call.given("values"), made[1])
    filled = [own for own in made if own.size]
    if filled and (steps := recorded_steps()) is not None:
        steps.append(Step(lambda: sample_sort(call, *filled)))
    elif filled:
        sample_sort(call, *filled)
    return made
