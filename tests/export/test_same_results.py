"""An exported kernel gives the bits, the fault report and the printed lines that it gives from Python."""

import os
import re
from ctypes import c_int64 as i64
from pathlib import Path

import numpy as np
import pytest
from fuzz import comparison
from programs.corpus import PROGRAMS, runs_in

import krn
from support.exported import BAD_ARGUMENT, FAULT, OK, Library, Twins

KERNELS = {}
for _run in (run for path in PROGRAMS for run in runs_in(path)):
    KERNELS.setdefault((_run.path, _run.kernel, _run.check), []).append(_run)
# Each case takes a C compiler's time, so KRN_TEST_ALL=1 asks for more than a sample.
CASES = list(KERNELS.values())[:: 1 if os.environ.get("KRN_TEST_ALL") else 7]
SCHEDULES = Path(__file__).parents[1] / "schedules" / "kernels.krn"


@pytest.mark.slow
@pytest.mark.parametrize("runs", CASES, ids=lambda runs: str(runs[0]))
def test_the_corpus(runs, backend, tmp_path, capfd):
    first, (_, fixed, _) = runs[0], runs[0].prepared()
    kernel = krn.load(first.path, check=first.check)[first.kernel]
    signature = kernel.specialize(**fixed).signature
    words = [f"--with={name}={value}" for name, value in fixed.items()]
    with Library(first.path, backend, tmp_path, first.kernel, *words, "--check", first.check) as library:
        for run in runs:
            typed, own, arguments = run.prepared()
            if own != fixed:
                continue
            capfd.readouterr()
            fault, expected = comparison.launched(kernel, typed, arguments | fixed, in_buffers=False)
            printed = capfd.readouterr().out
            status, found = library.run(signature, arguments, *library.functions)
            assert capfd.readouterr().out == printed
            assert status == (FAULT if fault else OK), library.error
            if fault and fault.kind == "race":  # either party may come first
                assert library.error.startswith(f"fault[race]: kernel {first.kernel} has a race on {fault.name}")
            elif fault:
                assert library.error == str(fault)
            for accessor in signature.accessors if not fault else ():
                items = [list(map(repr, each[accessor.name].reshape(-1))) for each in (found, expected)]
                # Which items find room on a full stack is not fixed.
                order = list if accessor.mode != "push" else sorted if accessor.name in run.want else len
                assert order(items[0]) == order(items[1]), accessor.name


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("wave", {"H": 517, "W": 1028}),
        ("transpose", {"H": 700, "W": 901}),
        ("matmul", {"M": 1500, "K": 9, "N": 1400}),
        ("small_products", {"N": 9001}),
        ("gemv", {"M": 333, "K": 1000}),
    ],
)
def test_large_launches_give_the_same_bits(name, sizes, backend, tmp_path):
    kernel = krn.load(SCHEDULES)[name]
    launch_shape, rng = kernel.describe(T="f32", **sizes), np.random.default_rng(0)
    arrays = {own: rng.random(shape, np.float32) for own, shape in launch_shape.shapes.items()}
    with Library(SCHEDULES, backend, tmp_path, name, "--with", "T=f32") as library:
        status, found = library.run(launch_shape.signature, arrays | sizes)
    kernel(**arrays)
    assert status == OK
    assert [found[own].tobytes() == array.tobytes() for own, array in arrays.items()] == [True] * len(arrays)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scaled", "hashed"])
def test_a_reduce_gives_the_same_bits(name, backend, tmp_path):
    path, sizes = SCHEDULES.parents[1] / "reductions" / "kernels.krn", {"H": 1500, "W": 70}
    kernel, rng = krn.load(path)[name], np.random.default_rng(0)
    launch_shape = kernel.describe(T="f32", **sizes)
    arrays = {own: rng.standard_normal(shape, np.float32) for own, shape in launch_shape.shapes.items()}
    with Library(path, backend, tmp_path, name, "--with", "T=f32") as library:
        status, found = library.run(launch_shape.signature, arrays | sizes)
    kernel(**arrays)
    assert (status, found["s"].tobytes()) == (OK, arrays["s"].tobytes())


def test_floats_print_as_in_python(backend, tmp_path, capfd):
    path = tmp_path / "k.krn"
    path.write_text('kernel show(x: read f64[N]) over (i in 0..N) { print("100%s", x[i], f32(x[i])); }')
    rng = np.random.default_rng(0)
    edges = [0.0, -0.0, 1.0, 100.0, 0.1, 1e-4, 1e-5, 1e15, 1e16, 123456.75, 5e-324, np.inf, -np.inf, np.nan]
    x = np.concatenate([edges, rng.normal(size=200) * 10.0 ** rng.integers(-20, 20, 200)])
    kernel = krn.load(path).show
    kernel(x)
    printed = capfd.readouterr().out
    with Library(path, backend, tmp_path) as library:
        library.run(kernel.specialize().signature, {"x": x, "N": len(x)})
    assert capfd.readouterr().out == printed


def test_bad_arguments_are_refused_and_the_context_goes_on(backend, tmp_path):
    path = tmp_path / "k.krn"
    path.write_text("""
        kernel double(x: read i32[N], y: write i32[N]) over (i in 0..N) { y[i] = 2 * x[i]; }
        kernel shift(x: read i32[N] border wrap, y: write i32[N]) over (i in 0..N) { y[i] = x[i + 1]; }
        kernel first(x: write i32[N]) { x[0] = 1; }
        kernel grouped(y: write i32[N], n: i64) over (i in 0..N) group (4) {
            local a: i32[n];
            a[local_id(0)] = 1;
            barrier();
            y[i] = a[0];
        }
    """)

    data = np.arange(8, dtype="i4")
    with Library(path, backend, tmp_path) as library:
        x = library.uploaded(data)
        for name, arguments, cause in [
            ("double", (x, x, i64(-1)), "axis 0 of x has the negative length N = -1"),
            ("double", (None, x, i64(8)), "x is NULL"),
            ("double", (x, x, i64(1 << 62)), f"the domain has {1 << 62} work-items"),
            ("first", (x, i64(1 << 62)), "x is larger than any memory"),
            ("shift", (x, x, i64(8)), "x and y are the same array"),
            ("grouped", (x, i64(4), i64(6)), "not a multiple of the group's 4"),
            ("grouped", (x, i64(-4), i64(8)), "axis 0 of local array a has the negative length n = -4"),
            ("grouped", (x, i64(1 << 62), i64(8)), "bytes of local memory"),
            *[("double", (x, x, i64(100)), "x must have 400 bytes")] * (backend == "opencl"),
        ]:
            assert library.call(f"launch_{name}", *arguments) == BAD_ARGUMENT
            assert cause in library.error
        assert library.call("launch_double", None, None, i64(0)) == OK
        assert library.call("launch_double", x, x, i64(8)) == OK
        assert library.call("sync") == OK
        assert library.downloaded(x, data).tolist() == list(2 * data)


def test_integers_are_refused_in_pythons_words(backend, tmp_path):
    source = """
        kernel part(y: write i32[N], d: i64) over (i in 0..N / d) { y[i] = 1; }
        kernel wide(y: write i32[N], n: u64) over (i in 0..i64(n >> 2), j in -N..i64(n >> 2)) { print(i); }
        kernel spare(y: write i32[N], n: i8) over (i in 0..N) group (4) { local a: i32[n]; y[i] = 1; }
    """
    y = np.zeros(8, "i4")
    with Twins(source, backend, tmp_path) as twins:
        assert "N / d divides by zero" in twins.compare("part", y=y, d=0)[1]
        assert twins.compare("part", y=y, d=-1)[0] == twins.compare("part", y=y, d=3)[0] == OK
        assert twins.compare("wide", y=y, n=(1 << 64) - 1)[0] == BAD_ARGUMENT
        assert twins.compare("spare", y=y, n=-128)[0] == twins.compare("spare", y=y[:7], n=1)[0] == BAD_ARGUMENT
        assert twins.compare("spare", y=y[:0], n=-1)[0] == OK


def test_a_launch_is_unchecked_only_where_the_formulas_hold(backend, tmp_path):
    source = "kernel step(x: readwrite i64[N], k: i64) over (i in k + 1..N) { x[i] += x[k]; }"
    with Twins(source, backend, tmp_path) as twins:
        found = [twins.compare("step", x=np.arange(9), k=k)[0] for k in (0, 7, 8, 1 << 40, -1, -3)]
    assert found == [OK] * 4 + [FAULT] * 2
    variants = re.findall(r"const krn_variant \w+ = (.*)", (tmp_path / "sim.c").read_text())
    assert ["may_fault" in own for own in variants] == [False, True, True]


def test_the_earliest_fault_of_many_launches_is_reported_once(backend, tmp_path):
    path = tmp_path / "k.krn"
    path.write_text("kernel put(y: write i32[9], at: i64, n: i64) over (i in n..n + 1) { y[at] = 1; }")
    with Library(path, backend, tmp_path) as library:
        y = library.uploaded(np.zeros(9, "i4"))
        for n in range(9000):
            assert library.call("launch_put", y, i64({300: 1 << 40, 301: 9, 8999: -1}.get(n, 0)), i64(n)) == OK
        assert library.call("sync") == FAULT
        assert f"wrote y[{1 << 40}]" in library.error
        assert "work-item (300,)" in library.error
        assert library.call("sync") == OK
