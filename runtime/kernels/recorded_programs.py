"""Builds a program from a recording's steps. Its parameters are their buffers and arrays, and the number of rounds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from krn.backends.errors import LaunchError
from krn.compiler.program import host
from krn.compiler.signature import AccessorParameter, Signature, ValueParameter
from krn.dsl.header import KernelHeader, ParameterHeader
from krn.dsl.source import Source, Span
from krn.dsl.types import I64, ElementType, Type, Value
from krn.runtime.arrays.dtypes import type_of
from krn.runtime.arrays.libraries import is_lazy
from krn.runtime.arrays.values import to_value
from krn.runtime.binding.binder import Binder, Call
from krn.runtime.compiled.specialization import Specialization
from krn.runtime.containers.buffer import Buffer
from krn.runtime.containers.collection import Collection
from krn.runtime.containers.operands import DeviceArray
from krn.runtime.kernels.kernel import Kernel
from krn.runtime.kernels.rolling import rolled
from krn.runtime.process import Step

_SPAN = Span(Source("<recording>", ""), 1, 1, 1, 1)


class _UnfitError(Exception):
    """A step needs Python each time."""


def program_of(steps: Sequence[Step]) -> Callable[[int], object] | None:
    """It takes the number of rounds."""
    builder = _Builder()
    try:
        body = builder.block(steps)
    except (_UnfitError, LaunchError):
        return None
    return builder.program(body) if builder.first else None


def _wiring(block: host.Block) -> list[object]:
    """The statements, without their places in the sources."""
    return [
        (own.kernel, own.scalars, own.operands, own.aliased)
        if isinstance(own, host.Launch)
        else (own.end, _wiring(own.body))
        if isinstance(own, host.For)
        else own
        for own in block
    ]


class _Binder(Binder):
    def __init__(self, first: Kernel, header: KernelHeader, specialization: Specialization) -> None:
        super().__init__(first.source, header)
        self._specialization = specialization

    def specialize(self, given: Mapping[str, Any]) -> Specialization:
        return self._specialization


class _Builder:
    def __init__(self) -> None:
        self.first: Kernel | None = None
        self._kernels: dict[Specialization, int] = {}
        self._names: dict[int, str] = {}  # by the id of what was given
        self._given: dict[str, Any] = {}
        self._accessors: dict[str, AccessorParameter] = {}
        self._constants: list[host.Constant] = []
        self._sizes: dict[int, str] = {}
        self._facts: list[object] = []  # that ranks must agree on

    def block(self, steps: Sequence[Step]) -> host.Block:
        return tuple(map(self._statement, rolled(steps)))

    def _statement(self, step: Step) -> host.Statement:
        if step.rounds is not None:
            count = self._constant(I64, step.rounds[0])
            self._facts.append((step.rounds[0], len(step.rounds[1])))
            return host.For(f"{count}.turn", 0, count, 1, self.block(step.rounds[1]))
        if step.fill is not None:
            buffer, pattern = step.fill
            element = type_of(buffer.dtype)
            self._facts.append(pattern)
            value = to_value(np.frombuffer(pattern, buffer.dtype)[0], element) if any(pattern) else None
            return host.Fill(self._buffer(buffer, buffer, element, is_written=True), value)
        if step.launch is None:
            raise _UnfitError
        kernel, given = step.launch
        self.first = self.first or kernel
        if kernel.placing != self.first.placing or kernel.header.is_program:
            raise _UnfitError
        return self._launch(kernel.bind(given), given)

    def _launch(self, call: Call, given: Mapping[str, Any]) -> host.Launch:
        specialization = call.launch_shape.specialization
        signature = specialization.signature
        scalars = [(symbol, self._size(call.launch_shape.values[symbol])) for symbol in signature.symbols]
        scalars += [(name, self._constant(own, call.values[name])) for name, own in specialization.value_block.fields]
        operands = []
        for own in signature.accessors:
            name = call.aliases.get(own.name, own.name)
            operands.append(
                host.Operand(own.name, self._buffer(given[name], call.operands[name], own.element, own.mode != "read"))
            )
        number = self._kernels.setdefault(specialization, len(self._kernels))
        self._facts.append((specialization.identity, call.packed_values()))
        return host.Launch(number, tuple(scalars), tuple(operands), signature.span, aliased=bool(call.aliases))

    def _size(self, value: int) -> str:
        """Equal sizes share a name, so that fusion sees which launches have one domain."""
        if value not in self._sizes:
            self._sizes[value] = self._constant(I64, value)
        return self._sizes[value]

    def _constant(self, type_: Type, value: Value) -> str:
        """Not a number in a formula, so that recordings which differ only in their values share their native code."""
        self._constants.append(host.Constant(f"value{len(self._constants)}", type_, value))
        return self._constants[-1].name

    def _buffer(self, given: Any, operand: Any, element: ElementType, is_written: bool) -> str:
        is_whole = isinstance(operand, Buffer) and operand.slicing is None
        is_dense = isinstance(operand, DeviceArray) and operand.twin.flags.c_contiguous and not is_lazy(given)
        if not (is_whole or is_dense or (isinstance(operand, Collection) and not is_written)):
            raise _UnfitError
        name = self._names.setdefault(id(given), f"buffer{len(self._names)}")
        is_written |= name in self._accessors and self._accessors[name].mode != "read"
        mode: Any = "readwrite" if is_written else "read"
        self._given[name] = given
        self._accessors[name] = AccessorParameter(name, mode, element, tuple(operand.shape), (), None, None, (), _SPAN)
        return name

    def program(self, body: host.Block) -> Callable[[int], object]:
        assert self.first is not None
        accessors = tuple(self._accessors.values())
        signature = Signature(
            "", _SPAN, (*accessors, ValueParameter("rounds", I64)), (), (), None, (), (), (), frozenset()
        )
        kernels = tuple(own.signature for own in self._kernels)
        loop = host.For("round", 0, "rounds", 1, body)
        if len(body) == 1 and isinstance(inner := body[0], host.For):  # as one loop, whose turns can be tiled
            loop = replace(inner, end=("mul", "rounds", inner.end))
        program = host.Program(signature, kernels, (), tuple(self._constants), (), (loop,))
        specialization = Specialization(self.first.source, ascii(self._facts), lambda: None, program)
        specialization.kernels = list(self._kernels)
        shapes = [(own.name, own.mode, own.dims) for own in accessors]
        specialization.structure = ascii(([own.identity for own in self._kernels], shapes, _wiring(body)))
        parameters = [ParameterHeader(own.name, own.mode, own.element, own.name) for own in accessors]
        parameters.append(ParameterHeader("rounds", "value", I64, "rounds"))
        header = KernelHeader("", (), tuple(parameters), (), "", _SPAN, is_program=True)
        return partial(Kernel(_Binder(self.first, header, specialization), *self.first.placing), *self._given.values())
