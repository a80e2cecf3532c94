"""Each kernel's arguments at each size, and what its results must be."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.harness.suite import Settings
from benchmarks.kernels.data import PERIOD, Ramp, Tiled, Zeros, random, table


@dataclass(frozen=True)
class Problem:
    arguments: tuple[np.generic | Zeros | Tiled, ...]  # as in kernels.krn; the results come last
    expected: Callable[..., np.ndarray | tuple[np.ndarray, ...]]  # each result's elements at an index
    bytes_moved: int = 0
    tolerance: float = 1e-5  # relative to the largest expected value
    outliers: float = 0  # the share of elements that may miss it


def copy(n):
    x = random(1, n)
    return Problem((x, Zeros((n,))), x.at, 8 * n)


def saxpy(n):
    x, y = random(1, n), random(2, n)
    return Problem((np.float32(0.5), x, y), lambda i: y.at(i) + 0.5 * x.at(i), 12 * n)


def triad(n):
    b, c = random(1, n), random(2, n)
    return Problem((np.float32(0.5), b, c, Zeros((n,))), lambda i: b.at(i) + 0.5 * c.at(i), 12 * n)


def dot(n):
    x, y = random(1, n), random(2, n)
    total = (x.table.astype(np.float64) * y.table) @ x.occurrences()
    return Problem((x, y, Zeros(())), lambda: total, 8 * n, tolerance=2e-3)


def wave(n):
    u, up = random(1, n, n), random(2, n, n)

    def expected(y, x):
        lap = u.at(y - 1, x) + u.at(y + 1, x) + u.at(y, x - 1) + u.at(y, x + 1) - 4 * u.at(y, x)
        return 2 * u.at(y, x) - up.at(y, x) + 0.25 * lap

    return Problem((np.float32(0.25), u, up), expected, 12 * n * n)


def heat(shape):
    u = random(1, *shape)

    def expected(z, y, x):
        around = sum(u.at(z + d, y, x) + u.at(z, y + d, x) + u.at(z, y, x + d) for d in (-1, 1))
        inside = math.prod((i > 0) & (i < n - 1) for i, n in zip((z, y, x), shape, strict=True))
        return inside * (u.at(z, y, x) + 0.125 * (around - 6 * u.at(z, y, x)))

    return Problem((np.float32(0.125), u, Zeros(shape)), expected, 8 * u.size)


def convolution(n):
    image, weights = random(1, n, n), random(2, 5, 5)

    def pixel(y, x):
        return image.at(y, x) * ((y >= 0) & (y < n) & (x >= 0) & (x < n))

    def expected(y, x):
        return sum(weights.at(j, i) * pixel(y + j - 2, x + i - 2) for j, i in np.ndindex(5, 5))

    return Problem((image, weights, Zeros((n, n))), expected, 8 * n * n)


def transpose(n):
    a = random(1, n, n)
    return Problem((a, Zeros((n, n))), lambda x, y: a.at(y, x), 8 * n * n)


def matmul(n):
    a, b, k = random(1, n, n), random(2, n, n), np.arange(n)
    return Problem((a, b, Zeros((n, n))), lambda i, j: a.at(i, k) @ b.at(k[:, None], j))


def nbody(n):
    pos, mass, j = random(1, n, 3), random(2, n, low=0), np.arange(n)

    def expected(i, axis):
        d = pos.at(j[:, None], axis) - pos.at(i, axis)[:, None]
        return np.einsum("ijk,ij->ik", d, mass.at(j) * (np.einsum("ijk,ijk->ij", d, d) + 0.01) ** -1.5)

    return Problem((pos, mass, Zeros((n, 3))), expected, tolerance=2e-4)


def mandelbrot(n):
    def expected(y, x):
        c = -2 + 3 * x / n + 1j * (-1.5 + 3 * y / n)
        z, steps = np.zeros_like(c), np.zeros(c.shape)
        for _ in range(256):
            inside = abs(z) <= 2
            z, steps = np.where(inside, z * z + c, z), steps + inside
        return steps

    # At the set's edge, rounding decides when a point escapes.
    return Problem((np.int32(256), Zeros((n, n), np.int32)), expected, outliers=0.05)


def black_scholes(n):
    spot, strike, years = random(1, n, low=5, high=30), random(2, n, low=1, high=100), random(3, n, low=0.25, high=10)
    normal_cdf = np.vectorize(lambda x: 0.5 + 0.5 * math.erf(x / math.sqrt(2)))

    def expected(i):
        s, k, t = spot.at(i), strike.at(i), years.at(i)
        d1 = (np.log(s / k) + (0.02 + 0.3**2 / 2) * t) / (0.3 * np.sqrt(t))
        call = s * normal_cdf(d1) - k * np.exp(-0.02 * t) * normal_cdf(d1 - 0.3 * np.sqrt(t))
        return call, call - s + k * np.exp(-0.02 * t)

    return Problem((np.float32(0.02), np.float32(0.3), spot, strike, years, Zeros((n,)), Zeros((n,))), expected, 20 * n)


def histogram(n):
    pixels = Tiled((n,), table(1, 0, 256, np.uint8))
    counts = np.bincount(pixels.table, pixels.occurrences(), 256)
    return Problem((pixels, Zeros((256,), np.uint32)), lambda i: counts[i], n, tolerance=0)


def spmv(n):
    """Rows of 1 to 31 entries, scattered over a band of 4096 columns."""
    jitter = table(1, 0, 16, np.int32)
    jitter[[0, n % PERIOD]] = 0
    offsets = Ramp((n + 1,), jitter, 16, 1, 2**31)
    columns = Ramp((16 * n,), table(2, 0, 4096, np.int32), 1, 16, n)
    values, x = random(3, 16 * n), random(4, n)

    def expected(i):
        k = offsets.at(i)[:, None] + np.arange(32)
        return (values.at(k) * x.at(columns.at(k)) * (k < offsets.at(i + 1)[:, None])).sum(axis=1)

    return Problem((offsets, columns, values, x, Zeros((n,))), expected, (16 * 8 + 12) * n)


def gather(n):
    """Indices near their own place, so that the cost of a check is not hidden behind cache misses."""
    x, index = random(1, n), Ramp((n,), table(2, 0, 1024, np.int32), 1, 1, n)
    return Problem((x, index, Zeros((n,))), lambda i: x.at(index.at(i)), 12 * n)


# Each case's problem, and its size when small, on a CPU and on a GPU.
CASES = {
    "copy": (copy, 5001, 2**26, 2**28),
    "saxpy": (saxpy, 5001, 2**26, 2**28),
    "triad": (triad, 5001, 2**26, 2**28),
    "dot": (dot, 5001, 2**26, 2**28),
    "wave": (wave, 75, 4096, 16384),
    "heat": (heat, (19, 21, 35), (256, 256, 256), (1024, 512, 512)),
    "convolution": (convolution, 75, 4096, 8192),
    "transpose": (transpose, 75, 4096, 16384),
    "matmul": (matmul, 75, 1000, 4096),
    "matmul-2048": (matmul, 64, 2048, 2048),
    "nbody": (nbody, 201, 8192, 32768),
    "mandelbrot": (mandelbrot, 75, 1024, 4096),
    "black-scholes": (black_scholes, 5001, 2**23, 2**26),
    "histogram": (histogram, 5001, 2**26, 2**28),
    "spmv": (spmv, 501, 2**20, 2**22),
    "gather": (gather, 5001, 2**25, 2**27),
}


def problem_of(case: str, settings: Settings) -> tuple[str, Problem]:
    """The kernel's name, and its problem."""
    make, small, cpu, gpu = CASES[case]
    return make.__name__, make(small if settings.small else gpu if settings.gpu else cpu)
