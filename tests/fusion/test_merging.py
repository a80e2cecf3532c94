"""Merging and inlining: which launches are left, and that the bits are those of the launches one at a time."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import krn
from krn.compiler.program import host
from krn.compiler.program.fusion.target import Target

HEAD = "program p(a: read f32[H, W] border RULE, b: readwrite f32[H, W], out: readwrite f32[H, W], n: i64)"
ALL, INNER = "over (y in 0..H, x in 0..W)", "over (y in 1..H - 1, x in 1..W - 1)"
T = "buffer t: f32[H, W] border RULE;"
CROSS = "t[y - 1, x] + t[y + 1, x] * t[y, x - 2] - t[y, x + 1]"

# The launches over a domain that are left, the arrays that are still allocated, and the body.
CASES = {
    "siblings": (1, 0, f"{ALL} {{ b[y, x] = a[y - 1, x]; }} {ALL} {{ out[y, x] = a[y, x + 1]; }}"),
    "same point": (1, 0, f"{T} {ALL} {{ t[y, x] = a[y, x] * 0.3; }} {ALL} {{ out[y, x] += t[y, x] + b[y, x]; }}"),
    "in place": (1, 0, f"{ALL} {{ b[y, x] *= 0.3; }} {ALL} {{ b[y, x] += a[y, x]; }}"),
    "branches": (1, 0, f"""{T} {ALL} {{ if a[y, x] > 0.5 {{ t[y, x] = b[y, x]; return; }} t[y, x] = 2.0; }}
                           {ALL} {{ out[y, x] = {CROSS}; }}"""),
    "margins": (1, 0, f"{INNER} {{ b[y, x] += a[y - 1, x]; }} {ALL} {{ out[y, x] = a[y, x] + b[y, x]; }}"),
    "fold": (1, 0, f"""{ALL} {{ b[y, x] += a[y, x - 1]; }}
                       out[0, 0] = sum(b[y, x] * a[y, x] for y in 0..H, x in 0..W);"""),
    "offsets": (1, 0, f"""{T} {ALL} {{ t[y, x] = a[y, x - 1] * f32(y) + b[y, x]; }}
                          {ALL} {{ out[y, x] = {CROSS}; }}"""),
    "three deep": (1, 0, f"""{T} buffer s: f32[H, W] border RULE; {ALL} {{ s[y, x] = a[y + 1, x] * b[y, x]; }}
                             {ALL} {{ t[y, x] = s[y, x - 1] - s[y + 1, x]; }} {ALL} {{ out[y, x] = {CROSS}; }}"""),
    "zeros around": (1, 0, f"""{T} for k in 0..n {{ {INNER} {{ t[y, x] = a[y, x] + f32(k); }}
                                                    {ALL} {{ out[y, x] += {CROSS}; }} }}"""),
    "used twice": (1, 0, f"""{T} {ALL} {{ t[y, x] = a[y, x] + 1.0; }} {ALL} {{ b[y, x] = {CROSS}; }}
                             {ALL} {{ t[y, x] = a[y, x] * 3.0; }} {ALL} {{ out[y, x] = {CROSS}; }}"""),
    "older values": (2, 1, f"""{T} for k in 0..n {{ over (y in min(k, H - 1)..H, x in 0..W) {{ t[y, x] = f32(k); }}
                                                    {ALL} {{ out[y, x] += {CROSS}; }} }}"""),
    "input changes": (2, 1, f"{T} {ALL} {{ t[y, x] = b[y, x]; }} {ALL} {{ b[y, x] = {CROSS}; }}"),
    "needs the sum": (2, 0, f"let s = sum(a[y, x] for y in 0..H, x in 0..W); {ALL} {{ out[y, x] = a[y, x] / s; }}"),
    "a row's loop": (2, 0, f"{ALL} {{ b[y, x] = sum(a[y, k] for k in 0..W); }} {ALL} {{ out[y, x] = b[y, x]; }}"),
    "into a row's sum": (1, 0, f"""{T} {ALL} {{ t[y, x] = a[y, x] * b[y, x] - f32(x); }}
                                   over (y in 0..H) {{ out[y, 0] = sum(t[y, k] * t[y, k] for k in 0..W); }}"""),
    "a column's sum": (2, 1, f"""{T} {ALL} {{ t[y, x] = a[y, x] * b[y, x]; }}
                                      over (x in 0..W) {{ out[0, x] = sum(t[k, x] for k in 0..H); }}"""),
    "a product": (2, 1, f"""{T} {ALL} {{ t[y, x] = a[y, x] * 2.0; }}
                            {ALL} {{ out[y, x] = sum(t[y, k] * b[0, x] for k in 0..W); }}"""),
    "function of a constant": (2, 0, f"{ALL} {{ b[y, x] = 0.7; }} {ALL} {{ out[y, x] = exp(b[y, x]); }}"),
    "one after another": (4, 1, f"""{T} buffer s: f32[H, W] border RULE;
                                    {ALL} {{ t[y, x] = b[y, x]; }} {ALL} {{ b[y, x] = {CROSS}; }}
                                    {ALL} {{ s[y, x] = b[y + 0, x] + sum(a[y, k] for k in 0..W); }}
                                    {ALL} {{ out[y, x] = s[y - 1, x]; }}"""),
}  # fmt: skip
BORDERED = ("offsets", "three deep", "zeros around")


@pytest.fixture(autouse=True)
def _at_any_cost(monkeypatch):
    monkeypatch.setenv("KRN_TEST_INLINE", "1")


def source_of(name, rule="clamp"):
    return f"{HEAD} {{ {CASES[name][2]} }}".replace("RULE", rule)


def fused(source, ranks=1):
    return krn.compile(source).p.specialize().fused(Target("cpu", ranks)).program


def launches(program):
    found = (own for own in host.walk(program.body) if isinstance(own, host.Launch))
    return sum(bool(program.kernels[own.kernel].domain) for own in found)


@pytest.mark.parametrize("name", CASES)
def test_what_is_left(name):
    program = fused(source_of(name))
    arrays = {own.buffer for own in host.walk(program.body) if isinstance(own, host.Allocate) and own.dims}
    assert (launches(program), len(arrays)) == CASES[name][:2]


@pytest.mark.parametrize(
    ("name", "rule"),
    [(name, "clamp") for name in CASES] + [(name, rule) for name in BORDERED for rule in ("wrap", "mirror", "zero")],
)
def test_the_bits_stay(backend, name, rule):
    programs = [krn.compile(source_of(name, rule), backend=backend, fuse=fuse).p for fuse in (True, False)]
    for shape in ((7, 53), (5, 33), (1, 2)) if name == "zeros around" else ((7, 53),):
        given = np.random.default_rng(0).random((3, *shape), np.float32)
        results = [given.copy(), given.copy()]
        for program, arrays in zip(programs, results, strict=True):
            program(*arrays, 3)
        assert_array_equal(*(own.view(np.uint32) for own in results))


def test_a_launch_that_may_fault_does_so(backend):
    source = """program p(a: read f32[N], out: write f32[N], shift: i64) {
        buffer t: f32[N];
        over (i in 0..N) { t[i] = a[i + shift]; }
        over (i in 0..N) { out[i] = t[i] + 1.0; }
    }"""
    assert launches(fused(source)) == 1
    program, a = krn.compile(source, backend=backend).p, np.arange(9, dtype=np.float32)
    assert_array_equal(program(a, shift=0), a + 1)
    with pytest.raises(krn.KernelFault) as caught:
        np.asarray(program(a, shift=2))
    assert (caught.value.line, caught.value.index) == (3, (9,))


def test_costly_producers_are_stored(monkeypatch):
    monkeypatch.delenv("KRN_TEST_INLINE")
    body = f"{T} {ALL} {{ t[y, x] = exp(sin(a[y, x])); }} {ALL} {{ out[y, x] = {CROSS}; }}"
    program = fused(f"{HEAD} {{ {body} }}".replace("RULE", "zero"))
    assert launches(program) == 2
    assert any("would cost more than storing it" in note.text for note in program.notes)


def test_ranks_get_no_more_to_send():
    body = f"{T} {ALL} {{ t[y, x] = a[y, x] * b[y, x]; }} {ALL} {{ out[y, x] = {CROSS}; }}"
    source = f"{HEAD} {{ {body} }}".replace("RULE", "zero")
    assert [launches(fused(source, ranks)) for ranks in (1, 2)] == [1, 2]


def test_no_more_temporaries_are_held_at_once():
    source = """program half(a: read f32[N], out: write f32[N]) {
        buffer t: f32[N] border clamp;
        over (i in 0..N) { t[i] = sum(a[k] for k in 0..i); }
        over (i in 0..N) { out[i] = t[i - 1] + a[i]; }
    }
    program p(a: read f32[N], b: write f32[N], c: write f32[N]) { half(a, b); half(a, c); }"""
    held, most = set(), 0
    for own in host.walk(fused(source).body):
        if isinstance(own, host.Allocate | host.Free):
            (held.add if isinstance(own, host.Allocate) else held.discard)(own.buffer)
            most = max(most, len(held))
    assert most == 1


def test_a_recording_is_merged(backend):
    source = """kernel scale(x: readwrite f32[N], by: f32) over (i in 0..N) { x[i] *= by; }
    kernel add(x: read f32[N], y: readwrite f32[N]) over (i in 0..N) { y[i] += x[i]; }"""
    module, (x, y) = krn.compile(source, backend=backend), (krn.buffer(np.ones(40, np.float32)) for _ in range(2))
    with krn.record() as recording:
        module.scale(x, 2.0)
        module.add(x, y)
        module.scale(y, 0.5)
    before = krn.stats()["launches"]
    recording.replay(30)
    assert krn.stats()["launches"] - before == 30
    wanted = np.float32(1)
    for turn in range(30):
        wanted = (wanted + np.float32(2 ** (turn + 1))) / 2
    assert_array_equal(y.numpy(), np.full(40, wanted, np.float32))
