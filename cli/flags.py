"""The arguments and flags that several commands take."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from krn.backends.errors import BackendError
from krn.runtime import options

Form = StrEnum("Form", ["text", "json"])
Level = StrEnum("Level", ["off", "bounds", "full"])
Side = StrEnum("Side", ["both", "device", "host"])


def _backend(name: str | None) -> str | None:
    if name is not None:
        try:
            options.resolve(backend=name)
        except BackendError as error:
            raise typer.BadParameter(str(error)) from None
    return name


class Axes(frozenset[int]):
    """A type of its own, since typer takes a plain collection for an option that may be repeated."""


def _axes(text: str) -> Axes:
    try:
        return Axes(map(int, text.split(",")))
    except ValueError:
        raise typer.BadParameter(f"expected axes such as 0 or 0,1, got {text!r}") from None


SourceFile = Annotated[Path, typer.Argument(metavar="FILE", exists=True, dir_okay=False, help="A .krn file.")]
Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KERNEL|PROGRAM] NAME=VALUE...",
        help="A value is a number, a .npy file, `file.h5:name`, `file.npz:name`, an image, a type, a list such as "
        "`[1,2]`, `fill:NUMBER` or `random`.",
    ),
]
With = Annotated[
    list[str] | None, typer.Option("--with", metavar="NAME=VALUE", help="Fix a type or a `const` parameter.")
]
Format = Annotated[Form, typer.Option("--format", help="`json` prints one document, also for an error.")]
Backend = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", callback=_backend, help="auto, cpu, cuda, opencl, or a device such as `cuda:1`. (KRN_BACKEND)"
    ),
]
Check = Annotated[Level | None, typer.Option(help="What to check; `bounds` by default. (KRN_CHECK)")]
CheckTarget = Annotated[Side | None, typer.Option(help="Check kernels, host views or both. (KRN_CHECK_TARGET)")]
FastMath = Annotated[bool, typer.Option("--fast-math", help="Allow less exact float arithmetic.")]
NoFuse = Annotated[bool, typer.Option("--no-fuse", help="Run a program's launches one at a time. (KRN_FUSE=0)")]
Split = Annotated[
    Axes | None,
    typer.Option(metavar="AXES", parser=_axes, help="Split the domain between ranks on these axes, such as `0,1`."),
]
