"""Devito with OpenMP, two time levels, and the blocks that its autotuner finds."""

from functools import cache
from importlib.metadata import version

import devito
import numpy as np

from benchmarks.fusion import STEPS, arguments, checker
from benchmarks.harness.timing import timed


def start(settings):
    return f"Devito {version('devito')}"


def heat3(grid, given):
    u = devito.TimeFunction(name="u", grid=grid, space_order=2, save=devito.Buffer(2))
    return u, [devito.Eq(u.forward, u + 0.1 * u.laplace)]


def seismic(grid, given):
    _, _, speeds, wavelet, _, depth, source, receiver = given
    u = devito.TimeFunction(name="u", grid=grid, space_order=4, time_order=2, save=devito.Buffer(2))
    c = devito.Function(name="c", grid=grid)
    w, trace = (devito.Function(name=name, dimensions=(grid.time_dim,), shape=(STEPS,)) for name in ("w", "trace"))
    c.data[:], w.data[:], new = speeds, wavelet, grid.stepping_dim + 1
    return u, [
        devito.Eq(u.forward, 2 * u - u.backward + c * u.laplace),
        devito.Eq(u[new, depth, source], u[new, depth, source] + w),
        devito.Eq(trace, u[new, depth, receiver]),
    ]


def prepare(case, settings):
    given = arguments(case, settings)
    check, shape = checker(case, given), given[0].shape
    grid = devito.Grid(shape=shape, extent=tuple(n - 1.0 for n in shape), dtype=np.float32)
    u, equations = globals()[case](grid, given)
    operator, steps = devito.Operator(equations, subs=grid.spacing_map), {"time_m": 0, "time_M": STEPS - 1}
    u.data[:] = given[0]
    operator.apply(**steps)
    check(u.data[STEPS % 2])

    @cache
    def blocks():  # tuned when the other peers are asleep
        if case != "heat3":  # Devito blocks no loop of a 2-D grid
            return {}
        tuned = operator.arguments(time_m=0, time_M=400, autotune=("aggressive", "destructive"))
        return {name: int(size) for name, size in tuned.items() if "_blk" in name and name.endswith("size")}

    def measure():
        sizes = blocks()
        return timed(lambda: operator.apply(**steps, **sizes), settings)

    return measure
