"""Factorisations and iterations of many small steps: each a program, beside Numba's loops or JAX's."""

import time

import numpy as np

from benchmarks.harness.report import ratios, spread
from benchmarks.harness.suite import Peer, Suite
from benchmarks.harness.timing import LEAST_BATCHES, summarize

# For a trial, for the CPU and for the GPU.
SHAPES = {
    "cholesky": ((19, 19), (500, 500), (600, 600)),
    "lu": ((19, 19), (500, 500), (800, 800)),
    "substitute": ((19, 19), (1000, 1000), (1000, 1000)),
    "orthonormalize": ((23, 19), (400, 300), (1000, 400)),
    "shortest_paths": ((19, 19), (600, 600), (1500, 1500)),
    "gauss_seidel": ((19, 19), (300, 300), (300, 300)),
    "conjugate_gradients": ((19, 19), (128, 128), (128, 128)),
}


def inputs(case, settings):
    """The last holds the result."""
    random = np.random.default_rng(0)
    a = random.uniform(-1, 1, SHAPES[case][0 if settings.small else 1 + settings.gpu])
    if case in ("cholesky", "lu", "substitute"):
        a = a + a.T + 2 * len(a) * np.eye(len(a))
    if case == "shortest_paths":
        return (random.integers(1, 1000, a.shape, np.int32),)
    more = {"substitute": (a[0].copy(),), "orthonormalize": (np.zeros((a.shape[1],) * 2),)}
    return a, *more.get(case, ())


def is_right(case, given, result):
    a, lower = given[0], np.tril(result) if result.ndim == 2 else None
    match case:
        case "cholesky":
            return np.allclose(lower @ lower.T, a)
        case "lu":
            return np.allclose((np.tril(result, -1) + np.eye(len(a))) @ np.triu(result), a)
        case "substitute":
            return np.allclose(np.tril(a) @ result, given[1])
        case "orthonormalize":
            return np.allclose(result.T @ result, a.T @ a)
        case "shortest_paths":  # no step from the first point makes a way shorter, and none is shorter than its steps
            return np.array_equal(result[0], np.minimum(a[0], (result[0][:, None] + a).min(axis=0)))
        case "gauss_seidel":
            expected = a[:6, :9].copy()  # later rows and columns reach its corner only in a third sweep
            for _, y, x in np.ndindex(2, 4, 7):
                expected[y + 1, x + 1] = expected[y : y + 3, x : x + 3].mean()
            return np.allclose(result[:2, :2], expected[:2, :2])
    u = np.pad(result, 1)
    return np.allclose(4 * result - u[:-2, 1:-1] - u[2:, 1:-1] - u[1:-1, :-2] - u[1:-1, 2:], a, atol=1e-6)


def trial(case, settings, reset, solve, result):
    """`reset` gives the arguments for `solve`, off the clock. `solve` has ended when it returns."""
    assert is_right(case, inputs(case, settings), np.asarray(result(solve(*reset())))), "the result is wrong"

    def measure():
        samples = []
        while len(samples) < LEAST_BATCHES or sum(samples) < settings.budget:
            arguments, start = reset(), time.perf_counter()
            solve(*arguments)
            samples.append(time.perf_counter() - start)
        return summarize(samples)

    return measure


def suite(gpu):
    jax = {"JAX_PLATFORMS": "cuda" if gpu else "cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    peers = [Peer("krn", "benchmarks.solvers.with_krn", {"KRN_BACKEND": "cuda" if gpu else "cpu"})]
    peers += [] if gpu else [Peer("numba", "benchmarks.solvers.with_numba")]
    peers += [Peer("jax", "benchmarks.solvers.with_jax", jax, cases=None if gpu else ("conjugate_gradients",))]
    return Suite(
        cases=tuple(SHAPES),
        peers=tuple(peers),
        gpu=gpu,
        conclude=lambda table: spread("speed over the faster peer", ratios(table, ["numba", "jax"], "krn")),
    )
