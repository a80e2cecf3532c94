"""Sizes and offsets. This is C's layout, and the only place that computes it."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from math import prod
from typing import Any

import numpy as np

from krn.dsl import halves
from krn.dsl.types import BF16, Array, Complex, Id, Scalar, Struct, Type, is_half, stored_as


@dataclass(frozen=True)
class Layout:
    size: int
    alignment: int
    offsets: tuple[int, ...] = ()  # of a struct's fields


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@cache
def layout_of(type_: Type) -> Layout:
    match type_:
        case Scalar() | Id():
            size = stored_as(type_).bits // 8
            return Layout(size, size)
        case Array(element, shape):
            return Layout(layout_of(element).size * prod(shape), layout_of(element).alignment)
        case Struct(_, fields):
            offsets, end, alignment = [], 0, 1
            for _, field_type in fields:
                field = layout_of(field_type)
                offsets.append(round_up(end, field.alignment))
                end = offsets[-1] + field.size
                alignment = max(alignment, field.alignment)
            return Layout(round_up(end, alignment), alignment, tuple(offsets))


def size_of(type_: Type) -> int:
    return layout_of(type_).size


def buffer_alignment(element: Type) -> int:
    """That a kernel needs of an array. A GPU moves a complex number in one access."""
    return size_of(element) if isinstance(element, Complex) else layout_of(element).alignment


def scalars_in(type_: Type) -> int:
    match type_:
        case Array(element, shape):
            return scalars_in(element) * prod(shape)
        case Struct(_, fields):
            return sum(scalars_in(field) for _, field in fields)
    return 1


def offset_of(struct: Struct, field: str) -> int:
    return layout_of(struct).offsets[[name for name, _ in struct.fields].index(field)]


@cache
def dtype_of(type_: Type) -> np.dtype[Any]:
    match type_:
        case Scalar() | Id():
            return _bfloat16() if type_ == BF16 else np.dtype(stored_as(type_).format.numpy)
        case Complex():
            return np.dtype(f"c{size_of(type_)}")
        case Array(element, shape):
            return np.dtype((dtype_of(element), shape))
        case Struct(_, fields):
            return np.dtype(
                {
                    "names": [name for name, _ in fields],
                    "formats": [dtype_of(field) for _, field in fields],
                    "offsets": list(layout_of(type_).offsets),
                    "itemsize": size_of(type_),
                    "aligned": True,
                }
            )


def _bfloat16() -> np.dtype[Any]:
    """NumPy has none. Without ml_dtypes it is two plain bytes, which is also how `numpy.save` stores that one's."""
    try:
        import_module("ml_dtypes")  # which tells NumPy the name
    except ImportError:
        return np.dtype("V2")
    return np.dtype(BF16.format.numpy)


def format_code(type_: Scalar | Id) -> str:
    """For the `struct` module, with standard sizes."""
    return stored_as(type_).format.code


def pack(value: Any, type_: Type) -> bytes:
    """In C layout, with zeros for padding."""
    match type_:
        case Scalar() | Id():
            return struct.pack(f"={format_code(type_)}", halves.to_bits(value, type_) if is_half(type_) else value)
        case Array(Scalar() | Id() as element, _) if element != BF16:
            return np.array(value, dtype_of(element)).tobytes()
        case Array():
            return b"".join(pack(item, type_.indexed(1)) for item in value)
        case Struct(_, fields):
            layout, packed = layout_of(type_), b""
            for (_, field), offset, item in zip(fields, layout.offsets, value, strict=True):
                packed = packed.ljust(offset, b"\0") + pack(item, field)
            return packed.ljust(layout.size, b"\0")
