"""Threads that share a row give the bits of one thread, whatever their number."""

import numpy as np
import pytest
from fuzz.schedules import forced
from numpy.testing import assert_array_equal

import krn
from support.machine import as_gpu

SOURCE = """
kernel rows(x: read f32[M, N], whole: write i64[M], at: write i64[M], total: write f32[M]) over (i in 0..M) {
    whole[i] = sum(i64(100.0 * x[i, p]) for p in 0..N);
    at[i] = argmax(x[i, q] for q in 0..N);
    total[i] = sum(x[i, r] for r in 0..N);
}
kernel product(a: read f64[M, K], b: read f64[K, N], c: write f64[M, N]) over (i in 0..M, j in 0..N) {
    c[i, j] = sum(a[i, k] * b[k, j] for k in i..K);
}"""
rng = np.random.default_rng(0)


@pytest.fixture
def gpu(backend):
    if backend == "cpu":
        pytest.skip("the cpu back end has no blocks of threads")
    with as_gpu(backend):
        yield


def under(steps, name, *arguments):
    with forced(lambda *_: steps):
        return krn.compile(SOURCE)[name](*arguments)


@pytest.mark.parametrize("threads", [4, 128])
def test_folds(gpu, threads):
    x = rng.normal(size=(3, 2500)).astype("f4")
    whole, at, total = under(tuple(("bind", "body", loop, "thread", threads) for loop in "pqr"), "rows", x)
    assert_array_equal(whole, (100 * x).astype("i8").sum(1))
    assert_array_equal(at, x.argmax(1))
    assert_array_equal(total, under((), "rows", x)[2])


def test_a_product_keeps_its_bits_on_matrix_units(gpu):
    a, b = rng.normal(size=(70, 1100)), rng.normal(size=(1100, 35))
    steps = [("stage_operands", "body", "k", ("i",), ("j",), 8), ("split", "body", "i", 32), ("split", "body", "j", 16)]
    steps += (("bind", "body", axis, role, count) for axis in "ij" for role, count in (("thread", 8), ("unroll", 2)))
    assert_array_equal(under(tuple(steps), "product", a, b), under((), "product", a, b))
