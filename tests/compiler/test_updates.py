"""Which updates of `readwrite` elements stay plain, and that the others lose nothing."""

import numpy as np
import pytest

import krn
from krn.compiler import ir
from krn.compiler.signature import Variant
from krn.compiler.traverse import accesses_in

HEAD = "shape: read u8[D, H, W], at: read i32[W], pitch: i64, a: readwrite f32[M], b: readwrite f32[H, W]"
ROWS, GRID, CUBE = "y in 0..H", "y in 0..H, x in 0..W", "z in 0..D, y in 1..H - 1, x in 0..W"


def changes(domain, statement, pitch=None):
    """The kinds of access that change a buffer: for any sizes at all, or in a launch with this pitch."""
    kernel = krn.compile(f"kernel k({HEAD}) over ({domain}) {{ {statement} }}").k
    apart = frozenset() if pitch is None else kernel.describe(D=4, H=5, W=6, M=999, pitch=pitch).apart
    built, _ = kernel.specialize().instance.build(Variant(apart=apart))
    return {type(access) for access in accesses_in(built.body)} - {ir.Load}


@pytest.mark.parametrize(
    ("domain", "statement"),
    [
        (GRID, "for k in 0..D { b[y, x] += f32(k); }"),
        (GRID, "a[y * W + x] -= 1.0;"),
        (GRID, "let n = x * H + y; a[n] = max(a[n], 1.0);"),
        (CUBE, "a[(z * H + y) * W + x] += 1.0;"),
        (GRID, "for c in 0..3 { a[3 * (y * W + x) + c] *= 2.0; }"),
        (ROWS, "for x in 0..W { a[y * W + x] += 1.0; }"),
        (ROWS, "for x in 0..W { a[x * H + y] += 1.0; }"),
        (ROWS, "a[M - 1 - 2 * y] += 1.0; a[M - 2 - 2 * y] += 1.0;"),
        (ROWS, "for x in 0..W { b[y, at[x]] += 1.0; }"),
        ("y in 0..H, x in 0..pitch", "a[y * pitch + x] += 1.0;"),
    ],
)
def test_distinct_indices_stay_plain_at_any_size(domain, statement):
    assert changes(domain, statement) == {ir.Store}


@pytest.mark.parametrize(
    ("domain", "statement", "apart", "meeting"),
    [
        (GRID, "a[y * pitch + x] += 1.0;", 6, 5),
        (ROWS, "a[y * pitch] += 1.0;", 3, 0),
        (ROWS, "a[y % pitch] += 1.0;", 5, 4),
        (ROWS, "a[y] += 1.0; a[y + pitch] += 1.0;", 5, 4),
        (ROWS, "for x in 0..pitch { a[y * W + x] += 1.0; }", 6, 7),
    ],
)
def test_a_launch_decides_the_rest(domain, statement, apart, meeting):
    assert changes(domain, statement, apart) == {ir.Store}
    assert changes(domain, statement, meeting) == changes(domain, statement) == {ir.Reduce}


@pytest.mark.parametrize("other", ["a[at[0]] *= 2.0;", "b[0, x] = a[0];", "a[x] += a[at[x]];"])
def test_private_copies_need_a_buffer_that_is_touched_in_no_other_way(other):
    assert ir.Atomic in (found := changes("x in 0..W", f"a[at[x]] += 1.0; {other}")) and ir.Reduce not in found


SCATTER = """
kernel alone(at: read i32[N], a: readwrite f64[M]) over (i in 0..N) { a[at[i]] += 1.0; }
kernel beside_a_load(at: read i32[N], a: readwrite f64[M]) over (i in 0..N) { a[at[i]] += a[M - 1]; }
fn plus(a: f64, b: f64) -> f64 { return a + b; }
kernel by_function(at: read i32[N], a: readwrite f64[M]) over (i in 0..N) { a[at[i]] = plus(a[at[i]], 1.0); }
"""


@pytest.mark.parametrize("name", ["alone", "beside_a_load", "by_function"])
@pytest.mark.parametrize("step", [1, 3])
def test_threads_lose_no_update(backend, name, step):
    at, memory = np.random.default_rng(0).integers(0, 4, 1 << 20, "i4"), np.ones(5 * step)
    krn.compile(SCATTER)[name](at, memory[::step])
    assert memory[::step].tolist() == [*(1 + np.bincount(at)), 1]
    assert memory.sum() == len(at) + len(memory)


def test_an_update_of_what_was_never_written_is_found(backend):
    a = krn.empty(3, "f64")
    a[:2] = 0
    with pytest.raises(krn.KernelFault) as caught:
        krn.compile(SCATTER, check="full").alone(np.int32([0, 0, 2]), a)
        krn.sync()
    assert (caught.value.kind, caught.value.index) == ("uninitialized", (2,))


@pytest.mark.slow
def test_ranks_lose_no_update(on_ranks):
    script = f"""
        import warnings
        mod, at = krn.compile({SCATTER!r}), np.arange(3000, dtype="i4") % 3
        for name in mod.kernels:
            warnings.simplefilter("error" if name == "alone" else "ignore")
            a = krn.buffer(np.array([1, 2, 3, -0.0, 1]))
            for _ in range(3):
                mod[name](krn.buffer(at), a)
            assert repr(a.numpy().tolist()) == "[3001.0, 3002.0, 3003.0, -0.0, 1.0]", name
    """
    on_ranks(3, script)
