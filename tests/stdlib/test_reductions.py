"""Reductions and histograms against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import krn
from krn import stdlib
from support.vectors import at_any_length, awkward, ordinary


@pytest.mark.parametrize("dtype", ["?", "u1", "i4", "f4"])
@at_any_length
def test_sum(backend, dtype, length, seed):
    x = ordinary(dtype, length, seed)
    result = stdlib.sum(x)
    assert type(result) is type(x.sum())
    assert_allclose(result, x.sum(), rtol=1e-6 if dtype == "f4" else 0)


@pytest.mark.parametrize("dtype", ["i4", "f8"])
@at_any_length
def test_dot(backend, dtype, length, seed):
    x, y = ordinary(dtype, length, seed), ordinary(dtype, length, seed + 1)
    assert_allclose(stdlib.dot(x, y), x @ y, rtol=1e-14, strict=True)


@pytest.mark.parametrize("dtype", ["i2", "f4"])
@at_any_length
def test_extremes_take_the_first_of_equals_and_any_nan(backend, dtype, length, seed):
    x = awkward(dtype, length + 1, seed)
    for vector in (x, np.where(np.isnan(x), 0, x)):
        for name in ("min", "max", "argmin", "argmax"):
            assert_array_equal(getattr(stdlib, name)(vector), getattr(np, name)(vector), strict=True)


@pytest.mark.parametrize("shape", [(), (7, 13), (3, 5, 11), (2, 3, 1, 4, 2, 3)])
def test_reductions_cover_all_axes(backend, shape):
    x = np.array(ordinary("i2", shape, 0))
    assert stdlib.argmin(x.T) == x.T.argmin()
    assert stdlib.argmin(krn.buffer(x)).item() == x.argmin()


@pytest.mark.parametrize("dtype", ["i2", "f4"])
@at_any_length
def test_histogram(backend, dtype, length, seed):
    x = ordinary(dtype, length, seed)
    for arguments in [(), (7, (0.1, 0.8)), (300, (-3000, 9000)), ([-5, 0, 0.25, 0.25, 1, 700],)]:
        for result, expected in zip(stdlib.histogram(x, *arguments), np.histogram(x, *arguments), strict=True):
            assert_array_equal(result, expected, strict=True)


def test_values_on_and_beside_the_edges_of_bins(backend):
    edges = np.histogram_bin_edges(np.empty(0, "f4"), 49, (-0.3, 1.7))
    x = np.concatenate([edges, np.nextafter(edges, 9), np.nextafter(edges, -9), np.float32([np.nan, np.inf])])
    assert_array_equal(stdlib.histogram(x, 49, (-0.3, 1.7))[0], np.histogram(x, 49, (-0.3, 1.7))[0])


@at_any_length
def test_bincount(backend, length, seed):
    x = ordinary("u1", length, seed)
    assert_array_equal(stdlib.bincount(x, 256), np.bincount(x, minlength=256), strict=True)


def test_bincount_reports_a_value_without_a_bin(backend):
    with pytest.raises(krn.KernelFault) as caught:
        stdlib.bincount(np.uint8([1, 9]), 9)
    assert caught.value.index == (9,)
