"""Numba. A launch this small is faster without threads, so it has them only with BENCHMARK_PARALLEL set."""

import os
from functools import partial

import numba
import numpy as np

from benchmarks.harness.timing import timed
from benchmarks.kernels.with_numba import start
from benchmarks.launch.fresh import first_launch, import_time

__all__ = ["prepare", "start"]

IMPORTS = "import numba\nfrom benchmarks.kernels.with_numba import wave"
LAUNCH = "numba.njit(parallel=True, fastmath=True, cache=True)(wave.py_func)(np.float32(0.25), u, up)"


@numba.njit(fastmath=True, parallel="BENCHMARK_PARALLEL" in os.environ)
def saxpy(a, x, y):
    for i in numba.prange(len(x)):
        y[i] += a * x[i]


def prepare(case, settings):
    if case == "import":
        return import_time("numba", settings)
    if case.startswith("first"):
        return first_launch(case, IMPORTS, LAUNCH, settings)
    x, y = np.ones(64, np.float32), np.zeros(64, np.float32)
    run = partial(saxpy, 2.0, x, y)
    run()
    assert y[63] == 2
    return lambda: timed(run, settings)
