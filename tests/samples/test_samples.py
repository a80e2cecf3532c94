"""Each sample checks its own result. Here it must also be clean under `full`, and the same on any number of ranks."""

import runpy
import sys

import numpy as np
import pytest

import krn
from support.machine import ROOT
from support.processes import mpiexec, output_of

SAMPLES = sorted(path.parent.name for path in ROOT.glob("samples/*/main.py") if path.parent.name != "torch_op")
# Where the sample's own size would take long on ranks that share a core, or under `full`.
SMALLER = {
    "photon_transport": {"count": 500},
    "lattice_boltzmann": {"steps": 60},
    "conjugate_gradients": {"side": 12},
    "multigrid": {"sides": [31]},
    "schrodinger": {"steps": 20},
    "lennard_jones": {"sorts": 2},
    "finite_volumes": {"across": 10},
    "inversion": {"side": 14, "shots": 2, "iterations": 2, "tolerance": 0.8},
}
ALL_IN_ONE_JOB = """
import runpy, numpy as np, krn
for name in {names}:
    result = runpy.run_path(f"{root}/samples/{{name}}/main.py")["main"](**{smaller}.get(name, {{}}))
    if krn.rank() == 0:
        np.save(name, result)
"""


def sample(name):
    return runpy.run_path(str(ROOT / "samples" / name / "main.py"))


@pytest.mark.parametrize("name", SAMPLES)
def test_it_checks_itself(backend, name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sample(name)["main"]()
    assert capsys.readouterr().out.startswith(f"{name}: ")


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_it_is_clean_under_full(backend, name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KRN_CHECK", "full")
    sample(name)["main"](**SMALLER.get(name, {}))
    assert capsys.readouterr().out.startswith(f"{name}: ")


def results_on(ranks, folder, names=SAMPLES):
    script = ALL_IN_ONE_JOB.format(names=names, root=ROOT.as_posix(), smaller=SMALLER)
    output = output_of([*mpiexec(ranks), sys.executable, "-c", script], cwd=folder, timeout=400)
    assert "UnsplitWarning" not in output
    return {name: np.load(folder / f"{name}.npy") for name in names}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return results_on(1, tmp_path_factory.mktemp("alone"))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_every_sample_gives_its_one_rank_answer(ranks, alone, tmp_path):
    for name, result in results_on(ranks, tmp_path).items():
        np.testing.assert_allclose(result, alone[name], rtol=sample(name).get("RANK_TOLERANCE", 0), err_msg=name)


@pytest.mark.slow
def test_the_wave_has_the_same_bits_on_three_ranks(backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert results_on(3, tmp_path, ["wave"])["wave"].tobytes() == sample("wave")["main"]().tobytes()


@pytest.mark.parametrize(
    ("name", "words", "output", "sizes"),
    [
        ("wave", "pond H=36 W=48 c=0.2 steps=40", "surface", {"height": 36, "width": 48, "steps": 40}),
        ("multigrid", "solve f=f.npy CYCLES=8", "solution", {"sides": [31]}),
    ],
)
def test_a_program_runs_without_python(name, words, output, sizes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("f.npy", sample("multigrid")["problem"](31)[1])
    output_of([sys.executable, "-m", "krn", "run", ROOT / f"samples/{name}/{name}.krn", *words.split(), "-o", "."])
    np.testing.assert_array_equal(np.load(f"{output}.npy"), sample(name)["main"](**sizes))


def test_the_seismic_shot_writes_its_traces_and_frames(tmp_path):
    h5py = pytest.importorskip("h5py")
    heard = sample("seismic")["main"](tmp_path / "out")
    with h5py.File(tmp_path / "out/shot.h5") as file:
        np.testing.assert_array_equal(file["traces"], heard)
    assert krn.read_hdf5(tmp_path / "out/pressure_4.vtkhdf", "VTKHDF/PointData/pressure").numpy().any()


@pytest.mark.slow
def test_a_checkpoint_restarts_on_another_number_of_ranks(tmp_path):
    for ranks, steps in ((2, "0 to 50"), (3, "50 to 100")):
        command = [*mpiexec(ranks), sys.executable, ROOT / "samples/checkpoint/main.py"]
        assert f"steps {steps} have the same bits" in output_of(command, cwd=tmp_path)
