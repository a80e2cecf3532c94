"""What every algorithm does with its arguments, its temporaries and its result."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from copy import copy
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from krn.backends.device import Device
from krn.compiler.boxes import whole
from krn.runtime.arrays.dtypes import native, parse_dtype
from krn.runtime.arrays.halves import kind_of
from krn.runtime.arrays.values import MismatchError
from krn.runtime.binding.overlap import relation_of
from krn.runtime.containers.base import data_key
from krn.runtime.containers.buffer import Buffer
from krn.runtime.containers.operands import DeviceArray, Operand, as_operand
from krn.runtime.devices import choose
from krn.runtime.errors import UsageError
from krn.runtime.kernels.kernel import Kernel
from krn.runtime.kernels.module import Module, compile, load
from krn.runtime.launching.streams import streams_of
from krn.runtime.memory import access
from krn.runtime.memory.store import Store
from krn.runtime.options import Options, resolve
from krn.runtime.process import LOCK
from krn.runtime.ranks.world import SOLO
from krn.stdlib.templates import source_for

Array: TypeAlias = Any  # all that a kernel takes for an accessor
Shape: TypeAlias = tuple[int, ...]


@cache
def _module(name: str, options: Options) -> Module:
    return load(Path(__file__).with_name("kernels") / f"{name}.krn", **vars(options))


@cache
def _templates(axes: int, options: Options) -> Module:
    return compile(source_for(axes), **vars(options))


@lru_cache(maxsize=256)
def _generated(source: str, options: Options) -> Module:
    return compile(source, **vars(options))


class Kernels:
    """Those of one file, on a call's stream."""

    def __init__(self, module: Module, stream: int | None) -> None:
        self._module, self._stream = module, stream

    def __getitem__(self, name: str) -> Kernel:
        kernel: Kernel = self._module[name]
        return kernel if self._stream is None else kernel.on(stream=self._stream)

    def __getattr__(self, name: str) -> Kernel:
        vars(self)[name] = kernel = self[name]
        return kernel


@lru_cache(maxsize=256)
def _kernels(
    module_of: Callable[[Any, Options], Module], key: Hashable, options: Options, stream: int | None
) -> Kernels:
    return Kernels(module_of(key, options), stream)


class Call:
    """One call of an algorithm, with its array arguments by name. Only `out` may be None."""

    def __init__(self, name: str, options: dict[str, Any], /, **arrays: Array) -> None:
        self.name, self._given = name, arrays
        self.options = resolve(**options)
        self._operands: dict[str, Operand] = {}
        self._dtypes: dict[str, np.dtype[Any]] = {}
        self._on_host, self.communicator, foreign = True, SOLO, []
        for key, given in arrays.items():
            if key == "out" and given is None:
                continue
            operand = self._accepted(key, given)
            if isinstance(operand, DeviceArray):
                self._on_host = False
                foreign.append(operand)
            elif not isinstance(operand, np.ndarray):
                self._on_host = False
                # As with a launch, only buffers and stacks make a call collective.
                self.communicator = (operand.communicator or SOLO) if self.communicator is SOLO else self.communicator
        # Launches on temporaries alone must follow the arrays' stream too. Of several, each launch orders its own.
        streams = streams_of(foreign) if foreign else ()
        self._stream = streams[0] or None if len(streams) == 1 else None

    def _accepted(self, key: str, given: Array) -> Operand:
        try:
            operand = given if type(given) is Buffer else as_operand(given)
            if operand is None:
                raise UsageError(f"{self.name}: {key} must be an array or a buffer, not {type(given).__name__}")
            self._operands[key], self._dtypes[key] = operand, native(operand.dtype)
        except MismatchError as error:
            raise UsageError(f"{self.name}: {key}: {error}") from None
        return operand

    def on_this_rank(self) -> Call:
        """For steps that each rank takes apart, on temporaries of its own."""
        local = copy(self)
        local.communicator = SOLO
        return local

    @property
    def device(self) -> Device:
        """Where its launches on temporaries run."""
        return choose(self.options.backend)

    def given(self, key: str) -> Array:
        return self._given[key]

    def kernels(self, file: str) -> Kernels:
        return _kernels(_module, file, self.options, self._stream)

    def generated(self, source: str) -> Kernels:
        return _kernels(_generated, source, self.options, self._stream)

    def templates(self, *keys: str) -> Kernels:
        """The kernels for as many axes as these arguments have, which must have one shape."""
        first, *others = keys
        shape = self.shape(first)
        for key in others:
            if self.shape(key) != shape:
                raise UsageError(f"{self.name}: {first} has the shape {shape}, but {key} has {self.shape(key)}")
        return _kernels(_templates, len(shape), self.options, self._stream)

    def shape(self, key: str, axes: int | None = None) -> Shape:
        shape: Shape = self._operands[key].shape
        if axes is not None and len(shape) != axes:
            wanted = "1 axis" if axes == 1 else f"{axes} axes"
            raise UsageError(f"{self.name}: {key} must have {wanted}, but its shape is {shape}")
        return shape

    def overlap(self, first: str, second: str) -> bool:
        given = self._operands
        return first in given and second in given and relation_of(given[first], given[second]) != "apart"

    def length(self, key: str) -> int:
        return self.shape(key, axes=1)[0]

    def dtype(self, key: str) -> np.dtype[Any]:
        return self._dtypes[key]

    def number_type(self, key: str, or_bool: bool = False, or_complex: bool = False) -> np.dtype[Any]:
        dtype = self._dtypes[key]
        if kind_of(dtype) not in "iuf" + "b" * or_bool + "c" * or_complex:
            raise UsageError(f"{self.name}: {key} must hold integers or floats, not {dtype}")
        return dtype

    def sum_type(self, asked: object, usual: np.dtype[Any]) -> np.dtype[Any]:
        """The type that a `dtype` argument asks for."""
        try:
            dtype = usual if asked is None else parse_dtype(asked)
        except MismatchError as error:
            raise UsageError(f"{self.name}: dtype: {error}") from None
        if kind_of(dtype) not in ("c" if self.dtype("x").kind == "c" else "iufc"):
            wanted = "complex, as x is" if self.dtype("x").kind == "c" else "an integer or float type"
            raise UsageError(f"{self.name}: dtype must be {wanted}, not {dtype}")
        return dtype

    def flat(self, key: str) -> Array:
        """An argument's elements as a vector, in row-major order."""
        operand = self._operands[key]
        if isinstance(operand, np.ndarray):
            return operand.reshape(-1)
        given = self._given[key]
        return given if len(operand.shape) == 1 else self.templates(key).flatten(given)

    def table(self, values: NDArray[Any]) -> Array:
        """A small array of the algorithm's own. Beside buffers it is one too, so that the launch can be recorded."""
        if self._on_host:
            return values
        made = self.temporary(values.shape, values.dtype)
        with LOCK:
            self.communicator.note(f"{self.name}(...)", data_key(self.communicator, values))
            access.write_replicas(made.store, whole(values.shape), values)
        return made

    def temporary(self, shape: Shape, dtype: np.dtype[Any]) -> Buffer:
        """A buffer also for a call on NumPy arrays, so that it stays on the device between launches."""
        with LOCK:
            return Buffer(Store(shape, dtype, self.communicator))

    def zeros(self, shape: Shape, dtype: np.dtype[Any]) -> Buffer:
        made = self.temporary(shape, dtype)
        with LOCK:
            access.fill(made.store, bytes(dtype.itemsize))
        return made

    def overwritten(self, shape: Shape, dtype: np.dtype[Any]) -> Buffer:
        """A temporary whose every element the call vouches to write before it reads it, so nothing tracks that."""
        made = self.temporary(shape, dtype)
        made.store.set_holes(())
        return made

    def output(self, shape: Shape, dtype: np.dtype[Any], is_overwritten: bool = False) -> Array:
        """Room for a result."""
        if self._on_host:
            return np.empty(shape, dtype)
        return (self.overwritten if is_overwritten else self.temporary)(shape, dtype)

    def finish(self, result: Buffer) -> Array:
        """A temporary as a result."""
        return result.numpy()[()] if self._on_host else result
