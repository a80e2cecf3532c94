"""Which derivative of a kernel or a program is wanted, and the parameters that it has."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from krn.dsl.header import KernelHeader, ParameterHeader
from krn.dsl.types import Array, Scalar, Struct, Type

INPUTS = ("value", "const", "read", "readwrite", "atomic", "push")
OUTPUTS = ("write", "readwrite", "reduce", "atomic")


@dataclass(frozen=True)
class Request:
    mode: Literal["vjp", "jvp"]
    names: tuple[str, ...]  # of inputs
    seeds: tuple[str, ...] = ()  # the outputs whose cotangents are given, or the inputs whose tangents are
    numbers: tuple[str, ...] = ()  # the seeds that are passed by value
    value: bool = False  # whether it gives the primal's outputs too


@dataclass(frozen=True)
class Names:
    """Of a derivative's own parameters, by those of the primal that they belong to."""

    seeds: dict[str, str]
    values: dict[str, str]
    results: dict[str, str]


def has_floats(type_: Type | str) -> bool:
    """A type parameter may have."""
    if isinstance(type_, Struct):
        return any(has_floats(field) for _, field in type_.fields)
    if isinstance(type_, Array):
        return has_floats(type_.element)
    return isinstance(type_, str) or (isinstance(type_, Scalar) and type_.is_float)


def names_for(header: KernelHeader, request: Request) -> Names:
    """They do not depend on which seeds are given."""
    taken = {*(own.name for own in header.parameters), *header.symbols, *header.type_parameters}

    def fresh(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    outputs = [own for own in header.parameters if own.kind in OUTPUTS]
    floats = tuple(own.name for own in outputs if has_floats(own.base))
    seeded, found = (floats, request.names) if request.mode == "vjp" else (request.names, floats)
    seeds = {name: fresh(f"d_{name}") for name in seeded}
    values = {own.name: fresh(f"{own.name}_out") if own.kind in INPUTS else own.name for own in outputs}
    ending = "_in" if request.mode == "vjp" else "_out"
    return Names(seeds, values, {name: fresh(f"d_{name}{ending * (name in seeds)}") for name in found})


def derived_header(header: KernelHeader, request: Request) -> KernelHeader:
    """The inputs, the seeds, any values, and the results. Once types are fixed, results without floats are left out."""
    names, primal = names_for(header, request), {own.name: own for own in header.parameters}

    def like(own: ParameterHeader, name: str, kind: Literal["value", "read", "write"]) -> ParameterHeader:
        declaration = f"{name}: {f'{kind} ' * (kind != 'value')}{own.type_text}"
        return ParameterHeader(name, kind, own.base, declaration, own.type_text)

    parameters = [like(own, own.name, "read") if own.kind in OUTPUTS else own for own in header.parameters]
    parameters = [own for own in parameters if primal[own.name].kind in INPUTS]
    for name in request.seeds:
        is_value = name in request.numbers or primal[name].kind == "value"
        parameters.append(like(primal[name], names.seeds[name], "value" if is_value else "read"))
    for table in (names.values if request.value else {}, names.results):
        parameters += [like(primal[name], own, "write") for name, own in table.items()]
    return replace(header, parameters=tuple(parameters), is_program=True, is_of_kernel=not header.is_program)
