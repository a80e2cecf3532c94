"""Numba with fast math, in the order of loops that suits a CPU, and with threads where they pay."""

import numpy as np
from numba import njit, prange

from benchmarks.kernels.with_numba import start
from benchmarks.solvers import inputs, trial

__all__ = ["prepare", "start"]

serial, threaded = njit(fastmath=True), njit(fastmath=True, parallel=True)


@serial
def _dot(a, b):
    total = 0.0
    for k in range(len(a)):
        total += a[k] * b[k]
    return total


@serial
def cholesky(a):
    for row in range(len(a)):
        for column in range(row):
            a[row, column] = (a[row, column] - _dot(a[row, :column], a[column, :column])) / a[column, column]
        a[row, row] = np.sqrt(a[row, row] - _dot(a[row, :row], a[row, :row]))
    return a


@serial
def _subtract(factor, source, target):
    for k in range(len(target)):
        target[k] -= factor * source[k]


@threaded
def lu(a):
    for pivot in range(len(a)):
        for row in prange(pivot + 1, len(a)):
            a[row, pivot] /= a[pivot, pivot]
            _subtract(a[row, pivot], a[pivot, pivot + 1 :], a[row, pivot + 1 :])
    return a


@serial
def substitute(a, x):
    for row in range(len(x)):
        x[row] = (x[row] - _dot(a[row, :row], x[:row])) / a[row, row]
    return x


@serial
def orthonormalize(a, r):
    columns = np.ascontiguousarray(a.T)
    for first in range(len(r)):
        r[first, first] = np.sqrt(_dot(columns[first], columns[first]))
        columns[first] /= r[first, first]
        for later in range(first + 1, len(r)):
            r[first, later] = _dot(columns[first], columns[later])
            _subtract(r[first, later], columns[first], columns[later])
    a[:] = columns.T
    return r


@threaded
def shortest_paths(d):
    for middle in range(len(d)):
        rest = d[middle].copy()
        for row in prange(len(d)):
            there, own = d[row, middle], d[row]
            for column in range(len(own)):
                own[column] = min(own[column], np.int32(there + rest[column]))
    return d


@serial
def gauss_seidel(a):
    for _ in range(2):
        for y in range(1, len(a) - 1):
            above, row, below = a[y - 1], a[y], a[y + 1]
            for x in range(1, len(a) - 1):
                others = above[x - 1] + above[x] + above[x + 1] + below[x - 1] + below[x] + below[x + 1]
                row[x] = (others + row[x] + row[x + 1] + row[x - 1]) / 9.0
    return a


@serial
def conjugate_gradients(x):
    """Three passes a round, and a rim of zeros around `p`."""
    (height, width), r, q = x.shape, x.copy(), np.empty_like(x)
    p = np.zeros((height + 2, width + 2))
    p[1:-1, 1:-1], x[:] = r, 0.0
    rr = _dot(r.ravel(), r.ravel())
    while rr > 1e-16:
        pq = following = 0.0
        for i in range(height):
            for j in range(width):
                q[i, j] = 4.0 * p[i + 1, j + 1] - p[i, j + 1] - p[i + 2, j + 1] - p[i + 1, j] - p[i + 1, j + 2]
                pq += p[i + 1, j + 1] * q[i, j]
        alpha = rr / pq
        for i in range(height):
            for j in range(width):
                x[i, j] += alpha * p[i + 1, j + 1]
                r[i, j] -= alpha * q[i, j]
                following += r[i, j] * r[i, j]
        beta, rr = following / rr, following
        for i in range(height):
            for j in range(width):
                p[i + 1, j + 1] = r[i, j] + beta * p[i + 1, j + 1]
    return x


def prepare(case, settings):
    originals = inputs(case, settings)
    arguments = [array.copy() for array in originals]

    def reset():
        for argument, original in zip(arguments, originals, strict=True):
            argument[...] = original
        return arguments

    return trial(case, settings, reset, globals()[case], np.asarray)
