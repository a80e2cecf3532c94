"""Atomics whose results are unused are reductions, which ranks split."""

import numpy as np
import pytest

import krn
from support.simulated_ranks import simulate

SOURCE = """
fn note(counts: atomic i32[M], at: i32) { let old = atomic_add(counts[at], 1); }

kernel tally(
    at: read i32[N], counts: atomic i32[M], least: atomic f32[M], bits: atomic u64, sums: atomic f64[M],
    own: write i64[N]
) over (i in 0..N) {
    note(counts, at[i]);
    atomic_min(least[at[i]], f32(i));
    atomic_xor(bits, u64(i * i));
    for k in 0..2 { atomic_add(sums[at[i] / 2 + k], 0.25); }
    own[i] = i;
}

program in_a_block(at: read i32[N], counts: readwrite i32[M]) {
    for t in 0..3 { over (i in 0..N) { atomic_add(counts[at[i]], 1); } }
}

kernel tickets(next: atomic i64[2], N: i64) over (i in 0..N) {
    if atomic_add(next[0], 1) < 5 { atomic_add(next[1], 1); }
}
kernel mixed(next: atomic i64[2], N: i64) over (i in 0..N) { atomic_add(next[0], 1); atomic_max(next[1], min(i, 5)); }
"""


@pytest.mark.filterwarnings("error::krn.UnsplitWarning")
@pytest.mark.parametrize("bins", [9, 30_000])
def test_unused_results_let_ranks_split(backend, bins):
    mod, at = krn.compile(SOURCE), np.random.default_rng(0).integers(0, bins - 1, 500, "i4")
    start = np.ones(bins, "i4"), np.full(bins, np.nan, "f4"), np.array(7, "u8"), np.full(bins, -0.0)

    def program(communicator):
        indices, *totals = (krn.buffer(array, comm=communicator) for array in (at, *start))
        own = mod.tally(indices, *totals)
        mod.in_a_block(indices, totals[0])
        return [total.numpy().tobytes() for total in totals], sum(part.size for _, part in own.local_parts())

    ((expected, _),) = simulate(1, program)
    assert expected[0] == (1 + 4 * np.bincount(at, minlength=bins)).astype("i4").tobytes()
    assert simulate(4, program) == [(expected, 125)] * 4


@pytest.mark.parametrize("name", ["tickets", "mixed"])
def test_other_atomics_run_on_one_rank(name):
    def program(communicator):
        counters = krn.zeros(2, "i64", comm=communicator)
        krn.compile(SOURCE)[name](counters, 40)
        return counters.numpy().tolist()

    with pytest.warns(krn.UnsplitWarning, match="the atomics on next are no reduction"):
        assert simulate(2, program) == [[40, 5]] * 2


@pytest.mark.filterwarnings("ignore::krn.UnsplitWarning")
@pytest.mark.parametrize(("make", "kind"), [(krn.zeros, "out-of-bounds"), (krn.empty, "uninitialized")])
def test_the_fault_is_that_of_one_rank(make, kind):
    def program(communicator):
        counts = make(4, "i32", comm=communicator)
        with pytest.raises(krn.KernelFault) as caught:
            krn.compile(SOURCE).in_a_block(np.int32([1, 2, 3, 0, 4, 1]), counts)
            counts.numpy()
        return caught.value.kind, caught.value.item, caught.value.index

    (expected,) = simulate(1, program)
    assert expected[0] == kind
    assert simulate(3, program) == [expected] * 3
