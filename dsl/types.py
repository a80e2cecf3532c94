"""The types of values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, TypeGuard


@dataclass(frozen=True)
class Format:
    """How a scalar type is encoded, and what others call it. Nothing else may infer these from a width."""

    numpy: str
    c: str  # in an exported header
    llvm: str  # in a register
    code: str  # for the `struct` module, with standard sizes
    exponent_bits: int = 0  # of a float
    fraction_bits: int = 0  # without the leading one

    @property
    def bias(self) -> int:
        """Also the greatest exponent."""
        return (1 << self.exponent_bits - 1) - 1

    @property
    def min_exponent(self) -> int:
        """Of a normal number."""
        return 1 - self.bias

    @property
    def sign_mask(self) -> int:
        return 1 << self.exponent_bits + self.fraction_bits

    @property
    def exponent_mask(self) -> int:
        """Also the bits of infinity."""
        return (1 << self.exponent_bits) - 1 << self.fraction_bits

    @property
    def fraction_mask(self) -> int:
        return (1 << self.fraction_bits) - 1

    @property
    def quiet_nan(self) -> int:
        """The bits of NumPy's NaN."""
        return self.exponent_mask | 1 << self.fraction_bits - 1


_FORMATS = {
    "bool": Format("bool",    "bool",     "i1",     "?"),
    "i8":   Format("int8",    "int8_t",   "i8",     "b"),
    "i16":  Format("int16",   "int16_t",  "i16",    "h"),
    "i32":  Format("int32",   "int32_t",  "i32",    "i"),
    "i64":  Format("int64",   "int64_t",  "i64",    "q"),
    "u8":   Format("uint8",   "uint8_t",  "i8",     "B"),
    "u16":  Format("uint16",  "uint16_t", "i16",    "H"),
    "u32":  Format("uint32",  "uint32_t", "i32",    "I"),
    "u64":  Format("uint64",  "uint64_t", "i64",    "Q"),
    # Few processors compute in halves and C has no type for them, so outside NumPy they travel as their bits.
    "f16":  Format("float16", "uint16_t", "i16",    "H", 5, 10),
    "bf16": Format("bfloat16", "uint16_t", "i16",   "H", 8, 7),
    "f32":  Format("float32", "float",    "float",  "f", 8, 23),
    "f64":  Format("float64", "double",   "double", "d", 11, 52),
}  # fmt: skip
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
    def format(self) -> Format:
        return _FORMATS[self.name]

    @property
    def word(self) -> Scalar:
        """The unsigned type of the same width."""
        return SCALARS[f"u{self.bits}"]

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_half(self) -> bool:
        return self.is_float and self.bits == 16

    @property
    def computed_in(self) -> Scalar:
        """An operation on halves is done in f32, and its result rounded."""
        return F32 if self.is_half else self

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
class Results(Struct):
    """The several results of a function. No source has a name for such a value: it is taken apart at once."""


@dataclass(frozen=True)
class Complex(Struct):
    """A struct of `re` and `im`, with arithmetic. Its values are pairs."""

    @property
    def part(self) -> Scalar:
        part = self.fields[0][1]
        assert isinstance(part, Scalar)
        return part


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
Numeric: TypeAlias = Scalar | Complex
Mode: TypeAlias = Literal["read", "write", "readwrite", "reduce", "atomic", "push", "local"]
Border: TypeAlias = Literal["clamp", "wrap", "mirror", "zero"]
Number: TypeAlias = bool | int | float
# An array is a tuple along its first axis, and a struct a tuple of its fields.
Value: TypeAlias = "Number | tuple[Value, ...]"


class Filled(NamedTuple):
    """The border `fill(value)`. It is lowered as `zero` and a choice, so the IR knows only those of `Border`."""

    value: Value


BOOL = Scalar("bool", "bool", 8)
I8, I16, I32, I64 = (Scalar(f"i{bits}", "signed", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Scalar(f"u{bits}", "unsigned", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Scalar(f"f{bits}", "float", bits) for bits in (16, 32, 64))
BF16 = Scalar("bf16", "float", 16)
SCALARS = {scalar.name: scalar for scalar in (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64)}
C64, C128 = (Complex(f"c{2 * part.bits}", (("re", part), ("im", part))) for part in (F32, F64))
COMPLEXES = {own.part: own for own in (C64, C128)}
NUMERICS: dict[str, Numeric] = {**SCALARS, C64.name: C64, C128.name: C128}
RANGE = Struct("range", (("begin", I64), ("end", I64)))


def part_of(type_: Numeric) -> Scalar:
    return type_.part if isinstance(type_, Complex) else type_


def is_half(type_: object) -> TypeGuard[Scalar]:
    return isinstance(type_, Scalar) and type_.is_half


def stored_as(type_: Scalar | Id) -> Scalar:
    return U32 if isinstance(type_, Id) else type_
