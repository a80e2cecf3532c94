"""Numba: the loops of kernels.krn under `prange`, in float32 throughout, with edges kept out of the inner loops."""

import math
from functools import partial

import numba
import numpy as np
from numba import prange

from benchmarks.kernels.trial import trial

f32 = np.float32
parallel = numba.njit(parallel=True, fastmath=True, error_model="numpy")
inline = numba.njit(inline="always", fastmath=True, error_model="numpy")


@parallel
def copy(x, y):
    for i in prange(len(x)):
        y[i] = x[i]


@parallel
def triad(s, b, c, a):
    for i in prange(len(a)):
        a[i] = b[i] + s * c[i]


@parallel
def dot(x, y, total):
    s = f32(0)
    for i in prange(len(x)):
        s += x[i] * y[i]
    total[()] += s


@inline
def _next_height(c, centre, previous, around):
    return f32(2) * centre - previous + c * (around - f32(4) * centre)


@parallel
def wave(c, u, up):
    height, width = u.shape
    for y in prange(height):
        above, row, below, out = u[max(np.int64(y) - 1, 0)], u[y], u[min(np.int64(y) + 1, height - 1)], up[y]
        out[0] = _next_height(c, row[0], out[0], above[0] + below[0] + row[0] + row[1])
        for x in range(width - 2):
            out[x + 1] = _next_height(c, row[x + 1], out[x + 1], above[x + 1] + below[x + 1] + row[x] + row[x + 2])
        out[-1] = _next_height(c, row[-1], out[-1], above[-1] + below[-1] + row[-2] + row[-1])


@parallel
def heat(c, u, v):
    depth, height, width = u.shape
    for z in prange(depth - 2):
        back, plane, front, out = u[z], u[z + 1], u[z + 2], v[z + 1]
        for y in range(1, height - 1):
            for x in range(width - 2):
                around = back[y, x + 1] + front[y, x + 1] + plane[y - 1, x + 1] + plane[y + 1, x + 1]
                around += plane[y, x] + plane[y, x + 2]
                out[y, x + 1] = plane[y, x + 1] + c * (around - f32(6) * plane[y, x + 1])


@inline
def _convolve_at_edge(image, weights, y, x):
    s = f32(0)
    for j in range(max(0, 2 - y), min(5, image.shape[0] + 2 - y)):
        for i in range(max(0, 2 - x), min(5, image.shape[1] + 2 - x)):
            s += weights[j, i] * image[y + j - 2, x + i - 2]
    return s


@parallel
def convolution(image, weights, out):
    height, width = image.shape
    for row in prange(height):
        y = np.int64(row)
        if 2 <= y < height - 2:
            for x in range(width - 4):
                s = f32(0)
                for j in range(5):
                    for i in range(5):
                        s += weights[j, i] * image[y + j - 2, x + i]
                out[y, x + 2] = s
            for edge in range(2):
                out[y, edge] = _convolve_at_edge(image, weights, y, edge)
                out[y, width - 1 - edge] = _convolve_at_edge(image, weights, y, width - 1 - edge)
        else:
            for x in range(width):
                out[y, x] = _convolve_at_edge(image, weights, y, x)


@parallel
def transpose(a, b):
    for x in prange(a.shape[1]):
        for y in range(a.shape[0]):
            b[x, y] = a[y, x]


@parallel
def matmul(a, b, c):
    for i in prange(a.shape[0]):
        for j in range(b.shape[1]):
            s = f32(0)
            for k in range(a.shape[1]):
                s += a[i, k] * b[k, j]
            c[i, j] = s


@parallel
def nbody(pos, mass, acc):
    for i in prange(len(pos)):
        x, y, z = pos[i, 0], pos[i, 1], pos[i, 2]
        ax, ay, az = f32(0), f32(0), f32(0)
        for j in range(len(pos)):
            dx, dy, dz = pos[j, 0] - x, pos[j, 1] - y, pos[j, 2] - z
            inverse = f32(1) / np.sqrt(dx * dx + dy * dy + dz * dz + f32(0.01))
            scale = mass[j] * inverse * inverse * inverse
            ax, ay, az = ax + dx * scale, ay + dy * scale, az + dz * scale
        acc[i, 0], acc[i, 1], acc[i, 2] = ax, ay, az


@parallel
def mandelbrot(limit, steps):
    height, width = steps.shape
    for y in prange(height):
        for x in range(width):
            cr, ci = f32(-2) + f32(3) * f32(x) / f32(width), f32(-1.5) + f32(3) * f32(y) / f32(height)
            zr, zi, n = f32(0), f32(0), 0
            while n < limit and zr * zr + zi * zi <= f32(4):
                zr, zi, n = zr * zr - zi * zi + cr, f32(2) * zr * zi + ci, n + 1
            steps[y, x] = n


@inline
def _normal_cdf(x):
    return f32(0.5) + f32(0.5) * math.erf(x * f32(math.sqrt(0.5)))


@parallel
def black_scholes(rate, volatility, spot, strike, years, call, put):
    for i in prange(len(spot)):
        spread = volatility * np.sqrt(years[i])
        d1 = (np.log(spot[i] / strike[i]) + (rate + f32(0.5) * volatility * volatility) * years[i]) / spread
        discounted = strike[i] * np.exp(-rate * years[i])
        price = spot[i] * _normal_cdf(d1) - discounted * _normal_cdf(d1 - spread)
        call[i], put[i] = price, price - spot[i] + discounted


@parallel
def histogram(pixels, counts):
    threads = numba.get_num_threads()
    private = np.zeros((threads, 256), np.uint32)
    for thread in prange(threads):
        bins, first = private[thread], np.int64(thread)
        for pixel in pixels[first * len(pixels) // threads : (first + 1) * len(pixels) // threads]:
            bins[pixel] += 1
    for thread in range(threads):
        for value in range(256):
            counts[value] += private[thread, value]


@parallel
def spmv(offsets, columns, values, x, y):
    for i in prange(len(y)):
        s = f32(0)
        # Unsigned indices spare Numba its test for negative ones.
        for k in range(np.uint32(offsets[i]), np.uint32(offsets[i + 1])):
            s += values[k] * x[np.uint32(columns[k])]
        y[i] = s


def start(settings):
    return f"Numba {numba.__version__}, {numba.get_num_threads()} threads"


def prepare(case, settings):
    return trial(case, settings, lambda name, *arguments: partial(globals()[name], *arguments))
