"""Registers a kernel with PyTorch's dispatcher, with two more operators for its `vjp` and its `jvp`."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef

from krn.runtime.arrays.values import shown
from krn.runtime.binding.binder import Binder
from krn.runtime.errors import UsageError
from krn.runtime.kernels.kernel import Kernel
from krn.runtime.process import LOCK
from krn.torch.autograd import Differentiated, Undifferentiable, autograd_kernel
from krn.torch.running import Runner
from krn.torch.schema import Schema

_operators: dict[str, Operator] = {}


def op(kernel: Kernel, /) -> Operator:
    """A PyTorch operator from a kernel's or a program's inputs to new tensors for its outputs, with autograd."""
    if not isinstance(kernel, Kernel):
        raise UsageError(f"krn.torch.op takes a kernel or a program, such as mod.name, not {shown(kernel)}")
    if kernel.placing[1] is not None:
        raise UsageError("krn.torch.op: an operator runs on PyTorch's current stream, so leave out on(stream=...)")
    # torch.compile's caches know an operator only by its name.
    digest = hashlib.sha256(ascii((kernel.source.identity, kernel.name, kernel.options)).encode()).hexdigest()
    name = f"{re.sub('[^A-Za-z0-9]+', '_', kernel.name).strip('_0123456789') or 'kernel'}_{digest[:12]}"
    with LOCK:
        if name not in _operators:
            _operators[name] = Operator(kernel, name)
        return _operators[name]


class Operator(CustomOpDef):
    """What `op` returns. Each rank calls it on its own tensors."""

    def __init__(self, kernel: Kernel, name: str) -> None:
        self.kernel, self.schema = kernel, Schema(kernel.header)
        self.__name__, self.__doc__ = kernel.name, kernel.__doc__
        self._runners: dict[tuple[Any, ...], Any] = {}
        super().__init__("krn", name, self.schema.text(), self._forward)

    def _register_to_dispatcher(self, *_: object) -> None:
        """In place of `custom_op`'s kernels, which have no forward mode and take several times as long."""
        schema = self.schema
        self._opoverload = self._define("", self._schema, self._forward, partial(Differentiated.apply, self))
        refuse = partial(Undifferentiable.apply, schema.title)
        seeds = [f"Tensor? seed_{number}_" for number in range(len(schema.outputs))]
        self.vjp = self._define("_vjp", schema.text([*seeds, "int[] wanted_"], len(schema.tensors)), self._vjp, refuse)
        seeds = [f"Tensor? seed_{number}_" for number in range(len(schema.tensors))]
        self.jvp = self._define("_jvp", schema.text(seeds), self._jvp, refuse)

    def _define(self, suffix: str, schema: str, compute: Callable[..., Any], record: Callable[..., Any]) -> Any:
        name, run = self._name + suffix, partial(compute, Runner.__call__)
        self._lib.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
        overload = getattr(torch.ops.krn, name).default
        self._lib.impl(name, run, "CompositeExplicitAutograd")
        self._lib.impl(name, autograd_kernel(overload, run, record), "Autograd", with_keyset=True)
        torch.library.register_fake(f"krn::{name}", partial(compute, Runner.traced), lib=self._lib)
        return overload

    def __call__(self, /, *positional: Any, **keywords: Any) -> Any:
        return self._opoverload(*self.schema.arguments(positional, keywords))

    def _placed(self, arguments: Sequence[Any]) -> tuple[dict[str, Any], Any, bool]:
        """The kernel's arguments, the results' device, and whether that takes the kernel off its own."""
        given, arrays = self.schema.by_name(arguments), self.schema.arrays
        if arrays:
            device, is_cpu = (first := given[arrays[0]]).device, first.is_cpu
        else:
            device = given.pop("device", None) or torch.get_default_device()
            is_cpu = device.type == "cpu"
        return given, device, is_cpu and self.kernel.options.backend == "auto"

    def _kernel(self, is_on_host: bool) -> Kernel:
        kernel = self.kernel
        return (
            Kernel(Binder(kernel.source, kernel.header), replace(kernel.options, backend="cpu"))
            if is_on_host
            else kernel
        )

    def _forward(self, method: Callable[..., dict[str, Any]], *arguments: Any) -> Any:
        given, device, is_on_host = self._placed(arguments)
        if (runner := self._runners.get((is_on_host,))) is None:
            runner = self._runners[is_on_host,] = Runner(self._kernel(is_on_host))
        return _result(list(method(runner, given, device).values()))

    def _derivative(
        self, mode: str, names: tuple[str, ...], seeds: dict[str, Any], arguments: Sequence[Any]
    ) -> dict[str, Any]:
        """Its results, by the name of the input or the output that each belongs to."""
        given, device, is_on_host = self._placed(arguments)
        if (known := self._runners.get(key := (is_on_host, mode, names, *seeds))) is None:
            derivative = getattr(self._kernel(is_on_host), mode)(*names)
            known = self._runners[key] = (
                Runner(derivative.kernel(seeds=tuple(seeds))),
                derivative.names,
            )
        runner, spelled = known
        for name, seed in seeds.items():
            given[spelled.seeds[name]] = seed
        results = runner(given, device)
        return {name: results[own] for name, own in spelled.results.items() if own in results}

    def _vjp(self, method: object, *arguments: Any) -> Any:
        """From a seed or None for each output, the slots whose gradients are wanted, and the operator's arguments."""
        schema, count = self.schema, len(self.schema.outputs)
        wanted, own = arguments[count], arguments[count + 1 :]
        if method is Runner.traced:
            return _result(
                [own[slot].new_empty(own[slot].shape) if slot in wanted else None for slot in schema.tensors]
            )
        seeds = {name: seed for name, seed in zip(schema.outputs, arguments, strict=False) if seed is not None}
        found = self._derivative("vjp", tuple([schema.names[slot] for slot in wanted]), seeds, own)
        # A value's tensor may have any float type, and lie on any device.
        return _result([found[schema.names[slot]].to(own[slot]) if slot in wanted else None for slot in schema.tensors])

    def _jvp(self, method: object, *arguments: Any) -> Any:
        """From a tangent or None for each slot that takes a tensor, and the operator's arguments."""
        schema, own = self.schema, arguments[len(self.schema.tensors) :]
        if method is Runner.traced:
            outputs = self._forward(method, *own)
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            return _result(
                [output if output.is_floating_point() or output.is_complex() else None for output in outputs]
            )
        pairs = zip(schema.tensors, arguments, strict=False)
        seeds = {schema.names[slot]: seed for slot, seed in pairs if seed is not None}
        found = self._derivative("jvp", tuple(seeds), seeds, own)
        return _result([found.get(name) for name in schema.outputs])

    def __reduce__(self) -> tuple[object, ...]:
        return op, (self.kernel,)

    def __repr__(self) -> str:
        return f"<operator {self._qualname} of {repr(self.kernel)[1:-1]}>"


def _result(results: list[Any]) -> Any:
    return tuple(results) if len(results) > 1 else results[0]
