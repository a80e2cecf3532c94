"""Sample sort against NumPy's stable sort."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import krn
from krn import stdlib
from support.simulated_ranks import Job, simulate
from support.vectors import awkward, ordinary

pytestmark = pytest.mark.filterwarnings("error::krn.UnsplitWarning")
PARTICLE = np.dtype([("kind", "u1"), ("place", "f8", 3)], align=True)


def held(buffer):
    return [(region[0].start, region[0].stop) for region, _ in buffer.local_parts()]


def check_sorts(ranks, keys, hold=krn.buffer, **options):
    """Returns the ranks' parts of the result."""
    order = np.argsort(keys, kind="stable")

    def program(communicator):
        ordered, moved = stdlib.sort_by_key(hold(keys, comm=communicator), np.arange(len(keys)), **options)
        assert ordered.numpy().tobytes() == keys[order].tobytes()
        assert_array_equal(moved.numpy(), order)
        assert held(ordered) == held(moved)
        return held(ordered)

    return simulate(ranks, program)


@pytest.mark.parametrize(("ranks", "length"), [(2, 4001), (3, 0), (5, 3), (12, 4000)])
def test_floats_keep_their_bits_on_any_ranks(backend, ranks, length):
    check_sorts(ranks, awkward("f4", length, ranks))


def test_halves_keep_their_bits():
    check_sorts(3, awkward("f4", 400, 0).clip(-6e4, 6e4).astype("f2"))


@pytest.mark.slow
def test_splitters_at_the_ends_of_the_widest_keys():
    check_sorts(12, awkward("i8", 4000, 0))
    check_sorts(3, np.int64([2**63 - 1, -(2**63)] * 9))


@pytest.mark.parametrize(
    "keys",
    [np.zeros(60), np.arange(60) % 2, np.arange(60)[::-1], np.arange(60) % 59, np.arange(60) // 25 * -(2**61)],
    ids=["equal", "two", "reversed", "one stray", "plateaus"],
)
def test_ties_leave_the_ranks_balanced(keys):
    assert check_sorts(4, keys.astype("i8")) == [[(begin, begin + 15)] for begin in range(0, 60, 15)]


@pytest.mark.parametrize(
    ("regions", "expected"),
    [
        ([(25, 40), (0, 0), (12, 25), (0, 12)], [[(25, 40)], [], [(12, 25)], [(0, 12)]]),
        ([(0, 39), (39, 40)], [[(0, 20)], [(20, 40)]]),
    ],
    ids=["in any order", "lopsided"],
)
def test_the_result_lies_where_the_keys_did_if_that_is_even(regions, expected):
    def hold(keys, comm):
        region = slice(*regions[comm.rank])
        return krn.from_parts(keys.shape, (region,), keys[region], comm=comm)

    assert check_sorts(len(regions), ordinary("i8", 40, 0) % 5, hold) == expected


@pytest.mark.slow
def test_views_and_full_checks():
    def backwards(keys, comm):
        return krn.buffer(keys.repeat(2)[::-1], comm=comm).view[::-2]

    check_sorts(3, ordinary("i8", 500, 0) % 9, backwards, check="full")


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(("row", "dtype"), [((), PARTICLE), ((3,), "f4"), ((3, 1), "?"), ((0,), "f4")])
def test_values_of_any_type_and_rows(backend, ranks, row, dtype):
    keys, values = awkward("f4", 700, 0), np.zeros((700, *row), dtype)
    numbers = values["place"] if values.dtype.names else values
    numbers[...] = ordinary("u1", numbers.shape, 1) // 100

    def program(communicator):
        given = krn.buffer(keys, comm=communicator), krn.buffer(values, comm=communicator)
        assert_array_equal(stdlib.sort_by_key(*given)[1].numpy(), values[np.argsort(keys, kind="stable")])
        assert given[0].numpy().tobytes() == keys.tobytes()

    simulate(ranks, program)


def test_only_what_changes_rank_moves():
    keys = np.arange(6000) // 4 + np.arange(6000) ** 2 % 47
    job = Job(6)
    job.run(lambda communicator: stdlib.argsort(krn.buffer(keys, comm=communicator)))
    crossing = np.count_nonzero(np.argsort(keys, kind="stable") // 1000 != np.arange(6000) // 1000)
    assert sum(size for *_, size in job.sent) == 16 * crossing
    assert {abs(source - target) for source, target, _ in job.sent} == {1}


@pytest.mark.slow
def test_a_recording_sorts_in_each_round():
    mod = krn.compile("kernel k(a: read i64[N], b: write i64[N]) over (i in 0..N) { b[i] = (a[i] * 7 + i) % 31; }")

    def program(communicator):
        keys = krn.zeros(50, "i64", comm=communicator)
        with krn.record() as steps:
            ordered = stdlib.sort(keys)
            mod.k(ordered, keys)
        steps.replay(40)
        return keys.numpy().tolist(), ordered.numpy().tolist()

    expected = np.zeros(50, int)
    for _ in range(40):
        expected = ((ordered := np.sort(expected)) * 7 + np.arange(50)) % 31
    assert simulate(3, program) == [(expected.tolist(), ordered.tolist())] * 3


def test_a_key_that_was_never_written_is_a_fault_on_every_rank():
    def program(communicator):
        keys = krn.empty(30, "i64", comm=communicator)
        keys[:29] = 1
        with pytest.raises(krn.KernelFault) as caught:
            stdlib.sort(keys).numpy()
        return caught.value.kind, caught.value.index

    assert simulate(3, program) == [("uninitialized", (29,))] * 3
