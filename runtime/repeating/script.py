"""Writes a Python function line by line. Its text holds only generated names; all else comes in as constants."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from types import CodeType
from typing import Any

MISS = object()  # the result of a generated function that does not apply, and so has done nothing


@lru_cache(maxsize=512)
def _compiled(text: str) -> CodeType:
    return compile(text, "<krn shortcut>", "exec")


class Script:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._constants: dict[str, Any] = {"__name__": __name__, "MISS": MISS}

    def name(self, value: object) -> str:
        """By which the function can refer to a value."""
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def add(self, *lines: str) -> None:
        self.lines += lines

    def miss_if(self, *conditions: str) -> None:
        if conditions:
            self.add(f"if {' or '.join(conditions)}: return MISS")

    def miss_on(self, errors: tuple[type[Exception], ...], line: str) -> None:
        self.add(f"try: {line}", f"except {self.name(errors)}: return MISS")

    def function(self, *parameters: str) -> Callable[..., Any]:
        body = "".join(f"    {line}\n" for line in self.lines)
        exec(_compiled(f"def shortcut({', '.join(parameters)}):\n{body}"), self._constants)
        function: Callable[..., Any] = self._constants.pop("shortcut")
        return function


def as_tuple(items: list[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
