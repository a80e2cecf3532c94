"""A kernel in two forms, which pass its sums from a forward launch to a later gradient; see `with_kept_sums`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Literal

from krn.compiler.gradients.keeping import with_kept_sums
from krn.compiler.gradients.request import has_floats
from krn.compiler.program import host
from krn.compiler.program.trees import unused_name
from krn.dsl import tree
from krn.dsl.errors import CompileError
from krn.dsl.header import ParameterHeader
from krn.dsl.types import F32, Type, Value
from krn.runtime.binding.binder import Binder
from krn.runtime.compiled.checked import CheckedSource
from krn.runtime.kernels.kernel import Kernel


class _KeptSource(CheckedSource):
    def __init__(self, kernel: Kernel, name: str, mode: Literal["read", "write"]) -> None:
        vars(self).update(vars(kernel.source), _instances={}, derivatives={})
        self._kept, self.identity = (name, mode), f"{kernel.source.identity} with {mode} {name}"
        parameter = ParameterHeader(name, mode, F32, f"{name}: {mode} sums[..]", "sums[..]")
        self.kernels = {kernel.name: replace(kernel.header, parameters=(*kernel.header.parameters, parameter))}

    def typed(self, kernel: str, types: Mapping[str, Type], constants: Mapping[str, Value]) -> tree.Kernel:
        typed = super().typed(kernel, types, constants)
        assert isinstance(typed, tree.Kernel)
        return with_kept_sums(typed, *self._kept)


class Keeping:
    """`storing` has one more output, called `name`. `recalling` takes that as one more input."""

    def __init__(self, kernel: Kernel) -> None:
        header = kernel.header
        self.name = unused_name(
            "kept", {*(own.name for own in header.parameters), *header.symbols, *header.type_parameters}
        )
        sources = _KeptSource(kernel, self.name, "write"), _KeptSource(kernel, self.name, "read")
        self.storing, self.recalling = (kernel.with_binder(Binder(own, own.kernels[header.name])) for own in sources)

    def pays(self, names: Collection[str], types_and_constants: Mapping[str, Any]) -> bool:
        """Whether the gradient by these inputs would use what is kept."""
        accessors = self.storing.specialize(**types_and_constants).signature.accessors
        if not accessors[-1].dims[0]:
            return False
        gradient, elements = self.recalling.vjp(*names), {own.name: own.element for own in accessors}
        seeds = [name for name in gradient.names.seeds if has_floats(elements[name])]
        try:
            program = gradient.kernel(seeds).specialize(**types_and_constants).program
        except CompileError:  # it is reported if that gradient is ever asked for
            return False
        assert program is not None
        launches = (own for own in host.walk(program.body) if isinstance(own, host.Launch))
        return any(operand.buffer == self.name for own in launches for operand in own.operands)
