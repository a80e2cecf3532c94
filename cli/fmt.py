"""`krn fmt`: lays out source files."""

from __future__ import annotations

import difflib
import sys
from pathlib import Path
from typing import Annotated

import typer

from krn.dsl.errors import CompileError
from krn.runtime.files import replacing

_STDIN = Path("-")
_BOM = b"\xef\xbb\xbf"


def command(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(help="Files, directories to search for .krn files, or - for standard input. Default: ."),
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Change nothing; exit with 1 if a file would change.")] = False,
    diff: Annotated[bool, typer.Option("--diff", help="As --check, and print the changes.")] = False,
) -> None:
    """Format source files in place. Only white space changes."""
    status = 0
    for path in _files(paths or [Path()]):
        try:
            status = max(status, _format(path, check or diff, diff))
        except CompileError as error:
            typer.echo(error, err=True)
            status = max(status, 1)
        except OSError as error:
            typer.echo(f"error: cannot format {path}: {error.strerror}", err=True)
            status = 2
    raise typer.Exit(status)


def _files(paths: list[Path]) -> list[Path]:
    files = []
    for path in paths:
        if path.is_dir():
            found = (file for file in sorted(path.rglob("*.krn")) if file.is_file())
            files += [file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts)]
        else:
            files.append(path)
    return list(dict.fromkeys(files))


def _format(path: Path, only_check: bool, show_diff: bool) -> int:
    old = sys.stdin.buffer.read() if path == _STDIN else path.read_bytes()
    new = _formatted(old, "<stdin>" if path == _STDIN else str(path))
    if only_check:
        if show_diff:
            lines = (data.decode().splitlines(keepends=True) for data in (old, new))
            typer.echo("".join(difflib.unified_diff(next(lines), next(lines), str(path), str(path))), nl=False)
        elif new != old:
            typer.echo(f"would format {path}")
        return int(new != old)
    if path == _STDIN:
        typer.echo(new, nl=False)
    elif new != old:
        with replacing(path) as temporary:
            temporary.write_bytes(new)
        typer.echo(f"formatted {path}")
    return 0


def _formatted(data: bytes, name: str) -> bytes:
    """A file keeps its BOM, and the line ends of its first line."""
    from krn.dsl.formatter import format_source
    from krn.dsl.loading import source_from_text

    text = format_source(source_from_text(data.decode("utf-8", "surrogateescape"), name)).encode()
    if data.partition(b"\n")[0].endswith(b"\r"):
        text = text.replace(b"\n", b"\r\n")
    return _BOM * data.startswith(_BOM) + text
