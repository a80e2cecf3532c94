"""One way to time every peer."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from statistics import median

from benchmarks.harness.suite import Result, Settings

BATCH_SECONDS = 0.01  # long enough to hide the wait at a batch's end
LEAST_BATCHES = 3


def summarize(samples: Sequence[float], bytes_moved: int = 0, note: str = "") -> Result:
    return Result(median(samples), min(samples), bytes_moved, note)


def timed(
    run: Callable[[], object],
    settings: Settings,
    *,
    wait: Callable[[], object] = lambda: None,
    bytes_moved: int = 0,
    agree: Callable[[float], float] = lambda seconds: seconds,
) -> Result:
    """The wall time of one `run`, from batches that each end in a `wait`. Ranks `agree` on each batch's time."""

    def batch(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        wait()
        return agree(time.perf_counter() - start)

    wait()
    repeats, seconds = 1, batch(1)
    if seconds > settings.budget * LEAST_BATCHES:
        return summarize([seconds], bytes_moved, "one run")
    while (seconds := batch(repeats)) < BATCH_SECONDS / 2:
        repeats *= 2 if seconds > BATCH_SECONDS / 8 else 8
    batches = [seconds]
    while len(batches) < LEAST_BATCHES or sum(batches) < settings.budget:
        batches.append(batch(repeats))
    return summarize([seconds / repeats for seconds in batches], bytes_moved)
