"""The sparse all-to-all."""

import numpy as np
import pytest

import krn
from krn.runtime.ranks import all_to_all as module
from krn.runtime.ranks.all_to_all import all_to_all
from support.simulated_ranks import Job, simulate

RECORD = np.dtype([("sender", "i2"), ("place", "f8")], align=True)


def letter(sender, length):
    return np.array([(sender, place) for place in range(length)], RECORD)


@pytest.mark.parametrize(("ranks", "density"), [(1, 1), (2, 1), (5, 0), (7, 0.3), (13, 0.2), (13, 1)])
def test_each_rank_gets_what_was_meant_for_it(monkeypatch, ranks, density):
    monkeypatch.setattr(module, "MESSAGE_BYTES", 100)
    rng = np.random.default_rng(ranks)
    lengths = rng.integers(1, 20, (ranks, ranks)) * (rng.random((ranks, ranks)) < density)

    def program(communicator):
        rank = communicator.rank
        return all_to_all(communicator, {peer: letter(rank, n) for peer, n in enumerate(lengths[rank])}, RECORD)

    job, before = Job(ranks), krn.stats()
    for rank, incoming in enumerate(job.run(program)):
        assert list(incoming) == lengths[:, rank].nonzero()[0].tolist()
        assert all((data == letter(sender, lengths[sender, rank])).all() for sender, data in incoming.items())
    np.fill_diagonal(lengths, 0)
    assert {message[:2] for message in job.sent} == set(zip(*lengths.nonzero(), strict=True))
    for counter in ("bytes_sent", "bytes_received"):
        assert krn.stats()[counter] - before[counter] == lengths.sum() * RECORD.itemsize


def test_ranks_that_made_different_calls_trade_nothing():
    def program(communicator):
        communicator.note("one call" if communicator.rank else "another")
        with pytest.raises(krn.DivergenceError, match="another"):
            all_to_all(communicator, {0: letter(communicator.rank, 3)}, RECORD)

    job = Job(3)
    job.run(program)
    assert not job.sent


def test_totals():
    assert (
        simulate(3, lambda communicator: communicator.total(np.array([communicator.rank, 1])).tolist()) == [[3, 3]] * 3
    )
