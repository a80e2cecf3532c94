"""`krn lsp`: the language server."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Annotated

import typer

from krn.backends.errors import BackendError


def command(
    stdio: Annotated[bool, typer.Option("--stdio", help="The only transport; some editors pass this flag.")] = True,
) -> None:
    """Serve an editor over standard input and output, by the Language Server Protocol."""
    if find_spec("pygls") is None:
        raise BackendError("the language server needs pygls; run: pip install 'krn[lsp]'")
    from krn.cli.lsp.server import server

    server.start_io()
