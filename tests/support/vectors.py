"""Vectors for property tests of the standard library."""

import numpy as np
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from krn.stdlib.tiles import TILE

# Around a work-item's run, a group, and one and two tiles.
EDGES = [0, 1, *(size + step for size in (15, 128, TILE, 2 * TILE) for step in (-1, 0, 1))]


def at_any_length(test):
    """Runs a test, whose last parameters are `length` and `seed`, at each of the edges and at some other lengths."""
    for length in EDGES:
        test = example(length=length, seed=length)(test)
    test = given(length=st.integers(0, 5 * TILE), seed=st.integers(0, 2**32))(test)
    quiet = list(HealthCheck)
    return settings(max_examples=6, deadline=None, derandomize=True, database=None, suppress_health_check=quiet)(test)


def ordinary(dtype, shape, seed):
    """Integers from all of their range, or floats from 0 to 1."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < rng.choice([0.01, 0.5, 0.99])
    if dtype.kind == "f":
        return rng.random(shape, dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def awkward(dtype, length, seed):
    """Any bits at all, with many repeats of the type's special values."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        special = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, -np.nan, np.finfo(dtype).smallest_subnormal]
    else:
        special = [0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max]
    anything = ordinary(f"u{dtype.itemsize}", length, seed).view(dtype)
    return np.where(rng.random(length) < 0.3, rng.choice(np.array(special, dtype), length), anything)
