"""Registers a kernel with PyTorch's dispatcher, with more operators for its derivatives."""

from __future__ import annotations

import hashlib
import inspect
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef

from krn.runtime.arrays.values import shown
from krn.runtime.errors import UsageError
from krn.runtime.kernels.kernel import Kernel
from krn.runtime.process import LOCK
from krn.torch.autograd import KrnOperator, Undifferentiable, autograd_kernel
from krn.torch.computing import Computation, as_result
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
        self.computation = Computation(kernel, self.schema)
        super().__init__("krn", name, self.schema.text(), self.__call__)

    def _register_to_dispatcher(self, *_: object) -> None:
        """In place of `custom_op`'s kernels, which have no forward mode."""
        schema, computation = self.schema, self.computation
        outputs, tensors = len(schema.outputs), len(schema.tensors)
        seeds = [f"Tensor? seed_{number}_" for number in range(max(outputs, tensors))]
        refuse = partial(Undifferentiable.apply, schema.title)
        self._opoverload = self._define("", schema.text(), computation.forward, partial(KrnOperator.apply, self))
        self.keep = self._define("_keep", schema.text([], outputs + 1), computation.forward_and_keep, refuse)
        text = schema.text(["int[] wanted_", "Tensor? kept_", *seeds[:outputs]], tensors)
        self.vjp = self._define("_vjp", text, computation.vjp, refuse)
        self.jvp = self._define("_jvp", schema.text(seeds[:tensors]), computation.jvp, refuse)

    def _define(self, suffix: str, schema: str, compute: Callable[..., Any], record: Callable[..., Any]) -> Any:
        name, run = self._name + suffix, partial(compute, False)
        self._lib.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
        overload = getattr(torch.ops.krn, name).default
        self._lib.impl(name, run, "CompositeExplicitAutograd")
        self._lib.impl(name, autograd_kernel(overload, run, record), "Autograd", with_keyset=True)
        torch.library.register_fake(f"krn::{name}", partial(compute, True), lib=self._lib)
        torch.library.register_vmap(f"krn::{name}", partial(_one_at_a_time, overload), lib=self._lib)
        return overload

    def __call__(self, /, *positional: Any, **keywords: Any) -> Any:
        return self._opoverload(*self.schema.arguments(positional, keywords))

    @property
    def __signature__(self) -> inspect.Signature:
        parameters = inspect.signature(self.kernel).parameters.values()
        made = {own.name for own in self.kernel.header.parameters if own.kind in ("write", "reduce")}
        return inspect.Signature([own for own in parameters if own.name not in made])

    def __reduce__(self) -> tuple[object, ...]:
        return op, (self.kernel,)

    def __repr__(self) -> str:
        return f"<operator {self._qualname} of {repr(self.kernel)[1:-1]}>"


def _one_at_a_time(overload: Any, info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
    """The rule for `torch.vmap`. PyTorch's own does the same, with a warning that sends users to its makers."""
    if not info.batch_size:
        raise UsageError(f"{overload.name()}: torch.vmap needs at least one item")
    pairs = list(zip(arguments, axes, strict=True))
    items = (
        overload(*(own.select(axis, item) if isinstance(axis, int) else own for own, axis in pairs))
        for item in range(info.batch_size)
    )
    columns = zip(*(own if isinstance(own, tuple) else (own,) for own in items), strict=True)
    results = [None if own[0] is None else torch.stack(own) for own in columns]
    return as_result(results), as_result([None if own is None else 0 for own in results])
