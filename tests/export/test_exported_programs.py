"""An exported program gives the bits and the reports that it gives from Python."""

import ctypes
from ctypes import c_int64 as i64
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.exported import BAD_ARGUMENT, DEVICE_ERROR, FAULT, OK, STRICT, Twins, build, nvcc
from support.machine import require_program
from support.processes import output_of

SOURCE = Path(__file__).with_name("programs.krn")
rng = np.random.default_rng(0)


@pytest.fixture(scope="module")
def libraries():
    built = {}
    yield built
    for own in built.values():
        own.__exit__()


@pytest.fixture
def twins(backend, libraries, tmp_path_factory):
    if backend not in libraries:
        libraries[backend] = Twins(SOURCE.read_text(), backend, tmp_path_factory.mktemp(backend))
    return libraries[backend]


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "steps"), [((3, 2), 5), ((50, 60), 0), ((70, 130), 4), ((0, 4), 3)])
def test_a_time_loop(twins, shape, steps):
    u = rng.random(shape, "f4")
    status, _, found = twins.compare("relax", u=u, rate=0.2, steps=steps)
    for _ in range(steps):
        u = np.asarray(twins.module.diffuse(u, rate=0.2))
    assert status == OK
    assert_array_equal(found["u"], u)


def test_conjugate_gradients(twins):
    m, b = rng.random((90, 90)), rng.random(90)
    a = m @ m.T + 10 * np.eye(90)
    found = twins.compare("solve", a=a, b=b, x=np.zeros(90), tolerance=1e-10, rounds=np.array(-1))[2]
    assert 0 < found["rounds"] < 90
    assert_allclose(a @ found["x"], b, atol=1e-9)


def test_shrinking_domains(twins):
    m = rng.random((40, 40))
    a = m @ m.T + np.eye(40)
    assert_allclose(np.tril(twins.compare("factor", a=a)[2]["a"]), np.linalg.cholesky(a), atol=1e-10)


def test_slices(twins):
    h, u = rng.integers(0, 99, (5, 7)), rng.random((9, 21), "f4")
    found = twins.compare("slices", h=h, u=u, last=4)[2]
    v, h = np.zeros_like(u), h.copy()
    h[1:4] = h[0] * np.array([[2], [4], [8]])
    h[:, 1] = 2 * h[:, 0]
    h[0, 1:] *= 2
    twins.module.diffuse(u[1:-1], v[:-2], 0.25)
    twins.module.diffuse(v[:, 1:], u[:, :-1], 0.125)
    assert_array_equal(found["h"], h)
    assert_array_equal(found["u"], u)


def test_what_the_arguments_decide_is_refused_before_anything_runs(twins):
    h = rng.integers(1, 99, (5, 7))
    status, text, found = twins.compare("slices", h=h, u=np.ones((4, 4), "f4"), last=6)
    assert (status, text.startswith("program slices: ")) == (BAD_ARGUMENT, True)
    assert_array_equal(found["h"], h)


@pytest.mark.parametrize("length", [5, 600_000])
def test_the_callers_arrays_are_right_after_any_swaps(twins, length):
    for moves, stop in [(1, 0), (21, 0), (12, 0), (3, 0), (4, 0), (1234, 0), (41241, 0), (2132, 0), (15421, 5)]:
        given = dict(zip("abc", rng.integers(1, 99, (3, length)), strict=True))
        run = twins.compare if length < 99 else twins.exported
        status, _, found = run("shuffle", **given, moves=moves, stop=stop)
        for move in map(int, reversed(str(moves))):
            given["t"] = np.zeros(length, int)
            for first, second in {1: ["ab"], 2: ["bc"], 3: ["ct"], 4: ["at", "tc"]}.get(move, []):
                given[first], given[second] = given[second], given[first]
            if move == stop:
                break
        assert status == (FAULT if stop else OK)
        assert [np.array_equal(found[name], given[name]) for name in "abc"] == [True] * 3, moves


def test_a_temporary_that_holds_the_callers_memory_grows(twins):
    found = twins.compare("regrow", a=np.full(5, 9), total=np.array(0))[2]
    assert found["a"].tolist() == [0, 1, 2, 3, 4]
    assert found["total"] == sum((np.arange(5 + 1000 * k) + k).sum() for k in range(3))


@pytest.mark.parametrize("length", [8, 9001])
def test_a_report_names_the_turn_of_each_loop(twins, length):
    status, text, _ = twins.compare("chase", next=np.arange(1, length + 1), at=np.array([0, 1, 0]), rounds=length)
    assert status == FAULT
    assert f"next[{length}]" in text
    assert text.endswith(f"with t = {(length - 1) // 2}, k = {(length - 1) % 2}")
    assert twins.exported("nothing", n=1)[0] == OK


@pytest.mark.parametrize(
    ("lengths", "kind"),
    [([2, -5, 3, -6, 9], None), ([4, -7, 9], None), ([2, 9], "out-of-bounds"), ([3, 2, 1], "division-by-zero")],
)
def test_control_flow_and_guards_that_follow_data(twins, lengths, kind):
    _, text, found = twins.compare("follow", lengths=np.array(lengths), out=np.arange(6))
    if kind:
        assert text.startswith(f"fault[{kind}]: program follow: ")
        assert text.endswith(f"with k = {len(lengths) - 1}")
    else:
        assert found["out"].tolist() == ([1003, 7, 7, 4, 5, 6] if -6 in lengths else [1, 3, 4, 6, 4, 5])


def test_values_of_all_kinds(twins, capfd):
    pair = twins.module.Pair
    given = {"x": np.array([3, 0.25, 5], "f4"), "limit": (1.0, 10), "weights": [0.0, 3.0], "big": (1 << 64) - 1}
    found = twins.compare("values", **given, flag=True, found=8, out=np.zeros((), pair))[2]
    assert (sorted(found["found"]), found["out"].item()) == ([2, 15], (9.75, 7))
    assert set(capfd.readouterr().out.splitlines()) == {f"least 0.25 {(1 << 64) - 1}"}


def test_an_assert_on_the_host(twins):
    assert twins.compare("nothing", n=0)[1].startswith("fault[assert]: program nothing: failed an assert\n")


def test_bad_memory_is_refused_and_the_context_goes_on(twins):
    library, data = twins.library, np.arange(4)
    a, b = library.uploaded(data), library.uploaded(data + 1)
    assert library.call("launch_shuffle", a, b, a, i64(1), i64(0), i64(4)) == BAD_ARGUMENT
    assert library.error.startswith("program shuffle: a and c ")
    assert library.call("launch_relax", None, ctypes.c_float(1), i64(1), i64(2), i64(2)) == BAD_ARGUMENT
    assert library.call("launch_relax", a, ctypes.c_float(1), i64(1), i64(-2), i64(2)) == BAD_ARGUMENT
    assert library.call("launch_vast", a, i64(1 << 40), i64(4)) == DEVICE_ERROR
    assert "out of memory" in library.error
    assert library.call("sync") == OK
    assert library.downloaded(a, data).tolist() == [7] * 4


def test_no_path_leaks_or_strays(tmp_path):
    build(SOURCE, "shuffle", "--name", "sim", "-o", tmp_path)
    (tmp_path / "main.c").write_text("""
        #include "sim.h"
        int main(void) {
            int64_t a[3] = {0}, b[3] = {0}, c[3] = {0};
            int faults = 0;
            sim_context *ctx;
            if (sim_create(&ctx, NULL)) return 1;
            for (int64_t moves = 1; moves < 5000; moves++) {
                if (sim_launch_shuffle(ctx, a, b, c, moves, 5, 3)) return 1;
                faults += sim_sync(ctx) == SIM_FAULT;
            }
            sim_destroy(ctx);
            return faults != 1355;
        }""")
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-std=c99", "-pedantic", *STRICT]
    output_of([require_program("cc"), *flags, "main.c", "sim.c", "sim_kernels.o", "-pthread", "-lm"], cwd=tmp_path)
    assert output_of([tmp_path / "a.out"]) == ""


def test_the_cuda_host_code_compiles(tmp_path):
    build(SOURCE, "values", "--target", "cuda", "--name", "sim", "-o", tmp_path)
    output_of([nvcc(), "-Xcompiler", ",".join(["-O2", *STRICT]), "-c", "sim.c"], cwd=tmp_path)
    assert (tmp_path / "sim.o").exists()


@pytest.mark.slow
def test_a_fourier_transform(tmp_path):
    source = "import std.fft; program spectrum(u: readwrite c64[H, W]) { fft.forward2(u); }"
    u = (rng.random((12, 7)) + 1j * rng.random((12, 7))).astype("F")
    with Twins(source, "cpu", tmp_path) as twins:
        status, _, found = twins.compare("spectrum", u=u)
    assert status == OK
    assert_allclose(found["u"], np.fft.fft2(u), atol=1e-4)
