"""Checked source, and the kernels and types in it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any
from unicodedata import normalize

from krn.backends.device import Device
from krn.dsl.layout import dtype_of
from krn.dsl.loading import read_source, source_from_text
from krn.dsl.source import Source
from krn.runtime import options as settings
from krn.runtime.binding.binder import Binder
from krn.runtime.callers import user_line
from krn.runtime.compiled.checked import CheckedSource
from krn.runtime.devices import choose
from krn.runtime.errors import UnknownNameError, UsageError, suggestion
from krn.runtime.kernels.kernel import Kernel
from krn.runtime.process import LOCK
from krn.runtime.ranks.world import set_default_comm


class Module:
    """`mod.name` or `mod["name"]` is a kernel, or the NumPy dtype of a struct or an id. It iterates over those names.

    A name in the source hides the attributes `kernels`, `options` and `device`.
    """

    def __init__(
        self, source: Source, directory: Path, options: settings.Options, imports: tuple[Source, ...] = ()
    ) -> None:
        with LOCK:
            checked = CheckedSource(source, directory, imports)
        self.__arguments = source, directory, options, checked.sources[1:]
        self.__name, self.__options = source.name, options
        self.__kernels = {name: Kernel(Binder(checked, header), options) for name, header in checked.kernels.items()}
        self.__members: dict[str, Any] = {name: dtype_of(own) for name, own in checked.types.items()} | self.__kernels
        # Python spells each identifier in one normal form, which need not be the source's.
        vars(self).update({normalize("NFKC", name): member for name, member in self.__members.items()} | self.__members)

    @cached_property
    def kernels(self) -> dict[str, Kernel]:
        return dict(self.__kernels)

    @cached_property
    def options(self) -> settings.Options:
        return self.__options

    @cached_property
    def device(self) -> Device:
        return choose(self.__options.backend)

    def __getitem__(self, name: str) -> Any:
        if name not in self.__members:
            raise UnknownNameError(f"{self.__name} has no kernel or type {name!r}; {suggestion(str(name), self)}")
        return self.__members[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_Module__")):
            raise AttributeError(name)
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.__members)

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled, self.__arguments

    def __repr__(self) -> str:
        return f"<krn module {self.__name}: {', '.join(self) or 'empty'}>"


@lru_cache(maxsize=32)
def _unpickled(source: Source, directory: Path, options: settings.Options, imports: tuple[Source, ...]) -> Module:
    """A worker that is sent a module with each task prepares it only once."""
    return Module(source, directory, options, imports)


def _options(arguments: dict[str, Any]) -> settings.Options:
    options = settings.resolve(**arguments)
    if arguments.get("backend") not in (None, "auto"):
        choose(options.backend)  # a missing one is reported at the line that names it
    return options


def compile(source: str, /, **options: Any) -> Module:
    """Check a source text. Its imports are relative to the Python file that calls this, if there is one."""
    if not isinstance(source, str):
        raise UsageError(f"krn.compile takes source text, not {type(source).__name__}; krn.load takes a path")
    file, line = user_line()
    directory = Path(file).absolute().parent if os.path.isfile(file) else Path.cwd()
    return Module(source_from_text(source, embedded_at=(file, line)), directory, _options(options))


def load(path: str | os.PathLike[str], /, **options: Any) -> Module:
    """Check a .krn file."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"krn.load takes a path, not {type(path).__name__}")
    return Module(read_source(Path(path)), Path(path).parent, _options(options))


def configure(**options: Any) -> None:
    """Set options, or `comm`, for the modules, buffers and host views that are made from now on. None unsets one."""
    ordinary = {name: value for name, value in options.items() if name != "comm"}
    _options(ordinary)
    if "comm" in options:
        set_default_comm(options["comm"])
    settings.remember(**ordinary)
