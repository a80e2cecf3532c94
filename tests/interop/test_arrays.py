"""Other libraries' arrays go in and out without a copy, and their work keeps its order with ours."""

import gc

import numpy as np
import pytest

import krn
from krn import stdlib
from support.machine import require_backend, require_torch

SOURCE = """
kernel twice(x: read f32[N], y: write f32[N]) over (i in 0..N) { y[i] = 2.0 * x[i]; }
kernel number(a: write f32[H, W]) over (y in 0..H, x in 0..W) { a[y, x] = f32(y * W + x); }
kernel total(x: read f32[N], s: reduce(+) f64) over (i in 0..N) { s += f64(x[i]); }
"""


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Unversioned:
    """Its capsules are from before DLPack 1.0, which cannot say that they are read-only."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class OnlyCudaInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


def copied_bytes():
    return krn.stats()["bytes_to_device"] + krn.stats()["bytes_from_device"]


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    require_backend(request.param)
    return request.param


@pytest.fixture
def torch():
    return require_torch()


@pytest.fixture
def cuda():
    require_backend("cuda")
    return krn.compile(SOURCE, backend="cuda")


def test_dlpack_both_ways():
    mod, x, y = krn.compile(SOURCE), np.arange(5, dtype="f4"), np.zeros(10, "f4")
    x.flags.writeable = False  # as JAX's are
    mod.twice(OnlyDLPack(x), OnlyDLPack(y[::2]))
    assert y[::2].tolist() == [0, 2, 4, 6, 8]
    with pytest.raises(krn.LaunchError, match="read-only"):
        mod.twice(y[:5], OnlyDLPack(x))
    buffer = krn.zeros(5, "f32")
    shared = np.from_dlpack(buffer)
    mod.twice(x, buffer)
    del buffer
    gc.collect()
    assert shared.tolist() == [0, 2, 4, 6, 8]


def test_a_new_buffer_is_shared_where_the_other_library_can_use_it(place, torch, monkeypatch):
    monkeypatch.setenv("KRN_BACKEND", place)
    buffer = krn.zeros(3, "f32")
    shared = np.from_dlpack(buffer)
    krn.compile(SOURCE).twice(krn.full(3, 1, "f32"), buffer)
    assert shared.tolist() == [2, 2, 2]
    assert torch.from_dlpack(krn.zeros(3, "f32")).is_cuda == (place == "cuda")


def test_an_unversioned_capsule_is_written_only_if_its_array_says_so():
    twice, x, y = krn.compile(SOURCE).twice, np.ones(3, "f4"), np.zeros(3, "f4")
    assert twice(Unversioned(x)).tolist() == [2, 2, 2]
    with pytest.raises(krn.LaunchError, match="not known to be writable"):
        twice(x, Unversioned(y))
    assert not y.any()
    vouched = Unversioned(y)
    vouched.__array_interface__ = y.__array_interface__
    twice(x, vouched)
    assert y.tolist() == [2, 2, 2]


def test_a_pyarrow_array_is_never_changed():
    twice, array = krn.compile(SOURCE).twice, pytest.importorskip("pyarrow").array(np.ones(3, "f4"))
    assert twice(array).tolist() == [2, 2, 2]
    with pytest.raises(krn.LaunchError, match="read-only"):
        twice(np.ones(3, "f4"), array)


def test_pyopencl_arrays():
    require_backend("opencl")
    import pyopencl as cl
    from pyopencl import array

    queue = cl.CommandQueue(cl.create_some_context(interactive=False))
    x, before = array.arange(queue, 6, dtype=np.float32), copied_bytes()
    y = array.zeros_like(x)
    twice = krn.compile(SOURCE, backend="opencl").twice
    twice(x + 1, y)
    assert (y.get().tolist(), copied_bytes()) == ([2, 4, 6, 8, 10, 12], before)
    twice(x[:2], y[4:])
    assert y.get().tolist() == [2, 4, 6, 8, 0, 2]


def test_tensors_are_used_in_place(torch, place):
    mod, a = krn.compile(SOURCE, backend=place), torch.zeros(4, 6, device=place)
    address, before = a.data_ptr(), copied_bytes()
    mod.number(a.T[1::2])
    assert (a.data_ptr(), copied_bytes()) == (address, before)
    assert torch.equal(a.T[1::2].cpu(), torch.arange(12.0).reshape(3, 4))
    assert not a.T[::2].any()


def test_a_lazily_negated_tensor_gives_its_values(torch, place):
    twice, z = krn.compile(SOURCE, backend=place).twice, torch.tensor([1 + 2j, 3 + 4j], device=place)
    y = torch.zeros(2, device=place)
    for _ in range(4):  # the two views have one layout, also for a repeated launch
        twice(z.imag, y)
        assert y.tolist() == [4, 8]
        twice(z.conj().imag, y)
        assert y.tolist() == [-4, -8]
    assert krn.buffer(z.conj().imag).numpy().tolist() == [-2, -4]
    assert stdlib.sum(z.conj().imag, backend=place).item() == -6
    with pytest.raises(krn.LaunchError, match="resolve_neg"):
        twice(y, z.conj().imag)
    with pytest.raises(krn.LaunchError, match="resolve_neg"):
        stdlib.inclusive_scan(y, out=z.conj().imag, backend=place)


def test_a_replay_reads_a_lazily_negated_tensor_again(cuda, torch):
    z, y = torch.tensor([1 + 2j], device="cuda"), torch.zeros(1, device="cuda")
    with krn.record() as steps:
        cuda.twice(z.conj().imag, y)
    steps.replay(5)
    z *= 2
    steps.replay(5)
    assert y.item() == -8


def test_autograd_sees_each_write(torch, place):
    twice, weights = krn.compile(SOURCE, backend=place).twice, torch.ones(2, device=place, requires_grad=True)
    x, y = torch.ones(2, device=place), torch.ones(2, device=place)
    writes = [lambda: twice(x, y)] * 5
    writes += [lambda: stdlib.axpy(1.0, x, y, backend=place), lambda: stdlib.inclusive_scan(x, out=y, backend=place)]
    for write in writes:
        of_read, of_written = (weights * x).sum(), (weights * y).sum()
        write()
        of_read.backward()
        with pytest.raises(RuntimeError, match="inplace"):
            of_written.backward()


def test_a_parameter_is_taken_only_where_autograd_is_off(torch, place):
    twice, x = krn.compile(SOURCE, backend=place).twice, torch.ones(2, device=place)
    weights = torch.nn.Parameter(torch.zeros(2, device=place))
    for mode in (torch.no_grad, torch.inference_mode) * 3:
        with mode():
            version = weights._version
            twice(x, weights)
            twice(weights, y := torch.zeros(2, device=place))
        assert (y.tolist(), weights._version) == ([4, 4], version + 1)
        with pytest.raises(krn.LaunchError, match="no_grad"):
            twice(x, weights)


def test_a_tensor_without_memory_is_refused(torch):
    twice = krn.compile(SOURCE).twice
    for _ in range(4):
        twice(torch.ones(2))
    for tensor in (torch.ones(2, device="meta"), torch.ones(2).to_sparse(), torch._efficientzerotensor(2)):
        with pytest.raises(krn.LaunchError):
            twice(tensor)


def test_a_tensor_shares_a_buffers_memory(torch, place):
    mod, buffer = krn.compile(SOURCE, backend=place), krn.zeros((2, 3), "f32")
    mod.number(buffer)
    before, tensor = copied_bytes(), torch.from_dlpack(buffer)
    assert (tensor.device.type, tensor.data_ptr()) == (place, torch.from_dlpack(buffer).data_ptr())
    assert copied_bytes() == before
    tensor += 1
    assert buffer.numpy().tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("own_stream", [False, True])
def test_order_with_long_pytorch_operations(cuda, torch, own_stream):
    stream = torch.cuda.Stream() if own_stream else torch.cuda.default_stream()
    twice, n = cuda.twice.on(stream=stream) if own_stream else cuda.twice, 4096
    with torch.cuda.stream(stream):
        ones, y = torch.ones(n, n, device="cuda"), torch.zeros(n * n, device="cuda")
        for scale in (1, 2, 3):
            x = ones * scale
            for _ in range(10):
                x = x @ ones / n
            twice(x.reshape(-1), y)
            del x  # PyTorch may now hand its memory out again
            z = y.reshape(n, n) @ ones / n
            assert z.min().item() == z.max().item() == 2 * scale


def test_jax_arrays_are_read_in_place(place, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if place == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("JAX sees no GPU")
    twice = krn.compile(SOURCE, backend=place).twice
    x, y = jax.device_put(np.arange(5, dtype="f4"), jax.devices(place)[0]) + 1, krn.zeros(5, "f32")
    before = copied_bytes()
    twice(x, y)
    assert copied_bytes() == before
    assert y.numpy().tolist() == [2, 4, 6, 8, 10]
    with pytest.raises(krn.LaunchError, match="read-only"):
        twice(y, x)


def test_cupy_both_ways(cuda):
    cupy = pytest.importorskip("cupy")
    x, y, before = cupy.arange(1000, dtype="f4"), cupy.zeros(1000, "f4"), copied_bytes()
    cuda.twice(x, OnlyCudaInterface(y))
    result = cuda.twice(y)
    shared = cupy.asarray(result)
    assert shared.data.ptr == result.__cuda_array_interface__["data"][0] == cupy.from_dlpack(result).data.ptr
    assert copied_bytes() == before
    assert bool((shared == 4 * x).all())
    assert cuda.twice(y[::-1]).numpy().tolist() == (4 * x[::-1]).tolist()
    assert cuda.total(x).item() == 499500
