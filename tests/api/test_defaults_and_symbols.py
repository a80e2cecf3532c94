"""Defaults of value parameters, and symbols that follow from a dimension such as `M + 1`."""

import inspect

import numpy as np
import pytest

import krn

SOURCE = """
kernel scale<T>(x: read T[N], gain: T = 0.1, y: write T[N], skip: i32 = 1, times: const i64 = 2) over (i in skip..N) {
    y[i] = T(times) * gain * x[i];
}
kernel gaps(y: write i32[M], starts: read i32[2 * M + pad], pad: i64 = 1) over (i in 0..M) { y[i] = starts[2 * i]; }
program all_gaps(y: write i32[M], starts: read i32[2 * M + pad], pad: i64 = 1) { gaps(y, starts, pad); }
"""


def test_defaults_on_the_first_call_and_on_the_fast_path(backend):
    scale = krn.compile(SOURCE).scale
    for length in (3, 3, 4, 5):
        x = np.ones(length)
        assert scale(x).tolist() == [0] + [0.2] * (length - 1)
        assert scale(x, skip=0, times=3, gain=length).tolist() == [3 * length] * length
    assert backend != "cpu" or len(scale._fast_paths) == 2  # a GPU copies NumPy's arrays, and takes no fast path


def test_defaults_in_a_recording():
    scale, x, y = krn.compile(SOURCE).scale, krn.buffer(np.ones(2)), krn.buffer(np.zeros(2))
    with krn.record() as steps:
        scale(x, y=y)
    steps.replay(1)
    assert y.numpy().tolist() == [0, 0.2]


def test_the_signature_shows_defaults():
    module = krn.compile(SOURCE + "kernel late(a: f32 = 1e-5, b: f32) {}")
    defaults = [own.default for own in inspect.signature(module.scale).parameters.values()]
    assert defaults[:5] == [inspect.Parameter.empty, 0.1, None, 1, 2]
    assert repr(module.late) == "<kernel late(a: f32 = 1e-5, b: f32)>"
    assert inspect.signature(module.late).parameters["a"].annotation == "f32 = 1e-5"
    with pytest.raises(krn.LaunchError, match="`b: f32` is missing; after a default that is left out, pass it by name"):
        module.late(1.0)


@pytest.mark.parametrize("name", ["gaps", "all_gaps"])
def test_a_symbol_follows_from_a_sum(name):
    gaps = krn.compile(SOURCE)[name]
    for count in (2, 2, 3, 4, 0):
        starts = np.arange(2 * count + 1, dtype="i4")
        assert gaps(starts=starts).tolist() == list(range(0, 2 * count, 2))
        assert len(gaps(starts=np.zeros(2 * count + 3, "i4"), pad=3)) == count
    assert gaps._fast_paths
    for shape, wanted in ((4, r"\(3,\), got \(4,\).*M from axis 0 of starts"), (0, r"\(1,\), got"), ((), "1 axis")):
        with pytest.raises(krn.LaunchError, match=wanted):
            gaps(starts=np.zeros(shape, "i4"))
    with pytest.raises(krn.LaunchError, match="M from axis 0 of y"):
        gaps(np.zeros(1, "i4"), np.zeros(5, "i4"))


def test_defaults_of_every_kind_of_value():
    kernel = krn.compile("""struct P { n: u8, v: f64[2] }
    kernel k(out: write c128[5], z: c128 = 1 + 2j, pair: const c64[2] = [1, 3j], h: f16 = 0.5, p: P = P(7, [8, 9]),
             flag: bool = false) {
        out = [z, c128(pair[1]), c128(f64(h)), c128(p.v[1]), c128(f64(flag))];
    }""").k
    assert [kernel().tolist() for _ in range(3)] == [[1 + 2j, 3j, 0.5, 9, 0]] * 3
    assert inspect.signature(kernel).parameters["z"].default == 1 + 2j
