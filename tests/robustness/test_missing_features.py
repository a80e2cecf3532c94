"""An OpenCL device that lacks something optional refuses just the kernels that need it."""

from dataclasses import replace

import numpy as np
import pytest

import krn
from krn.backends.cfamily.compiling import source_of
from krn.backends.cfamily.grid import ANY_GPU
from krn.backends.opencl.emit import OPENCL
from krn.compiler.signature import Variant
from krn.runtime.devices import choose
from support.machine import require_backend


class Lacking:
    def __init__(self, device, **changes):
        self._device = device
        vars(self).update(changes)

    def __getattr__(self, name):
        return getattr(self._device, name)


@pytest.mark.parametrize(
    ("changes", "statement", "message"),
    [
        ({"extensions": "cl_khr_int64_base_atomics"}, "y[i] = f32(f64(y[i]) * 0.1);", "lacks cl_khr_fp64"),
        ({"extensions": "cl_khr_fp64"}, "y[i] = y[i64(y[i])];", "lacks cl_khr_int64_base_atomics"),
        ({"single_fp_config": 1 << 7}, "y[i] *= 0.3;", "needs denormals in f32.*fast_math"),
        ({"single_fp_config": 1}, "y[i] /= 0.7;", "needs correctly rounded division.*fast_math"),
    ],
)
def test_a_missing_feature_is_named(monkeypatch, changes, statement, message):
    require_backend("opencl")
    device = choose("opencl")
    kernel = krn.compile(f"kernel k(y: readwrite f32[N]) over (i in 0..N) {{ {statement} }}", backend="opencl").k
    assert device.queue
    monkeypatch.setattr(device, "is_gpu", True)
    monkeypatch.setattr(device, "device", Lacking(device.device, **changes))
    with pytest.raises(krn.BackendError, match=message):
        kernel(np.zeros(4, "f4"))


def test_pyopencl_without_shared_virtual_memory(monkeypatch):
    require_backend("opencl")
    import pyopencl as cl

    class OldModule:
        def __getattr__(self, name):
            return getattr(cl if "svm" not in name.lower() else None, name)

    monkeypatch.setattr("krn.backends.opencl.queue.cl", OldModule())
    twice = krn.compile("kernel k(y: readwrite f32[N]) over (i in 0..N) { y[i] *= 2.0; }", backend="opencl").k
    x, y = krn.buffer(np.float32([1, 2])), krn.full(2, 3, "f32")
    twice(x), twice(y)
    assert (x.copy().numpy().tolist(), y[1]) == ([2, 4], 6)
    with pytest.raises(krn.BackendError, match="no shared virtual memory"):
        twice(krn.zeros(2, "f32", memory="shared"))


def test_a_buffer_past_the_largest_allocation_is_not_called_a_full_device(monkeypatch):
    require_backend("opencl")
    device = choose("opencl")
    monkeypatch.setattr(device, "limits", replace(device.limits, memory_bytes=2 * device.limits.memory_bytes))
    with pytest.raises(krn.BackendError, match=f"at most {device.limits.allocation_bytes:,} in one allocation"):
        device.allocate(device.device.global_mem_size + 4)
    with pytest.raises(krn.BackendError, match="out of memory"):
        device.allocate(device.limits.memory_bytes + 4)


def test_fast_math_asks_for_no_exact_arithmetic():
    source = "kernel k(y: readwrite f32[N]) over (i in 0..N) { y[i] /= 0.7; }"
    needs = []
    for fast_math in (False, True):
        built, _ = krn.compile(source).k.specialize().instance.build(Variant(frozenset(), fast_math=fast_math))
        needs.append(source_of(built, ANY_GPU, OPENCL).info["features"])
    assert needs == [["denormals", "division"], []]
