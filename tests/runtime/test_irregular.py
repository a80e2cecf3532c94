"""With indices from data, ranks give one rank's results. They hold and receive about what they touch."""

import gc
import logging
import os
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import krn
from krn.runtime.launching.sites import Site
from krn.runtime.ranks.checksums import _ROW_WORDS
from support.irregular import check_irregular, eagerly, kernel_names
from support.simulated_ranks import simulate

SEEDS = int(os.environ.get("KRN_TEST_SEEDS", "0"))
SOURCE = """
kernel gather(a: read i64[M], at: read i64[N], y: write i64[N]) over (i in 0..N) { y[i] = a[at[i]]; }
kernel scatter(y: write i64[N], at: read i64[N], a: read i64[N]) over (i in 0..N) { y[at[i]] = a[i]; }
kernel deposit(y: reduce(+) i64[N], at: read i64[N], a: read i64[N]) over (i in 0..N) { y[at[i]] += a[i]; }
kernel cloud(y: reduce(+) c64[N] border wrap, at: read i64[N]) over (i in 0..N) { y[at[i] - 1] += 1.0j; }
kernel diffuse(s: reduce(+) i32[H, W] border wrap) over (i in 0..H, j in 0..W) {
    s[i - 1, j] += 1; s[i + 1, j] += 1; s[i, j - 1] += 1; s[i, j + 1] += 1; }
kernel follow(next: read i64[N], y: write i64[N]) over (i in 0..N) {
    var j = i;
    while j > 0 { j = next[j]; }
    y[i] = j; }
kernel walls(t: i64, a: readwrite f64[H, W]) over (x in 0..W) { a[0, x] = a[H - 2, x]; a[H - 1, x] = a[1, x]; }
kernel history(t: i64, a: readwrite f64[H, W]) over (x in 0..W) { a[t + 1, x] = a[t, x] + a[0, x]; }
kernel eliminate(t: i64, a: readwrite f64[H, W]) over (y in t + 1..H, x in t + 1..W) {
    a[y, x] -= a[y, t] * a[t, x]; }
kernel twice(a: read i64[M], at: read i64[N], y: write i64[N]) over (i in 0..N) { y[i] = 2 * a[at[i]]; }
kernel ends(s: reduce(+) i64[N]) over (i in 0..N) { s[0] += 1; s[N - 1] += 1; }
kernel middle(a: read i64[N], y: write i64) { y = a[N / 2]; }
kernel add_up(x: read f32[H, N], s: reduce(+) f32[N]) over (i in 0..H, j in 0..N) { s[j] += x[i, j]; }
program listen(a: readwrite i64[N], at: read i64[R], heard: write i64[T, R], stop: i64) {
    buffer b: i64[N];
    for t in 0..T {
        over (r in 0..R) { heard[t, r] = 1 / (stop - t) + a[at[r]]; }
        over (i in 0..N) { assert(t != stop); b[i] = a[i] + 1; }
        swap(a, b);
    }
}
program halve(a: readwrite f64[N], steps: i64) {
    var last: f64 = 1.0;
    for t in 0..steps {
        let total = sum(a[i] for i in 0..N);
        over (i in 0..N) { a[i] *= last / total; }
        last = 0.5 * total;
    }
}
"""
N, RANKS = 1 << 16, 4


@pytest.fixture(scope="module")
def mod():
    return krn.compile(SOURCE, backend="cpu")


def grows(ranks, name, prepare):
    """How a statistic grows in all ranks together, in what `prepare` returns."""
    seen = []

    def program(communicator):
        action = prepare(communicator)
        for act in (lambda: None, action):
            act()
            communicator.share(b"")
            seen.append(krn.stats()[name])
            communicator.share(b"")

    simulate(ranks, program)
    return seen[-1] - seen[0]


@pytest.mark.slow
@pytest.mark.parametrize("names", [["permute_some"], ["push", "periodic"], ["mix_waves"], ["both_ends"]])
def test_random_launches(names):
    with eagerly(lists=True):
        simulate(3, lambda communicator: check_irregular(5, communicator, ["cpu"], launches=4, names=names))


def test_ghosts_on_a_device(backend):
    names = ["gather", "deposit"]
    with eagerly(lists=True):
        simulate(3, lambda communicator: check_irregular(5, communicator, [backend], launches=4, names=names))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_all_kernels(backend, seed):
    check, names = ("bounds", "off", "full")[seed % 3], kernel_names()
    with eagerly(lists=seed % 2):
        simulate(2 + seed % 5, lambda communicator: check_irregular(seed, communicator, [backend], check, names=names))


@pytest.mark.parametrize("name", ["gather", "scatter", "deposit"])
def test_only_what_crosses_moves(mod, name):
    at = np.arange(N)
    at[::1024] = at[::1024][::-1]

    def prepare(communicator):
        a, y, indices = (krn.buffer(own, comm=communicator) for own in (np.arange(N), np.zeros(N, "i8"), at))
        return lambda: mod[name](a=a, at=indices, y=y)

    assert grows(RANKS, "bytes_received", prepare) == 8 * N // 1024


def test_a_deposit_that_wraps_moves_what_crosses(mod):
    def prepare(communicator):
        y, at = krn.zeros(N, "c64", comm=communicator), krn.buffer(np.arange(N), comm=communicator)
        return lambda: mod.cloud(y, at)

    assert grows(RANKS, "bytes_received", prepare) == 8 * RANKS


@pytest.mark.parametrize("split", [(0,), (0, 1)])
def test_a_scattered_stencil_that_wraps_moves_its_rim(mod, split):
    def prepare(communicator):
        s = krn.zeros((256, 256), "i32", comm=communicator)
        mod.diffuse.on(split=split)(s)
        assert (s.numpy() == 4).all()
        return lambda: mod.diffuse.on(split=split)(s)

    assert 0 < grows(RANKS, "bytes_received", prepare) <= RANKS * 4 * (4 * 128 + 4)


def test_indices_from_an_array_of_halves():
    source = "kernel k(a: read i64[M], at: read bf16[N], y: write i64[N]) over (i in 0..N) { y[i] = a[i64(at[i])]; }"
    gather, at = krn.compile(source, backend="cpu").k, np.arange(0, N, 1024)[::-1]

    def program(communicator):
        assert_array_equal(gather(krn.buffer(np.arange(N), comm=communicator), at.astype(bfloat16)).numpy(), at)

    simulate(2, program)


def test_ghosts_follow_a_buffer_that_changes_and_then_rests(mod):
    at = np.minimum(np.arange(N) // 2 * 2 + 300, N - 1)

    def program(communicator):
        a, indices = krn.buffer(np.arange(N), comm=communicator), krn.buffer(at, comm=communicator)
        for step in range(7):
            if step in (1, 2, 5):
                a[...] = np.arange(N) + (offset := step)
            assert_array_equal(mod.gather(a, indices).numpy(), at + (step and offset))

    simulate(RANKS, program)


def test_kernels_share_their_ghosts(mod):
    at = (np.arange(N) + N // 16) % N

    def prepare(communicator):
        a, indices, y = (krn.buffer(own, comm=communicator) for own in (np.arange(N), at, at))
        return lambda: (mod.gather(a, indices, y), mod.twice(a, indices, y))

    assert grows(RANKS, "bytes_received", prepare) == 8 * RANKS * N // 16
    assert grows(RANKS, "bytes_allocated", prepare) <= 1.15 * 8 * RANKS * N // 16


def test_ghosts_outlast_the_block_that_they_lay_in(mod):
    def program(communicator):
        a, lists = krn.buffer(np.arange(N), comm=communicator), []
        for shift in (100, 1500):
            at = np.minimum(np.arange(N) // 2 * 2 + shift, N - 1)
            lists.append((at, krn.buffer(at, comm=communicator)))
        for at, indices in 2 * lists:
            assert_array_equal(mod.gather(a, indices).numpy(), at)

    simulate(RANKS, program)


def test_a_program_goes_on_while_a_gather_waits(mod, monkeypatch):
    at, waiting, start = np.arange(64)[::-1] * (N // 64), [], Site._start

    def noting(site, *arguments):
        waiting.append(len(site.arrangement.communicator.postponed.rests))
        return start(site, *arguments)

    def program(communicator):
        a, indices, heard = (krn.buffer(own, comm=communicator) for own in (np.arange(N), at, np.zeros((24, 64), "i8")))
        mod.listen(a, indices, heard, 99)
        assert_array_equal(heard.numpy(), at + np.arange(24)[:, None])
        with pytest.raises(krn.KernelFault, match="divided an integer by zero"):  # and not the assert after it
            mod.listen(a, indices, heard, 20)
            heard.numpy()

    monkeypatch.setattr(Site, "_start", noting)
    simulate(3, program)
    assert sum(waiting) > 12


@pytest.mark.parametrize("check", ["bounds", "full"])
def test_a_reduce_into_unwritten_elements_is_one_fault_on_any_ranks(check):
    mod = krn.compile(SOURCE, backend="cpu", check=check)

    def program(communicator):
        def fault_of(kernel, *arguments):
            try:
                kernel(*arguments)
                ones.numpy()
            except krn.KernelFault as fault:
                return fault.kind, fault.name, fault.index, fault.item, fault.count
            return None

        ones, at = krn.full(60, 1, "i64", comm=communicator), krn.buffer(np.arange(60) % 2 * 59, comm=communicator)
        new, rims = (krn.empty(60, "i64", comm=communicator) for _ in range(2))
        rims[0] = rims[59] = 0
        sums = krn.empty(3, "f32", comm=communicator)
        return [
            fault_of(mod.deposit, new, at, ones),
            fault_of(mod.add_up.on(split=(0,)), krn.zeros((2048, 3), "f32", comm=communicator), sums),
            fault_of(mod.ends, rims),
            fault_of(mod.middle, rims),
            fault_of(mod.deposit, rims, at, ones),
        ]

    [alone] = simulate(1, program)
    assert [own and own[0] for own in alone] == ["uninitialized"] * 2 + [None, "uninitialized", None]
    assert simulate(3, program) == [alone] * 3


def test_lists_follow_an_array_whose_changes_cancel_in_a_checksum(mod):
    def program(communicator):
        a, at, corner = krn.buffer(np.arange(N), comm=communicator), np.arange(N), 15 * _ROW_WORDS
        for _ in range(2):
            assert_array_equal(mod.gather(a, at).numpy(), at)
            at[[corner, corner + 1, corner + _ROW_WORDS, corner + _ROW_WORDS + 1]] += [9000, -9000, -9000, 9000]

    simulate(RANKS, program)


def test_indices_cannot_change_unseen():
    def program(communicator):
        with pytest.raises(BufferError):
            np.from_dlpack(krn.zeros(N, "i64", comm=communicator))

    simulate(2, program)


@pytest.mark.parametrize(("name", "most"), [("walls", 1.05), ("history", 1.05), ("eliminate", 1.6)])
def test_ranks_hold_what_they_touch(mod, name, most):
    shape = (16, 1 << 14) if name == "history" else (1024, 256)

    def prepare(communicator):
        kept = []

        def act():
            kept.append(a := krn.buffer(np.ones(shape), comm=communicator))
            for t in range(12):
                mod[name](t, a)

        return act

    assert grows(RANKS, "bytes_allocated", prepare) <= most * 8 * np.prod(shape)


def test_compiling_keeps_no_buffer_for_the_garbage_collector():
    source = f"""program p(a: readwrite f64[H, W]) {{
        for t in 0..4 {{ over (y in 0..H) {{ for x in 1..W {{ a[y, x] += a[y, x - 1] * {time.time()}; }} }} }} }}"""
    gc.disable()
    try:
        krn.compile(source, backend="cpu").p(a := krn.zeros((64, 64), "f64"))
        store = weakref.ref(a.store)
        del a
        assert store() is None
    finally:
        gc.enable()


def test_scalars_between_sums_take_no_messages(mod):
    def received(steps):
        return grows(2, "bytes_received", lambda comm: lambda: mod.halve(krn.full(64, 1.0, "f64", comm=comm), steps))

    assert received(9) - received(1) == 8 * 2 * 48


def test_the_log_names_an_access_that_needs_a_whole_buffer(mod, caplog):
    with caplog.at_level(logging.INFO, "krn"):
        simulate(RANKS, lambda communicator: mod.follow(krn.buffer(np.zeros(N, "i8"), comm=communicator)))
    assert "bytes of next, 4.0 times its share, for `next[j]`" in caplog.text
    assert "a chain of its own elements" in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
def test_what_is_counted_is_resident(on_ranks):
    script = '''
        import resource
        mod = krn.compile("""
        kernel make(a: write i64[N], at: write i64[N]) over (i in 0..N) {
            a[i] = i; at[i] = i % 99 == 0 ? N - 1 - i : i; }
        kernel gather(a: read i64[N], at: read i64[N], y: write i64[N]) over (i in 0..N) { y[i] = a[at[i]] + a[0]; }
        """, backend="cpu")

        def resident():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * resource.getpagesize()

        kept = []
        for n in (1 << 21, 1 << 23):  # the first also compiles
            before = resident(), krn.stats()["bytes_allocated"]
            buffers = [krn.empty(n, "i64") for _ in range(3)]
            mod.make(*buffers[:2])
            mod.gather(*buffers)
            counted = krn.stats()["bytes_allocated"] - before[1]
            grown = resident() - before[0]
            kept.append(buffers)
        assert counted <= 1.05 * 3 * 8 * n / 2
        assert 0.9 * counted <= grown <= 1.1 * counted + (16 << 20), (counted, grown)
    '''
    on_ranks(2, script)
