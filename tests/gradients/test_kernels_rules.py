"""What differences cannot show of one kernel's derivatives: ties, poles, halves, faults, refusals, and the launches."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import krn
from krn.compiler import ir
from krn.compiler.gradients.kernels import Derivatives
from krn.compiler.instance import Instance
from krn.compiler.traverse import walk
from krn.dsl.loading import source_from_text
from krn.dsl.module import check_source


def typed(source):
    return check_source(source_from_text(source), Path()).kernel("k", {}, {})


def adjoint(source, inputs, outputs):
    kernel = typed(source)
    inputs, outputs = set(inputs.split()), set(outputs.split())
    return Derivatives(kernel, Instance(kernel)).adjoint(inputs, outputs, inputs - outputs)


def modes(kernel):
    return {own.name: own.mode for own in kernel.parameters if hasattr(own, "mode")}


def folds(kernel):
    return [own.fold for own in walk(Instance(kernel).prepared.body) if isinstance(own, ir.For)]


def test_ties_zeros_and_untaken_sides():
    k = krn.compile("""kernel k(x: read f32[N], y: write f32[N, 8]) over (i in 0..N) {
        let root = sqrt(x[i]);
        y[i, 0] = abs(x[i]) + norm([x[i], x[i]]) + hypot(x[i], x[i]) + x[i] ** 1.5;
        y[i, 1] = max(x[i], 0.0) + 10.0 * min(0.0, x[i]);
        y[i, 2] = x[i] > 0.0 ? root : 0.0;
        y[i, 3] = x[i] * stop_gradient(x[i] + 3.0);
        y[i, 4] = max(x[j] for j in 0..N);
        y[i, 5] = prod(x[j] - f32(j) for j in 0..N);
        y[i, 6] = prod(x[j] for j in 0..N);
        y[i, 7] = x[i] != 0.0 ? x[i] * (1.0 / x[i]) : 0.0;
    }""").k
    x = np.zeros(3, "f4")
    expected = np.zeros((8, 3), "f4")
    expected[1], expected[3], expected[4, 0], expected[5, 0] = 1, 3, 3, 6
    found = [k.vjp("x")(x, d_y=np.tile(row, (3, 1))) for row in np.eye(8, dtype="f4")]
    np.testing.assert_array_equal(found, expected)
    tangent = np.array([1, 10, 100], "f4")
    np.testing.assert_array_equal(k.jvp("x")(x, d_x=tangent).sum(0), expected @ tangent)


@pytest.mark.parametrize("more", ["", "for _ in 0..turns { v = sin(v); }"])
def test_an_overflow_where_the_function_is_flat_gives_zero(more):
    k = krn.compile(f"""kernel k(x: read f32[N], b: f32, turns: i64, y: write f32[N, 3]) over (i in 0..N) {{
        let e = exp(-b * x[i]);
        var v = [x[i] / (1.0 + e), 1.0 / cosh(b * x[i]) ** 2, 1.0 / (1.0 + 10.0 ** (-b * x[i]))];
        {more} y[i] = v; }}""").k
    x, slopes = np.float32([-200, 0, 200]), np.float32([[0, 0, 0], [0.5, 0, np.log(10) / 4], [1, 0, 0]])
    d_x, d_b = k.vjp("x", "b")(x, 1.0, 0, d_y=np.ones((3, 3), "f4"))
    np.testing.assert_allclose([*d_x, d_b], [*slopes.sum(1), 0], 1e-5)
    np.testing.assert_allclose(k.jvp("x")(x, 1.0, 0, d_x=np.ones(3, "f4")), slopes, 1e-5)


def test_other_functions_that_saturate():
    k = krn.compile("""kernel k(x: read f32, y: write f32) {
        y = x * tanh(log1p(exp(x))) + exp(-exp(x)) + rsqrt(1.0 + exp(x)) + (1.0 + exp(x)) ** -0.7; }""").k
    assert k.vjp("x")(np.array(200, "f4")) == 1


def test_a_reduce_gives_a_tie_to_the_first_update():
    k = krn.compile("""kernel k(x: read f64[M, N], top: reduce(max) f64, p: reduce(*) f64) over (i in 0..M) {
        for j in 0..N { top = max(top, x[i, j]); p *= x[i, j]; } }""").k
    x = np.array([[0.0, 1, 2], [3, 1, 3], [3, 3, 1]])
    expected = np.zeros((3, 3))
    expected[1, 0], expected[0, 0] = 1, 0.5 * np.prod(x.ravel()[1:])
    np.testing.assert_allclose(k.vjp("x")(x, d_top=1.0, d_p=0.5), expected)


def test_halves_are_summed_in_f32():
    k = krn.compile("""kernel k(w: read bf16[2], at: read i32[N], y: write bf16[N]) over (i in 0..N) {
        y[i] = bf16(f64(w[0])) + copysign(w[at[i]], w[0]); }""").k
    ones = np.ones(1024, ml_dtypes.bfloat16)
    assert k.vjp("w")(ones[:2], np.ones(1024, "i4"), d_y=ones).tolist() == [1024, 1024]


def test_a_fault_is_the_kernels_own():
    k = krn.compile("""kernel k(x: read f64[N], at: read i64[N], total: reduce(+) f64) over (i in 0..N) {
        var v = x[i];
        while true { assert(v < 9.0); if v == 2.0 { break; } v += 1.0; }
        total += v * x[at[i]]; }""").k
    for x, at, line in ((np.ones(4), np.array([0, 1, 1 << 40, 2]), 4), (np.full(4, 3.0), np.arange(4), 3)):
        with pytest.raises(krn.KernelFault) as fault:
            k.vjp("x")(x, at)
        assert fault.value.line == line


HEADER = """fn blend(a: f32, b: f32) -> f32 { return a + b + a * b; }
kernel k(x: read f32[N], w: read f32[N], at: read i32[N], y: readwrite f32[N], z: write f32[N],
    n: atomic i32, s: atomic f32) over (i in 0..N) group (4) { z[i] = w[i] * w[i];\n"""


@pytest.mark.parametrize(
    ("body", "what"),
    [
        ("y[i] = group_sum(x[i]);", "a group's operation"),
        ("local t: f32[4]; t[local_id(0)] = x[i]; barrier(); y[i] = t[0];", "local memory"),
        ("y[i] = x[i]; barrier(); let v = y[i ^ 1]; barrier(); y[i] = v;", "across a barrier"),
        ("y[atomic_add(n, 1)] = x[i];", "the result of an atomic"),
        ("y[i] = atomic_add(s, x[i]);", "this atomic"),
        ("y[i] = bitcast(f32, bitcast(u32, x[i]) ^ 1);", "the bits of a float"),
        ("y[at[i]] = blend(y[at[i]], x[i]);", "this update"),
        ("y[at[i]] *= x[i] > 0.0 ? y[at[i]] : x[i];", "this update"),
        ("y[at[i]] *= y[at[N - 1 - i]] * x[i];", "this update"),
    ],
)
def test_refusals(body, what):
    kernel = typed(HEADER + body + "}")
    derivatives = Derivatives(kernel, Instance(kernel))
    for mode in (derivatives.adjoint, derivatives.tangent):
        with pytest.raises(krn.CompileError, match=f"cannot differentiate through .*{what}") as error:
            mode({"x"}, {"y"})
        assert error.value.line == 4
        assert mode({"w"}, {"z"}).needs == {"w"}


def test_bits_that_cross_launches_are_refused():
    p = krn.compile("""program p(x: read f32[N], y: write f32[N]) {
        buffer bits: u32[N];
        over (i in 0..N) { bits[i] = bitcast(u32, x[i]); }
        over (i in 0..N) { y[i] = bitcast(f32, bits[i]); } }""").p
    with pytest.raises(krn.CompileError, match="the bits of a float") as error:
        p.vjp("x")(np.ones(3, "f4"), d_y=np.ones(3, "f4"))
    assert error.value.line == 3


@pytest.mark.parametrize("rule", ["wrap", "zero", "clamp", "mirror"])
def test_a_stencil_gives_a_stencil(rule):
    source = f"""kernel k(u: read f32[H, W] border {rule}, c: read f32[H, W], old: readwrite f32[H, W])
        over (y in 0..H, x in 0..W) {{
        old[y, x] = u[y, x] - old[y, x] + c[y, x] * (u[y - 1, x] + u[y + 1, x] + u[y, x - 1] + u[y, x + 1]); }}"""
    steps = adjoint(source, "u c old", "old")
    stencil, negation = steps.kernels
    assert modes(stencil) == {"d_old": "read", "u": "read", "c": "read", "d_u": "write", "d_c": "write"}
    assert modes(negation) == {"d_old": "readwrite"}
    assert not Instance(stencil).unproved(None)
    assert adjoint(source, "u old", "old").needs == {"c"}


def test_a_border_is_folded_back_only_on_the_axes_that_pass_an_edge():
    source = """kernel k(x: read f32[B, C, N] border mirror, w: read f32[R], y: write f32[B, C, N])
        over (b in 0..B, c in 0..C, i in 0..N) { y[b, c, i] = sum(x[b, c, i - r] * w[r] for r in 0..R); }"""
    assert len(folds(adjoint(source, "x", "y").kernels[-1])) == 2  # the element, and its mirror image


DENSE = """kernel k(x: read f16[M, K], w: read f16[K, N], y: write f16[M, N]) over (i in 0..M, j in 0..N) {
    let s = sum(f32(x[i, k]) * f32(w[k, j]) for k in 0..K);
    if s > 0.0 { y[i, j] = f16(log(s)); } }"""


def test_a_product_gives_two_products_for_matrix_units():
    found = [(fold.kind, str(fold.factors)) for own in adjoint(DENSE, "x w", "y").kernels for fold in folds(own)]
    product, repair = ("product", "f16"), ("seldom", "None")
    assert found == [product, product, repair, product, repair]  # the first computes the sums again
    plain = DENSE.replace("if s > 0.0", "if true").replace("log(s)", "1.0 / (1.0 + exp(-s))")
    assert [fold.kind for own in adjoint(plain, "x w", "y").kernels for fold in folds(own)] == ["product"] * 3


def test_softmax_gives_one_kernel_of_row_folds():
    source = """kernel k(x: read f32[M, N], y: write f32[M, N]) over (i in 0..M, j in 0..N) {
        let top = max(x[i, k] for k in 0..N);
        y[i, j] = exp(x[i, j] - top) / sum(exp(x[i, k] - top) for k in 0..N); }"""
    (kernel,) = adjoint(source, "x", "y").kernels
    assert modes(kernel) == {"d_y": "read", "x": "read", "d_x": "write"}
    assert {fold.kind for fold in folds(kernel)} == {"row"}
    assert sum(isinstance(own, ir.For) for own in Instance(kernel).prepared.body) == len(folds(kernel))


def test_a_chain_of_branches_updates_its_element_once(monkeypatch):
    monkeypatch.setattr("krn.compiler.gradients.kernels.gathers.building._MAX_BRANCHES", 0)
    arms = " else ".join(f"if x[i] < {n}.0 {{ v = x[i] * x[i] * {n}.0; }}" for n in range(1, 20))
    source = f"kernel k(x: read f64[N], y: write f64[N]) over (i in 0..N) {{ var v = 0.0; {arms} y[i] = v; }}"
    kernel = typed(source)
    last = Derivatives(kernel, Instance(kernel)).adjoint({"x"}, {"y"}).kernels[-1]
    assert sum(isinstance(own, ir.Reduce) for own in walk(last.body[-1].code.block)) == 1
    x = np.arange(20) + 0.5
    assert krn.compile(source).k.vjp("x")(x, d_y=np.ones(20)).tolist() == (2 * x * np.ceil(x) * (x < 19)).tolist()
