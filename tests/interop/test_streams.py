"""Launches take their place in other libraries' CUDA streams and graphs. A nap holds a stream up, to expose races."""

import gc
import threading
import weakref

import numpy as np
import pytest

import krn
from krn import stdlib
from support.machine import require_backend

SOURCE = """
kernel twice(x: read f32[N], y: write f32[N]) over (i in 0..N) { y[i] = 2.0 * x[i]; }
kernel add(x: read f32[N], y: readwrite f32[N]) over (i in 0..N) { y[i] += x[i]; }
kernel total(x: read f32[N], s: reduce(+) f32) over (i in 0..N) { s += x[i]; }
kernel gather(x: read f32[M], at: read i64[N], y: write f32[N]) over (i in 0..N) { y[i] = x[at[i]]; }
"""
N = 1 << 18
NAP = 100_000_000  # cycles
# The first rounds load all code, which waits for every stream, and the last one takes the path of repeated launches.
NAPS = (1, NAP, 1, 1, NAP)


class Torch:
    def __init__(self):
        self.module = torch = pytest.importorskip("torch")
        self.new_stream, self.use, self.nap = torch.cuda.Stream, torch.cuda.stream, torch.cuda._sleep
        self.wait, self.share, self.copy = torch.cuda.synchronize, torch.from_dlpack, torch.clone

    def full(self, value):
        return self.module.full((N,), float(value), device="cuda")

    def is_done(self, stream):
        return stream.query()


class CuPy:
    def __init__(self):
        self.module = cupy = pytest.importorskip("cupy")
        self.wait, self.share, self.copy = cupy.cuda.Device().synchronize, cupy.from_dlpack, cupy.copy
        nap = 'extern "C" __global__ void nap(long long n) { long long t = clock64(); while (clock64() - t < n); }'
        self._nap = cupy.RawKernel(nap, "nap")

    def new_stream(self):
        return self.module.cuda.Stream(non_blocking=True)

    def use(self, stream):
        return stream

    def nap(self, cycles):
        self._nap((1,), (1,), (np.int64(cycles),))

    def full(self, value):
        return self.module.full(N, value, "f4")

    def is_done(self, stream):
        return stream.done


@pytest.fixture
def mod():
    require_backend("cuda")
    return krn.compile(SOURCE, backend="cuda")


@pytest.fixture(params=[Torch, CuPy])
def library(request, mod):
    return request.param()


@pytest.fixture
def torch(mod):
    return pytest.importorskip("torch")


def values(array):
    return {float(array.min()), float(array.max())}


@pytest.mark.parametrize("slow", ["default", "side"])
def test_a_launch_takes_the_current_stream(mod, library, slow):
    side = library.new_stream()
    for step, cycles in enumerate(NAPS):
        library.nap(cycles if slow == "default" else 1)
        with library.use(side):
            library.nap(cycles if slow == "side" else 1)
            y = library.full(0)
            mod.twice(library.full(step + 1), y)
            other, z = library.full(-7), library.copy(y)
        library.wait()
        assert (values(z), values(other)) == ({2 * step + 2}, {-7})


@pytest.mark.parametrize("way", ["current", "named", "default"])
def test_an_array_from_another_stream_is_kept_alive(mod, library, way):
    home, side = library.new_stream(), library.new_stream()
    for cycles in NAPS:
        with library.use(home):
            x, y = library.full(1), library.full(0)
        library.wait()
        if way == "default":
            library.nap(cycles)
            mod.twice(x[:], y)
        else:
            with library.use(side):
                library.nap(cycles)
            with library.use(side if way == "current" else home):
                (mod.twice if way == "current" else mod.twice.on(stream=side))(x, y)
        del x
        with library.use(home):
            others = [library.full(7) for _ in range(8)]
        library.wait()
        assert values(y) == {2}
        del others


def test_arrays_are_let_go(mod, library):
    side = library.new_stream()
    with library.use(side):
        for _ in NAPS:
            x = library.full(1)
            mod.add(library.full(1), x)
            gone = weakref.ref(x)
            del x
            assert gone() is None


def test_streams_run_side_by_side(mod, library):
    slow, quick = library.new_stream(), library.new_stream()
    arrays = [library.full(1) for _ in range(4)]
    for cycles in (1, 1, 1, 5 * NAP):
        library.wait()
        with library.use(slow):
            library.nap(cycles)
            mod.twice(*arrays[:2])
        with library.use(quick):
            mod.twice(*arrays[2:])
        quick.synchronize()
    assert not library.is_done(slow)


def test_buffers_and_outputs_go_between_streams(mod, library):
    one, other, kept = library.new_stream(), library.new_stream(), krn.zeros(N, "f32")
    for step, cycles in enumerate(NAPS, start=1):
        with library.use(one):
            library.nap(cycles)
            mod.add(library.full(1), kept)
            total = mod.total(library.full(step))
        with library.use(other):
            y = library.full(0)
            mod.twice(kept, y)
            z, shared = library.copy(y), library.copy(library.share(total))
        assert values(mod.twice(kept).numpy()) == {2 * step}
        library.wait()
        assert (values(z), float(shared)) == ({2 * step}, step * N)


def test_two_libraries_on_two_streams(mod):
    first, second = Torch(), CuPy()
    one, other = first.new_stream(), second.new_stream()
    for slow in (first, second):
        for step, cycles in enumerate(NAPS):
            with first.use(one), second.use(other):
                slow.nap(cycles)
                x, y = first.full(step), second.full(1)
                mod.add(x, y)
                x += 100
                z = second.copy(y)
            first.wait()
            assert values(z) == {step + 1}


def test_the_standard_library_follows_the_stream(mod, library):
    side = library.new_stream()
    for step, cycles in enumerate(NAPS, start=1):
        with library.use(side):
            library.nap(cycles)
            y = library.full(0)
            stdlib.inclusive_scan(library.full(step), out=y, backend="cuda")
            z, ordered = library.copy(y), stdlib.sort(y, backend="cuda")
            total = stdlib.sum(library.full(step).reshape(2, -1), backend="cuda")
            counts, _ = stdlib.histogram(library.full(step), 8, (0, 8), backend="cuda")
        assert (total.item(), ordered[N - 1], counts[step]) == (step * N, step * N, N)
        library.wait()
        assert values(z) == {step, step * N}


def test_an_array_that_goes_through_the_host(mod, library):
    side, on_cpu = library.new_stream(), krn.compile(SOURCE, backend="cpu")
    with library.use(side):
        library.nap(NAP)
        y = library.full(0)
        on_cpu.twice(library.full(1), y)
        assert values(y) == {2}


def test_each_thread_has_its_stream_and_its_fault(mod, torch):
    seen = {}

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            x, y = torch.full((N,), float(number), device="cuda"), torch.zeros(N, device="cuda")
            try:
                for _ in range(5):
                    mod.gather(x, torch.full((N,), N * (number % 2), device="cuda"), y)
                krn.sync()
                seen[number] = values(y)
            except krn.KernelFault as fault:
                seen[number] = fault.index

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert seen == {0: {0}, 1: (N,), 2: {2}, 3: (N,)}


def test_a_kernel_keeps_its_stream(mod):
    cupy = CuPy()
    stream, x, y = cupy.new_stream(), cupy.full(1), cupy.full(0)
    add, alive = mod.add.on(stream=stream).on(split=0), weakref.ref(stream)
    del stream
    for _ in range(100):  # more than a kernel or a device remembers
        mod.add.on(stream=cupy.new_stream())(x, y)
    gc.collect()
    add(x, y)
    cupy.wait()
    assert alive() is not None and values(y) == {101}


def test_a_recording_follows_the_stream(mod, torch):
    x, y, side = torch.ones(N, device="cuda"), torch.zeros(N, device="cuda"), torch.cuda.Stream()
    with krn.record() as steps:
        mod.add(x, y)
    steps.replay(5)
    version = y._version
    steps.replay(5)
    assert y._version > version
    torch.cuda.synchronize()
    torch.cuda._sleep(NAP)
    with torch.cuda.stream(side):
        steps.replay(5)
        assert values(y) == {15}


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("warm", [0, 4])
@pytest.mark.parametrize("check", ["bounds", "full"])
def test_capture_by_pytorch(torch, named, warm, check):
    gc.collect()  # an earlier test's graph would spoil the capture, if it were freed during it
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    gather = krn.compile(SOURCE, backend="cuda", check=check).gather
    gather = gather.on(stream=side) if named else gather
    x, y, at = torch.ones(N, device="cuda"), torch.zeros(N, device="cuda"), torch.arange(N, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(warm):
            gather(x, at, y)
    with torch.cuda.graph(graph, stream=side):
        gather(x * 3, at, y)
        z = y + 1
    for step in (2, 3):
        x.fill_(step)
        graph.replay()
        krn.sync()
        assert values(z) == {3 * step + 1}
    at[5] = N
    for _ in range(2):
        graph.replay()
        graph.replay()
        with pytest.raises(krn.KernelFault) as caught:
            krn.sync()
        assert (caught.value.index, caught.value.item, caught.value.count) == ((N,), (5,), 1)


def test_capture_of_buffers_outputs_and_algorithms(mod, torch):
    x, kept, graph = torch.ones(N, device="cuda"), krn.zeros(N, "f32"), torch.cuda.CUDAGraph()
    gc.collect()
    with torch.cuda.graph(graph):
        mod.add(x, kept)
        total = torch.from_dlpack(mod.total(mod.twice(kept))) + 0
        ordered = stdlib.sort(x, backend="cuda")
        counts, _ = stdlib.histogram(x, 4, (0, 4), backend="cuda")
    others = [mod.twice(torch.full((N,), 5.0, device="cuda")) for _ in range(4)]
    for step, value in enumerate((1, 2, 3), start=1):
        x.fill_(value)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(NAP)
            graph.replay()
        assert (kept[0], ordered[0], counts[value]) == (sum(range(step + 1)), value, N)
        assert total.item() == 2 * N * kept[0]
    kept.fill(0)
    graph.replay()
    assert kept[0] == 3
    assert all(values(other.numpy()) == {10} for other in others)


def test_each_algorithm_that_needs_no_host_can_be_captured(mod, torch):
    x, a, graph = torch.ones(5000, device="cuda"), torch.ones((40, 40), device="cuda"), torch.cuda.CUDAGraph()

    def results():
        calls = [(stdlib.dot, x, x), (stdlib.gemm, a, a), (stdlib.transpose, a), (stdlib.sum, a), (stdlib.max, x)]
        calls += [(stdlib.argmin, x), (stdlib.exclusive_scan, x), (stdlib.argsort, x), (stdlib.sort, x)]
        return [algorithm(*arrays, backend="cuda") for algorithm, *arrays in calls]

    with torch.cuda.graph(graph):
        captured = results()
    for step in (2, 3):
        x[step], a[step] = -step, step
        graph.replay()
        for replayed, direct in zip(captured, results(), strict=True):
            np.testing.assert_array_equal(replayed.numpy(), direct.numpy())


@pytest.mark.parametrize("way", ["first", "repeated", "recorded"])
def test_a_capture_may_begin_with_buffers_alone(mod, torch, way):
    x, y, graph = krn.full(N, 1, "f32"), krn.zeros(N, "f32"), torch.cuda.CUDAGraph()
    with krn.record() as steps:
        mod.add(x, y)
    step, warm = steps.replay if way == "recorded" else lambda: mod.add(x, y), 0 if way == "first" else 6
    for _ in range(warm):
        step()
    with torch.cuda.graph(graph):
        step()
    for _ in range(3):
        graph.replay()
    assert values(y.numpy()) == {warm + 3}


def test_what_a_replay_could_not_repeat_is_refused(mod, torch):
    x, y, buffer = torch.ones(N, device="cuda"), torch.zeros(N, device="cuda"), krn.zeros(N, "f32")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(krn.UsageError, match="fill cannot be captured"):
            buffer.fill(1)
        with pytest.raises(krn.UsageError, match="zeros cannot be captured"):
            krn.zeros(N, "f32")
        with pytest.raises(krn.LaunchError, match="x is on the host"):
            mod.add(np.ones(N, "f4"), y)
        mod.add(x, y)
        with pytest.raises(krn.BackendError, match="cannot wait"):
            krn.sync()
    graph.replay()
    assert values(y) == {1}


def test_a_graph_that_is_gone_lets_its_memory_go(mod, torch):
    x, graph = torch.ones(N, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        mod.twice(x)
    assert mod.device.has_graphs
    del graph
    gc.collect()
    for _ in range(100):  # the driver tells from a thread of its own
        krn.sync()
        if not mod.device.has_graphs:
            break
        threading.Event().wait(0.02)
    assert not mod.device.has_graphs


@pytest.mark.parametrize("non_blocking", [False, True])
def test_capture_by_cupy(mod, non_blocking):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=non_blocking) as stream:
        x, y, at = cupy.ones(N, "f4"), cupy.zeros(N, "f4"), cupy.arange(N)
        mod.gather(x, at, y)
        stream.begin_capture()
        mod.gather(x, at, y)
        mod.add(y, x)
        graph = stream.end_capture()
        for _ in range(3):
            graph.launch()
        assert values(x) == {8}
