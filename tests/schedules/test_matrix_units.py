"""Products on matrix units have the bits of the unscheduled nest: on a CUDA device, and on simulated ones.

Simulating takes long, so all but a few of those cases need KRN_TEST_ALL=1.
"""

import os
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from krn.backends.cfamily.grid import cuda_machine
from krn.runtime.devices import choose
from support.machine import as_gpu, chosen_backends, require_backend
from support.products import SOURCE, arguments, assert_same_bits, launched, unscheduled
from support.simulated_cuda import simulated

CARDS = {"H100": (9, 0), "A100": (8, 0)}
TYPES = ["T=f16 S=f32", "T=bf16 S=f32", "T=f64 S=f64", "T=i8 S=i32"]
SHAPES = [
    "plain M=130 N=272 K=208",  # aligned, with partial tiles and batches
    "plain M=131 N=259 K=141",
    "plain M=9 N=8 K=2200",  # past a run
    "by_columns M=144 N=80 K=150",
    "layer B=2 M=70 N=33 K=48",
    "causal M=208 N=48",
    "upper M=200",
    "gathered M=70 N=64 K=80 V=9",
    "channels_last B=2 H=5 W=7 C=16 F=144",
    "channels_first B=2 H=9 W=11 C=5 F=20",
    "best_match M=70 N=150 K=32",
    "reduced M=40 N=50 K=70",
]
CASES = [
    *(f"{shape} {types}" for shape in SHAPES for types in TYPES),
    "plain M=1 N=1 K=5 T=f16 S=f32",
    "plain M=1 N=200 K=4500 T=bf16 S=f32",
    "plain M=20 N=20 K=40 T=u8 S=f32",
    "by_rows M=130 N=140 K=272 T=u8 U=i8 S=i32",
    "by_rows M=65 N=20 K=77 T=i8 U=u8 S=i32",
    "by_rows M=65 N=70 K=80 T=bf16 U=i8 S=f32",
    "in_place M=70 N=67 K=45 T=f64 S=f64",
]
USUAL = {
    ("H100", "plain M=130 N=272 K=208 T=f16 S=f32"),
    ("H100", "upper M=200 T=f64 S=f64"),
    ("A100", "channels_last B=2 H=5 W=7 C=16 F=144 T=i8 S=i32"),
}
IS_THOROUGH = "KRN_TEST_ALL" in os.environ
DEVICES = [*CARDS, *{"cuda"} & {*chosen_backends()}]


@contextmanager
def device(name):
    """With one multiprocessor, so that small launches get large tiles."""
    if name != "cuda":
        with simulated(replace(cuda_machine(*CARDS[name]), processors=1)):
            yield "cpu"  # any name will do
        return
    require_backend("cuda")
    if not choose("cuda").machine.f64_matrices:
        pytest.skip("the GPU lacks some matrix units")
    with as_gpu("cuda", processors=1):
        yield "cuda"


def compare(name, line, given):
    with device(name) as backend:
        found, steps = launched(line, given, backend)
        assert "tensorize" in [step[0] for step in steps]
        assert_same_bits(found, launched(line, given, backend, unscheduled)[0])
    return found


@pytest.mark.parametrize(
    ("name", "line"),
    [(name, line) for name in DEVICES for line in CASES if name == "cuda" or IS_THOROUGH or (name, line) in USUAL],
)
def test_a_product(name, line):
    given = arguments(line)
    found = compare(name, line, given)
    if "S=f32" in line and "best" not in found:  # the rounding is imitated, and could be wrong in both
        for key, expected in launched(line, given, "cpu")[0].items():
            np.testing.assert_allclose(found[key].astype("f8"), expected.astype("f8"), atol=2e-5 * abs(expected).max())


@pytest.mark.parametrize("types", TYPES[:3] if IS_THOROUGH else TYPES[1:2])
@pytest.mark.parametrize("name", DEVICES if IS_THOROUGH else [own for own in DEVICES if own != "H100"])
def test_extreme_values_under_a_mask(name, types):
    """Any bits but infinities and NaNs, in bands of like sizes; and then a few of those, mostly past the mask."""
    line, rng = f"causal M=70 N=64 {types}", np.random.default_rng(1)
    given = arguments(line)
    for key, axis in (("p", 0), ("v", 1)):
        dtype, shape = given[key].dtype, given[key].shape
        least, most = {"float16": (-26, 11), "bfloat16": (-135, 123), "float64": (-1076, 1019)}[dtype.name]
        bands = np.expand_dims(rng.integers(least, most, shape[axis]), 1 - axis)
        given[key] = (
            rng.normal(size=shape) * 2.0 ** (bands + rng.integers(-3, 3, shape)) * (rng.random(shape) < 0.8)
        ).astype(dtype)
    given["v"][[3, 40, 69], [5, 6, 7]] = np.inf, np.nan, -np.inf
    given["p"][[2, 50], [60, 10]] = np.nan, np.inf
    y = compare(name, line, given)["y"]
    assert np.isnan(y[40:, 6]).all() and not np.isnan(y[:40, 6]).all()


@pytest.mark.parametrize("name", [own for own in DEVICES if own == "cuda"])
def test_ranks_and_checks_keep_the_bits_of_halves(name, on_ranks):
    require_backend(name)
    on_ranks(3, f"""
        import ml_dtypes
        rng = np.random.default_rng(0)
        a, b, p = (rng.normal(size=own).astype(ml_dtypes.bfloat16) for own in [(301, 6500), (6500, 72), (301, 301)])
        for kernel, given in (("plain", (a, b)), ("reduced", (a, b)), ("causal", (p, b[:301]))):
            usual, full = (krn.load({str(SOURCE)!r}, check=level)[kernel] for level in ("bounds", "full"))
            results = usual(*given, S="f32"), full(*given, S="f32"), usual(*map(krn.buffer, given), S="f32").numpy()
            assert len({{own.tobytes() for own in results}}) == 1, kernel
    """, backend=name)  # fmt: skip
