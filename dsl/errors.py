"""The root of krn's errors, and how a mistake in the source is shown."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field

from krn.dsl.source import Span


class KrnError(Exception):
    """The base of every error that krn raises."""


def _width(text: str) -> int:
    """Columns on a terminal."""
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def excerpt(span: Span, label: str = "") -> str:
    """The position, its line, and carets under the span."""
    line = span.source.line(span.line)
    gutter = " " * len(f" {span.line}")
    indent = _width(line[: span.column - 1].expandtabs(4))
    where = str(span)
    if span.source.embedded_at:
        where += " (in the string at {}:{})".format(*span.source.embedded_at)
    return (
        f"{gutter}--> {where}\n"
        f"{gutter} |\n"
        f" {span.line} | {line.expandtabs(4).rstrip()}\n"
        f"{gutter} | {' ' * indent}{'^' * max(1, _width(span.text))} {label}"
    ).rstrip()


@dataclass(frozen=True)
class Diagnostic:
    message: str
    span: Span
    hint: str = ""
    note: str = field(default="", compare=False)  # which instance of generic code it shows in

    @property
    def file(self) -> str:
        return self.span.source.name

    @property
    def line(self) -> int:
        return self.span.line

    @property
    def column(self) -> int:
        return self.span.column

    def to_dict(self) -> dict[str, str | int]:
        return {"file": self.file, "line": self.line, "column": self.column, "message": self.message, "hint": self.hint}

    def __str__(self) -> str:
        indent = " " * len(str(self.line))
        remarks = [f"\n {indent} = {kind}: {text}" for kind, text in (("hint", self.hint), ("note", self.note)) if text]
        return f"error: {self.message}\n{excerpt(self.span)}{''.join(remarks)}"


class CompileError(KrnError):
    """The source is wrong. `file`, `line` and `column` are those of the first diagnostic."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = tuple(diagnostics)
        super().__init__(self.diagnostics)
        first = self.diagnostics[0]
        self.file, self.line, self.column = first.file, first.line, first.column

    def detached(self) -> CompileError:
        """To be kept. A traceback would keep its frames alive, and so all their callers' buffers."""
        return CompileError(self.diagnostics)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics))
