"""Halide, with the fastest of a few schedules: line buffers, tiles, or all stages inlined."""

import time
from functools import partial
from importlib.metadata import version

import halide as hl

from benchmarks.fusion import arguments, checker
from benchmarks.fusion.by_slices import GAUSS
from benchmarks.harness.timing import timed

x, y, c = hl.Var("x"), hl.Var("y"), hl.Var("c")

# Where the producers are computed, a tile's width (None for whole rows) and height, and the rows done together.
SCHEDULES = (
    ("lines", None, 64, 1),
    ("lines", 1024, 128, 1),
    ("lines", 1024, 128, 4),
    ("tiles", 512, 16, 2),
    ("tiles", 256, 32, 1),
    ("inlined", None, 64, 1),
    ("inlined", None, 64, 4),
)


def start(settings):
    return f"Halide {version('halide')}"


def _func(value, *more):
    func = hl.Func()
    func[(x, y, *more)] = value
    return func


def _gray(rgb):
    return _func(sum(hl.f32(weight) * rgb[x, y, plane] for plane, weight in enumerate((0.299, 0.587, 0.114))))


# Each gives its output, and the producers that a schedule may store.


def hdiff(a, k):
    lap = _func(4 * a[x + 1, y + 1] - (a[x, y + 1] + a[x + 2, y + 1] + a[x + 1, y] + a[x + 1, y + 2]))

    def flux(i, j):
        difference = lap[x + 1, y + 1] - lap[x + 1 - i, y + 1 - j]
        return _func(hl.select(difference * (a[x + 2, y + 2] - a[x + 2 - i, y + 2 - j]) > 0, hl.f32(0), difference))

    fx, fy = flux(1, 0), flux(0, 1)
    return _func(a[x + 2, y + 2] - k[x, y] * (fx[x + 1, y] - fx[x, y] + fy[x, y + 1] - fy[x, y])), [lap]


def blur(a):
    rows = _func((a[x, y] + a[x + 1, y] + a[x + 2, y]) * hl.f32(1 / 3))
    return _func((rows[x, y] + rows[x, y + 1] + rows[x, y + 2]) * hl.f32(1 / 3)), [rows]


def unsharp(rgb):
    gray = _gray(rgb)
    columns = _func(sum(hl.f32(weight) * gray[x, y + k] for k, weight in enumerate(GAUSS)))
    soft = sum(hl.f32(weight) * columns[x + k, y] for k, weight in enumerate(GAUSS))
    ratio = _func((2 * gray[x + 3, y + 3] - soft) / gray[x + 3, y + 3])
    return _func(ratio[x, y] * rgb[x + 3, y + 3, c], c).bound(c, 0, 3), [gray, columns, ratio]


def harris(rgb):
    g, weights = _gray(rgb), list(enumerate((1, 2, 1)))
    gx = _func(sum(weight * (g[x + 2, y + j] - g[x, y + j]) for j, weight in weights) * hl.f32(0.125))
    gy = _func(sum(weight * (g[x + i, y + 2] - g[x + i, y]) for i, weight in weights) * hl.f32(0.125))
    window = [(x + i, y + j) for j in range(3) for i in range(3)]
    xx, yy, xy = (sum(p[at] * q[at] for at in window) for p, q in ((gx, gx), (gy, gy), (gx, gy)))
    return _func(xx * yy - xy * xy - hl.f32(0.04) * (xx + yy) * (xx + yy)), [g, gx, gy]


def _compiled(case, arrays, place, width, height, rows):
    target, inputs = hl.get_host_target(), [hl.ImageParam(hl.Float(32), array.ndim) for array in arrays[:-1]]
    lanes, side = target.natural_vector_size(hl.Float(32)), arrays[-1].shape[-1]
    out, producers = globals()[case](*inputs)
    column, strip, row, lane = map(hl.Var, ("column", "strip", "row", "lane"))
    guard = hl.TailStrategy.GuardWithIf
    out.split(x, column, x, min(width or side, side)).split(y, strip, y, min(height, side))
    out.split(y, y, row, rows, guard).split(x, x, lane, lanes)
    out.reorder(lane, row, x, *[c] * (arrays[-1].ndim == 3), y, column, strip)
    out.vectorize(lane).unroll(row).parallel(strip)
    for producer in producers if place != "inlined" else ():
        producer.store_at(out, column).compute_at(out, y if place == "lines" else column)
        producer.align_storage(x, lanes).vectorize(x, lanes)
    return partial(hl.Pipeline(out).compile_to_callable(inputs, target), *map(hl.Buffer, arrays))


def _seconds(run):
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def prepare(case, settings):
    arrays = arguments(case, settings)
    check, candidates = checker(case, arrays), {}
    for schedule in SCHEDULES:
        if schedule[0] == "inlined" and case in ("unsharp", "harris"):  # far slower
            continue
        run = _compiled(case, arrays, *schedule)
        arrays[-1].fill(0)
        try:
            run()
        except hl.HalideError:  # a window that slides by several rows may start before the input does
            continue
        check(arrays[-1])
        candidates[schedule] = run

    def measure():  # Only now are the other peers asleep.
        best = min(candidates, key=lambda schedule: min(_seconds(candidates[schedule]) for _ in range(3)))
        return timed(candidates[best], settings)

    return measure
