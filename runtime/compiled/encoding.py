"""The front end's and the compiler's answers as JSON, for the disk cache. Only their own frozen classes come back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from krn.compiler import binning, signature
from krn.compiler.program import host
from krn.dsl import header, source, types
from krn.dsl.source import Source

_CLASSES: dict[str, Any] = {
    name: own
    for module in (binning, signature, host, header, source, types)
    for name, own in vars(module).items()
    if is_dataclass(own)
}


def encode(value: Any, sources: Sequence[Source]) -> Any:
    """A source stands as its place in `sources`."""
    if isinstance(value, tuple):
        return [encode(item, sources) for item in value]
    if isinstance(value, frozenset):
        return {"frozenset": encode(tuple(value), sources)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, dict):
        return {"dict": encode(tuple(value.items()), sources)}
    if isinstance(value, Source) and value in sources:
        return {"source": sources.index(value)}
    if is_dataclass(value):
        return {type(value).__name__: [encode(getattr(value, own.name), sources) for own in fields(value)]}
    return value


def decode(data: Any, sources: Sequence[Source]) -> Any:
    if isinstance(data, list):
        return tuple([decode(item, sources) for item in data])
    if not isinstance(data, dict):
        return data
    ((kind, contents),) = data.items()
    if kind == "source":
        return sources[contents]
    if kind == "complex":
        return complex(*contents)
    parts = decode(contents, sources)
    return frozenset(parts) if kind == "frozenset" else dict(parts) if kind == "dict" else _CLASSES[kind](*parts)
