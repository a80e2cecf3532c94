"""`krn emit`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from krn.cli import flags
from krn.cli.assignments import load_kernels, select
from krn.cli.inputs import Inputs
from krn.cli.output import remark, say
from krn.cli.targets import protect
from krn.runtime.files import replacing

Target = StrEnum("Target", ["cuda", "opencl", "llvm"])
_SUFFIXES = {Target.cuda: "cu", Target.opencl: "cl", Target.llvm: "ll"}


def command(
    file: flags.SourceFile,
    target: Annotated[Target, typer.Option(help="The language to generate.")],
    words: Annotated[list[str] | None, typer.Argument(metavar="[KERNEL]", help="By default, every kernel.")] = None,
    fixed: flags.With = None,
    out: Annotated[
        Path | None,
        typer.Option("-o", "--out", metavar="DIR", help="Save one file for each kernel, and print nothing."),
    ] = None,
    check: flags.Check = None,
    fast_math: flags.FastMath = False,
) -> None:
    """Print the generated source. Needs no GPU."""
    sources, used = {}, dict[str, Path]()
    for kernel, texts in select(file, load_kernels(file, fast_math, check=check), [*(words or []), *(fixed or [])]):
        inputs = Inputs(kernel, texts)
        for name, type_name in inputs.assume_types().items():
            remark(f"note: {kernel.name} is shown with {name}={type_name}; choose another type with --with {name}=TYPE")
        sources[kernel.name] = kernel.emit(str(target), **inputs.given)
        used |= inputs.paths
    if out is None:
        say("\n".join(sources.values()).rstrip())
        return
    files = {out / f"{name}.{_SUFFIXES[target]}": source for name, source in sources.items()}
    protect(used, files, "-o")
    out.mkdir(parents=True, exist_ok=True)
    for path, source in files.items():
        with replacing(path) as temporary:
            temporary.write_text(source, "utf-8")
