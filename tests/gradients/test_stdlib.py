"""Programs that launch the standard library's, beside PyTorch's derivatives of the same."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

import krn
from krn.stdlib.tiles import TILE
from support.machine import require_torch

SOURCES = {
    "vector": """import std.fft; program f(x: readwrite c128[N]) { fft.inverse(x); }""",
    "spectral": """import std.fft;
        program f(x: read c128[H, W], y: write c128[H, W]) {
            buffer u: c128[H, W];
            over (i in 0..H, j in 0..W) { u[i, j] = x[i, j]; }
            fft.forward2(u);
            over (i in 0..H, j in 0..W) { u[i, j] *= x[i, j]; }
            fft.inverse_along(u.reshaped(1, H, W));
            over (i in 0..H, j in 0..W) { y[i, j] = u[i, j]; }
        }""",
    "rfft": """import std.fft;
        program f(x: read f64[A, N, B], y: write c128[A, N / 2 + 1, B]) { fft.forward_real(x, y); }""",
    "irfft": """import std.fft;
        program f(x: read c128[A, N / 2 + 1, B], y: write f64[A, N, B]) { fft.inverse_real(x, y); }""",
    "scans": """import std.scan;
        program f(x: read f64[N], y: write f64[N]) {
            buffer sums: f64[N];
            scan.exclusive(x, sums);
            over (i in 0..N) { sums[i] = sin(sums[i]) * x[i]; }
            scan.inclusive(sums, y);
        }""",
    "products": """import std.blas;
        program f(x: read f64[N, N], y: write f64) {
            buffer square: f64[N, N];
            buffer v: f64[N];
            buffer w: f64[N];
            buffer columns: i32[N];
            buffer starts: i32[N + 1];
            over (i in 0..N) { columns[i] = i32(N - 1 - i); starts[i + 1] = i32(i + 1); }
            blas.gemm(x, x, square);
            blas.gemv(square, x[0], v);
            blas.spmv(x[1], columns, starts, v, w);
            blas.dot(v, w, y);
        }""",
}


def _products(torch, x):
    v = x @ x @ x[0]
    return v @ (x[1] * v.flip(0))


# The same function in PyTorch, the input's type, and its shapes, each with any symbols to name.
CASES = {
    "vector": (lambda torch, x: torch.fft.ifft(x), complex, [((6,), {})]),
    "spectral": (lambda torch, x: torch.fft.ifft(torch.fft.fft2(x) * x, dim=0), complex, [((6, 8), {})]),
    "rfft": (lambda torch, x: torch.fft.rfft(x, dim=1), float, [((2, 6, 3), {}), ((2, 5, 3), {})]),
    "irfft": (lambda torch, x, N: torch.fft.irfft(x, N, 1), complex, [((2, 4, 3), {"N": 6}), ((2, 4, 3), {"N": 7})]),
    "scans": (lambda torch, x: ((x.cumsum(0) - x).sin() * x).cumsum(0), float, [((5,), {}), ((TILE + 7,), {})]),
    "products": (_products, float, [((5, 5), {})]),
}
# A program with transforms takes seconds to compile.
IS_ALL = bool(os.environ.get("KRN_TEST_ALL"))
USUAL = {"cpu": ["vector", "rfft", "irfft", "scans", "products"], "opencl": ["scans"]}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_both_modes(backend, name):
    if not IS_ALL and name not in USUAL.get(backend, CASES):
        pytest.skip("only with KRN_TEST_ALL=1")
    torch, rng = require_torch(), np.random.default_rng(0)
    f, (function, dtype, shapes) = krn.compile(SOURCES[name]).f, CASES[name]

    def random(shape, is_complex):
        return np.asarray(rng.normal(size=shape) + (1j * rng.normal(size=shape) if is_complex else 0))

    for shape, symbols in shapes:
        x, d_x = (random(shape, dtype is complex) for _ in range(2))
        peer = lambda x: function(torch, x, **symbols)  # noqa: B023, E731
        y, tangent = torch.func.jvp(peer, (torch.tensor(x),), (torch.tensor(d_x),))
        d_y = random(y.shape, y.is_complex())
        (gradient,) = torch.func.vjp(peer, torch.tensor(x))[1](torch.tensor(d_y))
        value, found = f.vjp("x", value=True)(x, **{"d_x" if name == "vector" else "d_y": d_y}, **symbols)
        assert_allclose(value, y.numpy(), rtol=1e-9, atol=1e-9)
        assert_allclose(found, gradient.resolve_conj().numpy(), rtol=1e-9, atol=1e-9)
        if IS_ALL or name == "scans":
            assert_allclose(f.jvp("x")(x, d_x=d_x, **symbols), tangent.numpy(), rtol=1e-9, atol=1e-9)
