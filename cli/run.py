"""`krn run`."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import krn
from krn.cli import flags, images
from krn.cli.assignments import load_kernels, select_one, split_on
from krn.cli.inputs import Inputs
from krn.cli.output import counted, remark, say_json, say_table, working
from krn.cli.progress import outer_loop_shown
from krn.cli.results import Folder, Hdf5File, is_hdf5, summary
from krn.dsl.layout import dtype_of
from krn.runtime.errors import UsageError, suggestion
from krn.runtime.launching.outputs import initial_bytes

if TYPE_CHECKING:
    from krn.runtime.compiled.launch_shape import LaunchShape

_WAITS = 100  # in a time loop: launches return early, so the bar moves on only after a wait


def command(
    file: flags.SourceFile,
    words: flags.Words = None,
    out: Annotated[
        Path | None,
        typer.Option(
            "-o", "--out", metavar="DIR", help="Save each written buffer as `DIR/name.npy`, or all in `FILE.h5`."
        ),
    ] = None,
    png: Annotated[bool, typer.Option("--png", help="Also save those that are pictures as `DIR/name.png`.")] = False,
    steps: Annotated[int, typer.Option(metavar="N", min=0, help="Run it this many times.")] = 1,
    swap: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="After each step, A takes B's buffer and B takes A's. Three names rotate."),
    ] = None,
    split: flags.Split = None,
    backend: flags.Backend = None,
    check: flags.Check = None,
    check_target: flags.CheckTarget = None,
    fast_math: flags.FastMath = False,
    no_fuse: flags.NoFuse = False,
    form: flags.Format = flags.Form.text,
) -> None:
    """Run a kernel or a program on numbers, images, and .npy, .npz and HDF5 files. Works under mpiexec."""
    with working(form):
        ranks = krn.size()  # starts MPI, so that ranks which fail wait for the one that says why
        if png and (out is None or is_hdf5(out)):
            raise UsageError("--png needs a folder to save to; add -o DIR")
        kernels = load_kernels(file, fast_math, no_fuse, backend=backend, check=check, check_target=check_target)
        inputs = Inputs(*select_one(file, kernels, words or []))
        kernel = split_on(inputs.kernel, split)
        launch_shape, device = inputs.launch_shape, kernel.device
        cycles = _cycles(launch_shape, swap or [])
        swapped = {name for cycle in cycles for name in cycle}
        written = [own for own in launch_shape.signature.accessors if own.mode != "read" or own.name in swapped]
        arguments = inputs.arguments()

        files: dict[str, list[str]] = {own.name: [f"{own.name}.npy"] for own in written}
        if png:
            images.pillow()
            for own in written:
                if own.mode != "push" and images.is_picture(launch_shape.shapes[own.name], dtype_of(own.element)):
                    files[own.name].append(f"{own.name}.png")
                else:
                    remark(
                        f"note: {own.name} is saved without a picture, which needs numbers as [H, W] or [H, W, 1..4]"
                    )
        destination: Folder | Hdf5File | None = None
        if out is not None:
            attributes = {"kernel": kernel.name, "steps": steps}
            destination = Hdf5File(out, attributes) if is_hdf5(out) else Folder(out, files, inputs.has_float_picture)
            destination.prepare(inputs.paths)

        resets = {
            own.name: initial_bytes(own) for own in written if own.mode == "reduce" and inputs.is_omitted(own.name)
        }
        with outer_loop_shown(kernel.name, device) if kernel.header.is_program and steps == 1 else nullcontext():
            _loop(kernel, arguments, steps, cycles, resets)

        outputs = {own.name: arguments[own.name] for own in written}
        dropped = {name: own.dropped for name, own in outputs.items() if isinstance(own, krn.Stack)}
        outputs |= {name: krn.buffer(outputs[name].numpy()) for name in dropped}
        if destination is not None:
            destination.save(outputs)
        summaries = {
            own.name: summary(outputs[own.name], str(own.element), destination.places(own.name) if destination else [])
            | ({"dropped": dropped[own.name]} if own.name in dropped else {})
            for own in written
        }
    if form is flags.Form.json:
        facts = {"kernel": kernel.name, "device": device.name, "ranks": ranks, "steps": steps}
        say_json({"status": "ok", **facts, "outputs": summaries})
    else:
        _show(summaries)


def _cycles(launch_shape: LaunchShape, swaps: list[str]) -> list[list[str]]:
    forms = {
        own.name: f"{own.element}{list(launch_shape.shapes[own.name])}"
        for own in launch_shape.signature.accessors
        if own.mode != "push"
    }
    cycles = [[name.strip() for name in swap.split(",")] for swap in swaps]
    for swap, cycle in zip(swaps, cycles, strict=True):
        if len(cycle) < 2:
            raise UsageError(f"--swap {swap}: name at least two buffers, as in --swap a,b")
        for name in cycle:
            if name not in forms:
                raise UsageError(f"--swap {swap}: there is no buffer {name!r}; {suggestion(name, forms)}")
            if sum(other.count(name) for other in cycles) > 1:
                raise UsageError(f"--swap {swap}: {name} is named twice")
            if forms[name] != forms[cycle[0]]:
                raise UsageError(f"--swap {swap}: {cycle[0]} is {forms[cycle[0]]}, but {name} is {forms[name]}")
    return cycles


def _loop(
    kernel: krn.Kernel, arguments: dict[str, Any], steps: int, cycles: list[list[str]], resets: Mapping[str, bytes]
) -> None:
    """Leaves `arguments` as the next step would take them. An omitted `reduce` output starts anew in each step."""
    console = Console(stderr=True)
    is_shown = steps > 1 and krn.rank() == 0 and console.is_terminal
    console.quiet = not is_shown  # rich 13 ends even a disabled bar with a newline
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=not is_shown, redirect_stdout=False) as progress:
        task = progress.add_task(kernel.name, total=steps)
        for step in range(1, steps + 1):
            for name, pattern in resets.items():
                arguments[name].fill_with(pattern)
            kernel(**arguments)
            for cycle in cycles:
                arguments.update(zip(cycle, [arguments[name] for name in (*cycle[1:], cycle[0])], strict=True))
            if step == steps or step % (steps // _WAITS + 1) == 0:
                krn.sync()
                progress.update(task, completed=step)


def _show(summaries: Mapping[str, dict[str, Any]]) -> None:
    rows = []
    for name, own in summaries.items():
        facts = [f"= {own['value']}"] if "value" in own else []
        facts += [f"saved as {' and '.join(own['files'])}"] if own["files"] else []
        rows.append((name, f"{own['type']}{own['shape'] or ''}", "; ".join(facts) or "not saved; add -o DIR"))
        if own.get("dropped"):
            remark(f"warning: the stack {name} was full and refused {counted(own['dropped'], 'slot')}")
    say_table(rows)
