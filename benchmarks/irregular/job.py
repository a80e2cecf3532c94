"""A peer of this suite. BENCHMARK_PEER names the function of a case's module that sets the work up.

That function takes a communicator and whether to be small. It runs the work once, checks it, and returns a `Work`.
"""

import gc
import importlib
import os
from dataclasses import replace
from functools import partial

from mpi4py import MPI

import krn
from benchmarks.harness.timing import timed
from benchmarks.ranks.job import SPEAKS, first_ranks, listen, start

__all__ = ["SPEAKS", "listen", "prepare", "start"]


def prepare(case, settings):
    name, ranks = case.split("-on-")
    if (comm := first_ranks(int(ranks))) is None:
        return lambda: None
    krn.configure(comm=comm)
    gc.collect()  # else the last case's buffers could count as held
    module = importlib.import_module(f"{__package__}.{name}")
    work = getattr(module, os.environ["BENCHMARK_PEER"])(comm, settings.small)
    slowest, note = partial(comm.allreduce, op=MPI.MAX), ""
    if work.traffic and comm.size > 1:
        received, held = map(slowest, work.traffic)
        note = f"receives {received:.2f}x, holds {held:.2f}x"
    return lambda: replace(timed(work.run, settings, wait=work.wait, agree=slowest).per(work.steps), note=note)
