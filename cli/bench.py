"""`krn bench`."""

from __future__ import annotations

import time
from collections.abc import Callable
from statistics import median
from typing import Annotated, Any

import typer

import krn
from krn.cli import flags
from krn.cli.assignments import load_kernels, select_one
from krn.cli.inputs import Fill, Inputs, Random
from krn.cli.output import counted, in_bytes, remark, say, say_json, say_table, working
from krn.dsl.layout import dtype_of, size_of
from krn.runtime.ranks.world import team_of

_BATCH_SECONDS = 0.005  # long enough to hide the wait at a batch's end
_LEAST_BATCHES = 3


def command(
    file: flags.SourceFile,
    words: flags.Words = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to go on timing.")] = 0.5,
    split: flags.Split = None,
    backend: flags.Backend = None,
    check: flags.Check = None,
    check_target: flags.CheckTarget = None,
    fast_math: flags.FastMath = False,
    form: flags.Format = flags.Form.text,
) -> None:
    """Time a kernel, and show the bandwidth that it reaches. Arrays that are left out are made up."""
    with working(form):
        ranks = krn.size()
        kernels = load_kernels(file, fast_math, backend=backend, check=check, check_target=check_target)
        inputs = Inputs(*select_one(file, kernels, words or []))
        kernel = inputs.kernel if split is None else inputs.kernel.on(split=sorted(split))
        for name, type_name in inputs.assume_types().items():
            remark(f"note: {name} is {type_name}")
        _make_up_arrays(inputs)
        arguments = inputs.arguments()
        batches, launches = _time(_launcher(kernel, arguments), seconds)
        from krn.cli.traffic import traffic  # it loads the compiler, which other commands start without

        (moved, is_exact), middle = traffic(inputs.geometry, kernel.device, arguments), median(batches)
    if form is flags.Form.json:
        facts = {"kernel": kernel.name, "device": kernel.device.name, "ranks": ranks, "launches": launches}
        times = {"median_seconds": middle, "fastest_seconds": min(batches), "slowest_seconds": max(batches)}
        amounts = {"bytes": moved, "bytes_are_exact": is_exact, "bytes_per_second": moved / middle}
        say_json({"status": "ok", **facts, **times, **amounts})
        return
    say(f"{kernel.name} on {kernel.device.name} ({kernel.device.description}), {counted(ranks, 'rank')}")
    spread = f"from {_duration(min(batches))} to {_duration(max(batches))}, over {launches} launches"
    amount = in_bytes(moved) if is_exact else f"at most {in_bytes(moved)}"
    say_table(
        [
            ("median", _duration(middle), spread),
            ("bandwidth", f"{moved / middle / 1e9:.4g} GB/s", f"a launch reads and writes {amount}"),
        ],
        indent="  ",
    )


def _make_up_arrays(inputs: Inputs) -> None:
    """Integers may be indices, and only 0 is one for any shape."""
    for own in inputs.geometry.signature.accessors:
        if own.mode in ("read", "readwrite", "atomic") and inputs.is_omitted(own.name):
            is_data = dtype_of(own.element).kind in "fb" or size_of(own.element) == 1
            inputs.recipes[own.name] = Random() if is_data else Fill(0)
            remark(f"note: {own.name} is {'random' if is_data else 'all zeros'}")


def _launcher(kernel: krn.Kernel, arguments: dict[str, Any]) -> Callable[[], None]:
    stacks = [own for own in arguments.values() if isinstance(own, krn.Stack)]

    def launch() -> None:
        for stack in stacks:
            stack.clear()
        kernel(**arguments)

    return launch


def _time(launch: Callable[[], None], seconds: float) -> tuple[list[float], int]:
    """The time of one launch in each batch, and the number of launches."""

    def batch(launches: int) -> float:
        began = time.perf_counter()
        for _ in range(launches):
            launch()
        krn.sync()
        # The slowest rank's, so that all ranks make the same number of launches.
        return max(map(float, team_of().share(repr(time.perf_counter() - began).encode())))

    batch(2)  # compiles, and brings the data to the device
    size = 1
    while (elapsed := batch(size)) < _BATCH_SECONDS:
        size *= 2
    batches = [elapsed]
    while len(batches) < _LEAST_BATCHES or sum(batches) < seconds:
        batches.append(batch(size))
    return [elapsed / size for elapsed in batches], size * len(batches)


def _duration(seconds: float) -> str:
    unit, scale = ("us", 1e-6) if seconds < 1e-3 else ("ms", 1e-3) if seconds < 1 else ("s", 1)
    return f"{seconds / scale:.4g} {unit}"
