"""Writes a transform as a program of launches, for one device. fft.krn says what they do.

Lengths are the program's arguments, so all transforms with the same kinds of pass share it. Only a large transform on a
GPU has kernels for its own lengths.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import count, product
from math import prod
from typing import Any, Self

import numpy as np

from krn.runtime.arrays.dtypes import type_name
from krn.stdlib.call import Shape

MAX_PRIME, MAX_CONVOLVED = 97, 3_000_000_000  # as in fft.krn
_C128 = np.dtype(np.complex128)
_BUTTERFLIES = (2, 3, 4, 5, 6, 8, 9, 10, 12, 15, 16)  # that a thread's registers hold
_MIN_FIXED = 1 << 18  # elements; for fewer, the host takes longer than any kernel
_MIN_THREADS, _MAX_THREADS = 128, 512  # of a fixed pass, whose threads have up to 128 registers
_SECTOR_BYTES = 32  # the least that a GPU fetches
_SHARED_TILE_BYTES = 72 << 10  # that leaves room for other groups


@dataclass(frozen=True)
class Tuning:
    work: np.dtype[Any]  # the type that is computed in
    threads: int  # the most in a group; 0 for one worker
    lanes: tuple[int, ...]  # a pass takes the first whose tile fits
    tile_bytes: int

    def max_radix(self, choice: int = -1) -> int:
        """A row has a number for each lane, a root and a slot."""
        return (self.tile_bytes - 48) // ((self.lanes[choice] + 1) * self.work.itemsize + 2)

    def group(self, radix: int) -> tuple[int, int]:
        """Its lanes and workers."""
        lanes = next(own for choice, own in enumerate(self.lanes) if radix <= self.max_radix(choice))
        threads = 128 if radix <= 256 else 256 if radix <= 1024 else 512  # more would idle at the barriers
        return lanes, max(1, min(threads, self.threads) // lanes)

    def fixed_group(self, stages: Shape, element: np.dtype[Any], a: int, q: int, p: int) -> Shape:
        """Its extents: the workers are the second. Lanes go to the axes that lie closest in memory."""
        length, most = prod(stages), min(self.threads, _MAX_THREADS)
        workers = length // max(stages)
        lanes, lane_bytes = self.group(length)[0] if q * p > 1 else 1, (length + stages[0]) * self.work.itemsize
        while lanes * element.itemsize > _SECTOR_BYTES and lanes * lane_bytes > _SHARED_TILE_BYTES:
            lanes //= 2
        while lanes * workers < min(most, _MIN_THREADS) and 2 * lanes * lane_bytes <= self.tile_bytes:
            lanes *= 2
        p_lanes = min(lanes, _power_above(p))
        q_lanes = min(lanes // p_lanes, _power_above(q))
        return min(lanes // (p_lanes * q_lanes), _power_above(a)), min(workers, most // lanes), q_lanes, p_lanes


def _power_above(number: int) -> int:
    return 1 << (number - 1).bit_length()


@cache
def _stages(length: int) -> Shape | None:
    """The butterflies of a fixed pass: two if they suffice, and else three. The smallest is as large as can be."""
    found = [own for own in product(_BUTTERFLIES, (1, *_BUTTERFLIES), _BUTTERFLIES) if prod(own) == length]
    return max(
        found, key=lambda own: (own[1] == 1, min(own[0], own[2], own[1] if own[1] > 1 else 16), own), default=None
    )


def tuning_for(device: Any, element: np.dtype[Any], fast_math: bool) -> Tuning:
    """With `fast_math`, a GPU computes in the elements' own precision, since most have few units for f64."""
    if not hasattr(device, "limits"):
        return Tuning(_C128, 0, (8,), 300 << 10)
    room, work = device.limits.local_bytes, _C128 if device.machine.has_f64 else element
    if not device.is_gpu:
        return Tuning(work, 0, (8,), min(room, 150 << 10))
    threads = min(device.machine.max_threads, device.limits.threads)
    return Tuning(element if fast_math else work, threads, (8, 4, 2), min(room, 210 << 10))


def _prime_factors(length: int) -> Iterator[int]:
    """Those up to `MAX_PRIME`."""
    for factor in range(2, MAX_PRIME + 1):
        while length % factor == 0:
            length //= factor
            yield factor


def is_convolved(length: int) -> bool:
    return prod(_prime_factors(length)) != length


@cache
def _radices(length: int, limit: int) -> tuple[int, ...]:
    """For a length without a prime factor above 5: the fewest, and of those the most even."""
    if length <= limit:
        return (length,) * (length > 1)
    choices = ((radix, *_radices(length // radix, limit)) for radix in range(2, limit + 1) if length % radix == 0)
    return min(choices, key=lambda radices: (len(radices), max(radices), -radices[0]))


def _padded(least: int) -> int:
    """A length for a convolution."""
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15, 25, 45))


@dataclass(eq=False)
class _Array:
    """Each launch writes a new one."""

    size: int
    dtype: np.dtype[Any]
    name: str = ""


@dataclass(frozen=True)
class _Shaped:
    array: _Array
    shape: Shape


@dataclass(frozen=True)
class _Value:
    value: int | bool


class Plan:
    """Each method goes on from the array so far, which has `shape` and `dtype`."""

    source: str  # of a program `run`, which takes the input, the output and `values`
    values: tuple[int | bool, ...]

    def __init__(
        self, shape: Shape, dtype: np.dtype[Any], element: np.dtype[Any], tuning: Tuning, is_split: bool
    ) -> None:
        self.shape, self._element, self._tuning, self._is_split = shape, element, tuning, is_split
        self._array = _Array(prod(shape), dtype, "x")
        self._input, self._work = _Shaped(self._array, shape), f"{type_name(tuning.work)}(0)"
        self._launches: list[tuple[str, tuple[object, ...]]] = []

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._array.dtype

    def _around(self, axis: int) -> Shape:
        return prod(self.shape[:axis]), self.shape[axis], prod(self.shape[axis + 1 :])

    def _launch(self, kernel: str, *arguments: object) -> None:
        self._launches.append((kernel, arguments))

    def _map(
        self, kernel: str, axis: int, length: int, dtype: np.dtype[Any], *rest: object, mirrors: bool = False
    ) -> None:
        """A launch that gives an axis another length."""
        outer, _, inner = shape = self._around(axis)
        inputs = [_Shaped(self._array, shape)] * (1 + mirrors)
        if mirrors and self._is_split:
            inputs[1] = _Shaped(_Array(self._array.size, self.dtype), shape)
            self._launch("resize", *inputs)
        self.shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        self._array = _Array(prod(self.shape), dtype)
        self._launch(kernel, *inputs, _Shaped(self._array, (outer, length, inner)), *rest)

    def resize(self, axis: int, length: int) -> None:
        """Also makes it complex."""
        if (length, self._element) != (self.shape[axis], self.dtype):
            self._map("resize", axis, length, self._element)

    def transform(self, axis: int, is_inverse: bool) -> None:
        length, inverse = self.shape[axis], _Value(is_inverse)
        if not is_convolved(length):
            self.resize(axis, length)
            self._array = self._passes(self._array, self._around(axis), is_inverse)
            return
        padded = _padded(2 * length - 1)
        # Each pass of three transforms rounds, which for a long one would come near four times NumPy's error.
        kept = self._element if len(_radices(padded, self._tuning.max_radix())) <= 2 else self._tuning.work
        chirps = _Array(padded, kept)
        self._launch("chirps", _Shaped(chirps, (padded,)), _Value(length), inverse, self._work)
        filter_ = _Shaped(self._passes(chirps, (1, padded, 1), is_inverse=False), (padded,))
        self._map("modulate", axis, padded, kept, _Value(length), inverse, _Value(1), self._work)
        shape = self._around(axis)
        spectrum = self._passes(self._array, shape, is_inverse=False)
        self._launch("multiply", _Shaped(spectrum, shape), filter_, self._work)
        self._array = self._passes(spectrum, shape, is_inverse=True)
        divisor = _Value(length if is_inverse else 1)
        self._map("modulate", axis, length, self._element, _Value(length), inverse, divisor, self._work)

    def _passes(self, array: _Array, shape: Shape, is_inverse: bool) -> _Array:
        (a, length, p), tuning = shape, self._tuning
        primes = [factor for factor in _prime_factors(length) if factor > 5]
        q = length
        for n in (*_radices(length // prod(primes), tuning.max_radix()), *primes):
            q //= n
            before, array = array, _Array(array.size, array.dtype)
            stages = _stages(n) if tuning.threads and array.size >= _MIN_FIXED else None
            if stages:
                kernel, constants = "fixed", (*stages, *tuning.fixed_group(stages, array.dtype, a, q, p))
            elif n in primes:
                kernel, constants = "direct", ()
            else:
                kernel, constants = "columns" if p > 1 else "turn" if q > 1 else "rows", tuning.group(n)
            axes = {"turn": 3, "rows": 2}.get(kernel, 4)
            shapes = ((a, n),) * 2 if kernel == "rows" else ((a, n, q, p)[:axes], (a, q, n, p)[:axes])
            divisor = [_Value(length if is_inverse and q == 1 else 1)] * (kernel != "turn")
            arrays = map(_Shaped, (before, array), shapes)
            self._launch(kernel, *arrays, _Value(is_inverse), *divisor, self._work, *constants)
            p *= n
        return array

    def real_forward(self, axis: int) -> None:
        half, is_odd = divmod(self.shape[axis], 2)
        if not is_odd:
            self._map("pack", axis, half, self._element)
        self.transform(axis, is_inverse=False)
        if is_odd:
            self.resize(axis, half + 1)
        else:
            self._map("untangle", axis, half + 1, self._element, self._work, mirrors=True)

    def real_inverse(self, axis: int, length: int) -> None:
        if length % 2:
            self._map("extend", axis, length, self._element, mirrors=True)
        else:
            self._map("tangle", axis, length // 2, self._element, self._work, mirrors=True)
        self.transform(axis, is_inverse=True)
        self._map("real_part" if length % 2 else "unpack", axis, length, np.finfo(self._element).dtype)

    def finished(self) -> Self:
        if not self._launches:
            shape, self.shape = self.shape, (prod(self.shape),)
            self._map("resize", 0, self.shape[0], self._element)
            self.shape = shape
        self._array.name = "y"
        self.source, self.values = _written(self._input, _Shaped(self._array, self.shape), self._launches)
        return self


def _written(
    x: _Shaped, y: _Shaped, launches: list[tuple[str, tuple[object, ...]]]
) -> tuple[str, tuple[int | bool, ...]]:
    """From the last launch back, an array takes the memory of a like one that is not written yet, be it the output."""
    values: list[int | bool] = []
    used = [[own.array for own in arguments if isinstance(own, _Shaped)] for _, arguments in launches]
    firsts = {array: number for number, arrays in reversed(list(enumerate(used))) for array in arrays}
    idle, numbers = list[_Array](), count()
    for number, arrays in reversed(list(enumerate(used))):
        for array in (own for own in arrays if not own.name):
            like = next((own for own in idle if (own.size, own.dtype) == (array.size, array.dtype)), None)
            array.name = idle.pop(idle.index(like)).name if like else f"t{next(numbers)}"
        idle += [own for own in dict.fromkeys(arrays) if firsts[own] == number and own is not x.array]

    def value(number: int | bool) -> str:
        values.append(number)
        return f"v{len(values) - 1}"

    lines, declared = [], {"x", "y"}
    for (kernel, arguments), arrays in zip(launches, used, strict=True):
        for array in arrays:
            if array.name not in declared:
                declared.add(array.name)
                lines.append(f"buffer {array.name}: {type_name(array.dtype)}[{value(array.size)}];")
        texts: dict[object, str] = {}
        for own in arguments:
            if isinstance(own, _Shaped) and own not in texts:
                texts[own] = f"{own.array.name}.reshaped({', '.join(map(value, own.shape))})"
        given = (value(own.value) if isinstance(own, _Value) else texts.get(own, str(own)) for own in arguments)
        lines.append(f"fft.{kernel}({', '.join(given)});")
    parameters = [_parameter(x, "read"), _parameter(y, "readwrite")]
    parameters += [f"v{number}: {'bool' if isinstance(own, bool) else 'i64'}" for number, own in enumerate(values)]
    return "\n".join(["import std.fft;", f"program run({', '.join(parameters)}) {{", *lines, "}"]), tuple(values)


def _parameter(own: _Shaped, mode: str) -> str:
    name = own.array.name
    dims = ", ".join(f"{name.upper()}{axis}" for axis in range(len(own.shape)))
    return f"{name}: {mode} {type_name(own.array.dtype)}{f'[{dims}]' * bool(dims)}"
