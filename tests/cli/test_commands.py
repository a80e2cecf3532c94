"""The commands other than `run`."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import krn
from support.machine import ROOT
from support.processes import mpiexec

WAVE = ROOT / "samples/wave/wave.krn"
MATMUL = ROOT / "samples/matmul/matmul.krn"
GATHER = ROOT / "samples/faults/out_of_bounds.krn"


@pytest.mark.slow
def test_check_passes_the_projects_own_files(cli):
    assert cli("check", ROOT / "samples", ROOT / "benchmarks").out.endswith("files ok\n")
    assert cli("check --format json", WAVE).json == []


def test_check_reports_every_error_once(cli):
    Path('a "[b]".krn').write_text("fn f() -> f32 { return one; }\nfn g() -> f32 { return two; }")
    Path("lib.krn").write_text("const C: f32 = three;")
    Path("latin.krn").write_bytes("// café".encode("latin-1"))
    files = [Path('a "[b]".krn'), "lib.krn k.krn latin.krn"]
    found = cli("check --format json", *files, source='import "lib.krn";', status=1).json
    places = [(own["file"], own["line"], own["column"]) for own in found]
    assert places == [('a "[b]".krn', 1, 24), ('a "[b]".krn', 2, 24), ("lib.krn", 1, 16), ("latin.krn", 1, 7)]
    text = cli("check", *files, status=1).err
    assert all(part in text for part in ('a "[b]".krn:2:24', "not UTF-8", "4 errors in 3 files"))


@pytest.mark.parametrize("target", ["cuda", "opencl", "llvm"])
def test_emit_prints_what_python_gives(cli, target):
    expected = krn.load(MATMUL).matmul.emit(target, T="f64").strip()
    assert cli("emit", MATMUL, "--with T=f64 --target", target).out.strip() == expected


def test_emit_assumes_a_type_and_saves_each_kernel(cli):
    source = "kernel bits<T>(y: readwrite T[N]) over (i in 0..N) { y[i] ^= 1; } kernel none() { }"
    assert "T=i32" in cli("emit k.krn --target cuda -o out", source=source).err
    assert sorted(path.name for path in Path("out").iterdir()) == ["bits.cu", "none.cu"]
    assert "missing" in cli("emit k.krn --target cuda", source="kernel k(r: const i64) { }", status=2).err


def test_explain_shows_the_split_and_allocates_nothing(cli):
    before = krn.stats()
    (facts,) = cli("explain", WAVE, "wave H=4000000 W=4000000 --ranks 4 --format json").json["kernels"]
    assert (facts["split"]["grid"], facts["split"]["bytes_moved"]) == ([2, 2], 8 * 2_000_000 * 4)
    assert all(own["proved"] for own in facts["checks"])
    assert [krn.stats()[name] - before[name] for name in ("launches", "compiles")] == [0, 0]


def test_explain_as_text_and_svg(cli):
    np.save("u.npy", np.zeros((30, 20), "f4"))
    kernels, _ = WAVE.read_text("utf-8").split("\nprogram ", 1)
    text = cli("explain k.krn u=u.npy --ranks 3 --split 0 --svg out/split.svg", source=kernels).out
    assert all(part in text for part in ("kernel drop", "as 3 x 1", "u[9..10, 0..20] from rank 0", "Moved: 320 bytes"))
    tips = [own.text for own in ElementTree.parse("out/split.svg").iterfind(".//{*}title")]
    assert sum(tip.startswith("halo") for tip in tips) == 4


def test_explain_tells_proved_from_checked_without_sizes(cli):
    lines = cli("explain", GATHER).out.splitlines()
    states = {line.split()[1]: line.split()[3] for line in lines if "out-of-bounds" in line}
    assert states == {"out[i]": "proved", "index[i]": "proved", "src[index[i]]": "checked"}
    assert "needs M, N" in cli("explain", GATHER, "--ranks 2", status=2).err


def test_explain_shows_the_schedule_and_its_cliffs(cli, backend):
    source = (
        "kernel k(x: read f32[N], y: write f32[N]) { var s = 1.0; for k in 0..N { s = s * x[k] + 1.0; y[k] = s; } }"
    )
    text = cli("explain k.krn N=10000000", source=source).out
    assert f"Schedule on {backend}" in text
    assert "Note: loop k stays serial: it carries s." in cli("explain k.krn N=10000000 --backend cpu").out
    (facts,) = cli("explain", WAVE, "wave --backend cpu --format json").json["kernels"]
    assert facts["schedule"]["loops"][-1].endswith("lanes along x; borders apart")


def test_explain_says_why_a_launch_is_not_split(cli):
    source = "kernel k(next: atomic i32[1], N: i64) over (i in 0..N) { atomic_exchange(next[0], 1); }"
    assert "the atomics on next are no reduction" in cli("explain k.krn N=9 --ranks 2", source=source).out
    assert "0 work-items" in cli("explain k.krn N=0 --ranks 2").out


def test_explain_and_bench_count_the_work_of_a_triangular_domain(cli):
    source = "kernel k(y: write f32[N, N]) over (i in 0..N, j in 0..i + 1) { y[i, j] = 1.0; }"
    assert "55 work-items over (i in 0..N, j in 0..i + 1)" in cli("explain k.krn N=10", source=source).out
    (facts,) = cli("explain k.krn N=10 --ranks 2 --format json").json["kernels"]
    assert [part["count"] for part in facts["split"]["parts"]] == [28, 27]
    assert cli("bench k.krn N=10 --seconds 0 --format json").json["bytes"] == 55 * 4


def test_bench_counts_the_bytes_that_a_launch_touches(cli, backend):
    report = cli("bench", WAVE, "wave H=30 W=20 c=0.1 --seconds 0 --format json").json
    assert report["bytes"] == 3 * 30 * 20 * 4 == round(report["bytes_per_second"] * report["median_seconds"])
    assert report["device"].startswith(backend)
    assert "GB/s" in cli("bench", WAVE, "wave H=30 W=20 c=0.1 --seconds 0").out


LOOKUPS = """
kernel rows(t: read f32[1000, 8], at: read i64[N], y: write f32[N]) over (i in 0..N) {
    y[i] = sum(t[at[i], d] for d in 0..8); }
kernel edge(t: read f32[1000] border clamp, at: read i64[N], y: write f32[N]) over (i in 0..N) { y[i] = t[at[i] - 5]; }
kernel count(by: u8, at: read i64[N], bins: reduce(+) u8[1000]) over (i in 0..N) { bins[at[i]] += by; }
kernel odd(at: read i64[N], t: read f32[N], kept: push f32[]) over (i in 0..N) { if at[i] == 9 { kept.push(t[i]); } }
"""


@pytest.mark.parametrize(
    ("words", "size"), [("rows", 2 * 32 + 3 * 4), ("edge", 2 * 4 + 3 * 4), ("count by=1", 2), ("odd kept=5", 4)]
)
def test_bench_counts_only_what_the_data_leads_to(cli, backend, words, size):
    report = cli("bench k.krn", words, "at=[2,9,2] --seconds 0 --format json", source=LOOKUPS).json
    assert (report["bytes"], report["bytes_are_exact"]) == (3 * 8 + size, True)


def test_devices_lists_each_back_end(cli, backend):
    listed = cli("devices --format json").json
    assert {own["name"].split(":")[0] for own in listed} == {"cpu", "cuda", "opencl"}
    assert any(own["usable"] and own["name"].startswith(backend) for own in listed)
    assert cli("devices").out.count(" auto ") == 1


def test_cache_info_and_clear(cli, monkeypatch):
    monkeypatch.setenv("KRN_CACHE_DIR", "cache")
    cli("run k.krn N=1", source="kernel k(y: write f32[N]) over (i in 0..N) { y[i] = 1.0; }")
    Path("cache/notes.txt").touch()
    assert "entries  0" not in cli("cache info").out
    assert cli("cache clear").out.startswith("removed")
    assert "entries  0" in cli("cache info").out
    assert [path.name for path in Path("cache").iterdir()] == ["notes.txt"]


def test_doctor_runs_a_kernel_everywhere(cli):
    mpiexec(2)  # skips without MPI
    states = {own["part"]: own["state"] for own in cli("doctor --format json").json}
    usable = [device.name for device in krn.devices()]
    assert [states[part] for part in (*usable, "mpi", "images", "hdf5", "cache")] == ["ok"] * (len(usable) + 4)


def test_doctor_reports_a_trial_that_crashes(cli, monkeypatch):
    monkeypatch.setattr("krn.cli.doctor._TRIAL", ("sh", "-c", "exit 9"))
    assert "the trial ended with status 9" in cli("doctor", status=4).out


def test_help_and_version(cli):
    assert all(name in cli("--help").out for name in ("check", "explain", "fmt", "lsp"))
    assert cli("--version").out == f"krn {krn.__version__}\n"
    assert "--steps" in cli("run -h").out
    cli("fly", status=2)
