"""A `reduce` into an array, or by a function: its values, and bits that no number of threads or ranks changes."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import krn
from krn.backends.cpu import policy
from krn.compiler.nest.describing import describe
from krn.compiler.signature import Variant
from krn.runtime.devices import host
from support.simulated_ranks import simulate
from support.sizes import sizes_of

module = cache(lambda **options: krn.load(Path(__file__).with_name("kernels.krn"), **options))


def added(shape, indices, terms):
    result = np.zeros(shape, terms.dtype)
    np.add.at(result, indices, terms)
    return result


def expected(name, x):
    (h, w), (i, j) = x.shape, np.indices(x.shape)
    top, pairs = abs(x).sum(1, keepdims=True), lambda: np.tril(np.outer(x[:, 0], x[:, -1]), -1)
    return {
        "columns": lambda: [x.sum(0)],
        "columns_turned": lambda: [x.sum(0)],
        "rows": lambda: [x.sum(1)],
        "both": lambda: [x.sum(1), x.sum(0)],
        "extremes": lambda: [x.min(1), x.max(0)],
        "gram": lambda: [x.T @ x],
        "flat_gram": lambda: [np.tril(x.T @ x).ravel()],
        "scaled": lambda: [x * top, (x * top).sum(0), x.clip(0).sum(0)],
        "flux": lambda: [-np.diff(x, axis=0, prepend=0, append=0)],
        "pairs": lambda: [pairs().sum(1) - pairs().sum(0)],
        "pooled": lambda: [added(((h + 2) // 3, (w + 1) // 2), (i // 3, j // 2), x)],
        "cyclic": lambda: [added(w, i[:, 0] % w, x[:, 0])],
        "diagonals": lambda: [added(2 * h + w, 2 * i + j, x), added(h + w, j - i + h, x)],
        "own": lambda: [x.T],
        "channels": lambda: [np.outer([1, 3, 5], x.sum(0))],
        "guarded": lambda: [np.append(x[::2, 1:].sum(0), 0)],
        "hashed": lambda: [added(7, i * j % 7, x)],
        "running": lambda: [np.append(0, x.sum(0)[:-1])],
        "stored": lambda: [2 * x, x.sum(0)],
        "grouped": lambda: [added(4, i[:, 0] % 4, x[:, 0])],
    }[name]()


NAMES = [
    "columns", "columns_turned", "rows", "both", "extremes", "gram", "flat_gram", "scaled", "flux", "pairs", "pooled",
    "cyclic", "diagonals", "own", "channels", "guarded", "hashed", "running", "stored", "grouped",
]  # fmt: skip
SHAPE = (2100, 37)  # several runs of a product


def results(kernel, *arguments):
    found = kernel(*arguments)
    return [
        own.numpy() if isinstance(own, krn.Buffer) else own for own in (found if isinstance(found, tuple) else [found])
    ]


def whole_numbers(shape, dtype="f4"):
    return np.random.default_rng(0).integers(-9, 10, shape).astype(dtype)


@pytest.mark.parametrize("name", NAMES)
def test_values(backend, name):
    x = whole_numbers(SHAPE)
    for found, wanted in zip(results(getattr(module(), name), x), expected(name, x), strict=True):
        assert_array_equal(found, wanted)


@pytest.mark.filterwarnings("ignore::krn.UnsplitWarning")
@pytest.mark.parametrize("name", [*NAMES, "products", "moments", "line_moments", "halved_moments", "grouped_moments"])
def test_any_number_of_ranks(backend, name):
    x = np.random.default_rng(1).standard_normal(40_000 if name == "line_moments" else SHAPE, "f4")

    def program(communicator):
        return [own.tolist() for own in results(getattr(module(), name), krn.buffer(x, comm=communicator))]

    (alone,) = simulate(1, program)
    assert simulate(3, program) == [alone] * 3


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("gram", ["product over k"]),
        ("flat_gram", ["product over k"]),
        ("both", ["r over i'.run, i'.tiles: lanes along j", ".steps over i'.run, j: lanes along j"]),
        ("columns", ["in parallel over i'.run, j (tiles"]),
        ("flux", ["s over i, j: lanes along j; borders apart"]),
        ("own", ["body over"]),
        (
            "hashed",
            ["s.commit", "s is not a fold, so each term is added exactly, which is slow: its index is not affine"],
        ),
        ("running", ["loop j may end early, or carries a value"]),
    ],
)
def test_schedules_and_reasons(name, parts):
    launch_shape = module()[name].describe(T="f32", H=16384, W=512)
    built = launch_shape.instance.build(Variant(launch_shape.checked, small=True))[0]
    scheduler = policy.choose(built, sizes_of(launch_shape.signature, launch_shape.values), host().target, 8)
    text = "\n".join(describe(scheduler.nest) + scheduler.notes)
    assert [part for part in parts if part not in text] == [], text


def test_ranks_share_out_the_rows_of_a_column_sum():
    def program(communicator):
        x = krn.buffer(whole_numbers((4096, 8)), comm=communicator)
        module().rows(x)
        before = krn.stats()["bytes_sent"]
        module().columns(x)
        return krn.stats()["bytes_sent"] - before

    assert max(simulate(4, program)) < 1024


def test_more_runs_than_a_group_on_ranks():
    x = np.random.default_rng(2).random((700_000, 2), "f4")
    found = [
        simulate(n, lambda communicator: module().columns(krn.buffer(x, comm=communicator)).numpy().tobytes())
        for n in (1, 3)
    ]
    assert found[1] == found[0] * 3


@pytest.fixture
def threads():
    cpu = host()
    before = cpu.threads
    yield cpu.set_threads
    cpu.set_threads(before)


@pytest.mark.parametrize("name", ["both", "gram", "hashed", "moments"])
def test_any_number_of_threads(threads, name):
    x, found = np.random.default_rng(3).standard_normal((20_000, 37), "f4"), set()
    for count in (1, 5, 5):
        threads(count)
        found.add(b"".join(own.tobytes() for own in results(getattr(module(), name), x)))
    assert len(found) == 1


def test_a_function_and_a_product(backend):
    x = np.random.default_rng(4).standard_normal(SHAPE, "f4")
    halves = (halves := np.stack([x / 2**k for k in range(8)]))[halves > 0.25]
    for name, terms in (("moments", x[x > 0]), ("grouped_moments", x[x > 0]), ("halved_moments", halves)):
        assert module()[name](x).tolist() == (len(terms), pytest.approx(terms.sum(dtype="f8")), x.max())
    factors = (1 + x / np.float32(1024)).astype("f8")
    product, columns = module().products(x)
    assert product == pytest.approx(factors.prod(), rel=1e-4) and columns == pytest.approx(factors.prod(0), rel=1e-4)


@pytest.mark.parametrize("name", ["columns", "running"])
def test_special_values_and_old_contents(backend, name):
    x, s = np.ones(SHAPE, "f4"), np.full(SHAPE[1], 0.5, "f4")
    x[[3, 900], 1], x[5, 2], x[7, 3], x[:, 4] = [np.inf, -np.inf], np.nan, -np.inf, 3e38
    getattr(module(), name)(x, s)
    with np.errstate(all="ignore"):
        assert_array_equal(s, expected(name, x)[0] + 0.5)


def test_min_and_max_order_the_zeros(backend):
    x = np.zeros(SHAPE, "f4")
    x[::2, ::2] = x[1::2, 1::2] = -0.0
    low, high = module().extremes(x)
    assert np.signbit(low).all() and not np.signbit(high).any()


def test_terms_are_loaded_after_a_store_to_the_same_array(backend):
    x = whole_numbers(SHAPE)
    wanted = 2 * x.sum(0)
    assert_array_equal(module().stored(x, x), wanted)


@pytest.mark.parametrize("check", ["bounds", "full"])
def test_a_fold_keeps_its_faults(backend, check):
    x, s = whole_numbers((9, 5)), np.zeros(4, "f4")
    with pytest.raises(krn.KernelFault, match="out-of-bounds") as caught:
        module(check=check).shifted(x, s, 1)
    assert (caught.value.item, caught.value.index, caught.value.count) == ((0, 3), (4,), 18)
    assert_array_equal(s[1:], x.sum(0)[:3])


@pytest.mark.parametrize("name", ["scaled", "hashed"])
def test_checks_change_no_bit(backend, name):
    x = np.random.default_rng(5).standard_normal(SHAPE, "f4")
    assert_array_equal(*(results(getattr(module(check=check), name), x)[-1] for check in ("bounds", "full")))


@pytest.mark.parametrize("rows", [1, 400])
def test_long_sums_at_indices_from_data(backend, rows):
    x, s = np.full((200_000, 37), 0.1, "f4"), np.zeros((rows, 37), "f4")
    module().by_data(x, np.zeros(len(x), "i8"), s)
    assert s[0] == pytest.approx(20_000, rel=1e-6)


@pytest.mark.parametrize("count", [1, 6])
def test_rows_scattered_into_a_large_table(threads, count):
    """Half of them go to three rows, of which some straddle a page."""
    x, rng, table = whole_numbers((30_000, 333)), np.random.default_rng(6), np.zeros((20_000, 333), "f4")
    at = np.where(rng.random(len(x)) < 0.5, rng.integers(2, 5, len(x)), rng.integers(0, len(table), len(x)))
    threads(count)
    module().by_data(x, at, table)
    assert_array_equal(table, sparse.coo_array((np.ones(len(x), "f4"), (at, range(len(x)))), (len(table), len(x))) @ x)


def test_a_total_that_only_the_border_adds_to(backend):
    source = """kernel k(w: read f32[W], s: reduce(+) f32[M], t: reduce(+) f32[M]) over (x in 0..W) {
        for k in 0..M {
            if k >= 2 { s[k - 2] += w[x]; } else { t[(k + M - 1) % M] += w[x]; }
        }
    }"""
    s, t = krn.compile(source, backend=backend).k(np.ones(300, "f4"), M=300)
    assert [s.tolist(), t.tolist()] == [[300] * 298 + [0, 0], [300] + [0] * 298 + [300]]
