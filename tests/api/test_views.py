"""Views, copies between buffers, `astype` and `reshaped`. Launches on views are in tests/runtime."""

import copy
import gc
import os
import pickle
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import krn
from krn import stdlib
from krn.runtime.process import LOCK
from support.simulated_ranks import Job, simulate

SEEDS = int(os.environ.get("KRN_TEST_SEEDS", "3"))
GRID = np.arange(48, dtype="i4").reshape(6, 8)
TOUCH = """
kernel touch(a: readwrite i32[H, W]) over (y in 0..H, x in 0..W) { a[y, x] = a[y, x] | 0; }
kernel total(a: read i32[N], s: reduce(+) i32) over (i in 0..N) { s += a[i]; }
kernel twice(a: read i32[N], b: write i32[N]) over (i in 0..N) { b[i] = 2 * a[i]; }
"""


def on_device(array, **keywords):
    made = krn.buffer(array, **keywords)
    krn.compile(TOUCH).touch(made)
    return made


def meet(communicator):
    with LOCK:
        communicator.share(b"")


def moved(action):
    """The bytes that go to and from the device."""
    before = krn.stats()
    action()
    return sum(krn.stats()[key] - before[key] for key in ("bytes_to_device", "bytes_from_device"))


def some_index(choose, shape):
    def item(n):
        ends = [choose.choice([None, choose.randint(0, n)]) for _ in range(2)]
        return (
            choose.randrange(n) if n and choose.random() < 0.2 else slice(*ends, choose.choice([1, 1, 1, 2, 3, -1, -2]))
        )

    return (*map(item, shape), ...)


def index_for(choose, shape, wanted):
    """One that selects at most these lengths, from the last axes."""
    index = [choose.randrange(n) for n in shape]
    for axis, length in zip(range(len(shape))[::-1], wanted[::-1], strict=False):
        steps = [step for step in (1, 1, 2, -1, -3) if (length - 1) * abs(step) < shape[axis]]
        step = choose.choice(steps)
        span = (length - 1) * abs(step) + 1
        low = choose.randint(0, shape[axis] - span)
        index[axis] = (
            slice(low, low + span, step) if step > 0 else slice(low + span - 1, low - 1 if low else None, step)
        )
    return (*index, ...)


def check_host_calls(seed, communicator, touch):
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    shape = choose.choice([(9, 14), (2, 31), (17, 3)])
    models = [rng.integers(0, 999, shape, "i4"), np.zeros(shape, "i4"), np.full(shape, 5, "i4")]
    buffers = [
        krn.buffer(models[0], comm=communicator),
        krn.empty(shape, "i32", comm=communicator),
        krn.full(shape, 5, "i32", comm=communicator),
    ]
    for _ in range(60):
        at, other, step = choose.randrange(3), choose.randrange(3), choose.randrange(11)
        view, model = buffers[at], models[at]
        for _ in range(choose.randint(1, 2)):
            index = some_index(choose, model.shape)
            view, model = view.view[index], model[index]
        index = some_index(choose, model.shape)
        if step == 0:
            touch.on(split=choose.choice([0, 1]))(buffers[at])
        elif step == 1:
            view.fill(value := choose.randrange(999))
            model[...] = value
        elif step == 2:
            view[index] = model[index] = rng.integers(0, 999, model[index].shape)
        elif step in (3, 4, 5) and model.size:
            wanted = [1 if step == 5 and choose.random() < 0.5 else n for n in model.shape]
            if all(n <= limit for n, limit in zip(wanted[::-1], shape[::-1], strict=False)):
                index = index_for(choose, shape, wanted[choose.randrange(2) * (step == 5) :])
                view[...], model[...] = buffers[other].view[index], models[other][index].copy()
        elif step == 6:
            with view.host("readwrite", index) as seen:
                assert_array_equal(seen[...], model[index])
                buffers[at][1, ::2] = models[at][1, ::2] = 77
                if model[index].size:
                    seen[(0,) * len(seen.shape)] = model[index][(0,) * len(seen.shape)] = 78
        elif step == 7:
            assert_array_equal(choose.choice([view.copy, lambda view=view: view.astype("f64")])().numpy(), model)
        elif step == 8:
            lengths = [choose.choice([n for n in (1, 2, 3) if model.size % n == 0]), -1][choose.random() < 0.3 :]
            choose.shuffle(lengths)
            assert_array_equal(view.reshaped(lengths).numpy(), model.reshape(lengths), strict=True)
        elif step == 9:
            owned = np.zeros(model.shape, "u1")
            for region, part in view.local_parts():
                assert_array_equal(part, model[region])
                owned[region] += 1
            assert_array_equal(
                krn.from_parts((communicator.size, *owned.shape), communicator.rank, owned, comm=communicator)
                .numpy()
                .sum(0),
                1,
            )
        root = choose.randrange(communicator.size)
        assert_array_equal(view.numpy(root=root), model if root == communicator.rank else None)
        assert_array_equal(view[...], model)
        assert_array_equal(buffers[at].numpy(), models[at])


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_any_sequence_of_host_calls(backend, ranks):
    touch = krn.compile(TOUCH, check="off").touch
    for seed in range(100 * ranks, 100 * ranks + SEEDS):
        simulate(ranks, lambda communicator, seed=seed: check_host_calls(seed, communicator, touch))


def test_a_view_is_a_buffer(tmp_path):
    base = krn.buffer(GRID, name="grid")
    view, model = base.view[1:, ::-2].view[::2], GRID[1:, ::-2][::2]
    assert isinstance(view, krn.Buffer) and view.base is base and base.base is None
    assert (view.shape, view.size, view.nbytes, len(view), view.dtype) == ((3, 4), 12, 48, 3, np.int32)
    assert "view" in repr(view) and base.view[2, -1].item() == 23 and base.view[2, 3] == 19 > base.view[:1, 3]
    view.write_npy(tmp_path / "view.npy")
    copies = [pickle.loads(pickle.dumps(view)), copy.copy(view), np.load(tmp_path / "view.npy"), list(view)]
    base.view[...] = 0
    for each in copies:
        assert_array_equal(np.asarray(each), model)
    assert not view.numpy().any() and base.view[4:2].numpy().shape == (0, 8)


@pytest.mark.parametrize(
    ("action", "error", "text"),
    [
        (lambda b: b.view[6], IndexError, "outside axis 0"),
        (lambda b: b.view[None], IndexError, "cannot add an axis"),
        (lambda b: b.view[[0, 1]], IndexError, "integers, slices"),
        (lambda b: b.view[::0], IndexError, "zero"),
        (lambda b: b.view("u32"), TypeError, "astype"),
        (lambda b: b.view[0].free(), krn.UsageError, "free its .base"),
        (lambda b: b.__setitem__(0, b.view[:, 0]), krn.UsageError, r"shape \(6,\) to a region of shape \(8,\)"),
        (lambda b: b.__setitem__(0, krn.zeros(8, "f32")), krn.UsageError, "expected i32, got f32"),
        (lambda b: b.__setitem__(0, krn.full(8, 1 << 40, "i64")), krn.UsageError, "i32"),
        (lambda b: b.reshaped((5, -1)), krn.UsageError, "48 elements"),
        (lambda b: b.reshaped((-1, -1)), krn.UsageError, "what -1 stands for"),
        (lambda b: b.reshaped((-2, -24)), krn.UsageError, "not negative"),
        (lambda b: b.astype([("x", "i4")]), krn.UsageError, "no cast"),
        (lambda b: krn.compile(TOUCH).twice(b.view[0, 1:], b.view[0, :-1]), krn.LaunchError, "overlap"),
    ],
)
def test_mistakes(action, error, text):
    with pytest.raises(error, match=text):
        action(krn.buffer(GRID))


def test_a_view_lives_and_ends_with_its_base():
    view, total = krn.buffer(GRID).view[2], krn.compile(TOUCH).total
    gc.collect()
    assert_array_equal(view.numpy(), GRID[2])
    with view.base.host("write", 0), pytest.raises(krn.LaunchError, match="open for writing"):
        total(view)
    with view.host("write"), pytest.raises(krn.LaunchError, match="open for writing"):
        krn.compile(TOUCH).touch(view.base)
    view.base.free()
    other = krn.zeros(8, "i32")
    for use in (view.numpy, view.copy, lambda: total(view), lambda: view.view[0], lambda: other.__setitem__(..., view)):
        with pytest.raises(krn.KernelFault, match="freed"):
            use()


def test_other_libraries_share_a_view():
    base = krn.buffer(GRID)
    for shared in (np.from_dlpack(base.view[::-2, 3]), np.asarray(base.view[::-2, 3], copy=False)):
        base.view[1].fill(5)
        shared[0] += 1
        assert_array_equal(shared, base.numpy()[::-2, 3])
        with pytest.raises(krn.LaunchError, match="overlap"):
            krn.compile(TOUCH).twice(shared, base.view[5, 1:4])
    assert base[5, 3] == GRID[5, 3] + 2


def test_devices_share_a_view(backend):
    if backend == "cpu":
        pytest.skip("needs a second memory")
    base = on_device(GRID)
    if backend == "opencl":
        assert_array_equal(base.view[2, 1:].pyopencl().get(), GRID[2, 1:])
        assert base.view[::2, 1].pyopencl().strides == (64,)
    else:
        cupy = pytest.importorskip("cupy")
        for share in (cupy.asarray, cupy.from_dlpack):
            assert_array_equal(share(base.view[1::2, 3:]).get(), GRID[1::2, 3:])


def test_only_what_a_view_covers_leaves_the_device(backend):
    model = np.arange(40_000, dtype="i4").reshape(2, -1)
    base, other, crosses = on_device(model), krn.zeros(model.shape, "i32"), backend != "cpu"
    assert moved(base.view[:, ::1000].numpy) == moved(lambda: base[:, ::1000]) == 160 * crosses
    assert moved(lambda: base.__setitem__(np.s_[:, 1::1000], 3)) == 160 * crosses

    def on_the_device():
        base.view[:, ::1000].fill(7)
        base[:, 1:] = base.view[::-1, :-1]
        other[...] = base.view[0, ::-1].astype("u8").reshaped((1, -1))

    assert moved(on_the_device) == 0
    model[:, 1::1000], model[:, ::1000] = 3, 7
    model[:, 1:] = model[::-1, :-1]
    assert_array_equal(base.numpy(), model)
    assert_array_equal(other.numpy(), [model[0, ::-1].astype("u1")] * 2)


def test_six_axes_of_structs(backend):
    model = np.zeros((3,) * 6, [("a", "u1"), ("b", "u1", (2,))])
    model["a"] = np.arange(model.size).reshape(model.shape) % 251
    source = "struct S { a: u8, b: u8[2] } kernel k(s: readwrite S[3, 3, 3, 3, 3, 3]) { s[0, 0, 0, 0, 0, 0].a = 0; }"
    krn.compile(source).k(base := krn.buffer(model))
    index = np.s_[::2, ::-2, ::2, ::2, ::2, ::-2]
    base[index] = base.view[1:, 1:, 1:, :2, :2, :2]
    model[index] = model[1:, 1:, 1:, :2, :2, :2].copy()
    assert_array_equal(base.numpy(), model)


def test_ranks_move_only_what_they_lack():
    job = Job(4)

    def program(communicator):
        def sent(action):
            meet(communicator)
            before = len(job.sent)
            meet(communicator)
            result = action()
            meet(communicator)
            return result, sum(size for _, _, size in job.sent[before:])

        model = np.arange(40_000)
        a, b = krn.buffer(model, comm=communicator), krn.zeros(40_000, "i64", comm=communicator)
        for action in (a.view[::-3].copy, lambda: a.astype("f32"), lambda: a.reshaped((200, 200))):
            made, size = sent(action)
            assert size == 0 and sum(part.size for _, part in made.local_parts()) <= made.size // 4 + 1
        assert sent(lambda: a.view[::1000].fill(0))[1] == sent(lambda: b.__setitem__(..., a))[1] == 0
        assert 0 < sent(lambda: b.__setitem__(np.s_[1:], a.view[:-1]))[1] <= 3 * 32
        assert sent(lambda: b.__setitem__(np.s_[1:], a.view[:-1]))[1] == 0
        assert 0 < sent(lambda: b.__setitem__(np.s_[:40], a.view[1::1000]))[1] <= 3 * 96
        model[::1000] = 0
        assert_array_equal(b.numpy(), np.r_[model[1::1000], model[39:-1]])

    job.run(program)


def test_ranks_compare_their_views():
    def program(communicator):
        krn.zeros(8, "i32", comm=communicator).view[communicator.rank :: 2].fill(1)
        meet(communicator)

    with pytest.raises(krn.DivergenceError, match=r"view\[1:9:2\]"):
        simulate(2, program)


def test_astype_casts_as_kernels_do(backend):
    values = krn.buffer(np.array([-1.7, 0.0, 2.9, 300.0, np.nan]))
    assert values.astype("u8").numpy().tolist() == [0, 0, 2, 255, 0]
    assert values.astype("bool").astype(np.float32).numpy().tolist() == [1, 0, 1, 1, 1]
    assert values.view[0].astype("i16").item() == -1 and values.view[:0].astype("i8").shape == (0,)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("index", [np.s_[2:4], np.s_[::2]])
@pytest.mark.parametrize(
    "derive", [copy.copy, lambda b: b.astype("f32").astype("i32"), lambda b: b.reshaped((2, -1)).reshaped(-1)]
)
def test_unwritten_elements_stay_so(ranks, index, derive):
    total = krn.compile(TOUCH, check="full").total

    def program(communicator):
        base = krn.empty(13, "i32", comm=communicator)
        base.view[1:].view[index].fill(1)
        made = derive(base.view[1:])
        assert total(made.view[index]) == made.view[index].size == made.numpy().sum()
        with pytest.raises(krn.KernelFault, match="never been written"):
            total(made).item()

    simulate(ranks, program)


def test_a_fill_of_a_view_is_recorded():
    base, twice = krn.buffer(GRID), krn.compile(TOUCH).twice
    with krn.record() as steps:
        base.view[0, ::2].fill(1)
        twice(base.view[0], base.view[1])
        twice(base.view[1], base.view[0])
    steps.replay(4)
    assert base[0].tolist() == [4, 256, 4, 768, 4, 1280, 4, 1792]


def test_the_standard_library_takes_views():
    base, model = krn.buffer(GRID), GRID.copy()
    assert stdlib.sum(base.view[1::2, ::-3]) == model[1::2, ::-3].sum()
    assert_array_equal(stdlib.sort(base.view[::-1, 2]).numpy(), model[:, 2])
    stdlib.inclusive_scan(base.view[1, 1:], out=base.view[1, :-1])
    model[1, :-1] = np.cumsum(model[1, 1:])
    assert_array_equal(base.numpy(), model)
