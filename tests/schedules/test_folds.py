"""Searches, filters and folds by a function get the lanes, threads and tiles that sums do."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from fuzz.schedules import forced
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import krn
from krn.backends.cpu import policy
from krn.compiler.nest.describing import describe
from krn.compiler.signature import Variant, rounded
from krn.runtime.devices import choose
from support.sizes import sizes_of

SOURCE = Path(__file__).with_name("folds.krn")
rng = np.random.default_rng(0)


@pytest.fixture
def module(backend, monkeypatch):
    """OpenCL takes a GPU's schedules on any device."""
    if backend == "opencl":
        device = choose(backend)
        monkeypatch.setattr(device, "machine", replace(device.machine, serial=False))
    return krn.load(SOURCE)


def small(*shape):
    return rng.integers(0, 9, shape).astype("f4")


def cpu_schedule(name, part, **values):
    instance = krn.load(SOURCE)[name].specialize().instance
    kernel, _ = instance.build(Variant(instance.unproved(values), small=True))
    return "\n".join(
        describe(
            policy.choose(
                kernel,
                replace(sizes_of(instance.signature, values), part=tuple(map(rounded, part))),
                choose("cpu").target,
                16,
            ).nest
        )
    )


def test_the_folds_of_a_row_get_lanes():
    found = cpu_schedule("rows", [1024], H=1024, W=1024)
    assert [loop for loop in "abcde" if f"lanes along {loop}" not in found] == []
    assert "lanes along k" in cpu_schedule("largest", [1024], H=1024, W=1024)


def test_the_folds_of_one_long_row_get_threads():
    found = cpu_schedule("rows", [1], H=1, W=1 << 24)
    assert [loop for loop in "abcde" if f"{loop}.run" not in found] == []


@pytest.mark.parametrize(
    ("name", "axes"), [("nearest_other", 1), ("neighbours", 1), ("via", 2), ("together", 2), ("soft_product", 2)]
)
def test_products_are_tiled(name, axes):
    assert "product over d" in cpu_schedule(name, [1024] * axes, N=1024, D=64)


@pytest.mark.parametrize("shape", [(33, 71), (2, 300_001)])
def test_rows(module, shape):
    x = small(*shape)
    x[-1, -1] = 9
    first, seen, product, kept, soft = module.rows(x)
    assert_array_equal(first, x.argmax(1))
    assert_array_equal(module.largest(-x), x.argmax(1))
    assert_array_equal(seen, (x == 7).any(1))
    assert_array_equal(product, np.where(x > 3, -1, 1).prod(1))
    assert_array_equal(kept, np.where(x > 2, x, 0).sum(1))
    assert_allclose(soft, logsumexp(x.astype("f8"), 1))


def test_lanes_in_a_fold_under_a_guard_and_in_an_inner_range():
    x = rng.random((3, 500), "f4")
    with forced(lambda *_: (("bind", "body", "k", "vector", 0),)):
        module = krn.load(SOURCE, backend="cpu")
        assert_array_equal(module.across(x), np.tril((x[:, None] - x).argmax(2)))
        assert_array_equal(module.pooled(x, 2), (np.maximum(x[:, None, :-2], x[:, None, 1:-1]) + x[:, :-2]).max(2))


def test_columns(module):
    x = small(5003, 70)
    x[np.arange(70) * 71, np.arange(70)] = 9
    first, soft = module.columns(x)
    assert_array_equal(first, x.argmax(0))
    assert_allclose(soft, logsumexp(x.astype("f8"), 0))


def test_products(module):
    p = small(301, 37)
    distances, sums = ((p[:, None] - p) ** 2).sum(2), p[:, None] + p
    assert_array_equal(module.nearest_other(p), (distances + np.diag([np.inf] * len(p))).argmin(1))
    assert_array_equal(module.neighbours(p, 450), (distances < 450).sum(1))
    assert_array_equal(module.via(p), np.tril(sums.argmin(2)))
    assert_array_equal(module.together(p), (p > 4).astype("i4") @ (p > 4).T)
    assert_allclose(module.soft_product(p), logsumexp(sums.astype("f8"), 2))
