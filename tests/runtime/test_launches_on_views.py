"""A launch on views gives the bits of the launch on copies of them, and changes nothing else of their buffers."""

import os
import random
import warnings
from functools import cache
from itertools import cycle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import krn
from krn.backends.cuda.emit import emit
from krn.backends.cuda.nvrtc import compile_cuda
from krn.compiler.signature import Variant
from support.machine import as_gpu
from support.simulated_ranks import simulate
from support.views import embedding

SEEDS = int(os.environ.get("KRN_TEST_SEEDS", "1"))
SOURCE = """
kernel stream(a: read f32[N], b: write f32[N]) over (i in 0..N) { b[i] = 2.0 * a[i]; }
kernel bytes(a: read u8[H, W], b: readwrite u8[H, W]) over (y in 0..H, x in 0..W) { b[y, x] += a[y, x]; }
kernel wraps(a: read f32[H, W] border wrap, b: write f32[H, W]) over (y in 0..H, x in 0..W) {
    b[y, x] = a[y - 1, x] + a[y + 2, x] + a[y, x - 1] + a[y, x + 1]; }
kernel points(a: read f64[N, 3] border clamp, b: write f64[N, 3]) over (i in 0..N) {
    for c in 0..3 { b[i, c] = a[i + 1, 2 - c]; } }
kernel flip(a: read i32[H, W], b: write i32[W, H]) over (y in 0..H, x in 0..W) { b[x, y] = a[y, x]; }
kernel product(a: read f32[H, N], b: read f32[N, W], c: write f32[H, W]) over (y in 0..H, x in 0..W) {
    c[y, x] = sum(a[y, k] * b[k, x] for k in 0..N); }
kernel margins(a: read f32[H, W], columns: reduce(+) f32[W], total: reduce(+) f32, top: reduce(max) f32[H])
    over (y in 0..H, x in 0..W) { columns[x] += a[y, x] / 3.0; total += a[y, x] / 3.0; top[y] = max(top[y], a[y, x]); }
kernel count(a: read i32[N], counts: reduce(+) i32[W], sums: reduce(+) f32[W]) over (i in 0..N) {
    counts[a[i] % W] += 1; sums[a[i] % W] += 0.5; }
kernel count_bytes(a: read i32[N], counts: readwrite u8[W], scale: read i32) over (i in 0..N) {
    counts[(a[i] * scale) % W] += 1; }
"""
KERNELS = {
    "stream": "f4:N f4:N",
    "bytes": "u1:HW u1:HW",
    "wraps": "f4:HW f4:HW",
    "points": "f8:N3 f8:N3",
    "flip": "i4:HW i4:WH",
    "product": "f4:HN f4:NW f4:HW",
    "margins": "f4:HW f4:W f4: f4:H",
    "count": "i4:N i4:W f4:W",
    "count_bytes": "i4:N u1:W i4:",
}


@cache
def module(backend, check):
    return krn.compile(SOURCE, backend=backend, check=check)


def check_kernel(name, seed, communicator, backend, check="bounds"):
    warnings.simplefilter("ignore", krn.UnsplitWarning)
    choose, rng, kernel = random.Random(f"{name} {seed}"), np.random.default_rng(seed), module(backend, check)[name]
    sizes = {"H": choose.choice([5, 64]), "W": choose.choice([7, 128]), "N": choose.choice([9, 200]), "3": 3}
    arrays, indices = [], []
    for dtype, dims in (each.split(":") for each in KERNELS[name].split()):
        shape, index = embedding(choose, [sizes[dim] for dim in dims])
        arrays.append(np.array(rng.integers(0, 100, shape), dtype))
        indices.append(index)
    buffers = [krn.buffer(array, comm=communicator) for array in arrays]
    copies = [krn.buffer(array[index], comm=communicator) for array, index in zip(arrays, indices, strict=True)]
    for _ in range(3):
        kernel(*(buffer.view[index] for buffer, index in zip(buffers, indices, strict=True)))
        kernel(*copies)
    for array, index, buffer, copy in zip(arrays, indices, buffers, copies, strict=True):
        array[index] = copy.numpy()
        assert_array_equal(buffer.numpy(), array, f"seed {seed}, {indices}")


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("ranks", [1, 4])
def test_any_slicing(backend, name, ranks):
    for seed in range(10 * ranks, 10 * ranks + SEEDS):
        simulate(ranks, lambda communicator, seed=seed: check_kernel(name, seed, communicator, backend))


@pytest.mark.parametrize("name", ["stream", "bytes", "product", "margins"])
def test_with_the_schedules_of_a_gpu(backend, name):
    if backend != "opencl":
        pytest.skip("only OpenCL runs them on a processor")
    with as_gpu(backend):
        for seed in range(SEEDS):
            simulate(2, lambda communicator, seed=seed: check_kernel(name, seed, communicator, backend, "off"))


@pytest.mark.parametrize("name", ["wraps", "margins"])
def test_full_checks_raise_no_false_alarm(backend, name):
    for seed in range(SEEDS):
        simulate(3, lambda communicator, seed=seed: check_kernel(name, seed, communicator, backend, "full"))


@pytest.mark.parametrize("name", KERNELS)
def test_nvrtc_compiles(nvrtc, name):
    instance = module("cpu", "bounds")[name].specialize().instance
    kinds = cycle(["rows", "stepped", "part", "strided"][len(name) % 4 :])
    names = [accessor.name for accessor in instance.signature.accessors]
    variant = Variant(addressing=tuple(zip(names, kinds, strict=False)), shifted=frozenset(names), small=True)
    source = emit(instance.build(variant)[0])
    assert "offset" in source and compile_cuda(source)


def test_a_history_is_shared_out_along_its_rows():
    """Each rank then works on every step, and holds one block."""
    wraps = module("cpu", "bounds").wraps

    def program(communicator):
        history = krn.zeros((30, 64, 8), "f32", comm=communicator)
        history.view[0].fill(1)
        for t in range(1, 30):
            wraps(history.view[t - 1], history.view[t])
        assert [part.shape for _, part in history.local_parts()] == [(30, 16, 8)]
        assert len(history.store.placement.blocks) == 1 and history[29, 0, 0] == 4.0**29

    simulate(4, program)


def test_a_window_from_data():
    source = """kernel take(at: read i64[N], x: read f32[M] @ [at[i]..at[i] + 1], y: write f32[N])
        over (i in 0..N) { y[i] = x[at[i]]; }"""
    take, values, at = krn.compile(source).take, np.arange(200, dtype="f4").reshape(100, 2), np.arange(40) // 2

    def program(communicator):
        places, x = krn.buffer(at, comm=communicator), krn.buffer(values, comm=communicator)
        for index in (np.s_[::-3, 1], np.s_[30:, 0]):
            for start in (0, 20):
                assert_array_equal(
                    take(places.view[start : start + 20], x.view[index]).numpy(), values[index][at[start : start + 20]]
                )

    simulate(3, program)
