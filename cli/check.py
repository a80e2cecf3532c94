"""`krn check`."""

from pathlib import Path
from typing import Annotated

import typer

from krn.cli import flags
from krn.cli.failures import show
from krn.cli.output import counted, remark, say, say_json
from krn.dsl.errors import CompileError, Diagnostic


def command(
    paths: Annotated[
        list[Path], typer.Argument(metavar="FILE...", exists=True, help=".krn files, or folders of them.")
    ],
    form: flags.Format = flags.Form.text,
) -> None:
    """Report every error in some files. Runs nothing."""
    from krn.compiler.modules import check_module
    from krn.dsl.loading import read_source
    from krn.dsl.module import check_source

    files = [file for path in paths for file in (sorted(path.rglob("*.krn")) if path.is_dir() else [path])]
    found: dict[tuple[Path, int, int, str], Diagnostic] = {}  # once, though several files import it
    listed: list[str] = []
    for file in files:
        try:
            check_module(module := check_source(read_source(file), file.parent))
            if programs := [name for name, own in module.kernels.items() if own.is_program]:
                kernels = counted(len(module.kernels) - len(programs), "kernel")
                listed.append(f"{file}: {kernels} and {counted(len(programs), 'program')} ({', '.join(programs)})")
        except CompileError as error:
            for own in error.diagnostics:
                found.setdefault((Path(own.file).resolve(), own.line, own.column, own.message), own)
    if form is flags.Form.json:
        say_json([diagnostic.to_dict() for diagnostic in found.values()])
    elif found:
        show(CompileError(found.values()))
        remark(f"\n{counted(len(found), 'error')} in {counted(len({key[0] for key in found}), 'file')}")
    else:
        say("\n".join([*listed, f"{counted(len(files), 'file')} ok"]))
    raise typer.Exit(1 if found else 0)
