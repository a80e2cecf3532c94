"""Which schedules the main kernels get on a processor with AVX2 and eight threads."""

import re
from math import prod
from pathlib import Path

import pytest

import krn
from krn.backends.cpu.policy import choose
from krn.backends.cpu.target import Target
from krn.compiler.nest.describing import describe
from krn.compiler.signature import Variant
from support.sizes import sizes_of

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
AVX2 = Target("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma")
PRODUCT = {"M": 1000, "N": 1000, "K": 1000}
ROWS = {"M": 4000, "N": 1000}
IMAGES = {"B": 8, "C": 64, "H": 56, "W": 56}


def chosen(kernel, **sizes):
    launch_shape = kernel.describe(**sizes)
    built = launch_shape.instance.build(Variant(launch_shape.checked, small=True, apart=launch_shape.apart))[0]
    scheduler = choose(built, sizes_of(launch_shape.signature, launch_shape.values), AVX2, 8)
    return "\n".join(describe(scheduler.nest)), scheduler.notes


@pytest.fixture(scope="module")
def broad():
    return krn.load(BENCHMARKS / "broad" / "broad.krn")


@pytest.fixture(scope="module")
def spellings():
    return krn.load(BENCHMARKS / "spellings" / "spellings.krn")


@pytest.mark.parametrize(
    ("name", "sizes", "parts"),
    [
        ("gemv", {"M": 4000, "N": 5001}, ["lanes along k; 3 copies along i"]),
        ("both_ways", {"N": 3000}, ["k over i: lanes along k", "k'.steps over k'.run, i: lanes along i"]),
        ("gram", {"N": 1000, "K": 1000}, ["k over i, j: product over k of i by j", "body over i, j: lanes along j"]),
        ("syr2k", {"N": 1000, "K": 1000}, ["product over k of i by j"]),
        ("long_product", {"M": 48, "N": 64, "K": 10**5}, ["k.runs over i, j, k.run: product over k"]),
        ("gathered_product", PRODUCT | {"V": 5000}, ["product over k", "only if a check has failed"]),
        ("cosine", PRODUCT, ["k over i: lanes along k", "k' over j: lanes along k'", "product over k''"]),
        ("nearest", {"N": 20000, "D": 32, "K": 100}, ["product over d of i by k.tiles"]),
        ("gated", PRODUCT, ["product over k of", "product over k' of"]),
        ("softmax", ROWS, ["body over i: lanes along k; lanes along k'; lanes along j; k' has at most"]),
        ("layer_norm", ROWS, ["j (whole)", "k over i: lanes along k", "body over i, j: lanes"]),
        ("strided_conv", IMAGES | {"F": 128, "R": 3}, ["product over c of f by b, i, j"]),
        ("channels_last_conv", IMAGES | {"F": 64}, ["product over p of b, i, j by f"]),
        ("column_sums", ROWS, ["j (tiles of 512)", "in order over i.tiles", "i.steps over i.run, j: lanes along j"]),
        ("running_sum", ROWS, ["j.steps over i: lanes along i", "j.back over i, j.tiles: lanes along i; loads pass"]),
        ("channels_last", IMAGES, ["lanes along c; loads pass through transposed tiles"]),
        ("blur_pixels", {"H": 1080, "W": 1920}, ["lanes along j*c; borders apart"]),
        ("wide_laplacian", dict.fromkeys("DHW", 512), ["x (whole)", "lanes along x; borders apart"]),
    ],
)
def test_the_broad_kernels(broad, name, sizes, parts):
    text, notes = chosen(broad[name], **sizes)
    assert [part for part in parts if part not in text] == [], text
    assert not notes


def test_every_spelling_of_a_product_is_tiled(spellings):
    names = [name for name in spellings if name.startswith("product")]
    assert len(names) > 12
    assert [name for name in names if "product over" not in chosen(spellings[name], **PRODUCT)[0]] == []


def test_every_spelling_of_a_sweep_has_lanes_across_rows(spellings):
    for name in (name for name in spellings if name.startswith("sweep")):
        assert ".steps over i: lanes along i" in chosen(spellings[name], **ROWS)[0], name


@pytest.mark.parametrize(
    ("body", "note"),
    [
        ("over (i in 0..N) { y[i] = x[at[i]]; }", "x is gathered: its index is not affine in i"),
        ("{ var s = 0.0; for k in 0..N { s = s * x[k] + 1.0; y[k] = s; } }", "loop k stays serial: it carries s"),
        ("{ var s = 0.0; for k in 0..N { s = s * x[k] + 1.0; y[k] = s; } }", "loop k stays scalar: it carries s"),
        ("over (i in 0..N) { atomic_add(n[at[i]], 1); }", "n is updated atomically, a lane at a time"),
    ],
)
def test_a_cliff_has_a_note(body, note):
    kernel = krn.compile(f"kernel k(x: read f32[N], at: read i32[N], y: write f32[N], n: atomic i32[N]) {body}").k
    assert note in chosen(kernel, N=10**6)[1]


def test_a_sweep_beside_a_hoisted_fold_keeps_its_tiles_small():
    kernel = krn.compile("""
        kernel k(a: read f64[P, N, L], y: write f64[P, N, M], z: write f64[N, M, P, L])
            over (h in 0..P, i in 0..N, j in 0..M) {
            var s: f64;
            for k in 0..L { s = a[h, i, k] - s; z[i, j, h, k] = s; }
            y[h, i, j] = s + sum(a[h, i, k] for k in 0..L);
        }""").k
    text = chosen(kernel, P=100, N=100, M=100, L=100)[0]
    loops = text[: text.index("k.start")].splitlines()[-2]
    assert "whole" not in loops and prod(map(int, re.findall(r"tiles of (\d+)", loops))) <= 64, text
