"""Source texts, and places in them."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True)
class Source:
    name: str  # a path, or `<string>`
    text: str = field(repr=False)  # without a BOM, and with \n for every line end
    embedded_at: tuple[str, int] | None = None  # the Python file and line that passed the string

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def line(self, number: int) -> str:
        return self.lines[number - 1]


@dataclass(frozen=True)
class Span:
    """Lines and columns count from 1, and the end is exclusive."""

    source: Source = field(repr=False)
    line: int
    column: int
    end_line: int
    end_column: int

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"

    @property
    def text(self) -> str:
        """What the span covers of its first line."""
        line = self.source.line(self.line)
        return line[self.column - 1 : self.end_column - 1 if self.end_line == self.line else None]
