"""Threads, forks, signals and memory that runs out."""

import os
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import krn
from support.machine import require_backend, require_torch
from support.processes import output_of

SOURCE = """
kernel add(x: readwrite i64[N], a: i64) over (i in 0..N) { x[i] += a; }
kernel gather(x: read i64[M], at: read i64[N], y: write i64[N]) over (i in 0..N) { y[i] = x[at[i]]; }
kernel forever(x: readwrite u32[N]) over (i in 0..N) { while x[i] != 1 { x[i] += 2; } }
kernel mark(x: readwrite u8[N], at: read i64[1]) over (i in 0..N) {
    x[i] += u8(i >> 32) + 1;
    if i == N - 2 { x[at[0]] += 0; }
}
"""


def python(script, **settings):
    opening = f"import os, signal, numpy as np, krn\nmod = krn.compile({SOURCE!r})\n"
    return output_of([sys.executable, "-W", "ignore", "-c", opening + textwrap.dedent(script)], **settings)


def test_launches_from_several_threads(backend):
    mod = krn.compile(SOURCE)

    def work(number):
        x = np.zeros(50_000 + number, "i8") if number % 2 else krn.zeros(50_000 + number, "i64")
        for _ in range(40):
            mod.add(x, number)
        return set(np.asarray(x).tolist())

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(work, range(12))) == [{40 * number} for number in range(12)]


def test_each_thread_gets_its_own_fault(backend):
    gather = krn.compile(SOURCE).gather

    def work(index):
        try:
            return gather(np.arange(10), np.full(1000, index))[0]
        except krn.KernelFault as fault:
            return fault.index

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(20))) == [*range(10), *((index,) for index in range(10, 20))]


@pytest.fixture
def faulting(backend):
    """Launches a kernel that faults later, and returns its output. The path of repeated launches is ready."""
    if backend == "cpu":
        pytest.skip("a launch on the CPU raises its own fault")
    gather, x = krn.compile(SOURCE).gather, krn.zeros(8, "i64")
    for _ in range(4):
        gather(x, krn.full(8, 0, "i64"))
    return lambda index: gather(x, krn.full(8, index, "i64"))


def test_a_pending_fault_waits_for_its_thread(faulting):
    with ThreadPoolExecutor(1) as other:
        faulting(98)
        assert other.submit(lambda: (faulting(0).numpy().any(), krn.sync())).result() == (False, None)
        other.submit(faulting, 99).result()
        with pytest.raises(krn.KernelFault) as mine:
            krn.sync()
        krn.sync()
        assert (mine.value.index, other.submit(krn.sync).exception().index) == ((98,), (99,))


def test_a_spoilt_buffer_raises_in_any_thread(faulting):
    with ThreadPoolExecutor(1) as other:
        good, bad = other.submit(lambda: (faulting(0), faulting(99))).result()
        assert not good.numpy().any()
        with pytest.raises(krn.KernelFault):
            bad.numpy()


def test_sync_raises_the_fault_of_a_thread_that_has_ended(faulting):
    with ThreadPoolExecutor(1) as other:
        other.submit(faulting, 99).result()
    with pytest.raises(krn.KernelFault):
        krn.sync()


def test_the_fault_of_a_thread_that_never_ends_is_shown_at_exit():
    require_backend("opencl")
    script = """
        import threading
        done = threading.Event()
        def work():
            mod.gather(krn.zeros(8, "i64"), krn.full(8, 99, "i64"))
            done.set()
            threading.Event().wait()
        threading.Thread(target=work, daemon=True).start()
        done.wait()
    """
    assert "still pending at exit" in python(script, env={"KRN_BACKEND": "opencl"}, succeeds=False)


def test_fork_after_a_launch():
    script = """
        x = np.zeros(1 << 22, "i8")
        mod.add(x, 1)
        if not os.fork():
            mod.add(x, 1)
            os._exit(int(x.min()))
        mod.add(x, 5)
        print(os.waitstatus_to_exitcode(os.wait()[1]), x.max())
    """
    assert python(script, env={"KRN_THREADS": 3}) == "2 6\n"


@pytest.mark.slow
@pytest.mark.parametrize(("own", "pytorchs", "started"), [(2, 2, 1), (5, 3, 2), (2, 3, 0)])
def test_launches_on_tensors_borrow_pytorchs_threads(own, pytorchs, started):
    """Unless it has more than krn may use. They can be interrupted, and leave a forked child working."""
    require_torch()
    script = f"""
        import torch
        torch.set_num_threads({pytorchs})
        x = np.zeros(1 << 22, "i8")
        mod.add(x, 1)
        before, tensor = len(os.listdir("/proc/self/task")), torch.from_numpy(x)
        for length in [len(x), len(x) >> 5] * 50:
            mod.add(tensor[:length], 1)
        print(len(os.listdir("/proc/self/task")) - before, *np.unique(x), flush=True)
        mod.forever(np.ones(1 << 20, "u4"))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            mod.forever(np.r_[np.ones((1 << 20) - 1, "u4"), np.uint32(0)])
        except KeyboardInterrupt:
            if not os.fork():
                mod.add(tensor, 1)
                os._exit(int((tensor + 1).min()))
        mod.add(tensor, 5)
        print(os.waitstatus_to_exitcode(os.wait()[1]), x.min())
    """
    assert python(script, env={"KRN_THREADS": own, "KRN_BACKEND": "cpu"}, timeout=60) == f"{started} 51 101\n53 56\n"


@pytest.mark.slow
def test_a_forked_child_does_not_borrow_its_parents_threads():
    require_torch()
    script = """
        import torch
        torch.set_num_threads(2)
        x = torch.zeros(1 << 22, dtype=torch.int64) + 1
        if not os.fork():
            mod.add(x, 1)
            os._exit(int(x.numpy().min()))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(script, env={"KRN_THREADS": 2, "KRN_BACKEND": "cpu"}, timeout=60) == "2\n"


def test_short_launches_do_all_their_work_while_their_teams_change():
    """The pool tries fewer threads now and then."""
    script = """
        x, long = np.zeros(1 << 18, "i8"), np.zeros(1 << 23, "i8")
        for step in range(3000):
            mod.add(x[: len(x) >> step // 500 % 2], 1)
            if step % 1000 == 999:
                mod.add(long, 1)
        print(*np.unique(x), *np.unique(long))
    """
    assert python(script, env={"KRN_THREADS": 4}) == "1500 3000 3\n"


def test_a_forked_child_refuses_its_parents_driver(backend):
    script = """
        import gc, sys
        x, at = krn.zeros(1 << 16, "i64"), krn.zeros(8, "i64")
        for _ in range(4):
            mod.add(x, 1)
            y = mod.gather(x, at)
        if not (child := os.fork()):
            signal.alarm(30)
            for use in (lambda: mod.add(x, 1), lambda: mod.add(np.zeros(3, "i8"), 1), x.numpy, x.copy, y.free):
                try:
                    use()
                except krn.BackendError as error:
                    print("spawn" in str(error), end=" ")
            del x, y, use
            gc.collect()
            on_cpu = krn.compile("kernel k(y: write i64) { y = 7; }", backend="cpu").k
            print(on_cpu(), krn.sync(), end=" ")
            sys.exit()
        print(os.waitpid(child, 0)[1], x[0])
    """
    assert python(script) == "True " * 4 * (backend != "cpu") + "7 None 0 4\n"


def test_a_fork_after_another_library_started_opencl():
    require_backend("opencl")
    script = """
        import pyopencl as cl
        queue = cl.CommandQueue(cl.create_some_context(interactive=False))
        if not (child := os.fork()):
            signal.alarm(30)
            try:
                mod.add(np.zeros(3, "i8"), 1)
            except krn.BackendError:
                pass
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert python(script, env={"KRN_BACKEND": "opencl"}) == "0\n"


def test_a_child_may_be_the_first_to_use_a_device(backend):
    script = """
        if not (child := os.fork()):
            os._exit(int(mod.gather(np.arange(9), np.array([5]))[0]))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert python(script) == "5\n"


def test_ctrl_c_ends_a_launch_that_never_would():
    script = """
        mod.forever(np.ones(1 << 20, "u4"))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            mod.forever(np.zeros(1 << 20, "u4"))
        except KeyboardInterrupt:
            print(mod.gather(np.arange(3), np.array([2]))[0])
    """
    assert python(script, timeout=60) == "2\n"


def test_the_process_goes_on_after_memory_ran_out(backend):
    mod = krn.compile(SOURCE)
    with pytest.raises(krn.BackendError, match="out of memory"):
        mod.add(krn.zeros(1 << 44, "i64"), 1)
    x = krn.zeros(3, "i64")
    mod.add(x, 1)
    assert x.numpy().tolist() == [1, 1, 1]


def test_memory_stays_flat_over_many_launches():
    script = """
        import gc, sys
        x, at = krn.zeros(64, "i64"), krn.zeros(64, "i64")
        def blocks_after(count):
            for step in range(count):
                mod.add(x, step)
                mod.gather(x, at) if step % 10 == 0 else None
            krn.sync()
            gc.collect()
            return sys.getallocatedblocks(), krn.stats()["bytes_allocated"]
        first, second = blocks_after(5_000), blocks_after(100_000)
        print(second[0] - first[0] < 1000, second[1] == first[1])
    """
    assert python(script) == "True True\n"


@pytest.mark.skipif(not os.environ.get("KRN_TEST_HUGE"), reason="takes 4 GiB; set KRN_TEST_HUGE=1")
def test_a_buffer_of_more_than_four_billion_elements(backend):
    n, mark = (1 << 32) + 1000, krn.compile(SOURCE).mark
    x = krn.zeros(n, "u8")
    with pytest.raises(krn.KernelFault) as caught:
        mark(x, np.array([n + 5]))
    assert (caught.value.index, caught.value.shape, caught.value.item) == ((n + 5,), (n,), (n - 2,))
    assert x[(1 << 32) - 1 : (1 << 32) + 1].tolist() == [1, 2]
    x.free()
