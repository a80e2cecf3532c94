"""Python values as values of the language's types. Nothing is cast silently."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from krn.dsl.arithmetic import convert
from krn.dsl.layout import dtype_of
from krn.dsl.types import BOOL, F32, F64, Array, Complex, Id, Number, Scalar, Struct, Type, Value, stored_as
from krn.runtime.arrays.halves import is_bf16, widened
from krn.runtime.arrays.host import converted


class MismatchError(Exception):
    """Says what was expected and what came. Whoever catches it adds the parameter."""


def shown(value: object) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.generic):
        return f"{type(value).__name__} of {value.dtype} with shape {tuple(value.shape)}"
    text = "a huge integer" if isinstance(value, int) and value.bit_length() > 200 else repr(value)
    return f"{type(value).__name__} {text if len(text) <= 60 else text[:57] + '...'}"


def to_value(given: Any, type_: Type) -> Value:
    if isinstance(given, np.ndarray) and given.ndim == 0:
        given = given[()]
    match type_:
        case Scalar() | Id():
            return _to_number(given, stored_as(type_))
        case Array(_, shape):
            if not isinstance(given, list | tuple | np.ndarray) or len(given) != shape[0]:
                raise MismatchError(f"expected {type_}, got {shown(given)}")
            return tuple(to_value(item, type_.indexed(1)) for item in given)
        case Complex():
            if not isinstance(given, int | float | complex | np.number | np.bool_):
                raise MismatchError(f"expected a number ({type_}), got {shown(given)}")
            return _to_number(given.real, type_.part), _to_number(given.imag, type_.part)
        case Struct():
            return _to_struct(given, type_)


def _to_number(given: Any, type_: Scalar) -> Number:
    if type_ == BOOL:
        if not isinstance(given, bool | np.bool_):
            raise MismatchError(f"expected bool, got {shown(given)}")
        return bool(given)
    if isinstance(given, np.generic) and is_bf16(given.dtype):
        given = widened(given)[()]
    if isinstance(given, int | np.integer | np.bool_):
        number: Number = int(given)
    elif isinstance(given, float | np.floating) and type_.is_float:
        number = _narrowed(given, type_) if isinstance(given, np.longdouble) else float(given)
    else:
        raise MismatchError(f"expected {'a number' if type_.is_float else 'an integer'} ({type_}), got {shown(given)}")
    if not type_.is_float:
        if not type_.lowest <= number <= type_.highest:
            raise MismatchError(f"{shown(given)} does not fit {type_}, which holds {type_.lowest} to {type_.highest}")
        return number
    if isinstance(number, float) and (type_ == F64 or (type_ == F32 and abs(number) < 1e38)):
        return float(np.float32(number)) if type_ == F32 else number
    rounded = convert(number, type_)
    if math.isinf(rounded) and rounded != number:
        raise MismatchError(f"{shown(given)} does not fit {type_}")
    return rounded


def _narrowed(given: np.longdouble, type_: Scalar) -> float:
    """Going by way of a Python float would round twice."""
    with np.errstate(all="ignore"):
        number = float(widened(converted(np.asarray(given), dtype_of(type_))))
    if math.isinf(number) and np.isfinite(given):
        raise MismatchError(f"{shown(given)} does not fit {type_}")
    return number


def _to_struct(given: Any, type_: Struct) -> Value:
    names = [name for name, _ in type_.fields]
    if isinstance(given, np.void) and given.dtype.names is not None:
        given = {name: given[name] for name in given.dtype.names}
    elif isinstance(given, range) and given.step == 1:
        given = {"begin": given.start, "end": given.stop}
    elif isinstance(given, tuple) and len(given) == len(names):
        given = dict(zip(getattr(given, "_fields", names), given, strict=True))
    if not isinstance(given, Mapping):
        raise MismatchError(f"expected {type_} as a NumPy record or a dict, got {shown(given)}")
    if missing := [name for name in names if name not in given]:
        raise MismatchError(f"{type_} lacks the field {missing[0]!r}; its fields are {', '.join(names)}")
    if unknown := [name for name in given if name not in names]:
        raise MismatchError(f"{type_} has no field {unknown[0]!r}; its fields are {', '.join(names)}")
    values = []
    for name, field in type_.fields:
        try:
            values.append(to_value(given[name], field))
        except MismatchError as error:
            raise MismatchError(f"field {name}: {error}") from None
    return tuple(values)
