"""Launches a kernel on tensors, into new tensors, or only says what those would be."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map

from krn.backends.errors import LaunchError
from krn.compiler.formula import LENGTH, Formula, evaluate, names_in, operands_of, solutions
from krn.compiler.signature import AccessorParameter
from krn.dsl.layout import dtype_of
from krn.runtime.arrays.halves import computed_in
from krn.runtime.kernels.kernel import Kernel
from krn.runtime.launching.outputs import initial_bytes
from krn.runtime.recent import Recent
from krn.torch.schema import TYPES, is_list, nested, nested_constant, tensor_type

_KEPT_PLANS = 256
_SYMBOLIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.floordiv, "mod": operator.mod,
    "min": torch.sym_min, "max": torch.sym_max,
}  # fmt: skip


@dataclass
class _Described:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class _Output(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: Any
    start: Any  # None where the launch stores every element


class Runner:
    """Its results are the kernel's outputs in order, `readwrite` ones included. It changes no argument."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self._parameters = kernel, {own.name: own for own in kernel.header.parameters}
        self._title = f"{kernel.header.keyword} {kernel.name}"
        kinds = {name: own.kind for name, own in self._parameters.items()}
        self._results = [name for name, kind in kinds.items() if kind not in ("read", "value", "const")]
        self._arrays = {name for name, kind in kinds.items() if kind not in ("value", "const")}
        self._copied = {name for name in self._results if kinds[name] in ("readwrite", "atomic")}
        self._constants = {name for name, kind in kinds.items() if kind == "const"}
        lists = [name for name, own in self._parameters.items() if is_list(own)]
        self._lists = sorted(lists, key=lambda name: name not in self._constants)
        self._plans: Recent[Hashable, list[_Output]] = Recent(_KEPT_PLANS)

    def __call__(self, given: dict[str, Any], device: Any) -> dict[str, Any]:
        """It takes `given` over."""
        self._nest(given)
        key: list[Hashable] = [*given]
        for name, own in given.items():
            if name in self._arrays:
                if own.device != device:
                    raise self._mixed(device, own.device)
                is_copied = name in self._copied
                given[name] = own.clone(memory_format=torch.contiguous_format) if is_copied else own.contiguous()
                key += own.dtype, own.shape
                continue
            if isinstance(own, torch.Tensor):
                given[name] = own = own.tolist()
            key.append(float if type(own) is float and name not in self._constants else repr(own))
        plan = self._plans.get(found := tuple(key))
        for name, shape, dtype, start in self._plans.add(found, self._plan(given)) if plan is None else plan:
            if start is None:
                given[name] = torch.empty(shape, dtype=dtype, device=device)
            else:
                given[name] = torch.full(shape, start, dtype=dtype, device=device)
        self.kernel(**given)
        return {name: given[name] for name in self._results}

    def _mixed(self, device: Any, other: Any) -> LaunchError:
        return LaunchError(f"{self._title}: its tensors are on different devices, {device} and {other}")

    def _nest(self, given: dict[str, Any]) -> None:
        """Fixed arrays and structs come as flat lists. A value's type may depend on the constants."""
        for name in self._lists:
            if isinstance(leaves := given.get(name), list):
                if name in self._constants:
                    given[name] = nested_constant(leaves, self._parameters[name])
                else:
                    types = self.kernel.specialize(**self._described(given, is_exact=False)).value_block
                    given[name] = nested(leaves, types.field(name))

    def _described(self, given: Mapping[str, Any], is_exact: bool = True) -> dict[str, Any]:
        """As the binder takes them. Unless `is_exact`, a trace is tied only to what chooses the kernel's instance."""
        described = {}
        for name, own in given.items():
            if not isinstance(own, torch.Tensor):
                described[name] = tree_map(_concrete if is_exact or name in self._constants else _stand_in, own)
            elif own.dtype not in TYPES:
                raise LaunchError(f"{self._title}: {name} holds {own.dtype}, for which krn has no type")
            else:
                array = _Described(tuple(map(int, own.shape)) if is_exact else (), dtype_of(TYPES[own.dtype]))
                described[name] = (
                    array if name in self._arrays else np.zeros(array.shape, computed_in(array.dtype)).tolist()
                )
        return described

    def types_and_constants(self, given: dict[str, Any]) -> dict[str, Any]:
        """For `Kernel.specialize`."""
        self._nest(given)
        return self._described(given, is_exact=False)

    def _plan(self, given: Mapping[str, Any]) -> list[_Output]:
        launch_shape = self.kernel.describe(**self._described(given))
        return [
            _Output(
                own.name,
                launch_shape.shapes[own.name],
                tensor_type(own.element),
                None if own.mode == "write" and own.name in launch_shape.overwritten else _start(own),
            )
            for own in launch_shape.signature.accessors
            if own.name not in given
        ]

    def traced(self, given: dict[str, Any], device: Any) -> dict[str, Any]:
        """The results for tensors without data, whose sizes may be symbols."""
        signature = self.kernel.specialize(**self.types_and_constants(given)).signature
        known = {**self.kernel.header.defaults, **given}
        accessors = [own for own in signature.accessors if own.name in given]
        if others := [given[own.name].device for own in accessors if given[own.name].device != device]:
            raise self._mixed(device, others[0])
        lengths = [pair for own in accessors for pair in zip(given[own.name].shape, own.dims, strict=False)]
        for length, dim in lengths:
            if isinstance(dim, str):
                known.setdefault(dim, length)
        for symbol, length, solution in solutions(lengths, known, signature.symbols):
            known[symbol] = _size(solution, known | {LENGTH: length})
        is_concrete = not any(isinstance(own, torch.SymInt) for own in (*known.values(), *(own for own, _ in lengths)))
        is_wrong = any(given[own.name].dim() != len(own.dims) for own in accessors)
        if is_concrete or is_wrong or any(symbol not in known for symbol in signature.symbols):
            # For its errors. A launch would raise those that depend on symbolic sizes.
            self.kernel.describe(**self._described(given))
        return {
            own.name: torch.empty(
                [_size(dim, known) for dim in own.dims], dtype=tensor_type(own.element), device=device
            )
            for own in signature.accessors
            if own.name in self._results
        }


def _start(accessor: AccessorParameter) -> Any:
    return torch.frombuffer(bytearray(initial_bytes(accessor)), dtype=tensor_type(accessor.element)).item()


def _concrete(given: Any) -> Any:
    """A trace then holds only for this value."""
    for symbolic, plain in ((torch.SymBool, bool), (torch.SymInt, int), (torch.SymFloat, float)):
        if isinstance(given, symbolic):
            return plain(given)
    return given


def _stand_in(given: Any) -> Any:
    """Of the same type."""
    return {torch.SymBool: False, torch.SymInt: 0, torch.SymFloat: 0.0}.get(type(given), given)


def _size(formula: Formula, known: Mapping[str, Any]) -> Any:
    """It stays symbolic where PyTorch has the operation."""
    if not isinstance(formula, tuple):
        return known[formula] if isinstance(formula, str) else formula
    is_typed = formula[0] == "typed"
    op = formula[1] if is_typed else formula[0]
    if op in _SYMBOLIC and (not is_typed or formula[2] == "i64"):
        return reduce(_SYMBOLIC[op], [_size(own, known) for own in operands_of(formula)])
    if op == "cast" and formula[2] == "i64":
        return _size(formula[3], known)
    return evaluate(formula, {name: int(known[name]) for name in names_in(formula)})
