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


@pytest.mark.parametrize("shape", [(), (0, 3), (130, 67), (3, 5, 11)])
def test_axpy_and_dot_take_any_axes(backend, shape):
    x, y = np.array(ordinary("f8", shape, 0)), np.array(ordinary("f8", shape, 1))
    assert_allclose(stdlib.dot(x, y), (x * y).sum(), rtol=1e-13, strict=True)
    for hold in (np.array, krn.buffer):
        assert_allclose(np.asarray(stdlib.axpy(2.5, hold(x), hold(y))), 2.5 * x + y, rtol=1e-15)


def test_axpy_and_dot_on_views(backend):
    model = ordinary("i4", (6, 8), 0)
    b = krn.buffer(model)
    stdlib.axpy(b.view[0, 0], b.view[1:3, ::-2], b.view[4:, 4:])
    model[4:, 4:] += model[0, 0] * model[1:3, ::-2]
    assert_array_equal(b.numpy(), model)
    assert stdlib.dot(b.view[:3, ::2], b.view[3:, 4:]) == (model[:3, ::2] * model[3:, 4:]).sum(dtype="i4")


def test_a_factor_from_a_buffer_stays_on_the_device(backend):
    x, y = krn.full((5, 2), 1, "f32"), krn.full((5, 2), 1, "f32")
    with krn.record() as step:  # in which the host may not wait
        stdlib.axpy(stdlib.dot(x, y), x, y)
    y.fill(1)
    step.replay(2)
    assert_array_equal(y.numpy(), np.full((5, 2), 121))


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
