"""Fourier transforms against NumPy's in extended precision."""

import os
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from fuzz.trial import compile_with_nvrtc
from numpy.testing import assert_allclose, assert_array_equal

import krn
from krn import stdlib
from krn.backends.cfamily.grid import CUDA_GPU
from krn.stdlib.fourier_plans import Plan, tuning_for
from support.simulated_ranks import Job, simulate

pytestmark = pytest.mark.filterwarnings("error::krn.UnsplitWarning")
thorough = pytest.mark.skipif("KRN_TEST_ALL" not in os.environ, reason="needs KRN_TEST_ALL=1")


def noise(shape, dtype="D"):
    parts = np.random.default_rng(0).normal(size=(2, *np.atleast_1d(shape)))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def assert_close(found, name, x, axes=None, shape=None):
    """The error is within 4 times NumPy's. That may be 0 by luck, so it counts as at least about one rounding."""
    reference = getattr(np.fft, f"{name}n")
    theirs, exact = (reference(own, shape, axes) for own in (x, x.astype(np.result_type(x, np.longdouble))))
    assert (found.shape, found.dtype) == (theirs.shape, theirs.dtype)
    floor = np.finfo(found.dtype).eps * (0.25 if x.size < 100 else 0)
    assert np.linalg.norm(found - exact) <= 4 * max(np.linalg.norm(theirs - exact), floor * np.linalg.norm(exact))


def check(name, x, axes=None, shape=None):
    assert_close(getattr(stdlib, name)(x, axes, *[shape] * (shape is not None)), name, x, axes, shape)


@pytest.mark.parametrize("name", ["fft", "ifft"])
@pytest.mark.parametrize("length", [1, 2, 3, 5, 8, 16, 7 * 11, 97, 360, 1009, 1024, 2 * 101, 15000, 7 << 12])
def test_any_length(backend, name, length):
    check(name, noise(length))


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((30, 77), None),
        ((8, 9, 10), None),
        ((8, 9, 10), (-2,)),
        ((3, 103, 2, 5), (3, 1)),
        ((4096, 3), (0, 0)),
        ((5,), ()),
    ],
)
def test_any_axes(backend, shape, axes):
    check("fft", noise(shape), axes)


@pytest.mark.parametrize("shape", [(48, 100), (1 << 17,), (3, 10007)])
def test_single_precision(backend, shape):
    check("fft", noise(shape, "F"))


@thorough
@pytest.mark.parametrize("dtype", "FD")
@pytest.mark.parametrize("shape", [(1 << 20,), (1000, 1000), (2, 4096, 45), (90, 81, 72), (2 * 100003,), (7**5 * 30,)])
def test_large_transforms(backend, shape, dtype):
    """On a GPU they have kernels for their own lengths."""
    check("fft", x := noise(shape, dtype))
    check("ifft", x)
    check("rfft", x := noise(shape, dtype.lower()))
    check("irfft", np.fft.rfftn(x), tuple(range(len(shape))), shape)


@pytest.mark.parametrize("shape", [(1,), (2,), (9,), (1024,), (206,), (6, 15), (5, 4, 6)])
def test_real_numbers(backend, shape):
    axes = tuple(range(len(shape)))
    check("rfft", x := noise(shape, "d"))
    check("irfft", np.fft.rfftn(x), axes, shape)
    check("rfft", x, axes[::-1])


@pytest.mark.parametrize("shape", [None, (4, 7), (9, 20)])
def test_the_inverse_of_real_numbers_cuts_and_pads(backend, shape):
    check("irfft", noise((6, 5)), (0, 1), shape)


def test_other_inputs():
    check("fft", np.arange(12))
    check("fft", noise((10, 12))[::-1, ::2])
    assert stdlib.fft(np.ones((0, 4)), 1).shape == (0, 4)
    assert_array_equal(stdlib.fft(np.array(2j)), np.array(2j), strict=True)


def test_a_result_was_made_at_the_users_line():
    (spectrum := stdlib.fft(krn.buffer(noise(4)))).free()
    with pytest.raises(krn.KernelFault, match=r"made at .*test_fourier\.py"):
        spectrum.numpy()


@thorough
def test_options_of_a_large_transform(backend):
    x = noise((512, 1024), "F")
    assert_array_equal(stdlib.fft(krn.buffer(x), check="full").numpy(), stdlib.fft(x))
    assert np.linalg.norm(stdlib.fft(x, fast_math=True) - np.fft.fftn(x)) < 5e-7 * np.linalg.norm(np.fft.fftn(x))


def test_buffers_under_full_checks(backend):
    x = noise((6, 10), "d")
    spectrum = stdlib.rfft(krn.buffer(x), check="full")
    assert_array_equal(spectrum.numpy(), stdlib.rfft(x), strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: stdlib.fft(x, 2), r"the shape \(2, 1\), and so no axis 2"),
        (lambda x: stdlib.fft(x, 0.5), "axes must be an integer or a sequence of integers"),
        (lambda x: stdlib.fft(x, axis=0), "no parameter 'axis'; `axes` takes one axis or several"),
        (lambda x: stdlib.fft(x[:0]), "no transform of length 0"),
        (lambda x: stdlib.irfft(x), "no transform of length 0, which axis 1 would have"),
        (lambda x: stdlib.irfft(x, 0, (2, 2)), "a length for each of the 1 axes"),
        (lambda x: stdlib.rfft(x), "must hold real numbers, not c128"),
        (lambda x: stdlib.rfft(x.real, (0, 0)), "each only once"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(krn.LaunchError, match=message):
        call(np.ones((2, 1), "D"))


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "shape"), [(3, (20, 24, 9)), (4, (2 * 1009,))])
def test_ranks_give_the_same_bits(ranks, shape):
    x = noise(shape, "d")
    half = stdlib.rfft(x)
    expected = stdlib.fft(x), half, stdlib.irfft(half, shape=shape)

    def program(comm):
        held = krn.buffer(x, comm=comm)
        half = stdlib.rfft(held)
        for found, own in zip((stdlib.fft(held), half, stdlib.irfft(half, shape=shape)), expected, strict=True):
            assert found.numpy().tobytes() == own.tobytes()

    simulate(ranks, program)


@pytest.mark.parametrize("shape", [(1 << 16,), (32, 32, 64)])
def test_a_rank_takes_about_its_share(shape):
    x, job = noise(shape), Job(8)

    def program(comm):
        return sum(part.nbytes for _, part in stdlib.fft(krn.buffer(x, comm=comm)).local_parts())

    assert job.run(program) == [x.nbytes // 8] * 8
    assert max(sum(size for _, target, size in job.sent if target == rank) for rank in range(8)) <= 4 * x.nbytes // 8


@cache
def plan_for_a_gpu(shape, axis, dtype, min_fixed=0):
    """With little local memory, so that short lengths take two passes."""
    limits, element = SimpleNamespace(local_bytes=6 << 10, threads=256), np.dtype(dtype)
    gpu = SimpleNamespace(is_gpu=True, machine=CUDA_GPU, limits=limits)
    plan = Plan(shape, element, element, tuning_for(gpu, element, fast_math=False), is_split=False)
    with patch("krn.stdlib.fourier_plans._MIN_FIXED", min_fixed):
        plan.transform(axis, is_inverse=False)
    return krn.compile(plan.finished().source, backend="cpu").run, plan.values


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((5, 24, 3), "F"),
        *(pytest.param((3, length, 1), "D", marks=thorough) for length in (120, 125, 9 * 15 * 16)),
        pytest.param((1, 1 << 20, 1), "F", marks=thorough),
    ],
)
def test_the_fixed_passes_of_a_gpu(shape, dtype):
    (run, values), x = plan_for_a_gpu(shape, 1, dtype), noise(shape, dtype)
    run(x, y := np.empty_like(x), *values)
    assert_close(y, "fft", x, (1,))

    def program(comm):
        run(krn.buffer(x, comm=comm), found := krn.zeros(shape, x.dtype, comm=comm), *values)
        assert_array_equal(found.numpy(), y)

    if "KRN_TEST_ALL" in os.environ:
        simulate(2, program)


def test_a_plan_for_a_gpu_compiles(nvrtc):
    compile_with_nvrtc(plan_for_a_gpu((64,), 0, "F", min_fixed=100)[0])


PROGRAMS = """
import std.fft;
program there_and_back(u: readwrite c128[H, W], spectrum: write c128[H, W]) {
    fft.forward2(u);
    over (i in 0..H, j in 0..W) { spectrum[i, j] = u[i, j]; }
    fft.inverse2(u);
}
program real(x: readwrite f64[N], y: readwrite c128[N / 2 + 1]) {
    fft.forward_real(x.reshaped(1, N, 1), y.reshaped(1, N / 2 + 1, 1));
    fft.inverse_real(y.reshaped(1, N / 2 + 1, 1), x.reshaped(1, N, 1));
}
"""


@pytest.mark.parametrize("shape", [(1, 1), (12, 35), (101, 1000)])
def test_in_programs(backend, shape):
    u, spectrum = noise(shape), np.empty(shape, "D")
    krn.compile(PROGRAMS).there_and_back(u, spectrum)
    assert_allclose(spectrum, np.fft.fft2(noise(shape)), atol=1e-11)
    assert_allclose(u, noise(shape), atol=1e-14)


@pytest.mark.parametrize("length", [1 << 17, 10007, pytest.param(1000003, marks=thorough)])
def test_single_precision_in_programs(backend, length):
    u = noise(length, "F")
    krn.compile("import std.fft; program there(u: readwrite c64[N]) { fft.forward(u); }").there(u)
    assert_close(u, "fft", noise(length, "F"))


@pytest.mark.parametrize("length", [1, 30, 45])
def test_real_numbers_in_programs(length):
    x, y = noise(length, "d"), np.empty(length // 2 + 1, "D")
    krn.compile(PROGRAMS).real(x, y)
    assert_allclose(y, np.fft.rfft(noise(length, "d")), atol=1e-13)
    assert_allclose(x, noise(length, "d"), atol=1e-14)


@pytest.mark.slow
def test_programs_on_ranks_give_the_same_bits():
    module, expected = krn.compile(PROGRAMS), np.empty((24, 14), "D")
    module.there_and_back(noise((24, 14)), expected)

    def program(comm):
        spectrum = krn.empty((24, 14), "c128", comm=comm)
        module.there_and_back(krn.buffer(noise((24, 14)), comm=comm), spectrum)
        assert_array_equal(spectrum.numpy(), expected)

    simulate(3, program)
