"""Fourier transforms. Each call plans its passes, and runs them as one program of the kernels in fft.krn."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from krn.runtime.arrays.dtypes import type_name
from krn.runtime.arrays.halves import kind_of
from krn.runtime.errors import UsageError
from krn.stdlib.call import Array, Call, Shape
from krn.stdlib.fourier_plans import MAX_CONVOLVED, Plan, is_convolved, tuning_for

Axes = int | Sequence[int] | None
Name = Literal["fft", "ifft", "rfft", "irfft"]
_NUMPYS = {
    "axis": "`axes` takes one axis or several",
    "norm": "an inverse divides by the length, and a forward transform does not",
    **dict.fromkeys("ns", "pad or cut x first, or give irfft a `shape`"),
}


def fft(x: Array, axes: Axes = None, **options: Any) -> Array:
    """As `numpy.fft.fftn`."""
    return _transform("fft", x, axes, None, options)


def ifft(x: Array, axes: Axes = None, **options: Any) -> Array:
    """As `numpy.fft.ifftn`."""
    return _transform("ifft", x, axes, None, options)


def rfft(x: Array, axes: Axes = None, **options: Any) -> Array:
    """As `numpy.fft.rfftn`: of the last of the axes, only the first `n // 2 + 1` frequencies are given."""
    return _transform("rfft", x, axes, None, options)


def irfft(x: Array, axes: Axes = None, shape: int | Sequence[int] | None = None, **options: Any) -> Array:
    """As `numpy.fft.irfftn`. `shape` has the result's lengths on the axes; without it, the last one is even."""
    return _transform("irfft", x, axes, shape, options)


def _transform(name: Name, x: Array, axes: Axes, shape: Any, options: dict[str, Any]) -> Array:
    for keyword in _NUMPYS.keys() & options.keys() if options else ():
        raise UsageError(f"{name} has no parameter {keyword!r}; {_NUMPYS[keyword]}")
    call = Call(name, options, x=x)
    given = _integers(name, "axes", axes), _integers(name, "shape", shape)
    place = call.device, call.options.fast_math, call.communicator.size > 1
    plan = _plan(name, call.shape("x"), call.dtype("x"), *given, *place)
    y = call.output(plan.shape, plan.dtype, is_overwritten=True)
    if 0 not in plan.shape:
        call.generated(plan.source).run(x, y, *plan.values)
    return y


def _integers(name: str, what: str, given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    try:
        return tuple(map(operator.index, given if np.ndim(given) else [given]))
    except (TypeError, ValueError):
        raise UsageError(f"{name}: {what} must be an integer or a sequence of integers, not {given!r}") from None


@lru_cache(maxsize=256)
def _plan(
    name: Name,
    shape: Shape,
    dtype: np.dtype[Any],
    axes: Shape | None,
    lengths: Shape | None,
    device: Any,
    fast_math: bool,
    is_split: bool,
) -> Plan:
    if kind_of(dtype) not in "biuf" + "c" * (name != "rfft"):
        raise UsageError(f"{name}: x must hold {'real ' * (name == 'rfft')}numbers, not {type_name(dtype)}")
    is_single = kind_of(dtype) in "fc" and dtype.itemsize < (16 if dtype.kind == "c" else 8)
    element = np.dtype(np.complex64 if is_single else np.complex128)
    axes, lengths = _axes_and_lengths(name, shape, axes, lengths)
    plan = Plan(shape, dtype, element, tuning_for(device, element, fast_math), is_split)
    if name == "rfft":
        plan.real_forward(axes[-1])
    elif name == "irfft":
        for axis, length in zip(axes, (*lengths[:-1], lengths[-1] // 2 + 1), strict=True):
            plan.resize(axis, length)
    for axis in sorted(axes if name in ("fft", "ifft") else axes[:-1], reverse=True):
        plan.transform(axis, is_inverse=name in ("ifft", "irfft"))
    if name == "irfft":
        plan.real_inverse(axes[-1], lengths[-1])
    return plan.finished()


def _axes_and_lengths(name: Name, shape: Shape, axes: Shape | None, lengths: Shape | None) -> tuple[Shape, Shape]:
    if axes is None:
        axes = tuple(range(-len(shape if lengths is None else lengths), 0))
    for axis in axes:
        if not -len(shape) <= axis < len(shape):
            raise UsageError(f"{name}: x has the shape {shape}, and so no axis {axis}")
    axes = tuple(axis % len(shape) for axis in axes)
    if name in ("rfft", "irfft") and not (axes and len(set(axes)) == len(axes)):
        raise UsageError(f"{name}: it needs at least one axis, and each only once")
    if lengths is None:
        lengths = tuple(shape[axis] for axis in axes)
        lengths = (*lengths[:-1], 2 * (lengths[-1] - 1)) if name == "irfft" else lengths
    elif len(lengths) != len(axes):
        raise UsageError(f"{name}: shape must have a length for each of the {len(axes)} axes, not {len(lengths)}")
    for axis, length in zip(axes, lengths, strict=True):
        if length < 1:
            raise UsageError(f"{name}: there is no transform of length {length}, which axis {axis} would have")
        if length > MAX_CONVOLVED and is_convolved(length):
            raise UsageError(f"{name}: a length with a large prime factor can be at most {MAX_CONVOLVED}")
    return axes, lengths
