"""Between NumPy's dtypes and the language's types."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from krn.dsl.layout import dtype_of, size_of
from krn.dsl.types import BF16, NUMERICS, RANGE, Array, ElementType, Struct, Type
from krn.runtime.arrays.halves import is_bf16
from krn.runtime.arrays.values import MismatchError

_SCALARS = {(dtype_of(own).kind, size_of(own)): own for own in NUMERICS.values() if own != BF16}
# Not "float" or "int", which are narrower in C, nor "i4", beside which krn's "i8" would be taken for NumPy's.
_NUMPY_NAMES = re.compile(
    r"(u?int|float|complex)[0-9]+|[<>=|][biufc][0-9]+|u?(byte|short|intc|intp|longlong)|half|c?single|c?double|bool_"
)


@lru_cache(maxsize=256)
def type_of(dtype: np.dtype[Any]) -> ElementType:
    """The type with the same scalars and fields, whatever their byte order and padding."""
    if dtype.names:
        fields = tuple((name, _field_type(dtype[name])) for name in dtype.names)
        return RANGE if fields == RANGE.fields else Struct(f"{{{', '.join(dtype.names)}}}", fields)
    if is_bf16(dtype):
        return BF16
    if (dtype.kind, dtype.itemsize) not in _SCALARS:
        raise MismatchError(f"krn has no type for {dtype}; it has {', '.join(NUMERICS)} and structs of them")
    return _SCALARS[dtype.kind, dtype.itemsize]


def _field_type(dtype: np.dtype[Any]) -> Type:
    return type_of(dtype) if dtype.subdtype is None else Array(type_of(dtype.base), dtype.shape)


@lru_cache(maxsize=256)
def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The layout that kernels use."""
    return dtype_of(type_of(dtype))


def declared_type(dtype: np.dtype[Any], declared: Iterable[ElementType]) -> ElementType:
    """As `type_of`, but a module's own struct where one fits."""
    structs = (own for own in declared if isinstance(own, Struct) and dtype_of(own) == native(dtype))
    return next(structs, type_of(dtype))


def parse_dtype(given: object) -> np.dtype[Any]:
    """A string is a krn type name, so "u8" is one byte, or a name of NumPy's that cannot be taken for another type."""
    if isinstance(given, str):
        if given in NUMERICS or given == RANGE.name:
            return dtype_of(NUMERICS.get(given, RANGE))
        if given == BF16.format.numpy:
            return dtype_of(BF16)
        if not _NUMPY_NAMES.fullmatch(given):
            raise MismatchError(
                f"{given!r} is not a krn type; use one of {', '.join(NUMERICS)}, a NumPy dtype, or a name of NumPy's "
                "that says how many bits it has, such as 'float32'"
            )
    if isinstance(given, np.dtype | type | list | str):
        try:
            return native(np.dtype(given))
        except (TypeError, ValueError):
            pass
    raise MismatchError(f"expected a krn type name or a NumPy dtype, got {given!r}")


def type_name(dtype: np.dtype[Any]) -> str:
    """For messages."""
    try:
        return str(dtype if dtype.names else type_of(dtype))
    except MismatchError:
        return str(dtype)
