"""Recognises a call that has come before.

A form stands for the calls of one kernel with the same Python types in the same places. It reads from the arguments all
that a launch's checks and plan depend on, and looks that up among its shortcuts.
"""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from krn.backends.device import Stream
from krn.dsl.header import KernelHeader
from krn.runtime.arrays.libraries import is_cupy, is_lazy, is_tensor
from krn.runtime.arrays.values import MismatchError
from krn.runtime.binding.binder import Call
from krn.runtime.containers.buffer import Buffer
from krn.runtime.containers.collection import Collection
from krn.runtime.containers.operands import DeviceArray, as_operand
from krn.runtime.containers.stack import Stack
from krn.runtime.devices import devices_of
from krn.runtime.recent import Recent
from krn.runtime.repeating.script import Script, as_tuple

# "fixed" is in the key by its value, and a "compound" is a struct or a fixed array.
Kind: TypeAlias = Literal[
    "omitted", "fixed", "number", "compound", "numpy", "foreign", "tensor", "cupy", "buffer", "stack", "collection"
]
_NUMBERS = (int, float, np.integer, np.floating, np.bool_)
_KEPT_SHORTCUTS = 256
_WIDEST_ALIGNMENT = 8

# An array's address and flags, straight from the struct of NumPy's C interface. `array.ctypes.data` takes ten times
# as long. Between the two lie the number of axes and four pointers.
MEMORY = memoryview((ctypes.c_char * (sys.maxsize >> 1)).from_address(object.__basicsize__))
peek = struct.Struct(f"P{5 * struct.calcsize('P')}xi").unpack_from
_C_CONTIGUOUS = 1


@dataclass(frozen=True)
class Argument:
    name: str
    type: type
    kind: Kind
    is_shaping: bool


def _locate(given: Any, stream: Stream) -> tuple[int, Hashable, object]:
    """Another library's array: its address, the rest of its layout, and what keeps it alive."""
    array = as_operand(given, stream)
    if isinstance(array, DeviceArray):
        own = array.layout
        return own.address, (array.device, array.stream, own.shape, own.strides, own.dtype, own.writable), array
    assert isinstance(array, np.ndarray)
    address, flags = peek(MEMORY, id(array))
    return address, (array.shape, array.strides, array.dtype, flags), array


def _foreign_kind(given: Any, operand: object) -> Kind | None:
    """PyTorch's and CuPy's own attributes are many times as fast as DLPack."""
    if is_tensor(given):
        return None if is_lazy(given) else "tensor"
    if not isinstance(operand, DeviceArray):
        return "foreign" if isinstance(operand, np.ndarray) and not isinstance(given, np.generic) else None
    if operand.layout.memory is not None:
        return None
    return "cupy" if is_cupy(given) else "foreign"


def _kind(header: KernelHeader, call: Call, name: str, given: Any) -> Kind | None:
    parameter = next((own for own in header.parameters if own.name == name), None)
    if given is None:
        return "omitted"
    if parameter is None or parameter.kind == "const":
        return "fixed" if isinstance(given, (*_NUMBERS, str, type, np.dtype)) else None
    if parameter.kind == "value":
        if isinstance(given, _NUMBERS):
            return "number"
        return None if isinstance(parameter.base, str) or name in call.geometry.values else "compound"
    if isinstance(given, np.ndarray):
        return "numpy"
    if isinstance(given, Buffer):
        return "buffer"
    if isinstance(given, Collection):
        return "collection" if parameter.kind == "read" else None
    if isinstance(given, Stack):
        return "stack" if parameter.kind == "push" and not call.aliases else None
    return _foreign_kind(given, call.operands[name])


def arguments_of(header: KernelHeader, call: Call, given: Mapping[str, Any]) -> tuple[Argument, ...] | None:
    """In the order of the call. None if some argument rules out a shortcut."""
    arguments = []
    for name, value in given.items():
        if (kind := _kind(header, call, name, value)) is None:
            return None
        arguments.append(Argument(name, type(value), kind, name in call.geometry.values))
    return tuple(arguments)


class Form:
    """A shortcut takes `variables`: `a0` is the first argument, `s0` its store or stack, and `p0` its address."""

    def __init__(self, arguments: tuple[Argument, ...], keywords: tuple[str, ...], stream: Stream) -> None:
        self.arguments, self.keywords = arguments, keywords
        self.shortcuts: Recent[Hashable, Callable[..., Any]] = Recent(_KEPT_SHORTCUTS)
        self.variables: list[str] = []
        script = Script()
        self._unpack(script)
        key = [part for number in range(len(arguments)) for part in self._read(script, number, stream)]
        stores = [f"s{number}" for number, own in enumerate(arguments) if own.kind in ("buffer", "stack")]
        if len(stores) > 1:
            key.append(" is ".join(stores) if len(stores) == 2 else f"len({{{', '.join(stores)}}})")
        script.add(
            f"found = find({as_tuple(key)})", f"return MISS if found is None else found({', '.join(self.variables)})"
        )
        self.repeat = script.function("positional", "keywords", f"find={script.name(self.shortcuts.get)}")

    def key_of(self, positional: Sequence[Any], keywords: Mapping[str, Any]) -> Hashable:
        keys: list[Hashable] = []
        self.repeat(positional, keywords, keys.append)
        return keys[0] if keys else None

    def _unpack(self, script: Script) -> None:
        count = len(self.arguments) - len(self.keywords)
        script.miss_if(f"len(positional) != {count}", f"len(keywords) != {len(self.keywords)}")
        script.add(f"{as_tuple([f'a{number}' for number in range(count)])} = positional")
        for number, keyword in enumerate(self.keywords, start=count):
            script.add(f"a{number} = keywords.get({script.name(keyword)}, MISS)")
        script.miss_if(*(f"type(a{n}) is not {script.name(own.type)}" for n, own in enumerate(self.arguments)))

    def _read(self, script: Script, number: int, stream: Stream) -> list[str]:
        """Returns the argument's parts of the key."""
        own, a, s, p = self.arguments[number], f"a{number}", f"s{number}", f"p{number}"
        match own.kind:
            case "omitted":
                return []
            case "fixed":
                return [f"repr({a})" if issubclass(own.type, float | np.floating) else a]  # -0.0 is not 0.0
            case "number" | "compound":
                self.variables.append(a)
                return [a] if own.is_shaping else []
            case "buffer":
                script.add(f"{s} = {a}.store")
                self.variables.append(s)
                return [f"{s}.placement", f"{s}.team", f"{a}.is_busy"]
            case "stack":
                script.add(f"{s} = {a}")
                self.variables.append(s)
                return [f"{s}.dtype", f"{s}.capacity", f"{s}.team"]
            case "collection":
                script.add(f"{s} = {a}.as_store()")
                self.variables += [a, s]
                return [f"{s}.placement"]
            case "numpy":
                script.add(f"{p}, f{number} = {script.name(peek)}({script.name(MEMORY)}, id({a}))")
                self.variables += [a, p]
                strides = f"f{number} & {_C_CONTIGUOUS} or {a}.strides"
                return [f"{a}.shape", f"{a}.dtype", f"f{number}", strides, f"{p} % {_WIDEST_ALIGNMENT}"]
            case "foreign":
                locate = f"{p}, k{number}, {a} = {script.name(_locate)}({a}, {script.name(stream)})"
                script.miss_on((MismatchError,), locate)
                self.variables += [a, p]
                return [f"k{number}", f"{p} % {_WIDEST_ALIGNMENT}"]
            case "tensor":
                self.variables += [a, p]
                return [*self._read_tensor(script, number), f"{p} % {_WIDEST_ALIGNMENT}"]
            case "cupy":
                self.variables += [a, p]
                return [*self._read_cupy(script, number), f"{p} % {_WIDEST_ALIGNMENT}"]

    def _read_tensor(self, script: Script, number: int) -> list[str]:
        torch, a = sys.modules["torch"], f"a{number}"
        # Sparse tensors and those of function transforms have no address.
        script.miss_on((RuntimeError,), f"p{number}, k{number} = {a}.data_ptr(), ({a}.shape, {a}.stride())")
        is_followed = f"{a}.requires_grad and {script.name(torch.is_grad_enabled)}()"
        script.miss_if(f"not p{number}", f"{a}.is_neg()", f"{a}.is_conj()", is_followed)
        # The public way to the current stream takes as long as all the rest of a launch.
        stream = f"{a}.is_cuda and {script.name(torch._C)}._cuda_getCurrentRawStream({a}.get_device())"
        return [f"k{number}", f"{a}.dtype", f"{a}.device", stream]

    def _read_cupy(self, script: Script, number: int) -> list[str]:
        a, current = f"a{number}", script.name(sys.modules["cupy"].cuda.get_current_stream)
        script.add(f"p{number} = {a}.data.ptr")
        layout = [f"{a}.shape", f"{a}.strides", f"{a}.dtype"]
        if len(devices_of("cuda")) > 1:
            return [*layout, f"{a}.data.device_id", f"{current}({a}.data.device_id).ptr"]
        is_first = all(own.kind != "cupy" for own in self.arguments[:number])
        return [*layout, f"{current}().ptr"] if is_first else layout
