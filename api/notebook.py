"""The IPython extension: `%load_ext krn`, and then cells that start with `%%krn`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any
from unicodedata import normalize

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, magics_class
from IPython.core.magic_arguments import MagicArgumentParser

from krn.dsl.errors import CompileError, KrnError
from krn.dsl.loading import source_from_text
from krn.runtime.kernels.module import Module
from krn.runtime.options import resolve

_PARSER = MagicArgumentParser(prog="%%krn")
_PARSER.add_argument("name", nargs="?")
for _option in ("--backend", "--check", "--check-target"):
    _PARSER.add_argument(_option)
_PARSER.add_argument("--fast-math", action="store_true", default=None)


@magics_class
class KrnMagics(Magics):
    @cell_magic
    def krn(self, line: str, cell: str) -> None:
        """%%krn [NAME] [--backend B] [--check LEVEL] [--check-target T] [--fast-math]

        Compiles the cell. Its module becomes the variable NAME; without one, each kernel, program and type does.
        """
        options: dict[str, Any] = vars(_PARSER.parse_args(shlex.split(line)))
        name = options.pop("name")
        if name is not None and not name.isidentifier():
            raise UsageError(f"%%krn: {name!r} cannot be the name of a variable")
        try:
            # Lines count as in the cell, whose first is the `%%krn`.
            module = Module(source_from_text(f"\n{cell}", "<cell>"), Path.cwd(), resolve(**options))
        except KrnError as error:
            _without_traceback(error)
            raise
        names = {normalize("NFKC", member): module[member] for member in module if member.isidentifier()}
        assert self.shell is not None
        self.shell.user_ns.update({name: module} if name else names)


def _without_traceback(error: KrnError) -> None:
    """The message already points into the cell, and the frames would all be krn's own."""
    lines = [str(error) if isinstance(error, CompileError) else f"{type(error).__name__}: {error}"]
    vars(error)["_render_traceback_"] = lambda: lines


def register(shell: InteractiveShell) -> None:
    shell.register_magics(KrnMagics)
