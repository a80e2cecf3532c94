"""Shows how far a long run has come."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

import krn
from krn.backends.device import Device

DELAY, INTERVAL = 0.5, 0.1  # seconds before the bar appears, and between its updates


@contextmanager
def outer_loop_shown(name: str, device: Device) -> Iterator[None]:
    """For the programs that are called inside. The bar is gone afterwards, however they end."""
    from krn.runtime.programs.frames import PROGRESS

    console = Console(stderr=True)
    if krn.rank() != 0 or not console.is_terminal:
        yield
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    due, shown = monotonic() + DELAY, (-1, -1)

    def report(done: int, total: int | None) -> None:
        nonlocal due, shown
        if monotonic() < due:
            return
        device.wait()  # or the bar would show what is only queued
        if done < shown[0] or (total or 0) != shown[1]:  # another loop has begun
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(name, total=total, completed=done)
            bar.start()
        bar.update(bar.task_ids[0], completed=done, refresh=True)
        due, shown = monotonic() + INTERVAL, (done, total or 0)

    token = PROGRESS.set(report)
    try:
        yield
    finally:
        PROGRESS.reset(token)
        if bar.task_ids:
            bar.stop()
