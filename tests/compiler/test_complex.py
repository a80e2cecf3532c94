"""Complex functions against NumPy's, and the ways in which complex arrays are summed, multiplied and passed."""

import itertools
import textwrap

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import krn
from krn import stdlib

FUNCTIONS = {
    "z / w": np.divide,
    "z * w": lambda z, w: pairs(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real),
    "w.re - z": lambda z, w: w.real - z,
    "sqrt(z)": lambda z, w: np.sqrt(z),
    "exp(z)": lambda z, w: np.exp(z),
    "exp(1.0j * z.re)": lambda z, w: np.exp(1j * z.real),
    "log(z)": lambda z, w: np.log(z),
    "T(abs(z), arg(z))": lambda z, w: pairs(np.abs(z), np.angle(z)),
}
SOURCE = f"""
kernel functions<T>(a: read T[N], b: read T[N], y: write T[{len(FUNCTIONS)}, N]) over (i in 0..N) {{
    let z = a[i];
    let w = b[i];
    {"".join(f"y[{number}, i] = {text};" for number, text in enumerate(FUNCTIONS))}
}}"""
SUMS = """
kernel sums<T>(z: read T[H, W], at: read i64[H], total: reduce(+) T, columns: reduce(+) T[W], rows: write T[H],
    squares: reduce(+) T[7], bins: reduce(+) T[5], updated: readwrite T[5]) over (i in 0..H, j in 0..W) {
    total += z[i, j] * z[i, j];
    columns[j] += z[i, j] * z[i, 0];
    squares[(i * j) % 7] += z[i, j];
    bins[at[i]] += T(round(z[i, j].re), round(z[i, j].im));
    updated[at[i]] -= T(round(z[i, j].re), 1.0);
    if j == 0 { rows[i] = sum(conj(z[i, k]) * z[0, k] for k in 0..W); }
}
program normalize<T>(z: readwrite T[H, W], steps: i64, phase: write T) {
    buffer next: T[H, W];
    for t in 0..steps {
        over (i in 0..H, j in 0..W) { next[i, j] = z[i, j] + 0.1j * (z[(i + 1) % H, j] + z[i, (j + 1) % W]); }
        swap(z, next);
    }
    let size = sqrt(sum(z[i, j] * conj(z[i, j]) for i in 0..H, j in 0..W));
    over (i in 0..H, j in 0..W) { z[i, j] /= size; }
    phase = prod(z[i, 0] / abs(z[i, 0]) for i in 0..H);
}"""
rng = np.random.default_rng(0)
both = pytest.mark.parametrize("dtype", [np.complex64, np.complex128])


def pairs(re, im):
    result = np.empty(np.shape(re), np.result_type(re, 1j))
    result.real, result.imag = re, im
    return result


def normal(shape, dtype):
    return pairs(*rng.normal(size=(2, *shape))).astype(dtype)


@both
def test_special_values_are_numpys(dtype, backend):
    parts = [0.0, -0.0, 1.0, -2.0, np.inf, -np.inf, np.nan]
    a, b, c, d = np.array(list(itertools.product(parts, repeat=4)), dtype(0).real.dtype).T
    z, w = pairs(a, b), pairs(c, d)
    for found, (text, function) in zip(krn.compile(SOURCE).functions(z, w), FUNCTIONS.items(), strict=True):
        with np.errstate(all="ignore"):
            expected = function(z, w)
        # C leaves open the signs that come with a part which is not finite.
        is_signed = np.isfinite(z) | (text not in ("exp(z)", "sqrt(z)"))
        for own, wanted in ((found.real, expected.real), (found.imag, expected.imag)):
            assert_allclose(
                np.where(is_signed, own, abs(own)), np.where(is_signed, wanted, abs(wanted)), 1e-6, 0, True, text
            )
            zeros = is_signed & (wanted == 0)
            assert_array_equal(np.signbit(own[zeros]), np.signbit(wanted[zeros]), text)


@both
def test_nothing_overflows_or_underflows_early(dtype, backend):
    info = np.finfo(dtype)
    sizes = [info.smallest_subnormal * 8, info.tiny, info.tiny**0.5, 1e-3, 1, 50, info.max**0.5, info.max * 0.99]
    z, w = (pairs(*(rng.choice(sizes, (2, 4000)) * rng.uniform(-1, 1, (2, 4000)))).astype(dtype) for _ in "zw")
    z[:100] = np.exp(1j * rng.uniform(0, 7, 100))
    z[100:200] = np.log(info.max) + 0.3 + 1j * rng.uniform(0.75, 0.82, 100)
    results = dict(zip(FUNCTIONS, krn.compile(SOURCE).functions(z, w), strict=True))
    for text in ("z / w", "sqrt(z)", "exp(z)", "log(z)", "T(abs(z), arg(z))"):
        with np.errstate(all="ignore"):
            exact = FUNCTIONS[text](z.astype(np.clongdouble), w.astype(np.clongdouble))
            fits = np.isfinite(exact.astype(dtype))
        assert (
            abs(results[text][fits] - exact[fits]) <= 6 * info.eps * abs(exact[fits]) + 2 * info.tiny * info.eps
        ).all(), text
    assert_allclose(results["log(z)"][:100].real, np.log(z[:100]).real, rtol=1e-3)


@both
def test_sums_and_programs(dtype, backend):
    z, at, module = normal((150, 70), dtype), rng.integers(0, 5, 150), krn.compile(SUMS)
    wide, whole, updated = z.astype(complex), np.round(z), np.zeros(5, dtype)
    places = np.outer(range(150), range(70)) % 7
    expected = [
        (wide**2).sum(),
        wide[:, 0] @ wide,
        wide.conj() @ wide[0],
        [wide[places == k].sum() for k in range(7)],
        [whole[at == k].sum() for k in range(5)],
    ]
    for found, wanted in zip(module.sums(z, at, updated=updated), expected, strict=True):
        assert_allclose(found, wanted, atol=2000 * np.finfo(dtype).eps)
    assert_array_equal(updated, [-(whole[at == k].real + 1j).sum() for k in range(5)])

    for _ in range(4):
        wide += 0.1j * (np.roll(wide, -1, 0) + np.roll(wide, -1, 1))
    phase = module.normalize(z, 4)
    assert_allclose(z, wide / np.linalg.norm(wide), atol=1e-7)
    assert_allclose(phase, np.prod(wide[:, 0] / abs(wide[:, 0])), atol=1e-4)


@pytest.mark.slow
def test_sums_have_the_same_bits_on_ranks(on_ranks):
    script = """
        z = np.random.default_rng(0).normal(size=(1100, 18)).astype("f4").view("c8")
        at, old = np.arange(1100) % 5, np.ones(5, "c8")
        alone = *module.sums(z, at, updated=(updated := old.copy())), updated
        split = *module.sums.on(split=(0,))(krn.buffer(z), at, updated=(updated := krn.buffer(old))), updated
        field = krn.buffer(z)
        alone, split = (*alone, module.normalize(z, 3), z), (*split, module.normalize(field, 3), field)
        assert [own.tobytes() for own in alone] == [own.numpy().tobytes() for own in split]
        field.write_npy("z.npy")
        assert (krn.read_npy("z.npy").numpy() == z).all() and (np.load("z.npy") == z).all()
    """
    on_ranks(2, f"module = krn.compile({SUMS!r})\n{textwrap.dedent(script)}")


@both
def test_the_standard_library(dtype, backend):
    a, b, x = normal((70, 130), dtype), normal((130, 90), dtype), normal((2500,), dtype)
    tolerance = 1000 * np.finfo(dtype).eps
    assert_allclose(stdlib.gemm(a, b, alpha=2j), 2j * a @ b, atol=tolerance)
    assert_allclose(stdlib.gemv(a, b[:, 0]), a @ b[:, 0], atol=tolerance)
    assert_array_equal(stdlib.transpose(big := normal((300, 500), dtype)), big.T)
    assert_allclose([stdlib.sum(x), stdlib.dot(x, x)], [x.sum(dtype=complex), x.astype(complex) @ x], atol=tolerance)
    assert_allclose(stdlib.inclusive_scan(x), np.cumsum(x.astype(complex)), atol=tolerance)
    assert_allclose(stdlib.axpy(1 - 1j, x, x.copy()), (2 - 1j) * x, atol=tolerance)


def test_buffers_and_arrays(backend):
    scale = krn.compile("kernel k<T>(x: read T[N], a: T, y: write T[N]) over (i in 0..N) { y[i] = a * x[i]; }").k
    z = krn.full(3, 1 + 2j, "c64")
    z[1:] = [2, 3j]
    assert_array_equal(np.from_dlpack(scale(z, 1j), device="cpu"), [-2 + 1j, 2j, -3])
    assert complex(z.view[0]) == z.astype("c128")[0] == 1 + 2j
    assert_array_equal(krn.buffer(np.arange(2)).astype("c64").numpy(), [0, 1])
    floats = np.arange(8, dtype="f4")
    for _ in range(2):  # the second takes the fast path
        assert_array_equal(scale(floats[:4].view("c8"), np.complex64(2)), [2j, 4 + 6j])
        assert_array_equal(scale(floats[1:5].view("c8"), np.complex64(2)), [2 + 4j, 6 + 8j])
    with pytest.raises(krn.LaunchError, match="expected f32, got c64"):
        krn.zeros(3, "f32")[:] = z
    with pytest.raises(krn.LaunchError, match="no cast from c64 to f32"):
        z.astype("f32")


def test_a_lazily_conjugated_tensor_gives_its_values():
    torch = pytest.importorskip("torch")
    copy = krn.compile("kernel k(x: read c64[N], y: write c64[N]) over (i in 0..N) { y[i] = x[i]; }").k
    x, y = torch.tensor([1j, 2 + 1j]), torch.zeros(2, dtype=torch.complex64)
    for given in (x, x, x.conj()):
        copy(given, y)
        assert torch.equal(y, given)
