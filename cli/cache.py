"""`krn cache`."""

from contextlib import suppress
from enum import StrEnum
from typing import Annotated

import typer
from rich.filesize import decimal

from krn.cli.output import counted, say, say_table
from krn.runtime.compiled import cache as disk

Action = StrEnum("Action", ["info", "clear"])


def command(action: Annotated[Action, typer.Argument(metavar="info|clear")] = Action.info) -> None:
    """Show or empty the cache of compiled kernels."""
    sizes = []
    for entry in disk.entries():
        with suppress(FileNotFoundError):  # another process has trimmed it
            sizes.append(entry.stat().st_size)
    if action is Action.clear:
        disk.clear()
        say(f"removed {counted(len(sizes), 'file')} ({decimal(sum(sizes))}) from {disk.folder()}")
    else:
        limit = f"{decimal(disk.SIZE_LIMIT)}; past it, the entries used longest ago are removed"
        say_table([("folder", disk.folder()), ("entries", len(sizes)), ("size", decimal(sum(sizes))), ("limit", limit)])
