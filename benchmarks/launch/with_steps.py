"""Launches with a step number, which is new each time with BENCHMARK_NEW set. Spare ranks sleep."""

import os
import time
from functools import partial
from pathlib import Path

import numpy as np
from mpi4py import MPI

import krn
from benchmarks.harness.timing import LEAST_BATCHES, summarize
from benchmarks.ranks.job import SPEAKS, first_ranks, listen, start

__all__ = ["SPEAKS", "listen", "prepare", "start"]


def prepare(case, settings):
    kernel, ranks = case.split("-on-")
    if (comm := first_ranks(int(ranks))) is None:
        return lambda: None
    krn.configure(comm=comm)
    steps = 100 if settings.small else 5000  # more than krn remembers
    u = krn.zeros((8, 8) if kernel == "table" else steps + 65, "f32")
    arrays = (u, krn.buffer(np.ones(steps, "f4"))) if kernel == "table" else (u,)
    launch = partial(krn.load(Path(__file__).with_name("steps.krn"))[kernel], *arrays)
    values = range(steps) if "BENCHMARK_NEW" in os.environ else [steps // 2] * steps

    def run():
        begin = time.perf_counter()
        for value in values:
            launch(value)
        krn.sync()
        return comm.allreduce(time.perf_counter() - begin, MPI.MAX)

    run()
    assert u.numpy().sum() == 64 * steps

    def measure():
        samples = [run() for _ in range(LEAST_BATCHES)]
        while sum(samples) < settings.budget:
            samples.append(run())
        return summarize(samples).per(steps)

    return measure
