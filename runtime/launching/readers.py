"""The lines of a fast path that read one argument: its operand, its shape, and all that must be as it was."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from krn.backends.device import Stream
from krn.compiler.boxes import Shape
from krn.dsl.header import KernelHeader
from krn.dsl.layout import buffer_alignment, size_of
from krn.dsl.types import Complex, Struct
from krn.runtime.arrays.libraries import is_cupy, is_lazy, is_tensor
from krn.runtime.arrays.values import MismatchError
from krn.runtime.binding.binder import Call
from krn.runtime.containers.buffer import Buffer
from krn.runtime.containers.collection import Collection
from krn.runtime.containers.operands import DeviceArray, as_operand
from krn.runtime.containers.stack import Stack
from krn.runtime.devices import devices_of
from krn.runtime.launching.arrangement import Arrangement
from krn.runtime.launching.script import Script, as_tuple
from krn.runtime.launching.slots import SliceNames, stride_names
from krn.runtime.launching.staging import strides_of
from krn.runtime.memory.store import DATA
from krn.runtime.planning.placement import use_of
from krn.runtime.planning.slicing import Slicing

# "fixed" must keep its value, and a "compound" is a struct or a fixed array.
Kind: TypeAlias = Literal[
    "omitted", "fixed", "number", "compound", "numpy", "foreign", "tensor", "cupy", "buffer", "stack", "collection"
]
_NUMBERS = (int, float, complex, np.integer, np.inexact, np.bool_)

# An array's address and flags, straight from the struct of NumPy's C interface. `array.ctypes.data` takes ten times
# as long. Between the two lie the number of axes and four pointers.
MEMORY = memoryview((ctypes.c_char * (sys.maxsize >> 1)).from_address(object.__basicsize__))
peek = struct.Struct(f"P{5 * struct.calcsize('P')}xi").unpack_from
_C_CONTIGUOUS, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400


class Argument(NamedTuple):
    """All that a fast path takes for granted of one."""

    keyword: str | None
    type: type
    kind: Kind
    fixed: Any = None  # a fixed one's value, or else an array's dtype as its library has it, its device and stream

    @property
    def is_float(self) -> bool:
        """Then its value stands as text, so that -0.0 is not 0.0."""
        return issubclass(self.type, float | complex | np.inexact)

    @property
    def is_array(self) -> bool:
        return self.kind in ("numpy", "foreign", "tensor", "cupy")


def arguments_of(
    header: KernelHeader, call: Call, given: Mapping[str, Any], keywords: Sequence[str], is_split: bool
) -> dict[str, Argument] | None:
    """In the order of the call. None if some argument rules out a fast path."""
    found = {}
    for (name, value), keyword in zip(given.items(), [*[None] * (len(given) - len(keywords)), *keywords], strict=True):
        kind, operand, fixed = _kind(header, call, name, value), call.operands.get(name), None
        if kind is None or (is_split and kind in ("tensor", "foreign") and isinstance(operand, np.ndarray)):
            return None
        if kind == "fixed":
            fixed = repr(value) if isinstance(value, float | complex | np.inexact) else value
        elif kind != "omitted" and operand is not None:
            place = (operand.device, operand.stream) if isinstance(operand, DeviceArray) else (None, None)
            fixed = value.dtype if kind == "tensor" else operand.dtype, *place
        found[name] = Argument(keyword, type(value), kind, fixed)
    return found


def _kind(header: KernelHeader, call: Call, name: str, given: Any) -> Kind | None:
    parameter = next((own for own in header.parameters if own.name == name), None)
    if given is None:
        return "omitted"
    if name in header.symbols:
        return "number" if isinstance(given, _NUMBERS) else None
    if parameter is None or parameter.kind == "const":
        return "fixed" if isinstance(given, (*_NUMBERS, str, type, np.dtype)) else None
    if parameter.kind == "value":
        if isinstance(given, _NUMBERS):
            return "number"
        return None if isinstance(parameter.base, str) or name in call.launch_shape.values else "compound"
    kinds: dict[type, Kind] = {np.ndarray: "numpy", Buffer: "buffer", Collection: "collection", Stack: "stack"}
    return next((kind for own, kind in kinds.items() if isinstance(given, own)), None) or _foreign_kind(
        given, call.operands[name]
    )


def _foreign_kind(given: Any, operand: object) -> Kind | None:
    """PyTorch's and CuPy's own attributes are many times as fast as DLPack."""
    if is_tensor(given):
        return None if is_lazy(given) else "tensor"
    if not isinstance(operand, DeviceArray):
        return "foreign" if isinstance(operand, np.ndarray) and not isinstance(given, np.generic) else None
    if operand.layout.memory is not None:
        return None
    return "cupy" if is_cupy(given) else "foreign"


def _locate(given: Any, stream: Stream, place: tuple[object, object]) -> tuple[Any, object]:
    """Another library's array as NumPy's at the same addresses, and what keeps it alive."""
    array = as_operand(given, stream)
    if place != ((array.device, array.stream) if isinstance(array, DeviceArray) else (None, None)):
        raise MismatchError
    return array.twin if isinstance(array, DeviceArray) else array, array


@lru_cache(maxsize=1024)
def _followed(shape: Shape, strides: Shape, unit: int, whole_axes: int, addressing: str, is_written: bool) -> Shape:
    """The strides in elements, and how many elements they span. `unit` is an element's size in those given."""
    if len(shape) != len(strides) or not shape or (found := strides_of(shape, strides, unit, whole_axes)) is None:
        raise ValueError
    span = 1
    for stride, extent in sorted(zip(found.elements, shape, strict=True)):
        if found.addressing != addressing or (is_written and extent > 1 and stride < span):
            raise ValueError
        span += (extent - 1) * stride
    return *found.elements, span


class Readers:
    """Accessor 0 gets its operand in `x0`, and its slicing in `v0` or the elements that it spans in `span0`."""

    def __init__(self, script: Script, arrangement: Arrangement, call: Call) -> None:
        self._script, self._arrangement, self._call = script, arrangement, call
        self._accessors, self._slots = arrangement.signature.accessors, arrangement.slots
        self._has_cupy_stream = False

    def read(self, number: int, a: str, argument: Argument) -> str:
        """Returns the text of its shape."""
        script, communicator = self._script, self._script.name(self._arrangement.communicator)
        dtype = script.name(argument.fixed[0])
        if argument.kind == "foreign":
            locate = f"{script.name(_locate)}({a}, {script.name(self._stream)}, {script.name(argument.fixed[1:])})"
            script.miss_on((MismatchError,), f"twin{number}, {a} = {locate}")
            a = f"twin{number}"
        script.miss_if(f"{a}.dtype is not {dtype} and {a}.dtype != {dtype}")
        match argument.kind:
            case "buffer":
                script.add(f"x{number} = {a}.store")
                script.miss_if(f"{a}.is_busy", f"x{number}.communicator is not {communicator}")
                return self._read_slicing(number, a)
            case "stack":
                script.add(f"x{number} = {a}")
                script.miss_if(f"{a}.communicator is not {communicator}")
                return f"({a}.capacity,)"
            case "collection":
                use = script.name(use_of(self._arrangement.setting.device.name, is_written=False))
                script.add(f"items{number} = {a}.as_store()")
                chunk = f"items{number}.chunks[items{number}.placement.ready[{use}]]"
                script.miss_on((KeyError,), f"x{number} = {chunk}[{DATA}].handle")
                return f"items{number}.placement.shape"
            case "tensor":
                self._read_tensor(number, a, argument)
            case "cupy":
                self._read_cupy(number, a, argument)
            case _:
                self._read_numpy(number, a)
        return f"{a}.shape"

    @property
    def _stream(self) -> Stream:
        return self._call.stream

    def _read_slicing(self, number: int, a: str) -> str:
        script, pattern, shape = self._script, self._slots[number].pattern, f"x{number}.placement.shape"
        if pattern is None:
            script.miss_if(f"{a}.slicing is not None")
            return shape
        script.add(f"v{number} = {a}.slicing")
        script.miss_if(f"v{number} is None", f"v{number}.pattern({shape}) != {script.name(pattern)}")
        names = SliceNames.of(self._accessors[number].name, pattern)
        for own, source in zip(names, (f"v{number}.begins", f"v{number}.steps", shape), strict=True):
            script.add(f"{as_tuple(map(script.variable, own))} = {source}")
        return f"v{number}.shape"

    def slicing(self, number: int) -> str:
        is_view = self._slots[number].pattern is not None
        return f"v{number}" if is_view else f"{self._script.name(Slicing.whole)}(x{number}.placement.shape)"

    def _read_numpy(self, number: int, a: str) -> None:
        script, accessor = self._script, self._accessors[number]
        script.add(f"x{number}, flags = {script.name(peek)}({script.name(MEMORY)}, id({a}))")
        is_dense = self._slots[number].addressing == "dense"
        wanted = _ALIGNED | _C_CONTIGUOUS * is_dense | _WRITEABLE * (accessor.mode != "read")
        script.miss_if(f"flags & {wanted} != {wanted}")
        if isinstance(accessor.element, Struct):  # an equal dtype may ask for less alignment
            self._require_alignment(number)
        self._read_strides(number, a, f"{a}.strides", size_of(accessor.element))

    def _read_tensor(self, number: int, a: str, argument: Argument) -> None:
        script, torch, (_, device, stream) = self._script, sys.modules["torch"], argument.fixed
        is_dense = self._slots[number].addressing == "dense"
        # Sparse tensors and those of function transforms have no address.
        script.miss_on(
            (RuntimeError,), f"x{number}, fits = {a}.data_ptr(), {f'{a}.is_contiguous()' if is_dense else 1}"
        )
        is_followed = f"{a}.requires_grad and {script.name(torch.is_grad_enabled)}()"
        script.miss_if(f"not (x{number} and fits)", f"{a}.is_neg()", is_followed)
        if isinstance(self._accessors[number].element, Complex):
            script.miss_if(f"{a}.is_conj()")
        if device is None:
            script.miss_if(f"not {a}.is_cpu")
        else:
            # The public way to the current stream takes as long as all the rest of a launch.
            current = f"{script.name(torch._C._cuda_getCurrentRawStream)}({device.ordinal})"
            script.miss_if(f"not {a}.is_cuda", f"{a}.get_device() != {device.ordinal}", _differs(current, stream))
        self._require_alignment(number)
        self._read_strides(number, a, f"{a}.stride()", 1)

    def _read_cupy(self, number: int, a: str, argument: Argument) -> None:
        script, (_, device, stream) = self._script, argument.fixed
        script.add(f"x{number} = {a}.data.ptr")
        current, has_several = script.name(sys.modules["cupy"].cuda.get_current_stream), len(devices_of("cuda")) > 1
        if has_several:
            script.miss_if(f"{a}.data.device_id != {device.ordinal}")
        if not self._has_cupy_stream:
            script.miss_if(_differs(f"{current}({device.ordinal if has_several else ''}).ptr", stream))
        self._has_cupy_stream = True
        if self._slots[number].addressing == "dense":
            script.miss_if(f"not {a}.flags.c_contiguous")
        self._require_alignment(number)
        self._read_strides(number, a, f"{a}.strides", size_of(self._accessors[number].element))

    def _require_alignment(self, number: int) -> None:
        if (alignment := buffer_alignment(self._accessors[number].element)) > 1:
            self._script.miss_if(f"x{number} % {alignment}")

    def _read_strides(self, number: int, a: str, strides: str, unit: int) -> None:
        script, accessor, slot = self._script, self._accessors[number], self._slots[number]
        if slot.addressing != "dense":
            group = [own for own, other in zip(self._accessors, self._slots, strict=True) if other.first == slot.first]
            facts = unit, max(own.whole_axes for own in group), slot.addressing, accessor.mode != "read"
            targets = as_tuple([*map(script.variable, stride_names(accessor)), f"span{number}"])
            script.miss_on(
                (ValueError,), f"{targets} = {script.name(_followed)}({a}.shape, {strides}, *{script.name(facts)})"
            )

    def _bytes(self, number: int) -> str:
        accessor = self._accessors[number]
        if self._slots[number].addressing != "dense":
            return f"span{number} * {size_of(accessor.element)}"
        return self._script.formula(("mul", size_of(accessor.element), *accessor.dims))

    def overlap(self, one: int, other: int) -> str:
        """Whether two arrays may."""
        return f"-{self._bytes(one)} < x{one} - x{other} < {self._bytes(other)}"

    def differ(self, one: int, other: int) -> str:
        """Whether two arrays are not the same elements."""
        script, layouts = self._script, []
        for number in (one, other):
            accessor = self._accessors[number]
            strides = stride_names(accessor) if self._slots[number].addressing != "dense" else ()
            layouts.append(as_tuple([f"x{number}", *map(script.formula, (*accessor.dims, *strides))]))
        return " != ".join(layouts)


def _differs(current: str, stream: int) -> str:
    """0 and 1 both name the default stream."""
    return f"{current} != {stream}" if stream else f"{current} > 1"
