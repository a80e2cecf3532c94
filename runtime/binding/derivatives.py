"""Binds the arguments of a derivative, which is a program that the compiler writes."""

from __future__ import annotations

from functools import partial

from krn.compiler.gradients.request import Request, derived_header, has_floats
from krn.dsl.types import Type, Value
from krn.runtime.binding.binder import Binder
from krn.runtime.compiled.checked import CheckedSource
from krn.runtime.compiled.specialization import Specialization


def binder_for(source: CheckedSource, name: str, request: Request) -> Binder:
    """All who ask for one derivative share its code."""
    if (name, request) not in source.derivatives:
        source.derivatives[name, request] = _DerivativeBinder(source, name, request)
    binder: Binder = source.derivatives[name, request]
    return binder


class _DerivativeBinder(Binder):
    request: Request

    def __init__(self, source: CheckedSource, name: str, request: Request) -> None:
        super().__init__(source, derived_header(source.kernels[name], request))
        self.request = request

    def _specialization_for(self, identity: str, types: dict[str, Type], constants: dict[str, Value]) -> Specialization:
        request, name = self.request, self.header.name
        for own in self.source.kernels[name].parameters:
            is_generic = isinstance(own.base, str) and own.name in (*request.names, *request.seeds)
            if is_generic and not has_floats(type_ := types[str(own.base)]):
                raise self._error(f"`{own.declaration}` has no derivative, since {own.base} is {type_} and not a float")
        make = partial(self.source.derivative, name, request, types, constants)
        return Specialization(self.source, f"{identity} {request}", make)
