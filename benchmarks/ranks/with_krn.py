"""krn splits the wave and moves its halos. Python loops over the steps, or with BENCHMARK_PROGRAM a program does."""

import os
from functools import partial

import numpy as np

import krn
from benchmarks.fusion import source_of
from benchmarks.ranks.job import SPEAKS, C, initial, listen, prepare_with, start, wave

__all__ = ["SPEAKS", "listen", "prepare", "start"]


def simulation(comm, shape, rows):
    krn.configure(comm=comm)
    mine, region = initial(rows.start, rows.stop, shape[1]), np.s_[rows.start : rows.stop, :]
    u, up = krn.from_parts(shape, region, mine), krn.from_parts(shape, region, mine)
    step = wave()

    def advance(steps):
        for _ in range(steps // 2):
            step(u, up, C)
            step(up, u, C)

    if "BENCHMARK_PROGRAM" in os.environ:
        advance = partial(krn.load(source_of("wave")).wave, u, up)
    return advance, krn.sync, lambda: [(y.start, x.start, part) for (y, x), part in u.local_parts()]


prepare = partial(prepare_with, simulation)
