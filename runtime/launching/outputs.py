"""Makes the outputs that a call has left out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from krn.compiler.boxes import Shape
from krn.compiler.signature import AccessorParameter
from krn.dsl.layout import dtype_of, pack, size_of
from krn.runtime.arrays.host import Array, host_zeros
from krn.runtime.binding.binder import Call
from krn.runtime.containers.base import Container
from krn.runtime.containers.buffer import Buffer
from krn.runtime.containers.operands import DeviceArray
from krn.runtime.launching.operands import communicator_for
from krn.runtime.memory import access
from krn.runtime.memory.store import Store
from krn.runtime.ranks.communicator import Communicator


def initial_bytes(accessor: AccessorParameter) -> bytes:
    """Of each element of an omitted output."""
    return pack(accessor.identity, accessor.element) if accessor.mode == "reduce" else bytes(size_of(accessor.element))


def new_array(shape: Shape, dtype: np.dtype[Any], pattern: bytes) -> Array:
    array = host_zeros(shape, dtype)
    if any(pattern):
        array[...] = np.frombuffer(pattern, dtype)[0]
    return array


def new_buffer(shape: Shape, dtype: np.dtype[Any], pattern: bytes, communicator: Communicator, name: str) -> Buffer:
    store = Store(shape, dtype, communicator)
    access.fill(store, pattern)
    return Buffer(store, name)


def allocate_outputs(call: Call) -> list[Array | Buffer]:
    """Adds the omitted outputs to the call."""
    communicator = communicator_for(call)
    as_buffers = any(isinstance(operand, Container | DeviceArray) for operand in call.operands.values())
    outputs: list[Array | Buffer] = []
    for accessor in call.omitted:
        form = call.launch_shape.shapes[accessor.name], dtype_of(accessor.element), initial_bytes(accessor)
        outputs.append(new_buffer(*form, communicator, accessor.name) if as_buffers else new_array(*form))
        call.operands[accessor.name] = outputs[-1]
    return outputs


def result_of(outputs: Sequence[Array | Buffer]) -> Any:
    values = [output[()] if isinstance(output, np.ndarray) and not output.ndim else output for output in outputs]
    return tuple(values) if len(values) > 1 else values[0] if values else None
