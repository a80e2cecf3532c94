"""The instances of a function, a kernel or a program: each is checked once, and so are its mistakes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from krn.dsl.errors import CompileError
from krn.dsl.limits import MAX_NESTING
from krn.dsl.mistakes import mistake
from krn.dsl.source import Span
from krn.dsl.types import Type, Value

Instance = TypeVar("Instance")


def too_deep(verb: str, span: Span) -> CompileError:
    return mistake(f"{verb} are nested deeper than the limit of {MAX_NESTING}", span)


class Instances(Generic[Instance]):
    def __init__(self, name: str, verb: str) -> None:
        """`verb` is "calls" or "launches"."""
        self._name, self._verb, self._in_progress = name, verb, False
        self._found: dict[str, Instance | CompileError] = {}

    def get(
        self, types: Mapping[str, Type], constants: Mapping[str, Value], used_at: Span, check: Callable[[], Instance]
    ) -> Instance:
        if self._in_progress:
            raise mistake(f"`{self._name}` {self._verb} itself, and recursion is not allowed", used_at, "use a loop")
        key = repr((sorted(types.items()), sorted(constants.items())))
        if key not in self._found:
            self._in_progress = True
            try:
                self._found[key] = check()
            except CompileError as error:
                self._found[key] = error.detached()
            except RecursionError:
                self._found[key] = too_deep(self._verb, used_at)
            finally:
                self._in_progress = False
        found = self._found[key]
        if isinstance(found, CompileError):
            raise CompileError(found.diagnostics)
        return found
