"""std.grid against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import krn

SOURCE = """
import std.grid;

kernel search<T>(xs: read T[M], x: read T[N], left: write i64[N], right: write i64[N]) over (i in 0..N) {
    left[i] = grid.lower_bound(xs, x[i]);
    right[i] = grid.upper_bound(xs[0..M], x[i]);
}

kernel between(xs: read f64[M], ys: read f64[M], x: read f64[N],
               linear: write f64[N], logarithmic: write f64[N], uniform: write f64[N]) over (i in 0..N) {
    linear[i] = grid.interpolate(xs, ys, x[i]);
    logarithmic[i] = grid.interpolate_log(xs, ys, x[i]);
    uniform[i] = grid.interpolate_uniform(1.0, 9.0, ys, x[i]);
}
"""
rng = np.random.default_rng(0)


def test_search_with_repeated_values_at_every_length(backend):
    search, x = krn.compile(SOURCE).search, np.arange(-1, 13, dtype="i4")
    for length in range(20):
        xs = np.sort(rng.integers(0, 12, length, "i4"))
        left, right = search(xs, x)
        assert_array_equal(left, np.searchsorted(xs, x, "left"))
        assert_array_equal(right, np.searchsorted(xs, x, "right"))


def test_interpolation_on_between_and_beyond_the_points(backend):
    between = krn.compile(SOURCE).between
    for length in (1, 2, 3, 17):
        xs, ys = np.sort(rng.uniform(1, 9, length)), rng.uniform(0.1, 5, length)
        x = np.concatenate([xs, rng.uniform(0.1, 10, 50), [1, 9, np.inf], [np.nan] * (length > 1)])
        linear, logarithmic, uniform = between(xs, ys, x)
        assert_array_equal(linear[:length], ys)
        assert_allclose(linear, np.interp(x, xs, ys), rtol=1e-13)
        assert_allclose(logarithmic, np.exp(np.interp(np.log(x), np.log(xs), np.log(ys))), rtol=1e-11)
        assert_allclose(uniform, np.interp(x, np.linspace(1, 9, length), ys), rtol=1e-13)


def test_an_empty_table_is_a_fault(backend):
    with pytest.raises(krn.KernelFault, match="out-of-bounds"):
        krn.compile(SOURCE).between(np.empty(0), np.empty(0), np.ones(1))
