"""Shows what kernels have printed."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache

from krn.dsl import halves
from krn.dsl.arithmetic import wrap
from krn.dsl.layout import dtype_of
from krn.dsl.types import BOOL, Array, Complex, Id, Scalar, Struct, Type, stored_as


@lru_cache(maxsize=64)
def pieces_of(items: tuple[str | Type, ...]) -> list[tuple[str, Scalar | None]]:
    """Each scalar's type with the text before it, and last the text that ends the line."""
    pieces: list[tuple[str, Scalar | None]] = []
    text = ""
    for number, item in enumerate(items):
        text += " " * bool(number)
        for part in _parts(item):
            if isinstance(part, str):
                text += part
            else:
                pieces.append((text, part))
                text = ""
    return [*pieces, (text, None)]


def _parts(item: str | Type) -> Iterator[str | Scalar]:
    match item:
        case str():
            yield item
        case Array(_, shape):
            for number in range(shape[0]):
                yield ", " if number else "["
                yield from _parts(item.indexed(1))
            yield "]"
        case Complex(name):
            yield from (f"{name}(", item.part, ", ", item.part, ")")
        case Struct(name, fields):
            for number, (field, type_) in enumerate(fields):
                yield f"{', ' if number else f'{name}('}{field} = "
                yield from _parts(type_)
            yield ")"
        case Scalar() | Id():
            yield stored_as(item)


def format_line(items: tuple[str | Type, ...], bits: Sequence[int]) -> str:
    values = iter(bits)
    return "".join(text + (_format(type_, next(values)) if type_ else "") for text, type_ in pieces_of(items))


def _format(type_: Scalar, bits: int) -> str:
    if type_.is_float:
        (value,) = struct.unpack("d", struct.pack("Q", bits))
        if type_.is_half:
            return str(halves.shortest(value, type_))
        # NumPy finds the fewest digits, but its versions differ on when to show an exponent.
        return str(float(str(dtype_of(type_).type(value))))
    if type_ == BOOL:
        return "true" if bits else "false"
    return str(wrap(bits, type_))
