"""A kernel's inputs as the arguments of a PyTorch operator, whose dispatcher takes only tensors, numbers and lists.

    kernel layer<T>(x: read T[M, K], gain: T, y: write T[M, N])
    (Tensor x, Scalar gain, Tensor? gain_tensor=None, SymInt? M=None, SymInt? K=None, SymInt? N=None, str? T=None)

A float value that is given as a tensor moves to a slot of its own, where autograd sees it.
"""

from __future__ import annotations

import keyword
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import torch

from krn.backends.errors import LaunchError
from krn.dsl.header import KernelHeader, ParameterHeader
from krn.dsl.layout import dtype_of
from krn.dsl.types import NUMERICS, U32, Array, Complex, Id, Scalar, Struct, Type
from krn.runtime.errors import UsageError, suggestion

TYPES = {
    getattr(torch, own.format.numpy if isinstance(own, Scalar) else dtype_of(own).name): own
    for own in NUMERICS.values()
}
_DTYPES: dict[Type, Any] = {own: dtype for dtype, own in TYPES.items()}
_TYPE_NAMES = {dtype: own.name for dtype, own in TYPES.items()}
_VALUE_KINDS = ("value", "const")


def tensor_type(element: Type) -> Any:
    return _DTYPES[U32 if isinstance(element, Id) else element]


def _is_struct(type_: Type | str) -> bool:
    return isinstance(type_, Struct) and not isinstance(type_, Complex)


def is_list(parameter: ParameterHeader) -> bool:
    return parameter.kind in _VALUE_KINDS and ("[" in parameter.declaration or _is_struct(parameter.base))


def _may_be_float(parameter: ParameterHeader) -> bool:
    base = parameter.base
    return isinstance(base, str | Complex) or (isinstance(base, Scalar) and base.is_float)


class Schema:
    def __init__(self, header: KernelHeader) -> None:
        self.title = f"{header.keyword} {header.name}"
        for own in header.parameters:
            if own.kind == "push" or (own.kind not in _VALUE_KINDS and _is_struct(own.base)):
                what = "stacks" if own.kind == "push" else "tensors of structs"
                raise UsageError(f"krn.torch.op: {self.title} has `{own.declaration}`, and PyTorch has no {what}")
        self.inputs = [own for own in header.parameters if own.kind not in ("write", "reduce")]
        self.outputs = [own.name for own in header.parameters if own.kind not in ("read", *_VALUE_KINDS)]
        if not self.outputs:
            raise UsageError(f"krn.torch.op: {self.title} has no output")
        self.arrays = [own.name for own in self.inputs if own.kind not in _VALUE_KINDS]
        self._is_list = [is_list(own) for own in self.inputs]
        floats = [own.name for own in self.inputs if own.kind == "value" and _may_be_float(own)]
        self._by_name = [*header.symbols, *header.type_parameters, *["device"] * (not self.arrays)]
        self._types = header.type_parameters
        # For each slot, the kernel's name for what it holds.
        self.names = [*(own.name for own in self.inputs), *floats, *self._by_name]
        self._tensor_slots = {name: len(self.inputs) + number for number, name in enumerate(floats)}
        self._slots = {name: slot for slot, name in reversed(list(enumerate(self.names)))}
        self._values = [slot for slot, own in enumerate(self.inputs) if own.kind in _VALUE_KINDS]
        # The slots that autograd may follow.
        self.tensors = [*(self._slots[name] for name in self.arrays), *self._tensor_slots.values()]
        self._declared = self._declarations()

    def _declarations(self) -> list[tuple[str, str, bool]]:
        """Each slot's type, its name, and whether it may be left out."""
        slots, has_default = [], False
        for own in self.inputs:
            has_default |= own.default is not None
            kind = "Scalar[]" if is_list(own) else "Scalar" if own.kind in _VALUE_KINDS else "Tensor"
            slots.append((kind, own.name, has_default))
        slots += [("Tensor", f"{name}_tensor", True) for name in self._tensor_slots]
        kinds = {"device": "Device"} if not self.arrays else {}
        slots += [("str" if name in self._types else kinds.get(name, "SymInt"), name, True) for name in self._by_name]
        return slots

    def text(self, first: Sequence[str] = (), results: int | None = None) -> str:
        """In PyTorch's notation. A derivative has some `first` arguments, and its own number of results."""
        items, taken = list(first), {"self", *(own.split()[-1] for own in first)}
        for number, (kind, name, is_optional) in enumerate(self._declared):
            if not name.isascii() or keyword.iskeyword(name) or name in taken:
                name = f"argument_{number}_"
            taken.add(name)
            items.append(f"{kind}? {name}=None" if is_optional else f"{kind} {name}")
        count = len(self.outputs) if results is None else results
        return f"({', '.join(items)}) -> ({', '.join(['Tensor'] * count)})"

    def arguments(self, positional: Sequence[Any], keywords: Mapping[str, Any]) -> Sequence[Any]:
        """Of the operator, from those of a call. `torch.compile` traces this, and cannot follow `A | B`."""
        count = len(self.inputs)
        if len(positional) > count:
            names = ", ".join([own.name for own in self.inputs])
            raise LaunchError(
                f"{self.title}: got {len(positional)} arguments by position, but as an operator it takes {count} "
                f"({names}) and returns its outputs; shape symbols and types go by name"
            )
        if len(positional) == count and not keywords and not self._values:
            return positional
        slots = [
            *positional,
            *[None] * ((len(self.names) if keywords else count + len(self._tensor_slots)) - len(positional)),
        ]
        for name, given in keywords.items():
            if name in self.outputs and name not in self._slots:
                raise LaunchError(f"{self.title}: an operator returns {name}, and does not take it")
            if name not in self._slots:
                raise LaunchError(f"{self.title}: there is no parameter {name!r}; {suggestion(name, self._slots)}")
            if self._slots[name] < len(positional):
                raise LaunchError(f"{self.title}: {name} is given twice")
            slots[self._slots[name]] = _type_name(given) if name in self._types else given
        for slot, own in enumerate(self.inputs):
            given = slots[slot]
            if given is None:
                if own.default is None:
                    raise LaunchError(f"{self.title}: the argument `{own.declaration}` is missing")
            elif own.name in self._tensor_slots and isinstance(given, torch.Tensor):
                slots[self._tensor_slots[own.name]], slots[slot] = given, [] if self._is_list[slot] else 0
            elif self._is_list[slot]:
                slots[slot] = self._flattened(given, own.base)
            elif isinstance(given, np.generic):
                slots[slot] = given.item()
        return slots

    def _flattened(self, given: Any, type_: Type | str) -> list[Any]:
        given = given.tolist() if isinstance(given, (np.ndarray, np.generic, torch.Tensor)) else given
        type_ = type_.element if isinstance(type_, Array) else type_
        if isinstance(given, dict) and isinstance(type_, Struct):
            if set(given) != {name for name, _ in type_.fields}:
                names = ", ".join([name for name, _ in type_.fields])
                raise LaunchError(f"{self.title}: the fields of {type_} are {names}, not {', '.join(given)}")
            return [leaf for name, field in type_.fields for leaf in self._flattened(given[name], field)]
        if isinstance(given, (list, tuple)):
            return [leaf for item in given for leaf in self._flattened(item, type_)]
        return [given]

    def by_name(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """What the kernel is given. A value's tensor comes after its stand-in, and so replaces it."""
        return {name: given for name, given in zip(self.names, arguments, strict=False) if given is not None}


def _type_name(given: Any) -> Any:
    if isinstance(given, torch.dtype):
        return _TYPE_NAMES.get(given, str(given))
    return np.dtype(given).name if isinstance(given, (np.dtype, type)) else given


def nested(leaves: list[Any], type_: Type) -> Any:
    """The value whose scalars these are. A wrong number of them is left for the launch to report."""
    return _taken(iter(leaves), type_) if len(leaves) == _leaves_in(type_) else leaves


def nested_constant(leaves: list[Any], parameter: ParameterHeader) -> Any:
    """Only its declaration gives a constant's shape before the kernel is checked with it."""
    element = parameter.base if isinstance(parameter.base, Struct) else U32  # all scalars nest alike
    if not (dims := parameter.declaration.partition("[")[2].rstrip("] ").split(","))[0]:
        return nested(leaves, element)
    inner = tuple(int(dim) for dim in dims[1:] if dim.strip().isdecimal())
    return nested(leaves, Array(element, (len(leaves) // (prod(inner) * _leaves_in(element)), *inner)))


def _leaves_in(type_: Type) -> int:
    match type_:
        case Array():
            return type_.shape[0] * _leaves_in(type_.indexed(1))
        case Struct() if _is_struct(type_):
            return sum(_leaves_in(field) for _, field in type_.fields)
    return 1


def _taken(leaves: Iterator[Any], type_: Type) -> Any:
    match type_:
        case Array():
            return [_taken(leaves, type_.indexed(1)) for _ in range(type_.shape[0])]
        case Struct() if _is_struct(type_):
            return {name: _taken(leaves, field) for name, field in type_.fields}
    return next(leaves)
