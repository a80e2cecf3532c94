"""Finds a launch's type parameters and `const` parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from krn.dsl.header import ParameterHeader
from krn.dsl.types import BOOL, C128, F64, I64, Complex, ElementType, Id, Scalar, Struct, Type, Value
from krn.runtime.arrays.dtypes import declared_type, parse_dtype
from krn.runtime.arrays.values import MismatchError, shown, to_value

Declared = Mapping[str, Struct | Id]
_PYTHON_TYPES: dict[type, ElementType] = {bool: BOOL, complex: C128, float: F64, int: I64}


def named_type(given: object, declared: Declared) -> Type:
    """From `T="f64"`, `T=np.float64` or `T=mod.Particle`."""
    if isinstance(given, str) and given in declared:
        return declared[given]
    return declared_type(parse_dtype(given), declared.values())


def type_from(parameter: ParameterHeader, given: Any, declared: Declared) -> tuple[int, ElementType]:
    """The type that an argument suggests, after how weak its claim is: arrays come first, Python's integers last."""
    while isinstance(given, list | tuple) and given:
        given = next((item for kind in (complex, float) for item in given if isinstance(item, kind)), given[0])
    if hasattr(given, "dtype"):
        return parameter.kind in ("value", "const"), declared_type(np.dtype(given.dtype), declared.values())
    if isinstance(given, Mapping):
        for struct in declared.values():
            if isinstance(struct, Struct) and set(given) == {name for name, _ in struct.fields}:
                return 2, struct
    for weakness, (python_type, scalar) in enumerate(_PYTHON_TYPES.items(), start=3):
        if isinstance(given, python_type):
            return weakness, scalar
    raise MismatchError(f"expected {parameter.declaration}, got {shown(given)}")


def constant_from(parameter: ParameterHeader, given: Any, types: Mapping[str, Type]) -> Value:
    """The checker knows the shape of a fixed array, and compares it."""
    base = types[parameter.base] if isinstance(parameter.base, str) else parameter.base
    is_array = isinstance(given, list) or (isinstance(given, np.ndarray) and given.ndim > 0)
    is_nested = isinstance(base, Scalar | Complex) or given is parameter.default  # else a tuple is a struct
    if "[" in parameter.declaration and (is_array or (isinstance(given, tuple) and is_nested)):
        return tuple(constant_from(parameter, item, types) for item in given)
    return to_value(given, base)
