"""Products, the transpose and convolution against NumPy and SciPy."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, sparse

import krn
from krn import stdlib
from support.vectors import at_any_length, ordinary

SIDES = (0, 1, 31, 64, 129)


@at_any_length
def test_axpy(backend, length, seed):
    x, y = ordinary("f4", length, seed), ordinary("f4", length, seed + 1)
    expected = 2.5 * x + y
    assert stdlib.axpy(2.5, x, y) is y
    assert_allclose(y, expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["i4", "f8"])
def test_gemv_and_gemm(backend, dtype):
    for m, k, n in [*product((0, 1, 33), repeat=3), (64, 129, 65), (129, 64, 127)]:
        a, b, c = ordinary(dtype, (m, k), 0), ordinary(dtype, (k, n), 1), ordinary(dtype, (m, n), 2)
        x, y = ordinary(dtype, k, 3), ordinary(dtype, m, 4)
        assert_allclose(stdlib.gemm(a, b), a @ b, rtol=1e-13, strict=True)
        assert_allclose(stdlib.gemv(a, x), a @ x, rtol=1e-13, strict=True)
        assert_allclose(stdlib.gemm(a, b, c.copy(), alpha=2, beta=3), 2 * (a @ b) + 3 * c, rtol=1e-13)
        assert_allclose(stdlib.gemv(a, x, y.copy(), alpha=2, beta=3), 2 * (a @ x) + 3 * y, rtol=1e-13)


def test_an_output_is_not_read_when_beta_is_zero(backend):
    a = np.ones((2, 2))
    assert stdlib.gemm(a, a, np.full((2, 2), np.nan)).tolist() == [[2, 2], [2, 2]]
    assert stdlib.gemv(a, a[0], np.full(2, np.nan)).tolist() == [2, 2]


def test_spmv_with_empty_and_long_rows(backend):
    for rows, columns in product(SIDES, (1, 300)):
        dense = ordinary("f8", (rows, columns), 0)
        dense[dense > np.linspace(0, 1, rows)[:, None]] = 0
        a, x = sparse.csr_array(dense), ordinary("f8", columns, 1)
        assert_allclose(stdlib.spmv(a, x), dense @ x, rtol=1e-13, strict=True)
    arrays = tuple(map(krn.buffer, (a.data, a.indices, a.indptr)))
    assert_allclose(stdlib.spmv(arrays, x).numpy(), dense @ x, rtol=1e-13)


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_transpose(backend, dtype):
    for shape in product(SIDES, repeat=2):
        a = ordinary(dtype, shape, 0)
        assert_array_equal(stdlib.transpose(a), a.T, strict=True)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_convolution_modes(backend, mode):
    weights = ordinary("f8", (3, 4), 0)
    for shape in [(3, 4), (17, 65), (64, 31)]:
        image = ordinary("f8", shape, 1)
        assert_allclose(stdlib.convolve2d(image, weights, mode), signal.convolve2d(image, weights, mode), rtol=1e-13)


@pytest.mark.parametrize(("border", "padding"), [("clamp", "edge"), ("wrap", "wrap"), ("mirror", "reflect")])
def test_convolution_borders(backend, border, padding):
    weights = ordinary("i4", (5, 3), 0)
    for shape in [(1, 1), (2, 9), (33, 70)]:
        image = ordinary("i4", shape, 1)
        expected = signal.convolve2d(np.pad(image, [(2, 2), (1, 1)], padding), weights, "valid")
        assert_array_equal(stdlib.convolve2d(image, weights, "same", border), expected, strict=True)
    assert stdlib.convolve2d(image[:0], weights, "same", border).shape == (0, 70)
