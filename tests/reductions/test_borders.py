"""Borders on `reduce`, against `numpy.pad`'s indices, and on ranks."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import krn
from support.simulated_ranks import simulate

PADS = {"wrap": "wrap", "clamp": "edge", "mirror": "reflect", "zero": "constant"}
OFFSETS = [(0, 0), (-1, 0), (1, 2)]
STENCIL = """kernel k(x: read f32[H, W], s: reduce(+) f32[H, W] border RULE) over (i in 0..H, j in 0..W) {
    s[i, j] += x[i, j];
    s[i - 1, j] += x[i, j];
    s[i + 1, j + 2] += x[i, j];
}"""
DEPOSIT = """kernel k(at: read i32[N], low: read i32[N], s: reduce(+) i32[M] @ [low[i]..low[i] + 3] border RULE)
    over (i in 0..N) { for k in 0..2 { s[at[i] + k] += 1; } }"""


def numbers(shape, rule, pad):
    """For each index, which element it means, counted from 1. None is 0."""
    return np.pad(np.arange(1, np.prod(shape) + 1).reshape(shape), pad, PADS[rule])


@pytest.mark.parametrize("rule", PADS)
def test_a_scattered_stencil_is_a_fold_with_the_same_bits_on_ranks(backend, rule):
    kernel = krn.compile(STENCIL.replace("RULE", rule)).k
    assert kernel.specialize().instance.methods.folded == {"s"}
    for height, width in ((1, 1), (21, 37)):
        x = np.random.default_rng(0).integers(1, 99, (height, width)).astype("f4")
        wanted, targets = np.zeros(x.size + 1), numbers(x.shape, rule, 2)
        for down, right in OFFSETS:
            np.add.at(wanted, targets[2 + down :, 2 + right :][:height, :width], x)
        assert_array_equal(kernel(x).ravel(), wanted[1:])

    def program(communicator):
        return kernel(krn.buffer(x / 7, comm=communicator)).numpy().tobytes()

    assert simulate(3, program) == [kernel(x / 7).tobytes()] * 3


@pytest.mark.parametrize("rule", ["wrap", "zero"])
def test_indices_and_windows_from_data_on_ranks(rule):
    kernel, at = krn.compile(DEPOSIT.replace("RULE", rule)).k, np.arange(-9, 30, dtype="i4")
    wanted = np.bincount(numbers((20,), rule, 11)[np.r_[at, at + 1] + 11])[1:].tolist()

    def program(communicator):
        return kernel(*(krn.buffer(at, comm=communicator) for _ in "ab"), M=20).numpy().tolist()

    assert simulate(3, program) == [wanted] * 3


def test_a_wrapped_shift_needs_no_fold():
    source = "kernel k(x: read f32[N], s: reduce(+) f32[N] border wrap) over (i in 0..N) { s[i + 1] += x[i]; }"
    assert krn.compile(source).k.specialize().instance.methods.direct == {"s"}


def test_a_part_at_the_edge_touches_only_the_rows_that_it_wraps_to():
    launch_shape = krn.compile(STENCIL.replace("RULE", "wrap")).k.describe(H=100, W=50)
    writes = launch_shape.footprints(((0, 25), (0, 50)))["s"].writes
    assert {row for rows, _ in writes for row in range(*rows)} == {*range(26), 99}
