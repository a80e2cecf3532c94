"""Arguments, repeated launches and recordings."""

import copy
import pickle
import sys

import numpy as np
import pytest

import krn
from support.processes import output_of

SOURCE = """
kernel axpy<T>(a: T, x: read T[N], y: readwrite T[N]) over (i in 0..N) { y[i] += a * x[i]; }
kernel shift(x: read i64[N] border wrap, y: write i64[N]) over (i in 0..N) { y[i] = x[i + 1]; }
kernel total(x: read i64[N], s: reduce(+) i64) over (i in 0..N) { s += x[i]; }
kernel gather(x: read i64[M], at: read i64[N], y: write i64[N]) over (i in 0..N) { y[i] = x[at[i]]; }
kernel count(at: read i64[N], bins: reduce(+) i64[4]) over (i in 0..N) { bins[at[i]] += 1; }
kernel odd(x: read i64[N], kept: push i64[]) over (i in 0..N) { if x[i] % 2 == 1 { kept.push(x[i]); } }
kernel pieces(n: i64, size: i64, y: write u8[n / size]) over (i in 0..n / size) { y[i] = 1; }
"""


@pytest.fixture
def mod(backend):
    return krn.compile(SOURCE)


def unaligned(array):
    moved = np.frombuffer(bytearray(array.nbytes + 1), array.dtype, offset=1)
    moved[:] = array
    return moved


def test_a_repeated_launch_follows_each_change_of_layout(mod):
    layouts = [np.copy, lambda a: a.copy()[::-1], lambda a: a.repeat(3)[::3], lambda a: a.astype(">f8"), unaligned]
    for layout in [*(own for own in layouts for _ in range(3)), np.copy]:
        x, y = layout(np.arange(40.0)), layout(np.ones(40))
        mod.axpy(2.0, x, y)
        assert y.tolist() == (1 + 2 * x).tolist()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda mod, x: mod.axpy(1, x, x[:3].copy()), "N"),
        (lambda mod, x: mod.axpy(1, x.astype("f8"), x), "f64"),
        (lambda mod, x: mod.axpy(0.5, x.copy(), x), "0.5"),
        (lambda mod, x: mod.axpy(1 << 63, x.copy(), x), "fit"),
        (lambda mod, x: mod.axpy(1, x[1:], x[:-1]), "overlap"),
        (lambda mod, x: mod.shift(x, x), "overlap"),
        (lambda mod, x: mod.axpy(1, x, np.broadcast_to(x, x.shape)), "read-only"),
        (lambda mod, x: mod.pieces(8, 0), "n / size divides by zero"),
    ],
)
def test_bad_arguments_are_refused_after_good_ones(call, cause):
    mod, x = krn.compile(SOURCE), np.arange(8)
    for _ in range(3):
        mod.axpy(1, np.arange(8), np.arange(8))
        mod.shift(np.arange(8), np.arange(8))
    with pytest.raises(krn.LaunchError, match=cause):
        call(mod, x)
    assert x.tolist() == list(range(8))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda mod: mod.gather(krn.empty(5, "i64"), np.array([1, 2])), "x"),
        (lambda mod: mod.count(np.array([1, 2]), krn.empty(4, "i64")), "bins"),
        (lambda mod: mod.total(np.array([1, 2]), krn.empty((), "i64")), "s"),
    ],
)
def test_a_buffer_that_nothing_wrote_is_found_at_the_default_level(mod, call, name):
    with pytest.raises(krn.KernelFault) as caught:
        call(mod)
        krn.sync()
    assert (caught.value.kind, caught.value.name) == ("uninitialized", name)


@pytest.mark.parametrize("kind", [int, np.int64, np.uint64, np.longdouble])
def test_a_number_is_rounded_once_in_every_launch(kind):
    keep, number = krn.compile("kernel keep(a: f32, y: write f32) { y = a; }").keep, 2**60 + 2**36 + 1
    if int(kind(number)) != number:
        pytest.skip("long double is double here")
    assert {int(keep(kind(number))) for _ in range(5)} == {2**60 + 2**37}


def test_launched_kernels_and_their_modules_are_pickled(mod):
    x = np.arange(4)
    for _ in range(4):
        mod.total(x)
    assert pickle.loads(pickle.dumps(mod.total))(x) == pickle.loads(pickle.dumps(mod)).total(x) == 6
    assert copy.deepcopy({"step": mod.total.on(split=0)})["step"](x) == 6


def test_a_pickle_holds_its_options_and_the_files_that_it_imports(tmp_path):
    (tmp_path / "parts.krn").write_text("fn seven() -> i64 { return 7; }")
    (tmp_path / "k.krn").write_text('import "parts.krn" as parts; kernel k(y: write i64) { y = parts.seven(); }')
    mod = krn.load(tmp_path / "k.krn", check="full")
    (tmp_path / "sent").write_bytes(pickle.dumps((mod, mod.k)))
    (tmp_path / "parts.krn").unlink()
    (tmp_path / "k.krn").unlink()
    script = "import pickle; mod, k = pickle.load(open('sent', 'rb')); print(mod.k(), k(), k.options.check)"
    assert output_of([sys.executable, "-c", script], cwd=tmp_path) == "7 7 full\n"


def test_a_recording_runs_only_when_replayed(mod):
    a, b, kept = krn.buffer(np.arange(10)), krn.zeros(10, "i64"), krn.Stack("i64", 10)
    with krn.record() as steps:
        mod.shift(a, b)
        mod.shift(b, a)
        kept.clear()
        mod.odd(a, kept)
        odd_total = mod.total(kept)
    assert a[0] == 0
    steps.replay(303)
    assert (a[0], kept.size, odd_total.item()) == (6, 5, 25)


def test_a_replay_reports_its_first_fault(mod):
    x, at, ones, y = krn.zeros(200, "i64"), krn.zeros(3, "i64"), krn.full(3, 1, "i64"), krn.zeros(3, "i64")
    with krn.record() as steps:
        mod.gather(x, at, y)
        mod.axpy(1, ones, at)
    with pytest.raises(krn.KernelFault) as caught:
        steps.replay(500)
        krn.sync()
    assert (caught.value.index, caught.value.count) == ((200,), 3)


def test_the_host_cannot_read_while_recording():
    buffer = krn.zeros(3, "i64")
    with pytest.raises(krn.KrnError, match="record"), krn.record():
        buffer.numpy()
    assert buffer.numpy().tolist() == [0, 0, 0]


def test_large_outputs_at_any_alignment():
    shift, x = krn.compile(SOURCE).shift, np.arange((1 << 22) + 77)
    for skipped in (0, 1, 7):
        y = np.zeros(len(x) + 8, np.int64)
        shift(x, y[skipped : skipped + len(x)])
        assert np.array_equal(y, np.pad(np.roll(x, -1), (skipped, 8 - skipped)))


def test_a_repeated_push_reaches_whichever_stack_is_given(backend):
    both = krn.compile(
        "kernel both(v: i32, a: push i32[], b: push i32[]) over (i in 0..3) { a.push(v); let ok = b.push(-v); }"
    ).both
    stacks = [krn.Stack("i32", capacity) for capacity in (100, 100, 100, 7)]
    expected = [[], [], [], []]
    for v, (a, b) in enumerate([(0, 1)] * 4 + [(1, 2), (2, 0)] + [(0, 3)] * 5):
        both(v, stacks[a], stacks[b])
        expected[a] += [v] * 3
        expected[b] += [-v] * 3
    assert [stack.numpy().tolist() for stack in stacks] == [own[:100] for own in expected[:3]] + [expected[3][:7]]
    assert stacks[3].dropped == 8
    with pytest.raises(krn.LaunchError, match="same array"):
        both(0, stacks[0], stacks[0])


def test_a_launch_from_the_cache_does_not_load_the_compiler():
    script = """import sys, numpy, krn
krn.compile("kernel k(a: write f32[N]) over (i in 0..N) { a[i] = 3.5; }", backend="cpu").k(numpy.ones(9, "f4"))
print(*(name for name in ("lark", "krn.compiler.ir", "krn.dsl.tree") if name in sys.modules))"""
    output_of([sys.executable, "-c", script])
    assert output_of([sys.executable, "-c", script]).strip() == ""
