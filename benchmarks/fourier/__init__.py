"""Complex transforms over all axes, out of place. Each call allocates its result."""

from functools import partial
from math import prod
from statistics import geometric_mean

import numpy as np

from benchmarks.harness.suite import Peer, Suite
from benchmarks.harness.timing import timed

SHAPES = {"line": (1 << 20,), "square": (2048, 2048), "cube": (256, 256, 256), "1000x1000": (1000, 1000)}
SMALL = {"line": (1 << 13,), "square": (32, 32), "cube": (8, 8, 8), "1000x1000": (20, 20)}
DTYPES = {"c64": np.complex64, "c128": np.complex128}
CASES = tuple(f"{shape}-{dtype}" for dtype in DTYPES for shape in SHAPES)


def checked(case, settings, transform, to_device=np.asarray, to_host=np.asarray, wait=lambda: None):
    """The input is a product of one vector for each axis, so its transform is the product of theirs."""
    name, dtype = case.split("-")
    rng, shape = np.random.default_rng(0), (SMALL if settings.small else SHAPES)[name]
    vectors = [rng.normal(size=2 * length).view(np.complex128) for length in shape]
    x, expected = (
        prod(np.ix_(*(own.astype(DTYPES[dtype]) for own in factors))) for factors in (vectors, map(np.fft.fft, vectors))
    )
    run = partial(transform, to_device(x))
    error = np.linalg.norm(to_host(run()) - expected) / np.linalg.norm(expected)
    assert error < 10 * np.finfo(x.dtype).eps, f"the error is {error:.1e}"
    return partial(timed, run, settings, wait=wait, bytes_moved=2 * x.nbytes)


def _mean_speed(ours, theirs, table):
    if ratios := [row[theirs].seconds / row[ours].seconds for row in table.values() if {ours, theirs} <= row.keys()]:
        yield f"krn has {geometric_mean(ratios):.2f} times the speed of {theirs}, in geometric mean"


def suite(backend, other):
    ours = Peer(f"krn-{backend}", "benchmarks.fourier.with_krn", {"KRN_BACKEND": backend})
    peers = ours, Peer(other, f"benchmarks.fourier.with_{other}")
    return Suite(CASES, peers, gpu=backend != "cpu", conclude=partial(_mean_speed, ours.name, other))
