"""Making errors, and gathering several in one run.

Whatever depends on something that failed raises that same error again. Equal diagnostics are kept once, so a mistake
causes no further messages.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import TracebackType
from typing import TypeVar

from krn.dsl.errors import CompileError, Diagnostic
from krn.dsl.limits import MAX_DIAGNOSTICS
from krn.dsl.source import Span

Item = TypeVar("Item")
Result = TypeVar("Result")


def mistake(message: str, span: Span, hint: str = "") -> CompileError:
    return CompileError([Diagnostic(message, span, hint)])


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def did_you_mean(name: str, known: Iterable[str], otherwise: str = "", *, cutoff: float = 0.6) -> str:
    from difflib import get_close_matches

    by_lower_case = {candidate.lower(): candidate for candidate in known}
    matches = get_close_matches(name.lower()[:64], by_lower_case, n=1, cutoff=cutoff)
    return f"did you mean `{by_lower_case[matches[0]]}`?" if matches else otherwise


class Mistakes:
    """`with mistakes:` keeps a block's error and goes on, until there are too many."""

    def __init__(self) -> None:
        self._found: dict[Diagnostic, None] = {}

    def add(self, error: CompileError) -> None:
        self._found.update(dict.fromkeys(error.diagnostics))
        if len(self._found) >= MAX_DIAGNOSTICS:
            self.raise_any()

    def raise_any(self) -> None:
        if self._found:
            ordered = sorted(self._found, key=lambda found: (found.file, found.line, found.column))
            raise CompileError(ordered[:MAX_DIAGNOSTICS]) from None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if isinstance(error, CompileError):
            self.add(error)
        return isinstance(error, CompileError)


def each(check: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Check every item, also those after one that fails."""
    mistakes, results = Mistakes(), []
    for item in items:
        with mistakes:
            results.append(check(item))
    mistakes.raise_any()
    return results
