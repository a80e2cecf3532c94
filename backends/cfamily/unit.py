"""What a file declares ahead of its kernels: structs, tables, and the helper functions that were asked for."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from krn.backends.cfamily.dialect import Dialect
from krn.backends.cfamily.names import Names, ascii_name
from krn.compiler import ir
from krn.dsl.layout import layout_of
from krn.dsl.types import BOOL, I32, SCALARS, Array, Complex, Scalar, Struct, Type, stored_as

_ENVIRONMENT = jinja2.Environment(
    trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
)


@cache
def template(name: str, package: Path = Path(__file__).parent) -> jinja2.Template:
    text = (package / "templates" / f"{name}.j2").read_text()
    return _ENVIRONMENT.from_string(text)


def unsigned(type_: Scalar, min_bits: int = 8) -> Scalar:
    return SCALARS[f"u{max(type_.bits, min_bits)}"]


class _Aligned(Struct):
    pass


@dataclass(frozen=True)
class Member:
    name: str
    declaration: str
    offset: int


@dataclass(frozen=True)
class Record:
    name: str  # with the word `struct`
    members: dict[str, Member]
    size: int


@dataclass
class Unit:
    dialect: Dialect
    fast_math: bool
    records: dict[Struct, Record] = field(default_factory=dict)
    tables: dict[ir.Memory, str] = field(default_factory=dict)
    helpers: dict[str, str] = field(default_factory=dict)
    features: set[str] = field(default_factory=set)  # that a device may lack: f64, atomics64, denormals, division
    names: Names = field(default_factory=Names)

    def global_name(self, wish: str) -> str:
        return f"krn_{self.names.fresh(wish)}"

    def scalar(self, type_: Scalar) -> str:
        if type_.name == "f64":
            self.features.add("f64")
        return type_.name

    def stored(self, type_: Type) -> str:
        """The C type of an element in memory."""
        if isinstance(type_, Struct):
            return self.record(type_).name
        if isinstance(type_, Array):
            return self.stored(type_.element)
        return "u8" if type_ == BOOL else self.scalar(stored_as(type_))

    def element(self, memory: ir.Memory) -> str:
        """A complex one is aligned to its size, so that compilers move both parts in one access."""
        element = memory.element
        if isinstance(element, Complex) and memory.space in (ir.Space.BUFFER, ir.Space.LOCAL):
            element = _Aligned(f"{element}_element", element.fields)
        return self.stored(element)

    def record(self, struct: Struct, halved: Collection[str] = ()) -> Record:
        """The i64 fields that are `halved` are declared as two i32s, of which the low one has the name."""
        if struct not in self.records:
            names, members, layout = Names(), {}, layout_of(struct)
            for (field_name, type_), offset in zip(struct.fields, layout.offsets, strict=True):
                name = names.fresh(field_name)
                shape = "".join(f"[{extent}]" for extent in type_.shape) if isinstance(type_, Array) else ""
                if isinstance(struct, _Aligned) and not offset:
                    shape = f" __attribute__((aligned({layout.size})))"
                if field_name in halved:
                    type_, shape = I32, f" __attribute__((aligned(8))), {names.fresh(f'{name}_high')}"
                members[field_name] = Member(name, f"{self.stored(type_)} {name}{shape}", offset)
            self.records[struct] = Record(f"struct {self.global_name(struct.name)}", members, layout.size)
        return self.records[struct]

    def table(self, memory: ir.Memory) -> str:
        if memory not in self.tables:
            self.tables[memory] = self.global_name(f"table_{ascii_name(memory.name)}")
        return self.tables[memory]

    def helper(self, macro: str, name: str, type_: Scalar, **values: Any) -> str:
        """Define a function from the prelude's macro, once, and give its name."""
        name = f"krn_{name}_{self.scalar(type_)}"
        if name not in self.helpers:
            render: Callable[..., str] = getattr(template("prelude").module, macro)
            self.helpers[name] = render(self.dialect, name, type_, **values).strip()
        return name

    def instruction(self, macro: str, options: Mapping[str, object]) -> str:
        """As `helper`, for CUDA's matrix units."""
        words = (key if value is True else str(value) for key, value in options.items() if value is not False)
        name = "_".join(["krn", macro, *words])
        if name not in self.helpers:
            render: Callable[..., str] = getattr(template("matrices").module, macro)
            self.helpers[name] = render(self.dialect, name, **options).strip()
        return name
