"""Threads, forks, signals and memory that runs out."""

import os
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import krn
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
