"""The size of a body once its calls are inlined, which can grow exponentially with the source's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from krn.dsl.limits import MAX_EXPRESSIONS
from krn.dsl.mistakes import mistake
from krn.dsl.source import Span


class _TooLargeError(Exception):
    """No `CompileError`, since the checker goes on after those, and keeps them as a function's own."""


@dataclass
class Size:
    around: int = 0  # of the callers that wait for this body to be checked
    own: int = 0

    def grow(self, expressions: int, span: Span) -> None:
        self.own += expressions
        if self.around + self.own > MAX_EXPRESSIONS:
            raise _TooLargeError(span)

    def of_callee(self) -> Size:
        return Size(self.around + self.own)


@contextmanager
def size_limit() -> Iterator[None]:
    """Goes around any use of the checker."""
    try:
        yield
    except _TooLargeError as error:
        message = f"with its calls inlined, this code passes the limit of {MAX_EXPRESSIONS:,} expressions"
        raise mistake(message, error.args[0], "repeat a call with a loop") from None
