"""What a branch drops gives no NaN: a gradient is the same whatever the dropped rows hold."""

import os

import numpy as np
import pytest

import krn
from support.simulated_ranks import simulate

HEADER = (
    """k(x: read T[M, K] border zero, w: read T[K, N], kept: read bool[M], at: read i32[M], y: readwrite T[M, N])"""
)
DOMAIN = "over (i in 0..M, j in 0..N)"
PRODUCT = "sum(f32(x[i, k]) * f32(w[k, j]) for k in 0..K)"
BODIES = {
    "select": f"let s = {PRODUCT}; y[i, j] = T(kept[i] ? s : 0.0);",
    "branch": f"let s = {PRODUCT}; if kept[i] {{ y[i, j] = T(tanh(s)); }}",
    "result": f"let s = {PRODUCT}; if abs(s) < 1e3 {{ y[i, j] = T(s * s); }}",
    "sigmoid": f"let s = 1.0 / (1.0 + exp(-{PRODUCT})); y[i, j] = kept[i] ? s : 0.0;",
    "clamp": f"y[i, j] = T(clamp({PRODUCT}, -1e3, 1e3));",
    "loop": "var s: f32 = 0.0; for k in 0..K { s -= f32(x[i, k] * w[k, j]); } y[i, j] = T(kept[i] ? s : 0.0);",
    "function": "let s = sum(sinh(x[i, k]) * w[k, j] for k in 0..K); y[i, j] = kept[i] ? s : 0.0;",
    "two": f"let s = {PRODUCT} * sum(x[i, k] * w[k, j] ** 2 for k in 0..K); y[i, j] = kept[i] ? s : 0.0;",
    "window": "let s = sum(x[i, j + k - 1] * w[k, 0] for k in 0..K); y[i, j] = kept[i] ? s : 0.0;",
    "gathered": "let s = sum(x[i, k] * w[at[k], j] for k in 0..K); y[i, j] = kept[i] ? s : 0.0;",
    "experts": "let s = sum(x[i, k] * w[k, (j + at[i]) % N] for k in 0..K); y[i, j] = kept[i] ? s : 0.0;",
    "in place": f"let s = {PRODUCT} * y[i, j]; y[i, j] = kept[i] ? s : y[i, j];",
    "layers": "let s = sum(tanh(sum(x[i, k] * w[k, h] for k in 0..K)) * w[h, j] for h in 0..K);"
    "y[i, j] = kept[i] ? s : 0.0;",
    "hoisted": "var s = sum(x[i, k] * w[k, 0] for k in 0..K) * w[1, j]; for _ in 0..at[i] { s = sin(s); }"
    "y[i, j] = kept[i] ? s : 0.0;",
    "carried": f"var s = {PRODUCT}; for _ in 0..at[i] {{ s = sin(s); }} y[i, j] = kept[i] ? s : 0.0;",
}
SOURCES = {name: f"kernel {HEADER} {DOMAIN} {{ {body} }}" for name, body in BODIES.items()}
SOURCES["steps"] = f"""program {HEADER} {{ for t in 0..2 {{
    {DOMAIN} {{ let s = {PRODUCT} + f32(t); y[i, j] += kept[i] ? s * s : 0.0; }} }} }}"""
SOURCES["reloaded"] = f"""kernel {HEADER} over (i in 0..M) {{
    for j in 0..K {{ y[i, j] = x[i, j] * w[0, j]; }}
    for j in 0..K {{ y[i, j] = kept[i] ? y[i, j] * y[i, at[j]] : 0.0; }} }}"""
SOURCES["attention"] = f"""kernel {HEADER} over (j in 0..N) {{
    var total: f32 = 0.0;
    for i in 0..M {{ let s = {PRODUCT}; total += exp(kept[i] ? s : -1e9); }}
    y[0, j] = log(total); }}"""


def arguments(dtype, k=30, n=36):
    random, kept = np.random.default_rng(0), np.arange(40) % 3 > 0
    x, w, y, d_y = (random.uniform(0.1, 0.3, own).astype(dtype) for own in ((40, k), (k, n), (40, n), (40, n)))
    return {"x": x, "w": w, "kept": kept, "at": random.integers(30, size=40, dtype="i4"), "y": y, "d_y": d_y}


def gradient(name, backend, type_="f32"):
    return krn.compile(SOURCES[name].replace("T[", f"{type_}[").replace("T(", f"{type_}("), backend=backend).k.vjp(
        "x", "w"
    )


def spoiled(given):
    x = given["x"].copy()
    x[0::6, 3], x[3::6, 5:] = np.nan, np.inf
    return given | {"x": x}


def check(name, backend, dtype="f4", **sizes):
    vjp, given = gradient(name, backend, {"f2": "f16", "f4": "f32"}[dtype]), arguments(dtype, **sizes)
    given["x"][~given["kept"]] = 400 if name in ("result", "clamp") else 0.5
    for found, expected in zip(vjp(**spoiled(given)), vjp(**given), strict=True):
        assert np.isfinite(expected).all() and expected.any()
        np.testing.assert_allclose(found, expected, rtol=2e-3 if dtype == "f2" else 1e-4, atol=1e-6)


@pytest.mark.parametrize("name", SOURCES if "KRN_TEST_ALL" in os.environ else ["gathered", "layers", "hoisted"])
def test_a_dropped_sum_of_products_gives_no_nan(name):
    check(name, "cpu")


def test_halves_on_each_back_end(backend):
    check("clamp", backend, "f2", **{"k": 1032, "n": 1048} if backend == "cuda" else {})  # enough to fill a GPU


def test_a_nan_that_is_kept_stays():
    given = spoiled(arguments("f4"))
    given["x"][1, 7] = np.nan
    d_x, d_w = gradient("select", "cpu")(**given)
    assert np.isfinite(d_x).all() and (np.isnan(d_w) == (np.arange(30) == 7)[:, None]).all()


def test_ranks_give_the_same_bits():
    given = spoiled(arguments("f4"))

    def run(communicator):
        found = gradient("select", "cpu")(**{name: krn.buffer(own, comm=communicator) for name, own in given.items()})
        return found[1].numpy()

    for found in simulate(3, run):
        np.testing.assert_array_equal(found, gradient("select", "cpu")(**given)[1])
