"""Halves in buffers, files, other libraries' arrays and the standard library."""

import pickle
import sys
from functools import cache

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import krn
from krn import stdlib
from support.halves import DTYPES, all_values, assert_same, assert_within_an_ulp, both_halves
from support.processes import output_of
from support.simulated_ranks import simulate

SOURCE = "kernel scale<T>(x: read T[N], by: T, y: write T[N]) over (i in 0..N) { y[i] = x[i] * by; }"
scale = cache(lambda: krn.compile(SOURCE).scale)
rng = np.random.default_rng(0)


@both_halves
def test_buffers(dtype):
    b, past_a_tie = krn.full(4, 0.1, dtype.name), 1 + float(np.spacing(dtype.type(1))) / 2 + 2**-40
    assert b.dtype == dtype and b.view[0] == 0.1 and b.view[0].item() == float(dtype.type(0.1))
    b.view[1].fill(past_a_tie)
    b[2:] = np.array([past_a_tie, 3.0])
    assert b.numpy()[1] == b.numpy()[2] > 1
    assert_same(b.astype("f64").astype(dtype).numpy(), b.numpy())
    assert_same(pickle.loads(pickle.dumps(b)).numpy(), b.numpy())
    with pytest.raises(krn.LaunchError, match=r"expected i32, got b?f16"):
        krn.zeros(4, "i32")[...] = b.numpy()


@both_halves
def test_value_parameters(dtype):
    x = np.ones(3, dtype)
    for _ in range(3):  # later calls take the fast path
        for by in (0.1, 3, np.float32(0.7), dtype.type(-2.5)):
            assert_same(scale()(x, by), x * dtype.type(by))
    with pytest.raises(krn.LaunchError, match="does not fit"):
        scale()(x, 1e39)


@both_halves
def test_files(dtype, tmp_path):
    x, records = all_values(dtype), np.zeros(3, np.dtype([("k", "u1"), ("v", dtype, 2), ("w", "f4")], align=True))
    records["v"] = 1.5

    def program(communicator):
        krn.buffer(x, comm=communicator).write_npy(tmp_path / "x.npy")
        krn.write_hdf5(tmp_path / "x.h5", {"x": krn.buffer(x, comm=communicator)})
        assert_same(krn.read_npy(tmp_path / "x.npy", comm=communicator).numpy(), x)
        assert_same(krn.read_hdf5(tmp_path / "x.h5", "x", comm=communicator).numpy(), x)

    simulate(2, program)
    assert_same(scale()(np.load(tmp_path / "x.npy"), 1), x)
    with h5py.File(tmp_path / "x.h5") as file:
        assert_same(file["x"][...].astype("f4"), x.astype("f4"))
    krn.buffer(records).write_npy(tmp_path / "r.npy")
    krn.write_hdf5(tmp_path / "r.h5", {"r": krn.buffer(records)})
    for found in (krn.read_npy(tmp_path / "r.npy"), krn.read_hdf5(tmp_path / "r.h5", "r")):
        assert found.numpy().tobytes() == records.tobytes() and found.dtype == records.dtype
    with pytest.raises(krn.LaunchError, match="astype"):
        krn.write_vtk(tmp_path / "x.vtkhdf", {"x": krn.zeros((2, 2), dtype)})


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_tensors(backend, name):
    torch = pytest.importorskip("torch")
    x = torch.randn(100, device="cuda" if backend == "cuda" else "cpu").to(getattr(torch, name))
    y = torch.empty_like(x)
    for _ in range(3):
        krn.compile(SOURCE).scale(x, 3, y.zero_())
        assert torch.equal(y, x * 3)
    assert torch.equal(torch.from_dlpack(krn.buffer(x)).cpu(), x.cpu())


def test_cupy(backend):
    if backend != "cuda":
        pytest.skip("CuPy needs CUDA")
    cupy = pytest.importorskip("cupy")
    for dtype in list(DTYPES.values())[: 1 + (int(cupy.__version__.partition(".")[0]) >= 14)]:
        x = rng.normal(size=100).astype(dtype)
        krn.compile(SOURCE).scale(cupy.asarray(x), 3, y := cupy.zeros(100, dtype))
        assert_same(y.get(), x * dtype.type(3))


WITHOUT_ML_DTYPES = f"""
import sys
sys.modules["ml_dtypes"] = None
import numpy as np, krn
from krn.cli.main import main

b = krn.buffer([0.1, 2.0, -3.0]).astype("bf16")
b[1:] = [2.5, -4]
y = krn.compile({SOURCE!r}).scale(b, 2)
y.write_npy("y.npy")
print(y.dtype, np.asarray(y, "f4").tolist(), krn.stdlib.sum(y).item(), y.view[0] == 0.2)
open("k.krn", "w").write({SOURCE!r})
main(["run", "k.krn", "x=y.npy", "by=0.5", "--format", "json"])
"""


def test_bf16_without_ml_dtypes(tmp_path):
    printed = output_of([sys.executable, "-c", WITHOUT_ML_DTYPES], cwd=tmp_path)
    assert printed.startswith("|V2 [0.2001953125, 5.0, -8.0] -2.796875 True")
    assert "[0.1,2.5,-4.0]" in "".join(printed.split())


@pytest.mark.slow
def test_the_standard_library(backend):
    dtype = DTYPES["f16" if backend == "opencl" else "bf16"]
    x = rng.random(20_000).astype(dtype)
    exact, a = x.astype("f8"), x[:6000].reshape(20, 300)
    assert_within_an_ulp(stdlib.sum(x), exact.sum())
    assert_within_an_ulp(stdlib.dot(x, x), exact @ exact)
    assert_within_an_ulp(stdlib.inclusive_scan(x), exact.cumsum())
    assert_within_an_ulp(stdlib.gemm(a, a.T.copy(), alpha=0.1), 0.1 * a.astype("f8") @ a.astype("f8").T)
    assert_array_equal(stdlib.histogram(x, 7)[0], np.histogram(x.astype("f4"), 7)[0])
    assert stdlib.argmax(x) == exact.argmax()
    keys = rng.permutation(all_values(dtype))
    with np.errstate(invalid="ignore"):
        assert_array_equal(stdlib.argsort(keys), np.argsort(keys.astype("f4"), kind="stable"))
