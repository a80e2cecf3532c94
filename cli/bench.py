"""`krn bench`."""

from __future__ import annotations

import struct
import time
from collections.abc import Callable
from statistics import median
from typing import Annotated, Any

import typer

import krn
from krn.cli import flags
from krn.cli.assignments import load_kernels, select_one, split_on
from krn.cli.inputs import Fill, Inputs, Random
from krn.cli.output import counted, in_bytes, remark, say, say_json, say_table, working
from krn.dsl.layout import dtype_of, size_of
from krn.runtime.arrays.halves import kind_of
from krn.runtime.ranks.world import communicator_of

_BATCH_SECONDS = 0.005  # long enough to hide the wait at a batch's end
_LEAST_BATCHES = 3
_TIMES = struct.Struct("dd")


def command(
    file: flags.SourceFile,
    words: flags.Words = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to go on timing.")] = 0.5,
    split: flags.Split = None,
    backend: flags.Backend = None,
    check: flags.Check = None,
    check_target: flags.CheckTarget = None,
    fast_math: flags.FastMath = False,
    no_fuse: flags.NoFuse = False,
    form: flags.Format = flags.Form.text,
) -> None:
    """Time a kernel or a program, and show the bandwidth that it reaches. Arrays that are left out are made up."""
    with working(form):
        ranks = krn.size()
        kernels = load_kernels(file, fast_math, no_fuse, backend=backend, check=check, check_target=check_target)
        inputs = Inputs(*select_one(file, kernels, words or []))
        kernel = split_on(inputs.kernel, split)
        for name, type_name in inputs.assume_types().items():
            remark(f"note: {name} is {type_name}")
        _make_up_arrays(inputs)
        arguments = inputs.arguments()
        is_program = kernel.header.is_program
        restore = _restorer(inputs, arguments) if is_program else None
        launch = _launcher(kernel, arguments)
        batches, runs = _time(launch, seconds, restore)
        from krn.cli import traffic  # it loads the compiler, which other commands start without

        if is_program:
            launches = _launches_of(launch, restore)
            moved = traffic.program_traffic(inputs.launch_shape, inputs.setting(), arguments | inputs.capacities)
        else:
            launches, moved = runs, traffic.traffic(inputs.launch_shape, kernel.device, arguments)
    middle = median(batches)
    if form is flags.Form.json:
        facts = {"kernel": kernel.name, "device": kernel.device.name, "ranks": ranks, "launches": launches}
        times = {"median_seconds": middle, "fastest_seconds": min(batches), "slowest_seconds": max(batches)}
        amounts = {
            "bytes": moved and moved.bytes,
            "bytes_are_exact": bool(moved and moved.is_exact),
            "bytes_per_second": moved and moved.bytes / middle,
        }
        say_json({"status": "ok", **facts, **({"runs": runs} if is_program else {}), **times, **amounts})
        return
    say(f"{kernel.name} on {kernel.device.name} ({kernel.device.description}), {counted(ranks, 'rank')}")
    one, many = ("run", "runs") if is_program else ("launch", "launches")
    rows = [
        (
            "median",
            _duration(middle),
            f"from {_duration(min(batches))} to {_duration(max(batches))}, over {runs} {many}",
        )
    ]
    if is_program:
        rows.append(("launches", str(launches), f"{_duration(middle / launches)} each" if launches else ""))
    if moved is None:
        rows.append(("bandwidth", "unknown", "data decides what the program launches"))
    else:
        amount = ("about " if moved.is_sampled else "at most " * (not moved.is_exact)) + in_bytes(moved.bytes)
        rows.append(("bandwidth", f"{moved.bytes / middle / 1e9:.4g} GB/s", f"a {one} reads and writes {amount}"))
    say_table(rows, indent="  ")


def _make_up_arrays(inputs: Inputs) -> None:
    """Integers may be indices, and only 0 is one for any shape."""
    for own in inputs.launch_shape.signature.accessors:
        if own.mode in ("read", "readwrite", "atomic") and inputs.is_omitted(own.name):
            is_data = kind_of(dtype_of(own.element)) in "fcb" or size_of(own.element) == 1
            inputs.recipes[own.name] = Random() if is_data else Fill(0)
            remark(f"note: {own.name} is {'random' if is_data else 'all zeros'}")


def _launcher(kernel: krn.Kernel, arguments: dict[str, Any]) -> Callable[[], None]:
    stacks = [own for own in arguments.values() if isinstance(own, krn.Stack)]

    def launch() -> None:
        for stack in stacks:
            stack.clear()
        kernel(**arguments)

    return launch


def _restorer(inputs: Inputs, arguments: dict[str, Any]) -> Callable[[], None] | None:
    """Gives back what a program both reads and changes. A solver would otherwise start from its own solution."""
    launch_shape = inputs.launch_shape
    changed = (own.name for own in launch_shape.signature.accessors if own.mode not in ("read", "write", "push"))
    saved = {name: arguments[name].copy() for name in changed if name not in launch_shape.overwritten}

    def restore() -> None:
        for name, contents in saved.items():
            arguments[name][...] = contents
        krn.sync()

    return restore if saved else None


def _launches_of(launch: Callable[[], None], restore: Callable[[], None] | None) -> int:
    if restore:
        restore()
    before = krn.stats()["launches"]
    launch()
    krn.sync()
    return krn.stats()["launches"] - before


def _time(launch: Callable[[], None], seconds: float, restore: Callable[[], None] | None) -> tuple[list[float], int]:
    """The time of one call in each batch, and the number of calls. `restore` comes before each, and is not timed."""

    def timed(launches: int) -> float:
        if restore:
            restore()
        began = time.perf_counter()
        for _ in range(launches):
            launch()
        krn.sync()
        return time.perf_counter() - began

    def batch(launches: int) -> tuple[float, float]:
        """Its time without and with `restore`. The slowest rank's, so that all make the same number of launches."""
        began = time.perf_counter()
        elapsed = sum(timed(1) for _ in range(launches)) if restore else timed(launches)
        shared = communicator_of().share(_TIMES.pack(elapsed, time.perf_counter() - began))
        elapsed, spent = map(max, zip(*map(_TIMES.unpack, shared), strict=True))
        return elapsed, spent

    batch(2)  # compiles, and brings the data to the device
    size = 1
    while (first := batch(size))[1] < _BATCH_SECONDS:
        size *= 2
    batches = [first]
    while len(batches) < _LEAST_BATCHES or sum(spent for _, spent in batches) < seconds:
        batches.append(batch(size))
    return [elapsed / size for elapsed, _ in batches], size * len(batches)


def _duration(seconds: float) -> str:
    unit, scale = ("us", 1e-6) if seconds < 1e-3 else ("ms", 1e-3) if seconds < 1 else ("s", 1)
    return f"{seconds / scale:.4g} {unit}"
