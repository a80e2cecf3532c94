"""What commands print. Users' names and paths pass through here, so nothing is read as markup."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import typer
from rich.cells import cell_len
from rich.filesize import decimal

from krn.cli.failures import EXPECTED, as_json, is_mine_to_report, status_of
from krn.cli.flags import Form
from krn.runtime.launcher import launched


def say(text: str = "") -> None:
    """Once, however many ranks there are."""
    if launched().rank == 0:
        print(text, flush=True)


def remark(text: str) -> None:
    if launched().rank == 0:
        print(text, file=sys.stderr, flush=True)


def say_json(value: Any) -> None:
    say(json.dumps(value, indent=2))


def say_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """A row is never folded, so that `grep` finds all of it."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        say(indent + "  ".join(padded).rstrip())


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def in_bytes(count: int) -> str:
    return counted(count, "byte") + (f" ({decimal(count)})" if count >= 100_000 else "")


@contextmanager
def working(form: Form) -> Iterator[None]:
    """For JSON, an error becomes the document, and what kernels print goes to the error stream."""
    if form is Form.text:
        yield
        return
    try:
        with redirect_stdout(sys.stderr):
            yield
    except EXPECTED as error:
        if is_mine_to_report(error):
            print(json.dumps(as_json(error), indent=2), flush=True)
        raise typer.Exit(status_of(error)) from None
