"""The interpreter's values: a number, or a tuple along an array's first axis or of a struct's fields."""

import numpy as np

from krn.dsl.types import Array, Complex, Struct, stored_as


class _Parts(complex):
    """Keeps its parts as they are, where `complex` would make plain floats of them."""

    __slots__ = ("imag", "real")


def complex_of(real, imag):
    number = _Parts(real, imag)
    number.real, number.imag = real, imag
    return number


def element_of(type_):
    return type_.element if isinstance(type_, Array) else type_


def from_tree(value, type_):
    """The tree has a pair for a complex number."""
    if isinstance(type_, Complex):
        return complex(*value)
    if isinstance(type_, Array):
        return tuple(from_tree(item, type_.indexed(1)) for item in value)
    if isinstance(type_, Struct):
        return tuple(from_tree(item, field) for item, (_, field) in zip(value, type_.fields, strict=True))
    return value


def zero(type_):
    if isinstance(type_, Complex):
        return 0j
    if isinstance(type_, Array):
        return (zero(type_.indexed(1)),) * type_.shape[0]
    if isinstance(type_, Struct):
        return tuple(zero(field) for _, field in type_.fields)
    return {"bool": False, "float": 0.0}.get(stored_as(type_).kind, 0)


def from_numpy(item):
    if isinstance(item, np.ndarray) and not item.ndim:
        item = item[()]
    if isinstance(item, np.ndarray | np.void):
        return tuple(map(from_numpy, item))
    return item.item() if isinstance(item, np.generic) else item


def to_numpy(elements, dtype):
    def listed(value, own):
        if own.shape:
            return [listed(item, np.dtype((own.base, own.shape[1:]))) for item in value]
        return tuple(listed(item, own[k]) for k, item in enumerate(value)) if own.names else value

    return np.array([listed(element, dtype) for element in elements], dtype)


def each(function, *operands):
    """Apply element by element. A scalar goes with every element."""
    for operand in operands:
        if isinstance(operand, tuple):
            rows = [other if isinstance(other, tuple) else (other,) * len(operand) for other in operands]
            return tuple([each(function, *items) for items in zip(*rows, strict=True)])
    return function(*operands)


def flat(value):
    return [number for item in value for number in flat(item)] if isinstance(value, tuple) else [value]


def part(value, path):
    for key in path:
        value = (value.real, value.imag)[key] if isinstance(value, complex) else value[key]
    return value


def with_part(value, path, new):
    if not path:
        return new
    at = path[0]
    if isinstance(value, complex):
        return complex_of(value.real, new) if at else complex_of(new, value.imag)
    return (*value[:at], with_part(value[at], path[1:], new), *value[at + 1 :])


def field_number(struct, name):
    return [field for field, _ in struct.fields].index(name)


def selected(test, then, otherwise):
    return tuple(map(selected, test, then, otherwise)) if isinstance(test, tuple) else then if test else otherwise
