"""A `reduce` into an array, or by a function: its values, and bits that no number of threads or ranks changes."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import krn
from krn.runtime.devices import host
from support.simulated_ranks import simulate

module = cache(lambda **options: krn.load(Path(__file__).with_name("kernels.krn"), **options))


def added(shape, indices, terms):
    result = np.zeros(shape, terms.dtype)
    np.add.at(result, indices, terms)
    return result


def expected(name, x):
    (h, w), (i, j) = x.shape, np.indices(x.shape)
    top, pairs = abs(x).sum(1, keepdims=True), lambda: np.tril(np.outer(x[:, 0], x[:, -1]), -1)
    return {
        "columns": lambda: [x.sum(0)],
        "columns_turned": lambda: [x.sum(0)],
        "rows": lambda: [x.sum(1)],
        "both": lambda: [x.sum(1), x.sum(0)],
        "extremes": lambda: [x.min(1), x.max(0)],
        "gram": lambda: [x.T @ x],
        "flat_gram": lambda: [np.tril(x.T @ x).ravel()],
        "scaled": lambda: [x * top, (x * top).sum(0), x.clip(0).sum(0)],
        "flux": lambda: [-np.diff(x, axis=0, prepend=0, append=0)],
        "pairs": lambda: [pairs().sum(1) - pairs().sum(0)],
        "pooled": lambda: [added(((h + 2) // 3, (w + 1) // 2), (i // 3, j // 2), x)],
        "cyclic": lambda: [added(w, i[:, 0] % w, x[:, 0])],
        "diagonals": lambda: [added(2 * h + w, 2 * i + j, x), added(h + w, j - i + h, x)],
        "own": lambda: [x.T],
        "channels": lambda: [np.outer([1, 3, 5], x.sum(0))],
        "guarded": lambda: [np.append(x[::2, 1:].sum(0), 0)],
        "hashed": lambda: [added(7, i * j % 7, x)],
        "running": lambda: [np.append(0, x.sum(0)[:-1])],
        "stored": lambda: [2 * x, x.sum(0)],
        "grouped": lambda: [added(4, i[:, 0] % 4, x[:, 0])],
    }[name]()


NAMES = [
    "columns", "columns_turned", "rows", "both", "extremes", "gram", "flat_gram", "scaled", "flux", "pairs", "pooled",
    "cyclic", "diagonals", "own", "channels", "guarded", "hashed", "running", "stored", "grouped",
]  # fmt: skip
SHAPE = (2100, 37)  # several runs of a product


def results(kernel, *arguments):
    found = kernel(*arguments)
    return [
        own.numpy() if isinstance(own, krn.Buffer) else own for own in (found if isinstance(found, tuple) else [found])
    ]


def whole_numbers(shape, dtype="f4"):
    return np.random.default_rng(0).integers(-9, 10, shape).astype(dtype)


@pytest.mark.parametrize("name", NAMES)
def test_values(backend, name):
    x = whole_numbers(SHAPE)
    for found, wanted in zip(results(getattr(module(), name), x), expected(name, x), strict=True):
        assert_array_equal(found, wanted)


@pytest.mark.filterwarnings("ignore::krn.UnsplitWarning")
@pytest.mark.parametrize("name", [*NAMES, "products", "moments", "line_moments"])
def test_any_number_of_ranks(backend, name):
    x = np.random.default_rng(1).standard_normal(40_000 if name == "line_moments" else SHAPE, "f4")

    def program(team):
        return [own.tolist() for own in results(getattr(module(), name), krn.buffer(x, comm=team))]

    (alone,) = simulate(1, program)
    assert simulate(3, program) == [alone] * 3
