"""What the waves share. One job of as many ranks as there are cores serves all cases: spare ranks sleep."""

import os
import sys
import time
from functools import cache, partial

import numpy as np
from mpi4py import MPI

import krn
from benchmarks.harness.process import ROOT
from benchmarks.harness.timing import timed

WORLD = MPI.COMM_WORLD
SPEAKS = WORLD.rank == 0
C = 0.25
CHECKED_STEPS = 20
WEAK_ROWS = 1024  # for each rank


@cache
def wave():
    return krn.load(ROOT / "samples/wave/wave.krn").wave


def start(settings):
    if hasattr(os, "sched_setaffinity"):  # both peers get the same cores, which need not be alike
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[WORLD.rank % len(cores)]})
    krn.zeros(1, "f32").numpy()  # All ranks are here only now, so krn sets up here.
    return f"{WORLD.size} ranks of one thread, {' '.join(MPI.Get_library_version().split(',')[0].split()[:3])}"


def listen():
    line = sys.stdin.readline() if SPEAKS else None
    # A blocking call would spin, and take the cores from whoever is being timed.
    arrived = WORLD.Ibarrier()
    while not arrived.Test():
        time.sleep(0.02)
    return WORLD.bcast(line)


def first_ranks(count):
    """Their communicator, or None on a spare rank. Collective."""
    comm = WORLD.Split(0 if WORLD.rank < count else MPI.UNDEFINED)
    return None if comm == MPI.COMM_NULL else comm


def initial(first, last, width):
    """These rows of the starting state."""
    return np.outer(np.sin(np.arange(first, last) * 0.7), np.cos(np.arange(width) * 0.3)).astype(np.float32)


def check(first_row, first_column, part, shape):
    """Compare a part's first rows, which depend on the halo above them, with NumPy's."""
    first, last = max(0, first_row - CHECKED_STEPS), min(shape[0], first_row + 2 + CHECKED_STEPS)
    u = up = initial(first, last, shape[1])
    for _ in range(CHECKED_STEPS):
        p = np.pad(u, 1, "edge")
        u, up = 2 * u - up + C * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u), u
    expected = u[first_row - first :, first_column : first_column + part.shape[1]]
    return np.allclose(part[:2], expected[:2], atol=1e-4)


def prepare_with(simulation, case, settings):
    """`simulation(comm, shape, rows)` gives functions that make an even count of steps, wait, and list own parts."""
    size, ranks = case.split("-on-")
    ranks, scale = int(ranks), 16 if settings.small and size != "128" else 1
    shape = (WEAK_ROWS * ranks // scale, 4096 // scale) if size == "weak" else (int(size) // scale,) * 2
    if (comm := first_ranks(ranks)) is None:
        return lambda: None
    rows = range(shape[0] * comm.rank // ranks, shape[0] * (comm.rank + 1) // ranks)
    advance, wait, parts = simulation(comm, shape, rows)
    advance(CHECKED_STEPS)
    wait()
    right = all(check(*part, shape) for part in parts())
    if not comm.allreduce(right, MPI.LAND):
        raise RuntimeError("the wave differs from NumPy's")  # Spare ranks cannot know, so the whole job must end.
    steps, slowest = 200 if size == "128" else 16, partial(comm.allreduce, op=MPI.MAX)
    return lambda: timed(partial(advance, steps), settings, wait=wait, agree=slowest).per(steps)
