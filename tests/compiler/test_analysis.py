"""What is proved, and the exact boxes of footprints."""

from itertools import count, product

import numpy as np
import pytest

import krn
from krn.compiler.analysis.elimination import Eliminator
from krn.compiler.formula import describe, evaluate
from krn.compiler.signature import SMALL, Footprint


def launch_shape(statement, head="x: read f32[N], y: write f32[N]", domain="(i in 0..N)", **sizes):
    return krn.compile(f"kernel k({head}) over {domain} {{ {statement} }}").k.describe(**(sizes or {"N": 48}))


@pytest.mark.parametrize(
    ("statement", "is_proved"),
    [
        ("y[i] = x[N - 1 - i];", True),
        ("if i > 0 { y[i] = x[i - 1]; }", True),
        ("y[i] = x[(i + 1) % N];", True),
        ("y[i] = x[i / 2] + x[min(i + 1, N - 1)];", True),
        ("y[i] = sum(x[j] for j in 0..i);", True),
        ("y[i] = x[i64(x[i])];", False),
        ("y[i] = x[i8(i * 3)];", False),
        ("if x[i] > 0.0 { y[i] = x[i + 1]; }", False),
    ],
)
def test_proofs(statement, is_proved):
    assert (not launch_shape(statement).checked) == is_proved


def test_a_five_point_stencil_has_no_corners():
    head, domain = "u: read f32[N, N] border clamp, v: write f32[N, N]", "(y in 0..N, x in 0..N)"
    found = launch_shape("v[y, x] = u[y - 1, x] + u[y + 1, x] + u[y, x - 1] + u[y, x + 1];", head, domain)
    footprints = found.footprints(((4, 8), (4, 8)))
    assert len({(y, x) for ys, xs in footprints["u"].reads for y in range(*ys) for x in range(*xs)}) == 16 + 4 * 4
    assert footprints["v"].covered == (((4, 8), (4, 8)),)


def test_a_periodic_border_reaches_only_the_far_end():
    found = launch_shape("y[i] = x[i - 1];", "x: read f32[N] border wrap, y: write f32[N]")
    assert sorted(found.footprints(((0, 8),))["x"].reads) == [((0, 7),), ((47, 48),)]


@pytest.mark.parametrize("guard", ["i % 3 > 0", "i / 16 % 3 > 0", "(i ^ 2) == i + i", "x[i] > 0.0"])
def test_a_guard_that_fails_somewhere_covers_nothing_there(guard):
    footprints = launch_shape(f"if {guard} {{ y[i] = 1.0; }}").footprints(((0, 1),))
    assert footprints["y"].covered == ()


@pytest.mark.parametrize("loads", range(4))
@pytest.mark.parametrize("clamps", range(4))
def test_an_arm_that_is_not_taken_cannot_fault(loads, clamps):
    taken = " + ".join(["1.0", *(f"edged[i + {k}]" for k in range(loads))])
    index = "clamp(" * clamps + "i + far" + ", far, 2 * far)" * clamps
    source = f"""
        kernel k(edged: read f32[N] border zero, x: read f32[N], far: i64, y: write f32[N]) over (i in 0..N) {{
            y[i] = edged[0] == 0.0 ? {taken} : (0 <= i && i + 1 <= N ? x[i + far] : x[{index} - 1]);
        }}
    """
    zeros = np.zeros(3, "f4")
    assert krn.compile(source).k(zeros, zeros, 100).tolist() == [1, 1, 1]


STEPPED = "a: readwrite f32[N, N], w: read f32[T], y: write f32[N], k: i64, s: i64"


def instance(statement, domain="(i in 0..N)", head=STEPPED):
    sizes = {name: 16 for name in "NTHWks" if f"{name}:" in head or f"[{name}]" in head}
    return launch_shape(statement, head, domain, **sizes | {name: 1 for name in "ks" if name in sizes}).instance


@pytest.mark.parametrize(
    ("statement", "domain", "formula"),
    [
        ("y[i] = w[k];", "(i in 0..N)", "(k >= 0) && (k < T)"),
        ("a[i, k] /= a[k, k];", "(i in k + 1..N)", "k >= 0"),
        ("a[i, j] -= a[i, k] * a[k, j];", "(i in k + 1..N, j in k + 1..N)", "k >= 0"),
        ("a[i, j] = w[i * N + j];", "(i in 0..N, j in 0..N)", "(N * N) <= T"),
        ("if s > 0 { y[i] = w[i / s]; }", "(i in 0..N)", "(N <= (s * T)) || (s <= 0)"),
        ("y[i] = a[(i + s) % N, i];", "(i in 0..N)", "1"),
    ],
)
def test_proofs_are_short_formulas(statement, domain, formula):
    conditions = instance(statement, domain).conditions()
    assert (describe(conditions.all_proofs), conditions.checked, conditions.pinned) == (formula, frozenset(), ())


@pytest.mark.parametrize(
    ("index", "holds"),
    [
        ("i * s + k", lambda n, t, k, s: all(0 <= i * s + k < t for i in range(n))),
        ("i + (1 << s)", lambda n, t, k, s: n + (1 << s if s >= 0 else 0) <= t),
        ("2 * i / 3 + k", lambda n, t, k, s: 0 <= k < t - 2 * (n - 1) // 3),
        ("max(i - k, s)", lambda n, t, k, s: all(0 <= max(i - k, s) < t for i in range(n))),
    ],
)
def test_formulas_hold_just_where_no_access_faults(index, holds):
    conditions = instance(f"y[i] = w[{index}];").conditions()
    assert not conditions.checked and not conditions.pinned
    for case in product((1, 2, 5), (0, 3, 9), range(-2, 5), range(-2, 5)):
        assert evaluate(conditions.all_proofs, dict(zip("NTks", case, strict=True))) == holds(*case)


def test_only_what_formulas_miss_is_pinned():
    found = instance("y[i] = a[i ^ s, 0] + w[k];")
    assert found.conditions().pinned == ("N", "s")
    assert [bool(found.unproved({"N": n, "T": 4, "k": 3, "s": 4})) for n in (8, 6)] == [False, True]


def test_updates_are_apart_and_arrays_shared_by_formulas():
    head = "a: readwrite f32[N], w: read f32[N], k: i64, s: i64"
    ((apart, _),) = instance("a[i * s] += 1.0;", "(i in 0..4)", head).conditions().apart
    assert [evaluate(apart, {"N": 16, "s": s}) for s in (0, 1, 3)] == [0, 1, 1]
    shared = instance("a[i] = w[i + k];", "(i in 0..4)", head).own_elements_condition("a", "w")
    assert [evaluate(shared, {"N": 16, "k": k}) for k in range(6)] == [1, 0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("statement", "domain", "formulas"),
    [
        ("y[i] = 1.0;", "(i in 0..N)", ["1"]),
        ("if i < k { y[i] = 1.0; } else { y[i] = 2.0; }", "(i in 0..N)", ["1"]),
        ("y[i] = 1.0;", "(i in 0..N, j in 0..min(T, 1))", ["0 == 0"]),
        ("y[i] = 1.0;", "(i in 0..k)", ["N <= k"]),
        ("for j in 0..N { a[i, j] = 0.0; a[i, j] += w[0]; }", "(i in 0..N)", ["1"]),
        ("for j in 0..N { a[i, j] += 1.0; }", "(i in 0..N)", []),
        ("a[k, i] = 1.0;", "(i in 0..N)", []),
        ("if w[0] > 0.0 { y[i] = 1.0; }", "(i in 0..N)", []),
    ],
)
def test_what_is_overwritten(statement, domain, formulas):
    assert [describe(formula) for formula, _ in instance(statement, domain).conditions().overwritten] == formulas


@pytest.mark.parametrize(
    ("statement", "domain", "sizing"),
    [
        ("y[i] = w[k] + a[i, s];", "(i in 0..N)", "NT"),
        ("y[i] = w[s];", "(i in k..N)", "NTk"),
        ("y[i] = sum(w[p] for p in s..s + 40) + sum(w[p] for p in 0..k);", "(i in 0..N)", "NTk"),
        ("y[i] = sum(w[p] for p in 0..i);", "(i in s..s + 4)", "NTs"),
    ],
)
def test_only_lengths_are_sizing(statement, domain, sizing):
    assert instance(statement, domain).signature.sizing == set(sizing)


def test_footprints_over_a_range_of_steps():
    values, anything = {"N": 16, "T": 100, "k": 1}, {"k": (-SMALL, SMALL)}
    found = instance("y[i] = w[k];").footprints_over(values, {"k": (90, SMALL)}, ((4, 8),))
    assert (found["y"], found["w"]) == (Footprint((), (((4, 8),),), (((4, 8),),)), Footprint((((90, 100),),)))
    found = instance("y[i] = a[k, i];", "(i in k + 1..N)").footprints_over(values, anything, ((4, 8),))
    assert (found["y"], found["a"]) == (Footprint((), (((4, 8),),)), Footprint((((0, 7), (4, 8)),)))


def test_a_shadow_of_many_inequalities_is_not_simplified_past_the_budget(monkeypatch):
    added, add = count(), Eliminator.add

    def counted(*arguments):
        assert next(added) < 200_000
        return add(*arguments)

    monkeypatch.setattr(Eliminator, "add", counted)
    band = krn.compile("""kernel band(a: readwrite f64[H * W], shape: read u8[H, W])
        over (y in 0..H, x in max(y - 2, 0)..min(y + 3, W)) { a[y * W + x] *= a[y * W + x] + 1.0; }""").band
    band(a := np.ones(36), np.zeros((6, 6), "u1"))
    assert (a.reshape(6, 6) == np.tril(np.triu(np.ones((6, 6)), -2), 2) + 1).all()
