"""A GPU's threads take halves eight at a time. That must show in the code, and not in the bits."""

import re
from functools import cache

import numpy as np
import pytest
from fuzz.schedules import forced

import krn
from krn.backends.cfamily import policy
from krn.backends.cfamily.compiling import source_of
from krn.backends.cfamily.grid import CUDA_SERVER
from krn.backends.cuda.emit import CUDA
from krn.backends.cuda.nvrtc import compile_cuda
from krn.compiler.signature import Variant
from support.halves import DTYPES, assert_same, assert_within_an_ulp
from support.machine import ROOT, as_gpu, require_backend
from support.sizes import sizes_of

BENCHMARKS = ROOT / "benchmarks" / "halves" / "halves.krn"
SOURCE = """
kernel shares(x: read bf16[M, N], top: read f32[M, N], by: read f32[M], y: write f32[M, N], sums: write f32[M])
    over (i in 0..M) {
    sums[i] = sum(f32(x[i, k]) for k in 0..N);
    for j in 0..N { y[i, j] = top[i, j] / by[i]; }
}"""
module = cache(lambda: krn.load(BENCHMARKS))
rng = np.random.default_rng(0)


@pytest.fixture
def gpu(backend):
    if backend == "cpu":
        pytest.skip("the cpu back end has no blocks of threads")
    with as_gpu(backend):
        yield


@pytest.mark.parametrize("length", [200, 203])
def test_softmax_and_layer_norm(gpu, length):
    x, w, b = (rng.normal(size=shape).astype(DTYPES["bf16"]) for shape in ((5, length), length, length))
    exact = x.astype("f8")
    found = module().softmax(x)
    assert_within_an_ulp(found, np.exp(exact) / np.exp(exact).sum(1, keepdims=True))
    normal = (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 1e-5)
    found = module().layer_norm(x, w, b)
    np.testing.assert_allclose(found.astype("f8"), normal * w.astype("f8") + b.astype("f8"), 2**-8, 1e-5)


@pytest.mark.parametrize(
    "shape", [(600, 520), (600, 768), (600, 1001), (513, 2560), (512, 8192), (300, 33001), (300, 40000)]
)
def test_many_rows_have_the_bits_of_one_thread(shape):
    require_backend("cuda")
    x, w, b = (rng.normal(size=own).astype(DTYPES["bf16"]) for own in (shape, shape[1], shape[1]))
    with forced(lambda *_: ()):
        plain = krn.compile(BENCHMARKS.read_text() + "// unscheduled", backend="cuda")
        expected = plain.softmax(x), plain.layer_norm(x, w, b), plain.rms_norm(x, w)
    own = krn.load(BENCHMARKS, backend="cuda")
    for found, wanted in zip((own.softmax(x), own.layer_norm(x, w, b), own.rms_norm(x, w)), expected, strict=True):
        assert_same(found, wanted)


def steps_for(kernel, **sizes):
    launch_shape = kernel.describe(**sizes)
    built = launch_shape.instance.build(Variant(launch_shape.checked, small=True))[0]
    return built, policy.schedule(built, sizes_of(launch_shape.signature, launch_shape.values), CUDA_SERVER).steps


def test_a_norm_over_both_axes_holds_its_row_and_a_long_row_leaves_room_for_another():
    assert ("serialize", "body", "j") in steps_for(module().layer_norm, T="bf16", M=16384, N=768)[1]
    assert ("serialize", "body", "j") not in steps_for(module().layer_norm, T="bf16", M=16, N=768)[1]
    assert ("bind", "body", "j", "thread", 512) in steps_for(module().softmax, T="bf16", M=2048, N=50257)[1]


def test_sums_and_quotients_keep_their_bits(gpu):
    """Quotients by one divisor come from its reciprocal, except where a step could overflow or underflow."""
    shape = 256, 2048
    top, by = (rng.integers(1 << 32, size=size, dtype="u4").view("f4") for size in (shape, shape[0]))
    with np.errstate(all="ignore"):
        top[::2], by[::2] = rng.normal(size=(128, 2048)), 2 ** rng.uniform(-31, 31, 128)
        top[::4] *= 2 ** rng.uniform(-110, 120, (64, 1))
        top[:, ::9], top[:, 1::64], by[:3] = 0.0, -0.0, [np.nextafter(np.float32(2), 0), 0, np.inf]
        x = rng.normal(size=shape).astype(DTYPES["bf16"])
        with forced(lambda *_: tuple(("bind", "body", loop, "thread", 64) for loop in "kj")):
            y, sums = krn.compile(SOURCE).shares(x, top, by)
        assert_same(y, top / by[:, None])
    with forced(lambda *_: ()):
        assert_same(sums, krn.compile(SOURCE).shares(x, top, by)[1])


def test_an_aligned_row_is_loaded_once_and_in_wide_accesses(nvrtc):
    built, steps = steps_for(module().softmax, T="bf16", M=16384, N=4096)
    source = source_of(built, CUDA_SERVER, CUDA, steps).text
    aligned = re.search(r"if \(aligned.*?\n    } else {", source, re.DOTALL)[0]
    counts = [aligned.count(text) for text in ("x[", "(const uint4*)&x[", "y[", "(uint4*)&y[", "expf(")]
    assert counts == [4 + 3, 4, 4 + 1, 4, 32]  # the source's lines are there as comments
    assert compile_cuda(source) and compile_cuda(source, "sm_75")
