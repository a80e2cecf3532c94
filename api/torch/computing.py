"""What an operator and its derivatives compute, from their arguments as the dispatcher has them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from krn.compiler.gradients.request import Names
from krn.runtime.binding.binder import Binder
from krn.runtime.kernels.keeping import Keeping
from krn.runtime.kernels.kernel import Kernel
from krn.torch.running import Runner
from krn.torch.schema import Schema


class _Launches:
    """Of a kernel on one back end."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.forward = kernel, Runner(kernel)
        self._derivatives: dict[tuple[object, ...], tuple[Runner, Names]] = {}

    @cached_property
    def keeping(self) -> Keeping:
        return Keeping(self.kernel)

    @cached_property
    def storing(self) -> Runner:
        return Runner(self.keeping.storing)

    def derivative(
        self,
        mode: str,
        names: Sequence[str],
        seeds: dict[str, Any],
        given: dict[str, Any],
        device: Any,
        kept: Any = None,
    ) -> dict[str, Any]:
        """Its results, by the name of the input or the output that each belongs to."""
        if (known := self._derivatives.get(key := (mode, kept is None, *names, None, *seeds))) is None:
            derivative = getattr(self.kernel if kept is None else self.keeping.recalling, mode)(*names)
            known = self._derivatives[key] = Runner(derivative.kernel(seeds)), derivative.names
        runner, spelled = known
        for name, seed in seeds.items():
            given[spelled.seeds[name]] = seed
        if kept is not None:
            given[self.keeping.name] = kept
        results = runner(given, device)
        return {name: results[own] for name, own in spelled.results.items() if own in results}


class Computation:
    """The methods that take `is_traced` are operators. With it their tensors have no data."""

    def __init__(self, kernel: Kernel, schema: Schema) -> None:
        self._schema, self._is_program = schema, kernel.header.is_program
        self._launches = self._on_host = _Launches(kernel)
        if kernel.options.backend == "auto":
            on_host = Kernel(Binder(kernel.source, kernel.header), replace(kernel.options, backend="cpu"))
            self._on_host = _Launches(on_host)
        self._keeps: dict[tuple[object, ...], bool] = {}

    def _placed(self, arguments: Sequence[Any]) -> tuple[_Launches, dict[str, Any], Any]:
        """With the kernel's arguments, and the results' device."""
        given, arrays = self._schema.by_name(arguments), self._schema.arrays
        if arrays:
            device, is_cpu = (first := given[arrays[0]]).device, first.is_cpu
        else:
            device = given.pop("device", None) or torch.get_default_device()
            is_cpu = device.type == "cpu"
        return self._on_host if is_cpu else self._launches, given, device

    def forward(self, is_traced: bool, *arguments: Any) -> Any:
        launches, given, device = self._placed(arguments)
        return as_result(list((launches.forward.traced if is_traced else launches.forward)(given, device).values()))

    def forward_and_keep(self, is_traced: bool, *arguments: Any) -> Any:
        """Its last result is for `vjp`."""
        launches, given, device = self._placed(arguments)
        return tuple((launches.storing.traced if is_traced else launches.storing)(given, device).values())

    def keeps(self, wanted: Sequence[int], arguments: Sequence[Any]) -> bool:
        """Whether the gradients of these slots gain from `forward_and_keep`. They are right either way."""
        if self._is_program:
            return False
        if (key := (*wanted, *[own.dtype for own in arguments if isinstance(own, torch.Tensor)])) not in self._keeps:
            launches, given, _ = self._placed(arguments)
            names = [self._schema.names[slot] for slot in wanted]
            self._keeps[key] = launches.keeping.pays(names, launches.forward.types_and_constants(given))
        return self._keeps[key]

    def vjp(self, is_traced: bool, wanted: list[int], kept: Any, *rest: Any) -> Any:
        """`rest` has a seed or None for each output, and the arguments. It gives a gradient or None for each tensor."""
        schema = self._schema
        arguments = rest[len(schema.outputs) :]
        if is_traced:
            found = {schema.names[slot]: arguments[slot].new_empty(arguments[slot].shape) for slot in wanted}
        else:
            launches, given, device = self._placed(arguments)
            seeds = {name: seed for name, seed in zip(schema.outputs, rest, strict=False) if seed is not None}
            found = launches.derivative("vjp", [schema.names[slot] for slot in wanted], seeds, given, device, kept)
            for slot in wanted:
                if slot >= len(schema.inputs):  # a value's tensor may have any float type, and lie on any device
                    own, like = found[schema.names[slot]], arguments[slot]
                    found[schema.names[slot]] = (own if like.is_complex() else own.real).to(like, copy=own.is_complex())
        return as_result([found.get(schema.names[slot]) for slot in schema.tensors])

    def jvp(self, is_traced: bool, *rest: Any) -> Any:
        """`rest` has a tangent or None for each tensor, and the arguments. It gives one or None for each output."""
        schema = self._schema
        launches, given, device = self._placed(rest[len(schema.tensors) :])
        if is_traced:
            outputs = launches.forward.traced(given, device)
            found = {name: own for name, own in outputs.items() if own.is_floating_point() or own.is_complex()}
        else:
            pairs = zip(schema.tensors, rest, strict=False)
            seeds = {schema.names[slot]: seed for slot, seed in pairs if seed is not None}
            found = launches.derivative("jvp", list(seeds), seeds, given, device)
        return as_result([found.get(name) for name in schema.outputs])


def as_result(results: Sequence[Any]) -> Any:
    return tuple(results) if len(results) > 1 else results[0]
