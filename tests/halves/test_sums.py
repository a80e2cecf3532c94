"""Folds and reductions of halves are done in f32 and rounded once, to the same bits on any number of ranks."""

from functools import cache

import numpy as np
import pytest

import krn
from support.halves import assert_same, assert_within_an_ulp, both_halves
from support.simulated_ranks import simulate

SOURCE = """
kernel rows<T>(x: read T[H, W], sums: write T[H], tops: write T[H], places: write i64[H]) over (i in 0..H) {
    sums[i] = sum(x[i, j] for j in 0..W);
    tops[i] = max(x[i, j] for j in 0..W);
    places[i] = argmin(x[i, j] for j in 0..W);
}
kernel reductions<T>(
    x: read T[H, W], total: reduce(+) T, columns: reduce(+) T[W], mixed: reduce(+) T[8], each: reduce(+) T[H, W],
    smoothed: reduce(+) T[W + 2], least: reduce(min) T, tops: reduce(max) T[W],
) over (i in 0..H, j in 0..W) {
    total += x[i, j];
    columns[j] += x[i, j];
    mixed[(i ^ j) & 7] += x[i, j];
    for k in 0..3 { smoothed[j + k] += x[i, j]; }
    each[i, j] -= x[i, j];
    least = min(least, x[i, j]);
    tops[j] = max(tops[j], x[i, j]);
}
fn greater<T>(a: T, b: T) -> T { return b > a ? b : a; }
kernel scatter<T>(
    x: read T[N], bin: read i32[N], sums: reduce(+) T[B], tops: reduce(max) T[B], counts: readwrite T[B],
    chosen: readwrite T[B],
) over (i in 0..N) {
    sums[bin[i]] += x[i];
    tops[bin[i]] = max(tops[bin[i]], x[i]);
    if i < 200 { counts[bin[i]] += 1; }
    chosen[bin[i]] = greater(chosen[bin[i]], x[i]);
}
kernel groups<T>(x: read T[N], reversed: write T[N], scanned: write T[N]) over (i in 0..N) group (64) {
    local staged: T[64];
    staged[local_id(0)] = x[i];
    barrier();
    reversed[i] = staged[63 - local_id(0)];
    scanned[i] = group_scan(x[i]);
}
program centre<T>(x: readwrite T[N], scale: T) {
    buffer doubled: T[N];
    over (i in 0..N) { doubled[i] = x[i] * scale; }
    let mean = sum(doubled[i] for i in 0..N) / T(N);
    over (i in 0..N) { x[i] = doubled[i] - mean; }
}
"""
module = cache(lambda: krn.compile(SOURCE))


def samples(dtype, *shape):
    return np.random.default_rng(0).random(shape).astype(dtype)


@both_halves
def test_folds(backend, dtype):
    x = samples(dtype, 19, 20_001)
    sums, tops, places = module().rows(x)
    assert_within_an_ulp(sums, x.astype("f8").sum(1))
    assert_same(tops, x.max(1))
    assert places.tolist() == x.astype("f4").argmin(1).tolist()


@pytest.mark.slow
@both_halves
def test_reductions_on_ranks(backend, dtype):
    x, found = samples(dtype, 3001, 21), {}

    def program(communicator):
        columns = krn.full(21, 100.0, dtype, comm=communicator)
        total, *others = module().reductions(krn.buffer(x, comm=communicator), columns=columns)
        found[communicator.size] = [own.numpy() for own in (total, columns, *others)]

    for ranks in (1, 3):
        simulate(ranks, program)
    for one, several in zip(found[1], found[3], strict=True):
        assert_same(several, one)
    (total, columns, mixed, each, smoothed, least, tops), exact = found[1], x.astype("f8")
    assert_within_an_ulp(total, exact.sum())
    assert_within_an_ulp(columns, 100 + exact.sum(0))
    assert_within_an_ulp(mixed, np.bincount((np.bitwise_xor(*np.indices(x.shape)) & 7).ravel(), exact.ravel()))
    assert_same(smoothed, np.convolve(exact.sum(0), np.ones(3)).astype(dtype))
    assert (each == -x).all() and least == x.min() and (tops == x.max(0)).all()


@both_halves
def test_indices_from_data(backend, dtype):
    x, bins = samples(dtype, 100_000), np.random.default_rng(1).integers(5, size=100_000, dtype="i4")
    counts, chosen = np.zeros(5, dtype), np.zeros(5, dtype)
    sums, tops = module().scatter(x, bins, counts=counts, chosen=chosen)
    assert_within_an_ulp(sums, np.bincount(bins, x.astype("f8")))
    assert tops.tolist() == chosen.tolist() == [x[bins == own].max() for own in range(5)]
    assert counts.tolist() == np.bincount(bins[:200]).tolist()


@both_halves
def test_groups(backend, dtype):
    x = samples(dtype, 3, 64)
    reversed_, scanned = module().groups(x.ravel())
    assert_same(reversed_, x[:, ::-1].ravel())
    assert_within_an_ulp(scanned, x.astype("f8").cumsum(1).ravel())


@both_halves
@pytest.mark.parametrize("fuse", [True, False])
def test_a_program_rounds_what_it_stores(dtype, fuse):
    x, scale = samples(dtype, 10_000), dtype.type(1.7)
    doubled = x * scale
    krn.compile(SOURCE, fuse=fuse).centre(x, 1.7)
    assert_same(x, doubled - doubled.astype("f8").sum().astype(dtype) / dtype.type(10_000))
