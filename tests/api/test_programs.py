"""Calls of programs: their arguments, memory, faults, and the ways that they run."""

import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import krn
from support.processes import output_of

SOURCE = """
kernel add(x: read i64[N], by: i64, y: write i64[N]) over (i in 0..N) { y[i] = 2 * x[i] % 1009 + by; }

program rotate(a: readwrite i64[N], b: readwrite i64[N], steps: i64) {
    buffer c: i64[N];
    for t in 0..steps {
        add(a, t, c);
        swap(a, b);
        swap(b, c);
    }
}

program look(at: read i64[T], x: read i64[N], total: readwrite i64[N]) {
    for t in 0..T {
        over (i in 0..N) { total[i] += x[i + at[t]]; }
    }
}

program same(at: read i64[N], x: read i64[N], total: readwrite i64[N], steps: i64) {
    for t in 0..steps {
        over (i in 0..N) { total[i] += 1; }
        over (i in 0..N) { total[i] += x[at[i] * (total[i] > 300 ? 1 : 0)]; }
    }
}

program halve(x: readwrite f64[N], rounds: write i64) {
    var done = 0;
    while sum(x[i] for i in 0..N) > 1.0 {
        over (i in 0..N) { x[i] *= 0.5; }
        done += 1;
    }
    rounds = done;
}

program wander(x: readwrite i64[N], limit: i64, period: i64, turns: write i64) {
    buffer y: i64[N];
    var done = 0;
    while done < limit {
        var total = 0;
        over (i in 0..N) { y[i] = x[i] + 1; total += x[i]; }
        swap(x, y);
        done += 1;
        if total / N % period == period - 1 {
            over (i in 0..N) { x[i] += done; }
            if x[0] > 1500 { break; }
        }
    }
    turns = done;
}

program climb(x: readwrite i64[N], to: i64, marks: readwrite i64[T]) {
    for t in 0..1000000 {
        if x[0] >= to { break; }
        add(x, 0, marks[t..t + N]);
        x[0] += 1;
    }
}

program forever(x: readwrite i64[N]) {
    while true { over (i in 0..N) { x[i] |= 1; } }
}

program triangle(a: readwrite i64[N, N]) {
    for k in 0..N { over (i in k + 1..N, j in k..N) { a[i, j] += a[k, j] % 7; } }
}
"""


@pytest.fixture
def mod(backend):
    return krn.compile(SOURCE)


def rotated(a, b, steps):
    for t in range(steps):
        a, b = b, 2 * a % 1009 + t
    return a, b


@pytest.mark.parametrize("held", [np.copy, krn.buffer, lambda x: np.repeat(x, 2)[::2]], ids=["array", "buffer", "view"])
def test_swapped_parameters_end_in_their_own_memory(mod, held):
    first, second = np.arange(50), np.arange(50) ** 2
    for steps in (0, 1, 2, 3, 7):
        a, b = held(first), held(second)
        mod.rotate(a, b, steps)
        assert_array_equal([np.asarray(a), np.asarray(b)], rotated(first, second, steps))


def test_long_loops_give_the_same_in_every_call(mod):
    """On CUDA, the later calls replay graphs."""
    wanted = np.arange(300), np.ones(300, "i8")
    a, b = map(krn.buffer, wanted)
    for _ in range(4):
        before = krn.stats()["launches"]
        mod.rotate(a, b, 402)
        assert krn.stats()["launches"] - before == 402
        assert_array_equal([a.numpy(), b.numpy()], wanted := rotated(*wanted, 402))


@pytest.mark.parametrize("swaps", ["", "swap(a, c);", "swap(a, b); swap(b, c);"], ids=["one", "two", "three"])
def test_turns_that_repeat_themselves(backend, swaps):
    """On CUDA, the host makes one cycle of them."""
    source = f"""
    program cycle(a: readwrite i64[N], b: readwrite i64[N], steps: i64) {{
        buffer c: i64[N];
        for t in 0..steps {{
            over (i in 0..N) {{ c[i] = (3 * a[N - 1 - i] + b[i] + c[i]) % 1009; }}
            over (i in 0..N) {{ a[i] += c[N - 1 - i]; }}
            {swaps}
        }}
    }}"""
    cycle = krn.compile(source, backend=backend).cycle
    found = krn.buffer(np.arange(9)), krn.buffer(np.ones(9, "i8"))
    for steps in (401, 401, 401, 130, 5000):
        (a, b), c = (own.numpy() for own in found), np.zeros(9, "i8")
        for _ in range(steps):
            c = (3 * a[::-1] + b + c) % 1009
            a = a + c[::-1]
            a, b, c = {0: (a, b, c), 1: (c, b, a), 2: (b, c, a)}[swaps.count(";")]
        before = krn.stats()["launches"]
        cycle(*found, steps)
        assert krn.stats()["launches"] - before == 2 * steps
        assert_array_equal([own.numpy() for own in found], [a, b])


def test_a_fault_names_its_turn(mod):
    at, x = np.zeros(500, "i8"), krn.buffer(np.arange(9))
    table, total = krn.buffer(at), krn.zeros(9, "i64")
    for _ in range(3):
        mod.look(table, x, total)
    assert_array_equal(total.numpy(), 1500 * np.arange(9))
    table[333] = 1
    with pytest.raises(krn.KernelFault) as caught:
        mod.look(table, x, total)
        krn.sync()
    assert caught.value.loops == {"t": 333}
    assert mod.halve(np.ones(4)) == 2


def test_a_fault_in_turns_that_are_all_alike(mod):
    """On CUDA, one graph serves for all of them."""
    at, total = krn.buffer(np.array([0, 5])), krn.zeros(2, "i64")
    with pytest.raises(krn.KernelFault) as caught:
        mod.same(at, krn.zeros(2, "i64"), total, 1000)
        krn.sync()
    assert caught.value.loops == {"t": 300}


def test_a_loop_that_reads_the_device(mod):
    for size in (1000, 1000, 1000, 3):
        assert mod.halve(x := krn.buffer(np.ones(size))) == (size - 1).bit_length()
        assert 0.5 < x.numpy().sum() <= 1


def test_conditions_that_change_now_and_then(mod):
    """A GPU is given turns before their conditions are known."""
    for limit, period in [(0, 5), (3, 50), (7, 50), (300, 1000), (300, 2), (999, 37), (999, 200)]:
        value, done = 0, 0
        while done < limit:
            value, done = value + 1, done + 1
            if (value - 1) % period == period - 1 and (value := value + done) > 1500:
                break
        x = krn.zeros(5, "i64")
        assert (mod.wander(x, limit, period), x.numpy().tolist()) == (done, [value] * 5)


def test_a_turn_that_never_comes_does_not_fail(mod):
    for to in range(30, 36):
        x, marks = np.zeros(1, "i8"), np.zeros(to, "i8")
        mod.climb(x, to, marks)
        assert_array_equal(marks, 2 * np.arange(to))
        with pytest.raises(krn.KernelFault) as caught:
            mod.climb(x * 0, to + 1, marks)
        assert caught.value.loops == {"t": to}


def test_a_fault_ends_a_long_loop(mod):
    before = krn.stats()["launches"]
    with pytest.raises(krn.KernelFault):
        mod.same(np.array([0, 5]), np.zeros(2, "i8"), np.zeros(2, "i8"), 10**9)
    assert krn.stats()["launches"] - before < 10**4


def test_steps_share_their_code(mod):
    a = np.arange(200 * 200).reshape(200, 200)
    wanted = a.copy()
    for k in range(200):
        wanted[k + 1 :, k:] += wanted[k, k:] % 7
    before = krn.stats()["compiles"]
    mod.triangle(a)
    assert krn.stats()["compiles"] - before <= 3
    assert_array_equal(a, wanted)


def test_a_large_temporary_is_freed(mod):
    a, b = krn.zeros(1 << 19, "i64"), krn.zeros(1 << 19, "i64")
    mod.rotate(a, b, 1)
    held = krn.stats()["bytes_allocated"]
    mod.rotate(a, b, 2)
    assert krn.stats()["bytes_allocated"] == held
    assert_array_equal(b.numpy(), 1)


def test_threads_call_one_program(mod):
    def run(seed):
        a, b = np.arange(40) + seed, np.zeros(40, "i8")
        mod.rotate(a, b, 200)
        return np.array_equal([a, b], rotated(np.arange(40) + seed, np.zeros(40, "i8"), 200))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, range(12)))


def test_ctrl_c_ends_a_loop_that_never_would(backend):
    script = f"""
        import signal, numpy as np, krn
        mod = krn.compile({SOURCE!r})
        x = krn.zeros(4, "i64")
        def stop(*_):
            if krn.stats()["launches"] > 1000:
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, stop)
        signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
        try:
            mod.forever(x)
        except KeyboardInterrupt:
            print(x.numpy().sum(), mod.halve(np.ones(4)))
    """
    assert output_of([sys.executable, "-c", textwrap.dedent(script)], timeout=120) == "4 2\n"


def test_new_values_need_no_new_analysis(backend, monkeypatch):
    """In a Python loop, as in a program."""
    from krn.compiler import instance

    step = krn.compile("""kernel step(w: read f64[T], t: i64, u: readwrite f64[N]) over (i in t..N) {
        u[i] += w[t];
    }""").step
    w, u = krn.buffer(np.arange(100.0)), krn.zeros(120, "f64")
    for t in range(8):
        step(w, t, u)
    before = krn.stats()["compiles"]
    monkeypatch.delattr(instance.Instance, "footprints")
    for t in range(8, 100):
        step(w, t, u)
    assert krn.stats()["compiles"] == before
    monkeypatch.undo()
    assert_array_equal(u.numpy()[:100], np.cumsum(np.arange(100.0)))
    with pytest.raises(krn.KernelFault):
        step(w, 100, u)
        krn.sync()


def test_a_loop_that_resets_its_folds_stays_in_native_code(monkeypatch):
    from krn.runtime.programs.native import Native

    source = """program p(x: readwrite f64[N], steps: i64) { for t in 0..steps {
        let scale = max(x[i] for i in 0..N) - min(x[i] for i in 0..N) + sum(x[i] for i in 0..N);
        over (i in 0..N) { x[i] = floor(scale - x[i] * x[i]) % 97.0; }
    } }"""
    p, x, served = krn.compile(source, backend="cpu").p, np.arange(5.0), []
    p(x, 1)
    expected, serve = x.copy(), Native._serve
    monkeypatch.setattr(Native, "_serve", lambda self, stop, own: served.append(own) or serve(self, stop, own))
    p(x, 100)
    for _ in range(100):
        expected = (np.ptp(expected) + expected.sum() - expected**2) % 97
    assert_array_equal(x, expected)
    assert all(type(own).__name__ == "For" for own in served)  # which lets signals be handled


def test_a_program_takes_no_split():
    rotate = krn.compile(SOURCE).rotate.on(split=(0,))
    with pytest.raises(krn.LaunchError, match="split is for a kernel"):
        rotate(np.arange(4), np.arange(4), 1)
