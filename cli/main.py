"""Puts the commands together."""

import sys
from importlib import import_module
from typing import Annotated

import typer

import krn
from krn.cli.failures import EXPECTED, show, status_of

COMMANDS = ("check", "run", "emit", "build", "explain", "bench", "devices", "doctor", "cache", "fmt", "lsp")


def _version(asked: bool) -> None:
    if asked:
        print(f"krn {krn.__version__}")
        raise typer.Exit


def _cmake_dir(asked: bool) -> None:
    if asked:
        print(import_module("krn.cli.build").cmake_dir())
        raise typer.Exit


def _krn(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
    cmake_dir: Annotated[
        bool, typer.Option("--cmake-dir", callback=_cmake_dir, help="Print the folder of krn's CMake package.")
    ] = False,
) -> None:
    """Check, run, explain and export kernels and programs.

    Exit status: 0 success, 1 bad source, 2 bad usage or arguments, 3 a fault, 4 a back end failed.
    """


def application() -> typer.Typer:
    app = typer.Typer(
        callback=_krn,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in COMMANDS:
        app.command(name)(import_module(f"krn.cli.{name}").command)
    return app


def main(words: list[str] | None = None) -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        application()(words, prog_name="krn")
    except EXPECTED as error:
        show(error)
        sys.exit(status_of(error))
