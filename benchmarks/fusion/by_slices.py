"""The programs as operations on whole arrays, for NumPy and for PyTorch. A time loop's function makes one step."""

from types import SimpleNamespace

import numpy as np

GAUSS = (0.036, 0.109, 0.213, 0.284, 0.213, 0.109, 0.036)
NUMPY = SimpleNamespace(
    where=np.where, zeros_around=np.pad, edges_around=lambda a: np.pad(a, 1, "edge"), compile=lambda f: f
)


def run(xp, name, given):
    """The result of a program, from its arguments."""
    function = xp.compile(globals()[name])
    if name == "seismic":
        u, old, c, wavelet, _, depth, source, _ = given
        for sample in wavelet:
            u, old = function(xp, u, old, c), u
            u[depth, source] += sample
        return u
    if name == "survey":
        u, old, c, at, wavelets, *_ = given
        inside = (at < u.shape).all(1)
        for samples in wavelets:
            u, old = function(xp, u, old, c), u
            u[tuple(at[inside].T)] += samples[inside]
        return u
    *arrays, last = given
    if getattr(last, "ndim", 0):
        return function(xp, *arrays)
    for _ in range(last):
        arrays = function(xp, *arrays)
    return arrays[0]


def _at(a, margin, *offsets):
    """`a` without its margin, moved by `offsets`."""
    extents = a.shape[-len(offsets) :]
    return a[(..., *(slice(margin + by, n - margin + by) for by, n in zip(offsets, extents, strict=True)))]


def _cross(a, margin, reach):
    """The sum of the neighbours that are `reach` away along one axis."""
    axes = range(a.ndim)
    return sum(_at(a, margin, *(by * (own == axis) for own in axes)) for axis in axes for by in (-reach, reach))


def jacobi(xp, u):
    new = u * 1
    new[1:-1, 1:-1] = 0.2 * (u[1:-1, 1:-1] + _cross(u, 1, 1))
    return (new,)


def heat2(xp, u):
    return (u + 0.2 * (_cross(xp.edges_around(u), 1, 1) - 4 * u),)


def wave(xp, u, old):
    return 2 * u - old + 0.25 * (_cross(xp.edges_around(u), 1, 1) - 4 * u), u


def fdtd(xp, hz, ex, ey):
    ey[1:] -= 0.5 * (hz[1:] - hz[:-1])
    ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
    hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])
    return hz, ex, ey


def heat3(xp, u):
    return (u + 0.1 * (_cross(xp.zeros_around(u, 1), 1, 1) - 6 * u),)


def seismic(xp, u, old, c):
    padded = xp.zeros_around(u, 2)
    return 2 * u - old + c * ((16 * _cross(padded, 2, 1) - _cross(padded, 2, 2)) / 12 - 5 * u)


def survey(xp, u, old, c):
    return 2 * u - old + c * (_cross(xp.zeros_around(u, 1), 1, 1) - 4 * u)


def hdiff(xp, a, k):
    inner = _at(a, 1, 0, 0)
    lap = 4 * inner - _cross(a, 1, 1)
    fx, fy = lap[1:-1, 1:] - lap[1:-1, :-1], lap[1:, 1:-1] - lap[:-1, 1:-1]
    fx = xp.where(fx * (inner[1:-1, 1:] - inner[1:-1, :-1]) > 0, 0, fx)
    fy = xp.where(fy * (inner[1:, 1:-1] - inner[:-1, 1:-1]) > 0, 0, fy)
    return _at(a, 2, 0, 0) - k * (fx[:, 1:] - fx[:, :-1] + fy[1:] - fy[:-1])


def blur(xp, a):
    rows = (a[:, :-2] + a[:, 1:-1] + a[:, 2:]) * (1 / 3)
    return (rows[:-2] + rows[1:-1] + rows[2:]) * (1 / 3)


def _gray(rgb):
    return 0.299 * rgb[0] + 0.587 * rgb[1] + 0.114 * rgb[2]


def unsharp(xp, rgb):
    gray = _gray(rgb)
    middle = _at(gray, 3, 0, 0)
    height, width = middle.shape
    columns = sum(weight * gray[k : k + height] for k, weight in enumerate(GAUSS))
    soft = sum(weight * columns[:, k : k + width] for k, weight in enumerate(GAUSS))
    return (2 * middle - soft) / middle * _at(rgb, 3, 0, 0)


def harris(xp, rgb):
    g, steps = _gray(rgb), (-1, 0, 1)
    gx = sum((2 - abs(j)) * (_at(g, 1, j, 1) - _at(g, 1, j, -1)) for j in steps) * 0.125
    gy = sum((2 - abs(i)) * (_at(g, 1, 1, i) - _at(g, 1, -1, i)) for i in steps) * 0.125
    xx, yy, xy = (sum(_at(own, 1, j, i) for j in steps for i in steps) for own in (gx * gx, gy * gy, gx * gy))
    return xx * yy - xy * xy - 0.04 * (xx + yy) * (xx + yy)


def edges(xp, a):
    for offsets in ((0, 1), (1, 0)):
        padded = xp.edges_around(a)
        a = 0.25 * (_at(padded, 1, *offsets) + _at(padded, 1, *(-by for by in offsets))) + 0.5 * a
    soft = xp.edges_around(a)
    return abs(_at(soft, 1, 0, 1) - _at(soft, 1, 0, -1)) + abs(_at(soft, 1, 1, 0) - _at(soft, 1, -1, 0))
