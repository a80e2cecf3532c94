"""Shows what kernels have printed."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence

import numpy as np

from krn.dsl.arithmetic import wrap
from krn.dsl.types import BOOL, F32, Array, Id, Scalar, Struct, Type, stored_as


def format_line(items: Sequence[str | Type], bits: Sequence[int]) -> str:
    scalars = iter(bits)
    return " ".join(item if isinstance(item, str) else _format(item, scalars) for item in items)


def _format(type_: Type, scalars: Iterator[int]) -> str:
    match type_:
        case Array(_, shape):
            return f"[{', '.join(_format(type_.indexed(1), scalars) for _ in range(shape[0]))}]"
        case Struct(name, fields):
            return f"{name}({', '.join(f'{field} = {_format(own, scalars)}' for field, own in fields)})"
        case Scalar() | Id():
            return _format_scalar(stored_as(type_), next(scalars))


def _format_scalar(type_: Scalar, bits: int) -> str:
    if type_.is_float:
        (value,) = struct.unpack("d", struct.pack("Q", bits))
        return str(np.float32(value) if type_ == F32 else value)
    if type_ == BOOL:
        return "true" if bits else "false"
    return str(wrap(bits, type_))
