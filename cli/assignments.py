"""Reads `[KERNEL] name=value...`."""

from __future__ import annotations

import json
import re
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


def load_kernels(
    file: Path, fast_math: bool = False, no_fuse: bool = False, **options: str | StrEnum | None
) -> dict[str, krn.Kernel]:
    chosen: dict[str, Any] = {name: str(value) for name, value in options.items() if value is not None}
    chosen |= {"fuse": False} if no_fuse else {}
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


def with_default(kernels: Mapping[str, krn.Kernel], words: list[str]) -> list[str]:
    """If they name nothing, and exactly one program is called by no other, they now name that."""
    called = {name for own in kernels.values() for name in own.header.calls}
    mains = [name for name, own in kernels.items() if own.header.is_program and name not in called]
    return mains + words if len(mains) == 1 and (not words or "=" in words[0]) else words


def _kinds(kernels: Mapping[str, krn.Kernel], joint: str, ending: str = "") -> str:
    return f" {joint} ".join(sorted({own.header.keyword + ending for own in kernels.values()} or ["kernel"]))


def select(file: Path, kernels: Mapping[str, krn.Kernel], words: list[str]) -> list[tuple[krn.Kernel, dict[str, str]]]:
    """The kernel that is named, or else all of them, each with the values that it has a name for."""
    if words and "=" not in words[0]:
        name, words = _as_in_source(words[0], kernels, f"{file} has no {_kinds(kernels, 'or')}"), words[1:]
        kernels = {name: kernels[name]}
    if not kernels:
        raise UsageError(f"{file} has no kernel")
    known = list(dict.fromkeys(name for kernel in kernels.values() for name in names_of(kernel.header)))
    kind = _kinds(kernels, "or")
    complaint = f"{kind} {next(iter(kernels))} has no parameter" if len(kernels) == 1 else f"no {kind} has a parameter"
    texts = {_as_in_source(name, known, complaint): text for name, text in assignments(words).items()}
    return [
        (kernel, {name: text for name, text in texts.items() if name in names_of(kernel.header)})
        for kernel in kernels.values()
    ]


def select_one(file: Path, kernels: Mapping[str, krn.Kernel], words: list[str]) -> tuple[krn.Kernel, dict[str, str]]:
    first, *others = select(file, kernels, with_default(kernels, words))
    if others:
        raise UsageError(f"name one of the {_kinds(kernels, 'and', 's')} of {file}: {', '.join(kernels)}")
    return first


def split_on(kernel: krn.Kernel, axes: Iterable[int] | None) -> krn.Kernel:
    if axes is not None and kernel.header.is_program:
        raise UsageError(f"--split is for a kernel; each launch of the program {kernel.name} chooses its own split")
    return kernel if axes is None else kernel.on(split=sorted(axes))


def literal(text: str) -> Any:
    """A number, a truth value, a list or a struct. None if the text is none of these."""
    for parse in (int, partial(int, base=0), float):
        with suppress(ValueError):
            return parse(text)
    with suppress(ValueError):
        numbers = [complex(item) for item in text.removeprefix("[").removesuffix("]").split(",")]
        if re.search(r"[\d.]j", text):
            return numbers if "," in text or "[" in text else numbers[0]
    for spelling in (text, f"[{text}]"):
        with suppress(ValueError, RecursionError):
            return json.loads(spelling.lower() if text.isalpha() else spelling)
    return None
