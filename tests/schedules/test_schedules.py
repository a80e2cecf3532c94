"""Each schedule against NumPy, on shapes that are aligned, odd, and past one tile."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage, sparse

import krn
from support.machine import as_gpu

SOURCE = Path(__file__).with_name("kernels.krn")
LENGTHS = [1, 1023, 4096]
PLANES = [(1, 3), (37, 131), (36, 264)]
rng = np.random.default_rng(0)


@pytest.fixture
def load(backend):
    """OpenCL and CUDA take a GPU's largest tiles, which they otherwise keep for large launches."""
    with nullcontext() if backend == "cpu" else as_gpu(backend, processors=1):
        yield lambda **options: krn.load(SOURCE, **options)


def small(*shape, dtype="f4"):
    return rng.integers(0, 9, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
def test_streams_from_any_start(load, dtype):
    stream = load().stream
    for length, first in [(1, 0), (5000, 0), (5001, 3), (4096, 16)]:
        x, y = small(length, dtype=dtype), small(length, dtype=dtype)
        expected = np.concatenate([y[:first], (y + 2 * x)[first:]])
        stream(x, y, first)
        assert_array_equal(y, expected)


def test_lines(load):
    mod = load()
    for n in LENGTHS:
        x, p, at = small(n), small(n, 3), rng.integers(0, n, n + 2, "i4")
        assert_array_equal(mod.shifted(x), np.roll(x, 1) + 3 * np.roll(x, -2))
        assert_array_equal(mod.widened(x.astype("u1")), (x, x < 4))
        assert_array_equal(mod.vectors(p), np.cross(p, [1, 2, 3]))
        assert_array_equal(mod.gather(x, at), x[at])
        assert_array_equal(mod.pairs(x, x[:33]), np.abs(x[:, None] - x[:33]).sum(1))


def test_a_loop_whose_loads_all_work_items_share(load):
    attraction, w = load().attraction, small(50, 2)
    for shape, length, first in [((1, 3), 7, 9), ((5, 37), 1, 0), ((9, 70), 1300, 11)]:
        x, at = small(*shape), rng.integers(0, 50, length, "i4")
        chosen = w[at[first:]]
        expected = x + (abs(chosen[:, 0] - x[..., None]) * chosen[:, 1]).sum(-1)
        assert attraction(x, at, w, first) == expected.sum(dtype="f8")
        assert_array_equal(x, expected)
    at[[700, 1200]] = 51, 52
    with pytest.raises(krn.KernelFault) as caught:
        attraction(x, at, w, 0)
    assert (caught.value.item, caught.value.index, caught.value.count) == ((0, 0), (51, 0), x.size)


def test_a_load_stays_behind_a_store_to_its_element(load):
    a, b = small(5000), small(5000)
    expected = (a + b) / 2
    assert_array_equal(load().ratios(a, b), expected)


def test_many_short_rows(load):
    matrix, x = sparse.csr_array(small(1100, 40) * (small(1100, 40) > small(1100, 1))), small(40)
    assert_array_equal(load().products(matrix.indptr, matrix.indices, matrix.data, x, N=1100), matrix @ x)


def test_records(load):
    mod = load()
    for n in LENGTHS:
        old, new = (np.zeros(n, mod.Body) for _ in range(2))
        for bodies in (old, new):
            for name in old.dtype.names:
                bodies[name] = small(*bodies[name].shape)
        order = rng.permutation(n).astype("i4")
        moved = old[order]
        moved["at"] += new["at"]
        moved["at"][:, 0] += moved["at"][:, 1]
        moved["at"][:, 1] = 7
        expected = np.where(moved["mass"] > 4, new, moved)
        rows = mod.records(order, old, new)
        assert_array_equal(new, expected)
        assert_array_equal(rows, np.hstack([moved["spin"], np.tile([5, 6, 7, 8], (n, 1))]))


def test_one_array_for_two_accessors(load):
    x = small(3000)
    expected = 3 * x
    load().stream(x, x, 0)
    assert_array_equal(x, expected)


def test_the_lowest_work_item_of_a_thread_reports_its_fault(load):
    at = np.zeros(4096, "i4")
    at[[1029, 1030, 4095]] = 5, 6, 7
    with pytest.raises(krn.KernelFault) as caught:
        load().gather(small(5), at)
    assert (caught.value.item, caught.value.index, caught.value.count) == ((1029,), (5,), 3)


def test_reductions(load):
    mod = load()
    for shape in PLANES:
        x = small(*shape, dtype="i4")
        total, bins, both = mod.totals(x)
        assert (total, both.item()) == (x[x != 3].sum(), (x.min(), x.max()))
        assert_array_equal(bins, np.bincount(x.ravel(), minlength=9))


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
def test_planes(load, dtype):
    mod = load()
    for shape in PLANES:
        u, up = small(*shape, dtype=dtype), small(*shape, dtype=dtype)
        expected = ndimage.correlate(u, [[0, 1, 0], [1, 0, 1], [0, 1, 0]], mode="nearest") - up
        mod.wave(u, up)
        assert_array_equal(up, expected)
        assert_array_equal(mod.transpose(u), u.T)


def test_stencils_and_crossings(load):
    mod, weights = load(), small(3, 5)
    for shape in PLANES:
        a, u = small(*shape), small(7, *shape)
        assert_array_equal(mod.blur(a, weights), ndimage.correlate(a, weights, mode="constant"))
        assert_array_equal(mod.by_columns(a), a + 1)
        inner = u[:-2, 1:-1, 1:-1] + u[2:, 1:-1, 1:-1] + u[1:-1, :-2, 1:-1] + u[1:-1, 1:-1, 2:] - u[1:-1, 1:-1, 1:-1]
        v = np.zeros_like(u)
        v[1:-1, 1:-1, 1:-1] = inner
        assert_array_equal(mod.heat(u), v)
    a = small(2, 70, 70)
    b, total = mod.symmetric(a)
    assert_array_equal(b, a + a.transpose(0, 2, 1))
    assert total == a.sum()


@pytest.mark.parametrize("dtype", ["i2", "f4", "f8"])
def test_products(load, dtype):
    mod = load()
    for m, k, n in [(1, 1, 1), (5, 0, 7), (130, 8, 67), (33, 45, 260)]:
        a, b, c = small(m, k, dtype=dtype), small(k, n, dtype=dtype), small(m, n, dtype=dtype)
        expected, y = c + a @ b, c[:, 0].copy()
        mod.matmul(a, b, c)
        mod.gemv(a, b[:, 0].copy(), y)
        assert_array_equal(c, expected)
        assert_array_equal(y, expected[:, 0])


def test_a_batch_of_other_contractions(load):
    a, b = small(2, 19, 131), small(70, 19)
    assert_array_equal(load().nearest(a, b), (a[:, :, :, None] + b.T[:, None, :]).min(1))


def test_row_sums_keep_their_bits_at_every_check_level(load):
    matrix = sparse.random_array((70, 300), density=0.06, format="csr", dtype="f4", rng=rng)
    x, a = rng.random(300, "f4"), rng.random((21, 77), "f4")
    results = [
        np.concatenate([mod.spmv(matrix.indptr, matrix.indices, matrix.data, x, N=70), *mod.two_sums(a)])
        for mod in (load(check=level) for level in ("off", "bounds", "full"))
    ]
    expected = np.concatenate([matrix @ x, a.max(1), (a.max(1)[:, None] - a).sum(1)])
    np.testing.assert_allclose(results[0], expected, rtol=1e-5)
    assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()


def test_a_fault_in_a_row_sum_is_the_first_of_its_row(load):
    columns = np.zeros(60, "i4")
    columns[[33, 38, 41]] = 7, 8, 9
    with pytest.raises(krn.KernelFault) as caught:
        load().spmv(np.int32([0, 20, 60]), columns, small(60), small(4), N=2)
    assert (caught.value.item, caught.value.index, caught.value.count) == ((1,), (7,), 1)


def test_short_last_axes(load):
    mod = load()
    for shape in [(90, 131, 3), (2, 20001, 1), (70, 17, 31)]:
        a, gain = small(*shape), small(shape[2])
        padded = np.pad(a, ((1, 0), (0, 2), (0, 0)), "edge")
        assert_array_equal(mod.channels(a, gain), gain * (padded[:-1, :-2] + padded[1:, 2:]) + np.indices(shape)[1])
    a, b = small(9001, 2, 3), small(9001, 3, 2)
    assert_array_equal(mod.small_products(a, b)[1:], (a @ b)[1:])


@pytest.mark.parametrize("shape", PLANES)
def test_periodic_borders(load, shape):
    a = small(*shape, dtype="u1")
    assert_array_equal(load().periodic(a), ndimage.convolve(a, np.ones((3, 3), "u1"), mode="wrap"))
    rolled = [np.roll(a, shift, (0, 1)) for shift in ((-1, 0), (0, 2), (1, -1))]
    assert_array_equal(load().by_remainder(a), np.stack(rolled, axis=-1))


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
def test_transposes_on_the_cpu(dtype):
    transpose = krn.load(SOURCE).transpose
    for shape in [(15, 16), (16, 17), (129, 65), (64, 513), *[(2051, 2049)] * (dtype == "f8")]:
        a = small(*shape, dtype=dtype)
        assert_array_equal(transpose(a), a.T)


@pytest.mark.parametrize("channels", [2, 3, 4, 7])
def test_gathered_pixels(backend, channels):
    pick = krn.compile("""
        kernel pick(C: const i64, image: read u8[N, C] border zero, at: read i32[M], out: write u8[M, C])
            over (i in 0..M) {
            out[i] = image[at[i]];
        }""").pick
    for start in range(4):  # every alignment
        image = rng.integers(0, 256, start + 50 * channels, "u1")[start:].reshape(50, channels)
        at = rng.integers(-1, 51, 333, "i4")
        assert_array_equal(pick(channels, image, at), np.pad(image, ((1, 1), (0, 0)))[at + 1])
