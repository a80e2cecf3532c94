"""What every peer does with a problem: make its arrays, run once, check, and get ready to be timed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness.suite import Result, Settings
from benchmarks.harness.timing import timed
from benchmarks.kernels.data import Tiled, Zeros, on_host
from benchmarks.kernels.problems import Problem, problem_of

SIDES = {0: 0, 1: 2048, 2: 24, 3: 12}  # of a checked box, by its number of axes


def _boxes(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """At both ends and off the middle: reading all of a result back from a GPU would take longer than timing it."""
    side = SIDES[len(shape)]
    for position in (0, 0.43, 1):
        starts = [int(position * max(0, extent - side)) for extent in shape]
        yield tuple(slice(start, min(start + side, extent)) for start, extent in zip(starts, shape, strict=True))


def check(problem: Problem, arguments: list[Any], to_host: Callable[[Any], Any]) -> None:
    for box in _boxes(problem.arguments[-1].shape):
        expected = problem.expected(*np.ix_(*(np.arange(axis.start, axis.stop) for axis in box)))
        results = expected if isinstance(expected, tuple) else (expected,)
        for wanted, array in zip(results, arguments[-len(results) :], strict=True):
            got = np.asarray(to_host(array[box]), np.float64)
            close = np.abs(got - wanted) <= problem.tolerance * np.abs(wanted).max()
            assert np.mean(~close) <= problem.outliers, f"in {box}, got {got[~close][:4]}, not {wanted[~close][:4]}"


def trial(
    case: str,
    settings: Settings,
    bind: Callable[..., Callable[[], object]],
    make: Callable[[Zeros | Tiled], Any] = on_host,
    to_host: Callable[[Any], Any] = np.asarray,
    wait: Callable[[], object] = lambda: None,
) -> Callable[[], Result]:
    """`bind(kernel's name, *arguments)` gives what is timed."""
    kernel, problem = problem_of(case, settings)
    arguments = [make(given) if isinstance(given, Zeros | Tiled) else given for given in problem.arguments]
    run = bind(kernel, *arguments)
    run()
    wait()
    check(problem, arguments, to_host)
    return lambda: timed(run, settings, wait=wait, bytes_moved=problem.bytes_moved)
