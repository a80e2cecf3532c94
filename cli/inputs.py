"""Turns the values on a command line into a launch's shapes, and then into its buffers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import krn
from krn.cli import images, members
from krn.cli.assignments import literal
from krn.cli.targets import sources_of
from krn.compiler.arguments import capacity
from krn.compiler.formula import solutions
from krn.compiler.signature import AccessorParameter
from krn.dsl.layout import dtype_of
from krn.runtime.arrays.halves import computed_in, kind_of
from krn.runtime.arrays.host import Array, converted
from krn.runtime.arrays.values import MismatchError
from krn.runtime.compiled.launch_shape import LaunchShape
from krn.runtime.compiled.specialization import Specialization
from krn.runtime.containers.base import element_bytes, elements
from krn.runtime.errors import UsageError
from krn.runtime.formats import npy
from krn.runtime.launching.outputs import initial_bytes
from krn.runtime.launching.setting import Setting

_LIKELY_TYPES = ("f32", "f64", "i32", "i64", "u32", "u64", "bool")
_FROM_FILES = (np.ndarray, members.Member)


@dataclass(frozen=True)
class Fill:
    value: Any


@dataclass(frozen=True)
class Random:
    """Floats in 0..1, integers in 0..256 (0..128 for an i8), and any bools. The same on each run."""


class Inputs:
    """Arrays stay in their files until the launch, so that a rank reads only its part, and `explain` only headers."""

    def __init__(self, kernel: krn.Kernel, texts: Mapping[str, str]) -> None:
        self.kernel = kernel
        self.files: dict[str, Path] = {}
        self.given: dict[str, Any] = {}  # values, types, symbols and the arrays of files
        self.recipes: dict[str, Any] = {}  # of accessors without a file: a Fill, a Random, a capacity or a literal
        self._pictures: dict[str, images.Picture] = {}
        kinds = {parameter.name: parameter.kind for parameter in kernel.header.parameters}
        for name, text in texts.items():
            if name in kernel.header.type_parameters:
                self.given[name] = text
            elif kinds.get(name, "value") in ("value", "const"):
                self.given[name] = self._value(name, text)
            else:
                self._add_accessor(name, text)
        self._type_by_pictures()

    def _error(self, name: str, text: str) -> UsageError:
        declared = next((own.declaration for own in self.kernel.header.parameters if own.name == name), name)
        return UsageError(f"{self.kernel.header.keyword} {self.kernel.name}: `{declared}`: {text}")

    def _value(self, name: str, text: str) -> Any:
        if (value := literal(text)) is not None:
            return value
        if not text.lower().endswith(".npy") and not members.split(text)[0].exists():
            raise self._error(name, f"expected a number, a list, a JSON object, a .npy file or FILE:NAME, got {text!r}")
        self._read(name, text)
        if name not in self.given:
            raise self._error(name, f"expected a .npy file, but {text} is an image")
        with self._reading(name, text):
            return np.array(self.given[name])

    def _add_accessor(self, name: str, text: str) -> None:
        if text == "random":
            self.recipes[name] = Random()
        elif text.startswith("fill:"):
            if (value := literal(text.removeprefix("fill:"))) is None:
                raise self._error(name, f"expected a number after `fill:`, got {text!r}")
            self.recipes[name] = Fill(value)
        elif (value := literal(text)) is not None and not Path(text).is_file():
            self.recipes[name] = value
        else:
            self._read(name, text)

    def _read(self, name: str, text: str) -> None:
        reading, _, rest = text.partition(":")
        if reading not in images.READINGS or members.split(text)[0].exists():
            reading, rest = "", text
        path, member = members.split(rest)
        self.files[name] = path
        with self._reading(name, rest):
            start = npy.first_bytes(path)
            if found := members.find(path, start, member):
                self.given[name] = found
            elif reading or start.startswith(images.PNG) or not _is_for_numpy(path, start):
                self._pictures[name] = images.read(path, reading)
            else:
                self.given[name] = npy.mapped(path)

    @contextmanager
    def _reading(self, name: str, text: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, EOFError, SyntaxError, MismatchError) as error:
            raise self._error(name, f"cannot read {text}: {getattr(error, 'strerror', None) or error}") from None

    @property
    def paths(self) -> dict[str, Path]:
        """All the files that the launch is made from, under words for each."""
        return sources_of(self.kernel) | {f"the input {name}": path for name, path in self.files.items()}

    def _open_types(self) -> list[str]:
        """The type parameters that are neither named nor given by an array in a file."""
        header = self.kernel.header
        claimed = {own.base for own in header.parameters if isinstance(self.given.get(own.name), _FROM_FILES)}
        return [name for name in header.type_parameters if name not in self.given and name not in claimed]

    def _type_by_pictures(self) -> None:
        """An image gives an open type parameter its own type, or f32 if a float on the command line has it too."""
        parameters = self.kernel.header.parameters
        for name in self._open_types():
            users = [own.name for own in parameters if own.base == name]
            if picture := next((user for user in users if user in self._pictures), None):
                has_float = any(isinstance(self.given.get(user), float) for user in users)
                self.given[name] = "f32" if has_float else self._pictures[picture].samples.dtype

    def assume_types(self) -> dict[str, str]:
        """Gives the open type parameters the first likely type that the kernel and its arguments are right for."""
        names = self._open_types()
        for type_name in _LIKELY_TYPES if names else ():
            assumed = dict.fromkeys(names, type_name)
            with suppress(krn.CompileError):
                self.kernel.specialize(**self.given, **assumed)
                self.given |= assumed
                return assumed
        return {}

    @cached_property
    def specialization(self) -> Specialization:
        """Once it is known what each accessor takes, images and lists become arrays."""
        if any(own.base in self._open_types() and own.name in self.recipes for own in self.kernel.header.parameters):
            self.assume_types()
        specialization = self.kernel.specialize(**self.given)
        for accessor in specialization.signature.accessors:
            name, recipe = accessor.name, self.recipes.get(accessor.name)
            if accessor.mode == "push":
                if name in self.files or not isinstance(recipe, int | None):
                    raise self._error(name, f"expected the stack's capacity, as in {name}=1000")
            elif name in self._pictures:
                try:
                    self.given[name] = images.fitted(self._pictures[name], accessor)
                except ValueError as error:
                    raise self._error(name, f"cannot use {self.files[name]}: {error}") from None
            elif not isinstance(recipe, Fill | Random | None):
                self._add_literal(accessor, self.recipes.pop(name))
        return specialization

    def missing_sizes(self) -> list[str]:
        """The shape symbols and integer parameters that `launch_shape` would need."""
        signature = self.specialization.signature
        accessors = (own for own in signature.accessors if own.name in self.given or own.mode == "push")
        dims = [(own.name, dim) for own in accessors for dim in own.dims]
        known = {*self.given, *self.kernel.header.defaults, *(dim for _, dim in dims if isinstance(dim, str))}
        known |= {symbol for symbol, _, _ in solutions(dims, known, signature.symbols)}
        return [name for name in dict.fromkeys((*signature.symbols, *sorted(signature.shaping))) if name not in known]

    @cached_property
    def launch_shape(self) -> LaunchShape:
        stacks = self._stacks
        return self.kernel.describe(**self.given, **stacks)

    def setting(self) -> Setting:
        options = self.kernel.options
        return Setting(self.kernel.device, options.kernel_check, options.fast_math, fuse=options.fuse)

    def _add_literal(self, accessor: AccessorParameter, value: Any) -> None:
        if accessor.dims and not isinstance(value, list):
            hint = f"; to fill it with one value, write {accessor.name}=fill:{value}" * isinstance(
                value, int | float | complex
            )
            raise self._error(accessor.name, f"expected a .npy file, FILE:NAME, an image or a list, got {value}{hint}")
        try:
            self.given[accessor.name] = elements(value, dtype := dtype_of(accessor.element)).astype(dtype)
        except MismatchError as error:
            raise self._error(accessor.name, str(error)) from None

    @cached_property
    def _stacks(self) -> dict[str, krn.Stack]:
        return {
            own.name: krn.Stack(dtype_of(own.element), self.recipes.get(own.name, 0), name=own.name)
            for own in self.specialization.signature.accessors
            if own.mode == "push"
        }

    @property
    def capacities(self) -> dict[str, int]:
        """Of the stacks, as a launch names them."""
        return {capacity(name): own.capacity for name, own in self._stacks.items()}

    @property
    def has_float_picture(self) -> bool:
        return any(kind_of(self.given[name].dtype) == "f" for name in self._pictures)

    def is_omitted(self, name: str) -> bool:
        return name not in self.given and name not in self.recipes

    def arguments(self) -> dict[str, Any]:
        """All that the launch takes. Each accessor has a new buffer or stack, so no input is ever changed."""
        launch_shape = self.launch_shape
        for own in self.kernel.header.parameters:
            if self.is_omitted(own.name) and own.kind not in ("write", "reduce") and own.default is None:
                forms = {"value": "VALUE", "push": "CAPACITY"}.get(own.kind, f"FILE or {own.name}=fill:0")
                raise self._error(own.name, f"the argument is missing; pass {own.name}={forms}")
        buffers = {own.name: self._buffer(own) for own in launch_shape.signature.accessors if own.mode != "push"}
        return self.given | buffers | self._stacks

    def _buffer(self, accessor: AccessorParameter) -> krn.Buffer:
        name, recipe = accessor.name, self.recipes.get(accessor.name)
        shape, dtype = self.launch_shape.shapes[name], dtype_of(accessor.element)
        if isinstance(member := self.given.get(name), members.Member):
            return member.buffer(name)
        if name in self.files and name not in self._pictures:
            return krn.read_npy(self.files[name], name=name)
        if name in self.given:
            return krn.buffer(self.given[name], name=name)
        if isinstance(recipe, Random):
            return krn.buffer(_random(shape, dtype, np.random.default_rng(list(name.encode()))), name=name)
        buffer = krn.empty(shape, dtype, name=name)
        try:
            buffer.fill_with(element_bytes(recipe.value, dtype) if recipe else initial_bytes(accessor))
        except MismatchError as error:
            raise self._error(name, str(error)) from None
        return buffer


def _is_for_numpy(path: Path, start: bytes) -> bool:
    return start.startswith(npy.MAGIC) or path.suffix.lower() == ".npy" or npy.other_format(start) is not None


def _random(shape: tuple[int, ...], dtype: np.dtype[Any], generator: np.random.Generator) -> Array:
    if dtype.names:
        records = np.zeros(shape, dtype)
        for field in dtype.names:
            records[field] = _random(records[field].shape, records[field].dtype, generator)
        return records
    if dtype.kind == "c":
        return np.asarray(generator.random(shape) + 1j * generator.random(shape), dtype)
    if kind_of(dtype) == "f":
        return converted(np.asarray(generator.random(shape, computed_in(dtype))), dtype)
    return np.asarray(
        generator.integers(2 if dtype.kind == "b" else min(256, np.iinfo(dtype).max + 1), size=shape, dtype=dtype)
    )
