"""How ranks share a domain whose bounds use earlier axes."""

from itertools import product

import numpy as np
import pytest

import krn
from krn.runtime.compiled.launch_shape import LaunchShape
from krn.runtime.planning.explanation import explain

DOMAINS = {
    "i in 0..N, j in 0..i + 1": lambda i, j: j <= i,
    "i in 0..N, j in i + 1..N": lambda i, j: j > i,
    "i in 0..N, j in 0..N - 3 * i": lambda i, j: j < len(i) - 3 * i,
    "i in 0..N, j in max(0, i - 40)..min(N, i + 9)": lambda i, j: (i - 40 <= j) & (j < i + 9),
}


def launch_shape_of(domain, size):
    source = f"kernel k(x: read f32[N, N], y: write f32[N, N]) over ({domain}) {{ y[i, j] = x[i, j]; }}"
    return LaunchShape(krn.compile(source).k.specialize(), {"N": size})


@pytest.mark.parametrize(
    ("domain", "ranks", "axes"), [*product(DOMAINS, [2, 3, 12], [None]), ("i in 0..N, j in i + 1..N", 6, (0, 1))]
)
def test_ranks_get_equal_shares(domain, ranks, axes):
    launch_shape = launch_shape_of(domain, 1500)
    i, j = np.nonzero(DOMAINS[domain](*np.indices((1500, 1500))))
    j -= launch_shape.slopes[1][0] * i
    parts = explain(launch_shape, ranks, axes).parts
    counts = [np.count_nonzero((a <= i) & (i < b) & (c <= j) & (j < d)) for (a, b), (c, d) in parts]
    assert sum(counts) == len(i)
    assert max(counts) < 1.05 * len(i) / ranks


def test_the_box_around_a_band_is_narrow():
    launch_shape = launch_shape_of("i in 0..N, j in max(0, i - 2)..min(N - 1, i + 2) + 1", 10**8)
    assert launch_shape.domain == ((0, 10**8), (-2, 3))
    assert not launch_shape.checked


@pytest.mark.slow
def test_ranks_keep_what_no_work_item_writes(on_ranks):
    script = '''
        mod = krn.compile("""
        kernel lower(x: read i64[N, N], y: write i64[N, N], rows: reduce(+) i64[N]) over (i in 0..N, j in 0..i) {
            y[i, j] = x[j, i];
            rows[j] += 1;
        }
        kernel mirror(y: readwrite i64[N, N]) over (i in 0..N, j in i + 2..N) { y[i, j] = y[j, i] + 1; }
        kernel band(y: write i64[N, N]) over (i in 0..N, j in i..min(i + 2, 42)) { y[i, j] = 0; }""")
        for n in (1, 2, 41):
            x, (i, j) = np.arange(n * n).reshape(n, n), np.indices((n, n))
            y = krn.buffer(-x)
            for _ in range(2):
                rows = mod.lower(krn.buffer(x), y)
                mod.mirror(y)
            assert np.array_equal(y.numpy(), np.select([j < i, j > i + 1], [x.T, x + 1], -x))
            assert np.array_equal(rows.numpy(), np.arange(n)[::-1])
        try:
            mod.band(y)
            krn.sync()
        except krn.KernelFault as fault:
            if krn.rank() == 0:
                print(fault.item)
    '''
    assert on_ranks(3, script).strip() == "(40, 41)"
