"""Matches a call's arguments to a kernel's parameters, and checks them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any
from unicodedata import normalize

import numpy as np

from krn.backends.device import Stream
from krn.backends.errors import LaunchError
from krn.compiler.boxes import Shape
from krn.compiler.formula import LENGTH, describe, evaluate, names_in, solutions
from krn.compiler.signature import AccessorParameter
from krn.dsl.header import KernelHeader
from krn.dsl.layout import dtype_of, pack
from krn.dsl.types import I64, Type, Value
from krn.runtime.arrays import libraries
from krn.runtime.arrays.dtypes import native, type_name
from krn.runtime.arrays.values import MismatchError, shown, to_value
from krn.runtime.binding import generics
from krn.runtime.binding.overlap import find_aliases, overlaps_itself
from krn.runtime.compiled.checked import CheckedSource
from krn.runtime.compiled.launch_shape import LaunchShape
from krn.runtime.compiled.specialization import Specialization
from krn.runtime.containers.base import Container
from krn.runtime.containers.operands import DeviceArray, Operand, as_operand
from krn.runtime.containers.stack import Stack
from krn.runtime.errors import suggestion

if TYPE_CHECKING:
    from krn.compiler.gradients.request import Request

_VALUE_KINDS = ("value", "const")
_ALLOCATED_MODES = ("write", "reduce")


@dataclass(frozen=True)
class Call:
    launch_shape: LaunchShape
    values: dict[str, Value]  # of the value parameters
    operands: dict[str, Operand]  # an output that was omitted is added when it is allocated
    aliases: Mapping[str, str]  # see `find_aliases`
    stream: Stream = None  # that other libraries were asked to make wait for their arrays

    @property
    def omitted(self) -> list[AccessorParameter]:
        return [accessor for accessor in self.launch_shape.signature.accessors if accessor.name not in self.operands]

    def packed_values(self) -> bytes:
        block = self.launch_shape.specialization.value_block
        return pack([self.values[name] for name, _ in block.fields], block)


class Binder:
    request: Request | None = None  # of a derivative

    def __init__(self, source: CheckedSource, header: KernelHeader) -> None:
        self.source, self.header = source, header
        self._parameters = {parameter.name: parameter for parameter in header.parameters}
        names = [*self._parameters, *header.symbols, *header.type_parameters]
        self._names = {normalize("NFKC", name): name for name in names} | {name: name for name in names}
        self._defaults = header.defaults
        self._specializations: dict[str, Specialization] = {}

    def _error(self, text: str) -> LaunchError:
        return LaunchError(f"{self.header.keyword} {self.header.name}: {text}")

    def _missing(self, name: str) -> LaunchError:
        names = list(self._parameters)
        follows_default = any(own in self._defaults for own in names[: names.index(name)])
        hint = "; after a default that is left out, pass it by name" * follows_default
        return self._error(f"the argument `{self._parameters[name].declaration}` is missing{hint}")

    def _checked(self, name: str, convert: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return convert(*arguments)
        except MismatchError as error:
            declared = self._parameters[name].declaration if name in self._parameters else name
            raise self._error(f"`{declared}`: {error}") from None

    def by_name(self, positional: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        if len(positional) > len(self._parameters):
            raise self._error(
                f"got {len(positional)} arguments by position, but it takes {len(self._parameters)} "
                f"({', '.join(self._parameters)}); shape symbols and types go by name"
            )
        given = dict(zip(self._parameters, positional, strict=False))
        for keyword, value in keywords.items():
            if keyword not in self._names:
                raise self._error(f"there is no parameter {keyword!r}; {suggestion(keyword, self._names)}")
            if self._names[keyword] in given:
                raise self._error(f"{keyword} is given twice")
            given[self._names[keyword]] = value
        return given

    def bind(self, arguments: Mapping[str, Any], stream: Stream = None) -> Call:
        given = dict(arguments)
        operands: dict[str, Operand] = {}
        for name, parameter in self._parameters.items():
            if parameter.kind in _ALLOCATED_MODES and given.get(name) is None:
                given.pop(name, None)
            elif name not in given and name not in self._defaults:
                raise self._missing(name)
            elif parameter.kind not in _VALUE_KINDS:
                operands[name] = given[name] = self._checked(name, _operand, given[name], parameter.kind, stream)
        launch_shape, values = self._measure(given)
        return Call(launch_shape, values, operands, find_aliases(launch_shape, operands), stream)

    def describe(self, given: Mapping[str, Any]) -> LaunchShape:
        """Arrays need only a shape and a dtype. They may be left out, and so may the values that shape nothing."""
        return self._measure(given)[0]

    def specialize(self, given: Mapping[str, Any]) -> Specialization:
        types = {name: self._type(name, given) for name in self.header.type_parameters}
        constants: dict[str, Value] = {}
        for name, parameter in self._parameters.items():
            if parameter.kind == "const":
                if name not in given and name not in self._defaults:
                    raise self._missing(name)
                value = given.get(name, parameter.default)
                constants[name] = self._checked(name, generics.constant_from, parameter, value, types)
        key = repr((types, constants))  # as text, so that -0.0 is not 0.0 and a NaN is itself
        if key not in self._specializations:
            identity = f"{self.source.identity} {self.header.name} {key}"
            self._specializations[key] = self._specialization_for(identity, types, constants)
        return self._specializations[key]

    def _specialization_for(self, identity: str, types: dict[str, Type], constants: dict[str, Value]) -> Specialization:
        return Specialization(self.source, identity, partial(self.source.instance, self.header.name, types, constants))

    def _type(self, name: str, given: Mapping[str, Any]) -> Type:
        declared = self.source.types
        if name in given:
            named: Type = self._checked(name, generics.named_type, given[name], declared)
            return named
        claims: list[tuple[int, Type]] = [
            self._checked(own, generics.type_from, parameter, given[own], declared)
            for own, parameter in self._parameters.items()
            if parameter.base == name and own in given
        ]
        if not claims:
            raise self._error(f'no argument gives the type {name}; pass it by name, as in {name}="f32"')
        return min(claims, key=lambda claim: claim[0])[1]

    def _measure(self, given: Mapping[str, Any]) -> tuple[LaunchShape, dict[str, Value]]:
        specialization = self.specialize(given)
        signature, given = specialization.signature, {**self._defaults, **given}
        values: dict[str, Any] = {
            name: self._checked(name, to_value, given[name], type_)
            for name, type_ in specialization.value_block.fields
            if name in given
        }
        known = values | {
            name: self._checked(name, to_value, given[name], I64) for name in signature.symbols if name in given
        }
        origins = dict.fromkeys(known, "as given")
        shapes: dict[str, Shape] = {}
        for accessor in signature.accessors:
            if accessor.name in given:
                shape = self._checked(accessor.name, _shape_of, given[accessor.name], accessor)
                if accessor.mode == "push":
                    continue
                shapes[accessor.name] = shape
                for axis, (dim, extent) in enumerate(zip(accessor.dims, shape, strict=True)):
                    if isinstance(dim, str) and dim not in known and dim not in self._parameters:
                        known[dim], origins[dim] = extent, f"from axis {axis} of {accessor.name}"
        if any(symbol not in known for symbol in signature.symbols):
            given_accessors = (own for own in signature.accessors if own.name in shapes)
            dims = [((own.name, axis), dim) for own in given_accessors for axis, dim in enumerate(own.dims)]
            for symbol, (name, axis), solution in solutions(dims, known, signature.symbols):
                known[symbol] = evaluate(solution, known | {LENGTH: shapes[name][axis]})
                origins[symbol] = f"from axis {axis} of {name}"
        for name in (*signature.symbols, *sorted(signature.shaping)):
            if name not in known:
                raise self._error(f"no argument gives {name}; pass it by name, as in {name}=100")
        launch_shape = specialization.launch_shape(known)
        for accessor in signature.accessors:
            if accessor.name in shapes and shapes[accessor.name] != launch_shape.shapes[accessor.name]:
                raise self._wrong_shape(accessor, shapes[accessor.name], launch_shape.shapes[accessor.name], origins)
        return launch_shape, values

    def _wrong_shape(
        self, accessor: AccessorParameter, got: Shape, wanted: Shape, origins: dict[str, str]
    ) -> LaunchError:
        axis = next(axis for axis in range(len(got)) if got[axis] != wanted[axis])
        dim = accessor.dims[axis]
        why = "" if isinstance(dim, int) else f"; {describe(dim)} is {wanted[axis]}"
        if isinstance(dim, str):
            why += f", {origins[dim]}"
        else:
            why += "".join(f", with {name} {origins[name]}" for name in sorted(names_in(dim)))
        declared = self._parameters[accessor.name].declaration
        return self._error(f"`{declared}`: expected shape {wanted}, got {got}{why}")


def _operand(given: Any, mode: str, stream: Stream) -> Operand:
    operand = np.asarray(given) if isinstance(given, np.generic) and mode == "read" else as_operand(given, stream)
    if mode == "push" and not isinstance(operand, Stack):
        raise MismatchError(f"expected a krn.Stack, got {shown(given)}")
    if operand is None:
        raise MismatchError(f"expected an array or a buffer, got {shown(given)}")
    if isinstance(operand, Container):
        operand.require_alive()
    elif mode != "read":
        libraries.require_writable(given)
        array = operand.twin if isinstance(operand, DeviceArray) else operand
        if not array.flags.writeable:
            raise MismatchError("the kernel writes it, but the array is read-only, or not known to be writable")
        if overlaps_itself(array):
            raise MismatchError("the kernel writes it, but the array's elements overlap in memory")
    return operand


def _shape_of(given: Any, accessor: AccessorParameter) -> Shape:
    wanted = dtype_of(accessor.element)
    if given.dtype != wanted and (wanted.kind != given.dtype.kind or native(given.dtype) != wanted):
        raise MismatchError(
            f"expected elements of {accessor.element} ({wanted}), got {type_name(given.dtype)} ({given.dtype}); "
            "krn never casts an array"
        )
    if isinstance(given, Stack):
        shape: Shape = (given.capacity if accessor.mode == "push" else sum(given.sizes()),)
    else:
        shape = tuple(given.shape)
    if len(shape) != len(accessor.dims):
        count = len(accessor.dims)
        raise MismatchError(f"expected {count} {'axis' if count == 1 else 'axes'}, got shape {shape}")
    return shape
