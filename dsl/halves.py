"""One f16 or bf16 on the host: as a Python float, which holds it exactly, and as its 16 bits."""

from __future__ import annotations

import math
import struct

from krn.dsl.types import F16, Scalar


def rounded(value: float, type_: Scalar) -> float:
    """To nearest even, and once. ml_dtypes goes by way of f32."""
    if not math.isfinite(value):
        return value
    form, exponent = type_.format, math.frexp(value)[1] - 1
    spacing = 2.0 ** (max(exponent, form.min_exponent) - form.fraction_bits)
    size = round(abs(value) / spacing) * spacing
    return math.copysign(size if size < 2.0 ** (form.bias + 1) else math.inf, value)


def to_bits(value: float, type_: Scalar) -> int:
    """A bf16 is the upper half of an f32."""
    return int.from_bytes(struct.pack(">e" if type_ == F16 else ">f", rounded(value, type_))[:2])


def from_bits(bits: int, type_: Scalar) -> float:
    (value,) = struct.unpack(">e", bits.to_bytes(2)) if type_ == F16 else struct.unpack(">f", (bits << 16).to_bytes(4))
    return float(value)


def shortest(value: float, type_: Scalar) -> float:
    """The number with the fewest decimal digits that stands for a half."""
    candidates = (float(f"{value:.{digits}e}") for digits in range(5))
    return next((own for own in candidates if rounded(own, type_) == value), value)
