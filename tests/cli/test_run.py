"""`krn run` on numbers and .npy files."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import krn
from support.machine import ROOT
from support.processes import mpiexec, output_of, run

KRN = (sys.executable, "-m", "krn")
WAVE = ROOT / "samples/wave/wave.krn"
SAXPY = "kernel saxpy<T>(a: T, x: read T[N], y: readwrite T[N]) over (i in 0..N) { y[i] += a * x[i]; }"
GATHER = """kernel gather(x: read f32[M], at: read i32[N], y: write f32[N]) over (i in 0..N) {
    y[i] = x[at[i]];
}"""


def files_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def test_outputs_are_saved_and_inputs_stay(cli, backend):
    np.save("x.npy", np.arange(5.0))
    np.save("y.npy", np.ones(5))
    ended = cli("run k.krn saxpy a=2 x=x.npy y=y.npy -o deep/out", source=SAXPY)
    assert np.load("deep/out/y.npy").tolist() == [1, 3, 5, 7, 9]
    assert np.load("y.npy").tolist() == [1] * 5
    assert files_in("deep/out") == ["y.npy"]
    assert "deep/out/y.npy" in ended.out


def test_defaults_and_a_symbol_from_a_sum(cli):
    source = """kernel k(starts: read i32[M + 1], y: write i32[M], gain: i32 = 2, skip: const i64 = 1)
        over (i in skip..M) { y[i] = gain * starts[i + 1]; }"""
    cli("run k.krn starts=[1,2,3] -o out", source=source)
    assert np.load("out/y.npy").tolist() == [0, 6]
    assert "1 work-item" in cli("explain k.krn starts=[1,2,3]").out
    cli("build k.krn --target opencl -o lib")
    assert "static const int32_t k_default_k_gain = 2;" in Path("lib/k.h").read_text()


def test_an_output_never_replaces_an_input(cli):
    np.save("y.npy", np.ones(5))
    assert "would change the input" in cli("run k.krn a=2 x=y.npy y=y.npy -o .", source=SAXPY, status=2).err
    assert np.load("y.npy").tolist() == [1] * 5


@pytest.mark.parametrize("form", [np.asfortranarray, lambda array: array.astype(">f4")], ids=["fortran", "big-endian"])
def test_npy_files_as_people_save_them(cli, form):
    u = np.arange(12, dtype="f4").reshape(3, 4)
    np.save("état 1.npy", form(u))
    source = (
        "kernel k(u: read f32[H, W], v: write f32[H, W])\r\nover (y in 0..H, x in 0..W) {\r\n\tv[y, x] = u[y, x]; }"
    )
    Path("mon café.krn").write_bytes(source.encode("utf-8-sig"))
    cli("run", Path("mon café.krn"), Path("u=état 1.npy"), "-o", Path("résultats [new]"))
    np.testing.assert_array_equal(np.load("résultats [new]/v.npy"), u, strict=True)


def test_every_kind_of_value(cli):
    source = """struct P { mass: f64, place: f32[2] }
    kernel k<T>(p: P, taps: i32[3], on: bool, r: const i64, mask: u32, scale: read f64, list: read i64[M],
                base: read f64[N], out: write T[N], top: reduce(max) f64) over (i in 0..N) {
        out[i] = T(on ? p.mass + f64(p.place[1]) + f64(taps[2] + r + mask + list[M - 1]) * scale + base[i] : 0.0);
        top = max(top, -inf);
    }"""
    values = 'p={"mass":0.5,"place":[1,2]} taps=1,2,3 on=true r=-4 mask=0xFF scale=1e1 list=[7,6] base=fill:0.25'
    outputs = cli("run k.krn k", values, "N=2 T=f32 --format json", source=source).json["outputs"]
    assert outputs["out"] == {"type": "f32", "shape": [2], "files": [], "value": [2602.75, 2602.75]}
    assert outputs["top"]["value"] == "-inf"


def test_complex_numbers(cli):
    source = """kernel k(z: c64, a: read c64[N], b: write c64[N], total: reduce(+) c64) over (i in 0..N) {
        b[i] = z * a[i];
        total += a[i];
    }"""
    np.save("a.npy", np.complex64([1j, 2]))
    cli("run k.krn z=1+2j a=a.npy -o out", source=source)
    assert np.load("out/b.npy").tolist() == [-2 + 1j, 2 + 4j]
    for given in ("random", "fill:2j", "[1j,2]"):
        assert cli(f"run k.krn z=-1j a={given} N=2 --format json").json["outputs"]["total"]["type"] == "c64"


def test_a_stack_is_saved_and_its_overflow_is_told(cli):
    source = "kernel k(n: i64, s: push i64[]) over (i in 0..n) { let fitted = s.push(7); }"
    assert "refused 2 slots" in cli("run k.krn n=5 s=3 -o out", source=source).err
    assert np.load("out/s.npy").tolist() == [7, 7, 7]


def wave_by_python(u, steps):
    wave, u, up = krn.load(WAVE).wave, u.copy(), u.copy()
    for _ in range(steps):
        wave(u, up, 0.2)
        u, up = up, u
    return u, up


@pytest.fixture
def pond(tmp_path):
    u = np.random.default_rng(0).random((37, 50), np.float32)
    np.save(tmp_path / "u.npy", u)
    return u


@pytest.mark.parametrize("steps", [0, 1, 250])
def test_a_time_loop_is_that_of_python(cli, pond, steps):
    ended = cli("run", WAVE, f"wave u=u.npy up=u.npy c=0.2 --steps {steps} --swap u,up -o out")
    np.testing.assert_array_equal([np.load("out/u.npy"), np.load("out/up.npy")], wave_by_python(pond, steps))
    assert not ended.err


def test_an_omitted_reduction_starts_anew_in_each_step(cli):
    source = "kernel k(n: i64, last: reduce(+) i64, all: reduce(+) i64) over (i in 0..n) { last += 1; all += 1; }"
    outputs = cli("run k.krn n=10 all=5 --steps 3 --format json", source=source).json["outputs"]
    assert (outputs["last"]["value"], outputs["all"]["value"]) == (10, 35)


@pytest.mark.slow
def test_400_steps_on_three_ranks_give_the_same_bits(backend, pond, tmp_path):
    words = "wave u=u.npy up=u.npy c=0.2 --steps 400 --swap u,up -o out --png"
    output = output_of([*mpiexec(3), *KRN, "run", WAVE, *words.split()], cwd=tmp_path)
    assert np.load(tmp_path / "out/u.npy").tobytes() == wave_by_python(pond, 400)[0].tobytes()
    assert files_in(tmp_path / "out") == ["u.npy", "u.png", "up.npy", "up.png"]
    assert output.count("out/u.npy") == 1


@pytest.mark.parametrize(
    ("words", "status", "text"), [("x=[1,2] at=[0,1,2]", 3, "read x[2]"), ("x=none.npy at=[0]", 2, "No such file")]
)
def test_ranks_report_once(tmp_path, words, status, text):
    (tmp_path / "k.krn").write_text(GATHER)
    done = run([*mpiexec(2), *KRN, "run", "k.krn", *words.split()], cwd=tmp_path)
    assert (done.returncode, done.stderr.count(text)) == (status, 1), done.stderr
    assert "Traceback" not in done.stderr


def test_a_fault_saves_nothing(cli, backend):
    ended = cli("run k.krn x=[1,2] at=[0,5] -o out", source=GATHER, status=3)
    assert ended.err.startswith("fault[out-of-bounds]: kernel gather read x[5], but x has shape (2,)\n  --> k.krn:2:12")
    assert files_in("out") == []


def test_full_as_json(cli):
    source = 'kernel k(to: read i32[N], y: write i64[N]) over (i in 0..N) { print("at", i); y[to[i]] = i; }'
    assert cli("run k.krn to=[0,0] --format json", source=source).json["status"] == "ok"
    report = cli("run k.krn to=[0,0] --check full --format json", status=3).json
    assert (report["status"], report["fault"]["kind"], report["fault"]["index"]) == ("fault", "race", [0])


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("saxpi a=1", "did you mean 'saxpy'"),
        ("saxpy a=1 x=x.npy yy=x.npy", "did you mean 'y'"),
        ("saxpy a=1 a=2", "a is given twice"),
        ("saxpy x.npy", "expected name=value"),
        ("saxpy x=x.npy y=x.npy", "`a: T`: the argument is missing"),
        ("saxpy a=1 x=x.npy", "y=fill:0"),
        ("saxpy a=two x=x.npy y=x.npy", "expected a number"),
        ("saxpy a=1 x=x.npy y=3", "y=fill:3"),
        ("saxpy a=1 x=x.npy y=fill:no", "expected a number after"),
        ("saxpy a=1 x=x.npy y=short.npy", "expected shape (4,), got (3,)"),
        ("saxpy a=1 x=x.npy y=ints.npy", "never casts"),
        ("saxpy a=1.5 x=ints.npy y=ints.npy", "expected an integer"),
        ("saxpy a=1 x=x.npy y=x.npy T=f31", "not a krn type"),
        ("saxpy a=1 x=words.npy y=x.npy", "no type for"),
        ("saxpy a=1 x=pickled.npy y=x.npy", "pickled"),
        ("saxpy a=1 x=cut.npy y=x.npy", "cannot read cut.npy"),
        ("saxpy a=1 x=empty.npy y=x.npy", "cannot read empty.npy"),
        ("saxpy a=1 x=both.npz y=x.npy", "np.save"),
        ("saxpy a=1 x=k.krn y=x.npy", "neither a .npy file nor an image"),
        ("saxpy a=1 x=. y=x.npy", "Is a directory"),
        ("saxpy a=1 x=x.npy y=x.npy -o x.npy", "cannot write to x.npy"),
        ("saxpy a=1 x=x.npy y=x.npy --png", "add -o DIR"),
        ("saxpy a=1 x=x.npy y=x.npy --swap x", "at least two"),
        ("saxpy a=1 x=x.npy y=x.npy --swap x,a", "no buffer 'a'"),
        ("saxpy a=1 x=x.npy y=x.npy --swap x,x", "named twice"),
        ("saxpy a=1 x=x.npy y=x.npy --split 1", "cannot split axis 1"),
        ("saxpy --steps -1", "--steps"),
        ("saxpy --backend gpu", "not a back end"),
    ],
)
def test_bad_arguments(cli, words, text):
    for name, array in {"x": np.ones(4), "short": np.ones(3), "ints": np.arange(4), "words": np.array(["a"])}.items():
        np.save(name, array)
    np.save("pickled", np.array([{}]), allow_pickle=True)
    np.savez("both", np.ones(4))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-8])
    Path("empty.npy").touch()
    assert text in cli("run k.krn", words, source=SAXPY, status=2).err


def test_the_other_exit_statuses(cli):
    assert "k.krn:1:" in cli("run k.krn k", source="kernel k() { nothing; }", status=1).err
    assert "none.krn" in cli("run none.krn k", status=2).err
    assert "cpu:7" in cli("run k.krn x=[1] at=[0] --backend cpu:7", source=GATHER, status=4).err
    assert "memory" in cli("run k.krn x=[1] at=fill:0 N=100000000000000", status=4).err


def test_a_failure_while_saving_leaves_the_old_results(cli, pond, monkeypatch):
    words = "wave u=u.npy up=u.npy c=0.2 --swap u,up -o out"
    cli("run", WAVE, words)
    before = [Path("out", name).read_bytes() for name in files_in("out")]
    monkeypatch.setattr("krn.cli.images.write_png", lambda *_: signal.raise_signal(signal.SIGTERM))
    cli("run", WAVE, words, "--steps 5 --png", status=128 + signal.SIGTERM)
    assert [Path("out", name).read_bytes() for name in files_in("out")] == before


def test_a_terminal_shows_progress_and_ctrl_c_leaves_no_output(pond, tmp_path):
    terminal, child_end = pty.openpty()
    words = "wave u=u.npy up=u.npy c=0.2 --steps 1000000000 --swap u,up -o out"
    settings = {"cwd": tmp_path, "stderr": child_end, "env": os.environ | {"TERM": "xterm"}}
    # A shell starts its background jobs with Ctrl-C ignored.
    with subprocess.Popen(
        [*KRN, "run", WAVE, *words.split()], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **settings
    ) as process:
        os.close(child_end)
        shown = b""
        try:
            while shown.count(b"/1000000000") < 10:
                shown += os.read(terminal, 4096)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()
            os.close(terminal)
    assert files_in(tmp_path / "out") == []


def test_an_interrupted_run_leaves_the_old_output(cli, monkeypatch):
    cli("run k.krn x=[1] at=[0] -o out", source=GATHER)
    before = {path: path.read_bytes() for path in Path("out").iterdir()}

    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    monkeypatch.setattr("os.replace", interrupted)
    cli("run k.krn x=[2,3] at=[0,1] -o out", status=130)
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before
