"""From a file or a string to a `Source`."""

from __future__ import annotations

import os
import re

from krn.dsl.errors import CompileError
from krn.dsl.limits import MAX_SOURCE_BYTES
from krn.dsl.mistakes import mistake
from krn.dsl.source import Source, Span

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def source_from_text(text: str, name: str = "<string>", embedded_at: tuple[str, int] | None = None) -> Source:
    if len(text) > MAX_SOURCE_BYTES:
        raise _too_large(name)
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if found := _NOT_TEXT.search(text):
        line = text.count("\n", 0, found.start()) + 1
        column = found.start() - text.rfind("\n", 0, found.start())
        span = Span(Source(name, _NOT_TEXT.sub("\ufffd", text), embedded_at), line, column, line, column + 1)
        reason = ": it holds a NUL" if found[0] == "\0" else ""
        raise mistake(f"the source is not UTF-8 text{reason}", span, "save it as UTF-8")
    return Source(name, text, embedded_at)


def read_source(path: str | os.PathLike[str], wanted_at: Span | None = None) -> Source:
    """A file that cannot be read is reported at `wanted_at`, or else at its own start."""
    name = os.fspath(path)
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_SOURCE_BYTES + 1)
    except OSError as error:
        raise mistake(f"cannot read {name}: {error.strerror}", wanted_at or _start_of(name)) from None
    if len(data) > MAX_SOURCE_BYTES:
        raise _too_large(name)
    return source_from_text(data.decode("utf-8", "surrogateescape"), name)


def _start_of(name: str) -> Span:
    return Span(Source(name, ""), 1, 1, 1, 1)


def _too_large(name: str) -> CompileError:
    message = f"the source is larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB"
    return mistake(message, _start_of(name), "pass large tables in buffers")
