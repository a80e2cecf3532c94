"""Gradients of time loops: `vjp`, beside an adjoint that is written by hand and beside JAX, both with checkpoints."""

from math import isqrt

import numpy as np

from benchmarks.gradients.by_slices import losses
from benchmarks.harness.report import ratios, spread
from benchmarks.harness.suite import Peer, Suite
from benchmarks.harness.timing import timed

# The side and the steps: for a trial, for the CPU and for the GPU.
_GRID = (24, 12), (512, 200), (4096, 200)
SIZES = {
    "wave": _GRID,
    "long_wave": ((24, 120), (512, 2000), (4096, 2000)),
    "heat": _GRID,
    "maxwell": _GRID,
    "shallow_water": _GRID,
    "shot": _GRID,
    "solve": ((24, 6), (512, 42), (4096, 42)),
    "bodies": ((24, 6), (1024, 20), (8192, 20)),
}
_TRIAL = 0


def program_of(case):
    return case.removeprefix("long_")


def inputs(case, size):
    """The gradient is by the first."""
    (side, steps), random = SIZES[case][size], np.random.default_rng(0)
    c = 0.4 + 0.1 * random.random(side if case == "bodies" else (side, side), np.float32)
    if case == "shot":
        at, ears = (random.integers(0, side, (count, 2), np.int32) for count in (4, side // 4))
        return c, at, random.random((steps, len(at)), np.float32) - 0.5, ears
    return c, random.random((side, 3 if case == "bodies" else side), np.float32) - 0.5, steps


def segment_of(steps):
    """The peers checkpoint this often: the divisor nearest to the best length for two fields."""
    return min((own for own in range(1, steps + 1) if not steps % own), key=lambda own: abs(own - isqrt(2 * steps)))


def _loop(step, state, steps):
    outputs = []
    for t in range(steps):
        state, output = step(state, t)
        outputs.append(output)
    return state, np.array(outputs)


def _added(array, index, values):
    np.add.at(array := array.copy(), index, values)
    return array


def _slope(case, given, direction):
    """Along the direction, exactly: by a complex step."""
    loss = losses(np, _loop, _added)[program_of(case)]
    wide = [own.astype(float) if getattr(own, "dtype", None) == np.float32 else own for own in given]
    return loss(wide[0] + 1e-30j * direction, *wide[1:]).imag / 1e-30


def trial(case, settings, prepared, to_numpy, wait=lambda: None):
    """`prepared` takes the inputs, and gives a function that computes the gradient."""
    given = inputs(case, _TRIAL)
    found = to_numpy(prepared(*given)()).astype(float)
    assert np.isclose((found * found).sum(), _slope(case, given, found), rtol=1e-3), "the gradient is wrong"
    run = prepared(*inputs(case, _TRIAL if settings.small else 1 + settings.gpu))
    assert np.isfinite(to_numpy(run())).all(), "the gradient is not finite"
    return lambda: timed(run, settings, wait=wait)


def _conclusions(table):
    yield from spread("speed over JAX", ratios(table, ["jax"], "krn"))
    if all("krn" in table.get(case, ()) for case in ("wave", "long_wave")):
        growth = table["long_wave"]["krn"].seconds / table["wave"]["krn"].seconds
        yield f"ten times the steps take {growth:.1f}x the time"


def suite(gpu):
    jax = {"JAX_PLATFORMS": "cuda" if gpu else "cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    backend = {"KRN_BACKEND": "cuda" if gpu else "cpu"}
    peers = (
        Peer("krn", "benchmarks.gradients.with_krn", backend),
        Peer("by-hand", "benchmarks.gradients.by_hand", backend, cases=("wave",)),
        Peer("jax", "benchmarks.gradients.with_jax", jax, cases=tuple(own for own in SIZES if own != "long_wave")),
    )
    return Suite(cases=tuple(SIZES), peers=peers, gpu=gpu, conclude=_conclusions)
