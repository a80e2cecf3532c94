"""Any sequence of launches and host accesses gives NumPy's answer on any number of ranks."""

import os

import pytest

from krn.runtime.memory import plane
from support.irregular import eagerly
from support.processes import importing_support
from support.random_programs import check_program
from support.simulated_ranks import simulate

SEEDS = int(os.environ.get("KRN_TEST_SEEDS", "3"))  # for each rank count


@pytest.mark.slow
@pytest.mark.parametrize("ranks", range(1, 10))
def test_on_simulated_ranks(ranks):
    for seed in range(100 * ranks, 100 * ranks + SEEDS):
        simulate(ranks, lambda communicator, seed=seed: check_program(seed, communicator, ["cpu"]))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_full_checks_raise_no_false_alarm(ranks):
    for seed in range(SEEDS):
        simulate(ranks, lambda communicator, seed=seed: check_program(seed, communicator, ["cpu"], check="full"))


@pytest.mark.parametrize("ranks", [1, 4])
def test_buffers_move_between_back_ends(backend, ranks):
    if backend == "cpu":
        pytest.skip("needs a second memory")
    for seed in range(0, SEEDS, 3):
        simulate(ranks, lambda communicator, seed=seed: check_program(seed, communicator, [backend, backend, "cpu"]))


@pytest.mark.slow
def test_transfers_that_take_many_messages(monkeypatch):
    monkeypatch.setattr(plane, "SLAB_BYTES", 40)
    monkeypatch.setattr("krn.runtime.launching.reductions.REPLICATED_BYTES", 0)
    for seed in range(SEEDS):
        with eagerly(lists=seed % 2):
            simulate(4, lambda communicator, seed=seed: check_program(1000 + seed, communicator, ["cpu"]))


@pytest.mark.slow
def test_under_a_real_launcher(on_ranks):
    script = """
        from mpi4py import MPI
        from support.random_programs import check_program
        for seed in (300, 301, 302):
            check_program(seed, MPI.COMM_WORLD, ["cpu"])
        print("checked")
    """
    assert on_ranks(3, script, env=importing_support()).count("checked") == 3
