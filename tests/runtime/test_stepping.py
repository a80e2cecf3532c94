"""What ranks keep from one step of a loop to the next changes no result, and moves little more than exact plans do."""

import os

import numpy as np
import pytest

import krn
from krn.runtime.planning import sweeps
from support.simulated_ranks import Job, simulate
from support.stepping import module, run_loops

SEEDS = int(os.environ.get("KRN_TEST_SEEDS", "1"))  # for each rank count


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "forgets"), [(1, "nothing"), (3, "nothing"), (7, "some")])
def test_loops_equal_fresh_launches(monkeypatch, ranks, forgets):
    for seed in range(100 * ranks, 100 * ranks + SEEDS):
        if (seed + ranks) % 2:  # the buffers count as large
            for name, value in {"_FEW_BYTES": 200, "_FEW_ITEMS": 8, "_SMALL_SHARE": 0}.items():
                monkeypatch.setattr(sweeps, name, value)
        (fresh,) = simulate(1, lambda communicator, seed=seed: run_loops(seed, communicator, forgets="all", loops=3))
        assert (
            simulate(ranks, lambda communicator, seed=seed: run_loops(seed, communicator, forgets=forgets, loops=3))
            == [fresh] * ranks
        )
        monkeypatch.undo()


def test_a_window_follows_a_value_and_the_blocks_that_its_inspector_makes():
    ragged, rows = module("cpu", "bounds").ragged, np.arange(24).reshape(12, 2)

    def program(communicator):
        at, b = krn.full(12, 0, "i64", comm=communicator), krn.buffer(rows, comm=communicator)
        at[6:] = places[6:]
        for t in (0, 5, 1):
            assert (ragged(t, at, b).numpy() == rows[np.minimum(places + t, 11)] + places[::-1, None]).all()

    places = np.r_[[0] * 6, 4:10]
    simulate(4, program)


@pytest.mark.parametrize("on_views", [False, True])
def test_a_row_at_a_time_stays_with_its_owner(on_views):
    kernels, job = module("cpu", "bounds"), Job(2)

    def program(communicator):
        a, b = (krn.buffer(np.ones((128, 100), "i8"), comm=communicator) for _ in range(2))
        for t in range(50, 80):
            kernels.scale(b, a)
            kernels.carry(a.view[t - 1], a.view[t]) if on_views else kernels.row(t, a)
            kernels.scale(a, b)
        return sum(len(steps._stretches) for steps in communicator.steps.values())

    assert job.run(program) == [2, 2]
    assert sum(size for _, _, size in job.sent) < 30 * 100 * 8  # at most a row for each step
