"""Reads `[KERNEL] name=value...`."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unicodedata import normalize

import krn
from krn.dsl.header import KernelHeader
from krn.runtime.errors import UsageError, suggestion

if TYPE_CHECKING:
    from enum import StrEnum


def load_kernels(file: Path, fast_math: bool = False, **options: str | StrEnum | None) -> dict[str, krn.Kernel]:
    chosen = {name: str(value) for name, value in options.items() if value is not None}
    module = krn.load(file, fast_math=fast_math, **chosen)
    return {name: module[name] for name in module if isinstance(module[name], krn.Kernel)}


def assignments(words: Iterable[str]) -> dict[str, str]:
    texts: dict[str, str] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not (name and equals and text):
            raise UsageError(f"expected name=value, got {word!r}")
        if name in texts:
            raise UsageError(f"{name} is given twice")
        texts[name] = text
    return texts


def names_of(header: KernelHeader) -> list[str]:
    return [*(parameter.name for parameter in header.parameters), *header.symbols, *header.type_parameters]


def _as_in_source(name: str, known: Iterable[str], complaint: str) -> str:
    """A terminal may spell an accent in another way than the editor did."""
    spellings = {normalize("NFKC", own): own for own in known} | {own: own for own in known}
    if found := spellings.get(name) or spellings.get(normalize("NFKC", name)):
        return found
    raise UsageError(f"{complaint} {name!r}; {suggestion(name, known)}")


def select(file: Path, kernels: Mapping[str, krn.Kernel], words: list[str]) -> list[tuple[krn.Kernel, dict[str, str]]]:
    """The kernel that is named, or else all of them, each with the values that it has a name for."""
    if words and "=" not in words[0]:
        name, words = _as_in_source(words[0], kernels, f"{file} has no kernel"), words[1:]
        kernels = {name: kernels[name]}
    if not kernels:
        raise UsageError(f"{file} has no kernel")
    known = list(dict.fromkeys(name for kernel in kernels.values() for name in names_of(kernel.header)))
    complaint = f"kernel {next(iter(kernels))} has no parameter" if len(kernels) == 1 else "no kernel has a parameter"
    texts = {_as_in_source(name, known, complaint): text for name, text in assignments(words).items()}
    return [
        (kernel, {name: text for name, text in texts.items() if name in names_of(kernel.header)})
        for kernel in kernels.values()
    ]


def select_one(file: Path, kernels: Mapping[str, krn.Kernel], words: list[str]) -> tuple[krn.Kernel, dict[str, str]]:
    first, *others = select(file, kernels, words)
    if others:
        raise UsageError(f"name one of the kernels of {file}: {', '.join(kernels)}")
    return first


def literal(text: str) -> Any:
    """A number, a truth value, a list or a struct. None if the text is none of these."""
    for parse in (int, partial(int, base=0), float):
        with suppress(ValueError):
            return parse(text)
    for spelling in (text, f"[{text}]"):
        with suppress(ValueError, RecursionError):
            return json.loads(spelling.lower() if text.isalpha() else spelling)
    return None
