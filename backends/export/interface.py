"""What the header declares: C types for the language's, and each kernel's function."""

from __future__ import annotations

import math
from dataclasses import dataclass

from krn.backends.export.text import braced, distinct, members
from krn.compiler.signature import AccessorParameter, Signature, ValueParameter
from krn.dsl import halves
from krn.dsl.layout import layout_of
from krn.dsl.types import I64, Array, Id, Scalar, Struct, Type, Value, is_half

_OWN_NAMES = "context status memory stack create create_stamped destroy sync error queue allocate free upload download"


@dataclass(frozen=True)
class Record:
    name: str
    size: int
    members: tuple[tuple[str, str, int], ...]  # each one's name, declaration and offset


def _initializer(value: Value, type_: Type, is_flat: bool = False) -> str:
    if isinstance(value, tuple):
        assert isinstance(type_, Struct | Array)
        types = [own for _, own in type_.fields] if isinstance(type_, Struct) else [type_.indexed(1)] * len(value)
        is_flat = is_flat and isinstance(type_, Array) and len(type_.shape) > 1
        parts = (_initializer(*pair, is_flat) for pair in zip(value, types, strict=True))
        return braced(part[1:-1] if is_flat else part for part in parts)
    if is_half(type_):
        return hex(halves.to_bits(value, type_))
    if isinstance(value, float) and not math.isfinite(value):
        return '__builtin_nanf("")' if math.isnan(value) else f"{'-' * (value < 0)}__builtin_inff()"
    if isinstance(value, bool | float):
        return repr(value).lower()
    return f"{value + 1} - 1" if value == I64.lowest else f"{value}{'u' * (value > I64.highest)}"


class Interface:
    def __init__(self, prefix: str, target: str, signatures: list[Signature], types: list[Struct | Id]) -> None:
        self.prefix, self._target = prefix, target
        self.functions = {
            name: f"{prefix}_launch_{spelled}" for name, spelled in distinct(own.name for own in signatures).items()
        }
        self._taken = {*_OWN_NAMES.split(), *(name[len(prefix) + 1 :] for name in self.functions.values())}
        self._names: dict[Struct | Id, str] = {}
        self.ids: list[str] = []
        self.records: list[Record] = []
        for type_ in types:
            self.c_type(type_)
        self.parameters = {own.name: self._parameters(own) for own in signatures}

    def c_type(self, type_: Type) -> str:
        """An array's is its element's."""
        match type_:
            case Array(element):
                return self.c_type(element)
            case Scalar():
                return type_.format.c
        if type_ not in self._names:
            spelled = distinct([type_.name], self._taken)[type_.name]
            self._taken.add(spelled)
            name = self._names[type_] = f"{self.prefix}_{spelled}"
            if isinstance(type_, Id):
                self.ids.append(name)
            else:
                self.records.append(self._record(name, type_))
        return self._names[type_]

    def default(self, function: str, parameter: ValueParameter, value: Value) -> str:
        """C has no default arguments, so the header has a constant that the caller can pass."""
        name = f"default_{function}_{parameter.name}"
        self._taken.add(spelled := distinct([name], self._taken)[name])
        type_ = parameter.type
        shape = "[]" * isinstance(type_, Array)
        text = _initializer(value, type_, is_flat=True)
        return f"static const {self.c_type(type_)} {self.prefix}_{spelled}{shape} = {text};"

    def _record(self, name: str, struct: Struct) -> Record:
        layout, spelled, found = layout_of(struct), members(field for field, _ in struct.fields), []
        for (field, type_), offset in zip(struct.fields, layout.offsets, strict=True):
            shape = "".join(f"[{extent}]" for extent in type_.shape) if isinstance(type_, Array) else ""
            found.append((spelled[field], f"{self.c_type(type_)} {spelled[field]}{shape}", offset))
        return Record(name, layout.size, tuple(found))

    def _parameters(self, signature: Signature) -> dict[str, str]:
        """Each one's C type, up to where its name goes."""
        own = {parameter.name: self._parameter(parameter) for parameter in signature.parameters}
        return own | dict.fromkeys(signature.symbols, "int64_t ")

    def _parameter(self, parameter: ValueParameter | AccessorParameter) -> str:
        if isinstance(parameter, ValueParameter):
            type_ = self.c_type(parameter.type)
            return f"const {type_} *" if isinstance(parameter.type, Array) else f"{type_} "
        element = self.c_type(parameter.element)
        if parameter.mode == "push":
            return f"{self.prefix}_stack *"
        if self._target == "opencl":
            return f"{self.prefix}_memory "
        return f"{'const ' * (parameter.mode == 'read')}{element} *"
