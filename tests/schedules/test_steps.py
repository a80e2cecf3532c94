"""Each step on a small kernel: the nest before and after it, in steps/NAME.txt, and that it keeps the bits.

KRN_TEST_REWRITE=1 writes those files anew.
"""

import os
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
from fuzz.schedules import forced

import krn
from krn.backends.cpu.policy import fold_order
from krn.compiler.nest.describing import describe
from krn.compiler.nest.model import Refused
from krn.compiler.nest.scheduler import STEPS, Scheduler, scheduled
from krn.compiler.signature import Sizes, Variant

HEAD = "kernel k(a: read f32[N, N], b: read f32[N, N] border zero, at: read i64[N], c: readwrite f32[N, N])"
IJ, ROWS = "over (i in 0..N, j in 0..N)", "over (i in 0..N)"
COPY = f"{IJ} {{ c[i, j] = a[j, i]; }}"
NORMALISED = f"{IJ} {{ c[i, j] = a[i, j] / sum(a[i, k] for k in 0..N); }}"
COLUMNS = f"{ROWS} {{ c[0, i] = sum(a[k, i] for k in 0..N); }}"
GRAM = f"{IJ} {{ c[i, j] = sum(a[k, i] * a[k, j] for k in 0..N); }}"
SWEEP = f"{ROWS} {{ var s = 0.0; for k in 0..N {{ s = 0.5 * s + a[i, k] * b[i, k]; c[i, k] = s; }} }}"
IKJ = f"{ROWS} {{ for k in 0..N {{ for j in 0..N {{ c[i, j] += a[i, k] * a[k, j]; }} }} }}"
CHAIN = f"{IJ} {{ c[i, j] = sum(sum(a[i, k] * a[k, m] for k in 0..N) * a[m, j] for m in 0..N); }}"
GATHER = f"{ROWS} {{ for j in 0..N {{ c[i, j] = a[at[j], i]; }} }}"
APART = [("distribute", "body", "k"), ("compute_root", "k")]

# The last step is the one that is shown.
CASES = {
    "widen": (f"{IJ} {{ c[at[i], j] += a[i, j]; }}", [("widen", "c")]),
    "unflatten": ("over (n in 0..N * N) { c[n / N, n % N] = a[n % N, n / N]; }", [("unflatten", "body", "n", True)]),
    "reorder": (COPY, [("reorder", "body", ("j", "i"))]),
    "deferred": (GATHER, [("deferred",)]),
    "interchange": (IKJ, [("interchange", "body", "k")]),
    "distribute": (NORMALISED, APART[:1]),
    "extract": (CHAIN, [("extract", "body", "m", "k")]),
    "parallelize": (f"{ROWS} {{ for j in 0..i {{ c[i, j] = a[i, j]; }} }}", [("parallelize", "body", "j")]),
    "serialize": (NORMALISED, [("serialize", "body", "j")]),
    "compute_root": (NORMALISED, APART),
    "mirror": (GRAM, [*APART, ("mirror", "k", "i", "j")]),
    "privatize": (COLUMNS, [("privatize", "body", "k")]),
    "strip_mine": (SWEEP, [("strip_mine", "body", "k", 8)]),
    "fission": (SWEEP, [("strip_mine", "body", "k", 8), ("fission", "k.steps", "k")]),
    "fuse_rows": (
        f"{ROWS} {{ c[0, i] = sum(a[k, i] for k in 0..N) + sum(a[i, q] for q in 0..N); }}",
        [
            *(("distribute", "body", "q"), ("compute_root", "q"), ("privatize", "body", "k")),
            *(("compute_root", "k.runs"), ("strip_mine", "k.runs", "k", 8), ("fuse_rows", "q", "k.steps")),
        ],
    ),
    "bound": (COLUMNS, [("bound", "body", "k", 512)]),
    "peel": (f"{IJ} {{ c[i, j] = b[i - 1, j] + b[i, j + 2]; }}", [("peel", "body")]),
    "collapse": (f"{IJ} {{ c[i, j] += a[i, j]; }}", [("collapse", "body", True)]),
    "split": (COPY, [("split", "body", "j", 16)]),
    "stage_operands": (GRAM, [("split", "body", "i", 8), ("stage_operands", "body", "k", ("i",), ("j",), 16)]),
    "tensorize": (
        f"{IJ} {{ c[i, j] = f32(sum(i32(i8(40.0 * a[i, k])) * i32(i8(40.0 * a[j, k])) for k in 0..i)); }}",
        [("stage_operands", "body", "k", ("i",), ("j",), 16), ("tensorize", "body", "dot-product")],
    ),
    "transpose": (COPY, [("split", "body", "i", 16), ("split", "body", "j", 16), ("transpose", "body")]),
    "broadcast": (f"{ROWS} {{ c[0, i] = max(a[0, k] - a[0, i] for k in 0..N); }}", [("broadcast", "body")]),
    "limit": (COLUMNS, [("limit", "body", "k", 64)]),
    "bind": (NORMALISED, [("bind", "body", "k", "vector", 0)]),
}
NORMAL_FORMS = {
    "scalar_replacement": f"{ROWS} {{ for k in 0..N {{ c[i, 0] += a[i, k]; }} }}",
    "commoning": f"{ROWS} {{ for k in 2..N {{ c[i, k] = c[i, k - 1] - c[i, k - 2] + a[i, k]; }} }}",
}
REDUCES = {
    "reduce_as_fold": f"{IJ} {{ c[0, j] += a[i, j] * b[i, j]; }}",
    "reduce_hoisting": f"{ROWS} {{ let s = sum(a[i, k] for k in 0..N); for j in 0..N {{ c[0, j] += a[i, j] / s; }} }}",
    "reduce_shifted": "over (i in 0..N - 1) { c[0, i] -= a[0, i]; c[0, i + 1] += a[0, i]; }",
}
ILLEGAL = [
    (SWEEP, [("parallelize", "body", "k")], "it carries s"),
    (
        f"{IJ} {{ var s = 0.0; for k in 0..j {{ s += a[i, k]; }} c[i, j] = s; }}",
        [("serialize", "body", "j")],
        "carry s",
    ),
    (SWEEP, [("bind", "body", "k", "vector", 0)], "it carries s"),
    (COLUMNS, [("bind", "body", "k", "vector", 0)], "in order"),
    (COLUMNS, [("bound", "body", "k", 16)], "may have more than 16"),
    (GRAM.replace("a[k, j]", "a[j, k]"), [*APART, ("mirror", "k", "i", "j")], "not symmetric"),
    (GRAM.replace("] * a[", "] - a["), [*APART, ("mirror", "k", "i", "j")], "not symmetric"),
    (GRAM, [("stage_operands", "body", "k", ("i",), ("j",), 16), ("tensorize", "body", "matrix")], "round"),
    (IKJ.replace("a[k, j]", "c[i, N - 1 - j]"), [("interchange", "body", "k")], "may touch one element of c"),
    (f"{ROWS} {{ for k in 0..N {{ c[i, k / 2] += 1.0; }} }}", [("parallelize", "body", "k")], "one element of c"),
    (f"{ROWS} {{ c[i, 0] = 1.0; c[i, 1] = a[i64(c[i, 2]), 0]; }}", [("deferred",)], "that the kernel writes"),
]


def built(body, head=HEAD):
    instance = krn.compile(f"{head} {body}").k.specialize().instance
    return instance.build(Variant(instance.unproved(None), small=True, apart=instance.apart(None)))[0]


def shown(kernel, steps):
    return "\n".join(describe(scheduled(kernel, fold_order, steps), with_bodies=True))


def compare(name, text):
    path = Path(__file__).with_name("steps") / f"{name}.txt"
    if "KRN_TEST_REWRITE" in os.environ:
        path.write_text(text)
    assert text == path.read_text()


def arguments():
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=(37, 37)).astype("f4") for name in "abc"} | {"at": rng.permutation(37)}


def test_every_step_has_a_case():
    assert set(CASES) == set(STEPS)


@pytest.mark.parametrize("name", CASES)
def test_before_and_after(name):
    body, steps = CASES[name]
    kernel = built(body)
    compare(name, f"{body}\n\n{shown(kernel, steps[:-1])}\n\n{steps[-1]}\n\n{shown(kernel, steps)}\n")


@pytest.mark.parametrize("name", NORMAL_FORMS)
def test_the_normal_form(name):
    compare(name, f"{NORMAL_FORMS[name]}\n\n{shown(built(NORMAL_FORMS[name]), ())}\n")


@pytest.mark.parametrize("name", REDUCES)
def test_the_normal_form_of_a_reduce(name):
    compare(name, f"{REDUCES[name]}\n\n{shown(built(REDUCES[name], HEAD.replace('readwrite', 'reduce(+)')), ())}\n")


@pytest.mark.parametrize("name", CASES)
def test_a_step_keeps_the_bits(name):
    (body, steps), given = CASES[name], arguments()
    results = []
    for schedule in ((), tuple(steps)):
        own = deepcopy(given)
        with forced(lambda *_, schedule=schedule: schedule):
            krn.compile(f"{HEAD} {body}", backend="cpu").k(**own)
        results.append(own["c"])
    assert results[0].tobytes() == results[1].tobytes() != given["c"].tobytes()


@pytest.mark.parametrize(("body", "steps", "reason"), ILLEGAL)
def test_an_illegal_step_gives_its_reason(body, steps, reason):
    scheduler = Scheduler(built(body), fold_order, Sizes((("N", 64),), (64,) * (1 + (IJ in body))))
    for name, *rest in steps[:-1]:
        scheduler.apply(STEPS[name], *rest)
    with pytest.raises(Refused, match=reason):
        scheduler.apply(STEPS[steps[-1][0]], *steps[-1][1:])


@pytest.mark.parametrize(
    "loop",
    [
        "for k in 2..N { c[i, k] = c[i, k - 1] - c[i, k - 2] + a[i, k]; }",
        "for k in 0..N { c[i, k] = a[i, k] + (k > 2 ? c[i, k - 3] : 0.0); }",
        "for k in N - 2..-1 step -1 { c[i, k] -= a[i, k] * c[i, k + 1]; }",
        "for k in 1..N - 1 { c[i, k] = c[i, k + 1] + c[i, k - 1]; c[i, k] += c[i, k - 1]; }",
        "for k in 1..i { c[i, k] = c[i, k - 1]; if a[i, k] > 0.0 { c[i, k] = c[i, k - 1] + 1.0; } }",
    ],
)
def test_a_recurrence_through_memory(backend, loop):
    """Against the same loop with indices from data, which krn cannot carry in variables."""
    given, results = {name: np.sign(value) for name, value in arguments().items()} | {"at": np.arange(37)}, []
    for text in (loop, loop.replace("c[i, k - ", "c[i, at[k] - ").replace("c[i, k + ", "c[i, at[k] + ")):
        own = deepcopy(given)
        krn.compile(f"{HEAD} {ROWS} {{ {text} }}").k(**own)
        results.append(own["c"])
    np.testing.assert_array_equal(*results)
