"""The types of values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

_interned: dict[tuple[str, str, int], Scalar] = {}


@dataclass(frozen=True, eq=False)
class Scalar:
    """Equal ones are one object, since types are compared and hashed all the time."""

    name: str
    kind: Literal["bool", "signed", "unsigned", "float"]
    bits: int  # as stored: a bool takes one byte

    def __new__(cls, name: str, kind: str, bits: int) -> Scalar:
        return _interned.setdefault((name, kind, bits), super().__new__(cls))

    def __getnewargs__(self) -> tuple[str, str, int]:
        return self.name, self.kind, self.bits

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_signed(self) -> bool:
        return self.kind == "signed"

    @property
    def lowest(self) -> int:
        """The least value of an integer type or of bool."""
        return -(1 << self.bits - 1) if self.is_signed else 0

    @property
    def highest(self) -> int:
        """The greatest value of an integer type or of bool."""
        return 1 if self.kind == "bool" else (1 << self.bits - self.is_signed) - 1

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Id:
    """A u32 that indexes only its own axis."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Struct:
    name: str  # qualified where it comes from an import: `random.Stream`
    fields: tuple[tuple[str, Type], ...]

    def field(self, name: str) -> Type:
        return dict(self.fields)[name]

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Array:
    element: Scalar | Id | Struct
    shape: tuple[int, ...]

    def indexed(self, axes: int) -> Type:
        """The type that is left after indexing the first `axes` axes."""
        return Array(self.element, self.shape[axes:]) if axes < len(self.shape) else self.element

    def __str__(self) -> str:
        return f"{self.element}[{', '.join(map(str, self.shape))}]"


Type: TypeAlias = Scalar | Id | Struct | Array
ElementType: TypeAlias = Scalar | Id | Struct
Mode: TypeAlias = Literal["read", "write", "readwrite", "reduce", "atomic", "push", "local"]
Border: TypeAlias = Literal["clamp", "wrap", "mirror", "zero"]
Number: TypeAlias = bool | int | float
# An array is a tuple along its first axis, and a struct a tuple of its fields.
Value: TypeAlias = "Number | tuple[Value, ...]"

BOOL = Scalar("bool", "bool", 8)
I8, I16, I32, I64 = (Scalar(f"i{bits}", "signed", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Scalar(f"u{bits}", "unsigned", bits) for bits in (8, 16, 32, 64))
F32, F64 = (Scalar(f"f{bits}", "float", bits) for bits in (32, 64))
SCALARS = {scalar.name: scalar for scalar in (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F32, F64)}
RANGE = Struct("range", (("begin", I64), ("end", I64)))


def stored_as(type_: Scalar | Id) -> Scalar:
    return U32 if isinstance(type_, Id) else type_
