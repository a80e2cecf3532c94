"""A float `reduce` into a few fixed elements is accurate, and its bits depend on no order."""

from fractions import Fraction
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import krn
from krn.runtime.devices import host
from support.simulated_ranks import simulate

SOURCE = """
kernel total<T>(x: read T[N], t: reduce(+) T) over (i in 0..N) { t += x[i]; }

kernel fixed<T>(x: read T[H, W], step: i64, t: reduce(+) T[S, 2]) over (i in 0..H) {
    for j in 0..W {
        if x[i, j] > 0 { t[step, 0] += x[i, j]; } else { t[step, 1] -= x[i, j]; }
    }
}

kernel grouped(x: read f32[N], t: reduce(+) f32) over (i in 0..N) group (8) { t += x[i]; barrier(); t += x[i]; }

kernel extremes(x: read f32[N], low: reduce(min) f32, high: reduce(max) f32, lows: reduce(min) f32[2],
                highs: reduce(max) f32[2]) over (i in 0..N) {
    low = min(low, x[i]);
    high = max(high, x[i]);
    lows[i % 2] = min(lows[i % 2], x[i]);
    highs[i % 2] = max(highs[i % 2], x[i]);
}
"""
module = cache(lambda: krn.compile(SOURCE))
both_types = pytest.mark.parametrize("dtype", ["f4", "f8"])


def spread(rng, count, dtype, decades):
    return (rng.standard_normal(count) * 10.0 ** rng.uniform(-decades, decades, count)).astype(dtype)


@both_types
def test_the_order_of_the_terms_does_not_show(backend, dtype):
    rng = np.random.default_rng(0)
    for decades in (0, 3, 30):
        x = spread(rng, 70_001, dtype, decades)
        found = {module().total(each).tobytes() for each in (x, np.sort(x), rng.permutation(x), x[np.argsort(abs(x))])}
        assert len(found) == 1
        exact = float(sum(map(Fraction, x.tolist())))
        assert module().total(x) == pytest.approx(exact, rel=4 * float(np.finfo(dtype).eps))


def test_any_number_of_threads():
    x, cpu = spread(np.random.default_rng(1), 1 << 20, "f4", 2), host()
    before, found = cpu.threads, set()
    try:
        for threads in (1, 2, 5):
            cpu.set_threads(threads)
            found |= {module().total(x).tobytes() for _ in range(3)}
    finally:
        cpu.set_threads(before)
    assert len(found) == 1


def special_cases(dtype):
    info, inf, nan = np.finfo(dtype), np.inf, np.nan
    tiny, huge, eps = float(info.smallest_subnormal), float(info.max), float(info.eps)
    return [
        ([], 0), ([0.1], 0.1), ([-huge], -huge), ([tiny] * 3, 3 * tiny), ([float(info.tiny), -tiny], info.tiny - tiny),
        ([huge, huge], inf), ([huge, huge, -huge], huge), ([1, inf, 2], inf), ([-inf, huge], -inf), ([inf, -inf], nan),
        ([1, nan], nan), ([1024, 1 + eps, -1024], 1 + eps), ([3, -3], 0), ([-1, *[-eps / 4] * 4], -1 - eps),
    ]  # fmt: skip


@both_types
def test_special_values(backend, dtype):
    for terms, wanted in special_cases(dtype):
        assert_array_equal(module().total(np.array(terms, dtype)), np.array(wanted, dtype), str(terms))


@both_types
@pytest.mark.parametrize("ranks", [2, 5])
def test_any_number_of_ranks(backend, dtype, ranks):
    rng = np.random.default_rng(2)
    vectors = [spread(rng, 1001, dtype, decades) for decades in (0, 8, 30)]
    vectors += (np.array(terms, dtype) for terms, _ in special_cases(dtype))

    def program(communicator):
        found = []
        for x in vectors:
            total = krn.buffer(np.array(0.3 * (len(x) > 9), dtype), comm=communicator)
            module().total(krn.buffer(x, comm=communicator), total)
            found.append(total.numpy())
        table = krn.buffer(np.full((4, 2), 0.7, dtype), comm=communicator)
        module().fixed(krn.buffer(vectors[1].reshape(77, 13), comm=communicator), 2, table)
        return np.append(found, table.numpy()).tobytes()

    assert set(simulate(ranks, program)) == set(simulate(1, program))


def test_fixed_elements_of_an_array(backend):
    x, table = np.random.default_rng(3).standard_normal((301, 37)), np.full((4, 2), -0.0)
    module().fixed(x, 1, table)
    assert table[1] == pytest.approx([x[x > 0].sum(), -x[x < 0].sum()], rel=1e-14)
    assert np.signbit(table[[0, 2, 3]]).all()
    with pytest.raises(krn.KernelFault, match="out-of-bounds"):
        module().fixed(x, 1 << 40, table)


def test_many_small_terms_count(backend):
    x = np.full(1 << 23, 1e-8, "f4")
    x[0] = 1
    assert module().total(x) == pytest.approx(x.sum(dtype="f8"), rel=2e-7)
    assert module().grouped(x[:4096] + np.float32(0.1)) == pytest.approx(821.2, rel=2e-7)


@pytest.mark.parametrize("ranks", [1, 3])
def test_min_and_max_order_the_zeros(backend, ranks):
    def program(communicator):
        for odd_one, at in [(-0.0, 0), (-0.0, 98), (0.0, 0), (0.0, 98)]:
            x = np.full(100, -odd_one, "f4")
            x[at : at + 2] = odd_one
            low, high, lows, highs = (
                np.signbit(b.numpy()) for b in module().extremes(krn.buffer(x, comm=communicator))
            )
            assert low and lows.all() and not high and not highs.any()

    simulate(ranks, program)


def test_an_index_from_a_math_function_of_the_arguments(backend):
    k = krn.compile("""kernel k(x: read f32[N], p: f32, t: reduce(+) f32[4], c: reduce(+) i32[4]) over (i in 0..N) {
        t[i64(2.3 * tanh(p))] += x[i];
        c[i64(p % 4.0)] += 1; }""").k
    t, c = np.zeros(4, "f4"), np.zeros(4, "i4")
    k(np.ones(3, "f4"), 5.0, t, c)
    assert (t.tolist(), c.tolist()) == ([0, 0, 3, 0], [0, 3, 0, 0])
