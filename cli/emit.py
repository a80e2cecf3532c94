"""`krn emit`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from krn.cli import flags
from krn.cli.assignments import load_kernels, select, with_default
from krn.cli.inputs import Inputs
from krn.cli.output import remark, say
from krn.cli.targets import protect
from krn.runtime.files import replacing
from krn.runtime.kernels.emitting import sources_of

Target = StrEnum("Target", ["cuda", "opencl", "llvm"])
_SUFFIXES = {Target.cuda: "cu", Target.opencl: "cl", Target.llvm: "ll"}


def command(
    file: flags.SourceFile,
    target: Annotated[Target, typer.Option(help="The language to generate.")],
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]", help="By default, the main program or all.")
    ] = None,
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
    kernels, words = load_kernels(file, fast_math, check=check), [*(words or []), *(fixed or [])]
    for kernel, texts in select(file, kernels, with_default(kernels, words)):
        inputs = Inputs(kernel, texts)
        for name, type_name in inputs.assume_types().items():
            remark(f"note: {kernel.name} is shown with {name}={type_name}; choose another type with --with {name}=TYPE")
        specialization, options = kernel.specialize(**inputs.given), kernel.options
        own = sources_of(specialization, str(target), options.kernel_check, options.fast_math)
        for name, source in own.items():  # a program's kernel may also be one of the file's, or another program's
            sources[name if name == kernel.name else f"{kernel.name}.{name}"] = source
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
