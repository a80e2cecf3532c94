"""`krn run` on HDF5 files and .npz archives."""

import os
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from krn.runtime.containers.creation import read_member
from krn.runtime.formats import npz
from krn.runtime.memory import plane
from support.processes import mpiexec, output_of
from support.simulated_ranks import simulate

SOURCE = """kernel k<T>(a: T, x: read T[H, W], y: readwrite T[H, W], top: reduce(max) T) over (i in 0..H, j in 0..W) {
    y[i, j] += a * x[i, j];
    top = max(top, x[i, j]);
}"""
X = np.arange(12.0).reshape(3, 4)


@pytest.fixture
def files(cli):
    Path("k.krn").write_text(SOURCE)
    with h5py.File("run 12:30.h5", "w") as file:
        file.create_dataset("t:0/é x", data=X.astype(">f8"), compression="gzip")
        file["a"], file["text"] = 2.0, "words"
    np.savez_compressed("in.npz", y=np.asfortranarray(X), pickled=np.array([{}]), z=np.ones(2, "m8[s]"))
    np.save("x.npy", X)
    return [Path("a=run 12:30.h5:a"), Path("x=run 12:30.h5:/t:0/é x"), "y=in.npz:y"]


def test_named_arrays_go_in_and_out(cli, backend, files):
    ended = cli("run k.krn", *files, "--steps 2 -o deep/out.h5 --format json")
    assert ended.json["outputs"]["y"]["files"] == ["deep/out.h5:y"]
    with h5py.File("deep/out.h5") as file:
        np.testing.assert_array_equal(file["y"][...], 5 * X, strict=True)
        assert (file["top"][()], dict(file.attrs), len(file)) == (11, {"kernel": "k", "steps": 2}, 2)
    assert os.listdir("deep") == ["out.h5"]


def test_explain_takes_their_shapes(cli, files):
    assert "H=3, W=4" in cli("explain k.krn", *files).out


@pytest.mark.slow
def test_on_ranks(files, tmp_path):
    output_of([*mpiexec(2), sys.executable, "-m", "krn", "run", "k.krn", *files, "-o", "out.hdf5"], cwd=tmp_path)
    with h5py.File("out.hdf5") as file:
        np.testing.assert_array_equal(file["y"], 3 * X)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_each_rank_takes_its_part_of_an_archive(tmp_path, monkeypatch, save):
    monkeypatch.setattr(plane, "SLAB_BYTES", 100)
    cube = np.arange(11 * 13 * 7, dtype=">i4").reshape(11, 13, 7)
    arrays = {"rows": cube, "columns": np.asfortranarray(cube), "one": np.array(2.5), "none": np.ones((0, 2))}
    save(path := tmp_path / "a.npz", **arrays)
    for name, array in arrays.items():
        for found in simulate(4, lambda comm, name=name: read_member("", npz, path, name, name, comm).numpy()):
            np.testing.assert_array_equal(found, array)


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("x=in.h5", "in.h5:NAME; there are: a, t:0/é x, text"),
        ("x=in.h5:txt", "did you mean 'text'"),
        ("x=in.h5:text", "cannot read in.h5:text: krn has no type for strings"),
        ("x=in.h5:a", "`x: read T[H, W]`"),
        ("x=none.h5:a", "cannot read none.h5:a: No such file"),
        ("x=in.npz:w", "no such array; there are: y, pickled, z"),
        ("x=in.npz:pickled", "pickled Python objects"),
        ("x=in.npz:z", "no type for timedelta64"),
        ("x=cut.npz:y", "the archive is damaged"),
        ("x=x.npy:x", "no named arrays"),
        ("x=x.npy -o out.h5 --png", "needs a folder"),
        ("x=x.npy -o x.npy/out.h5", "cannot write x.npy/out.h5"),
        ("x=kept.h5:x -o kept.h5", "would change the input x"),
    ],
)
def test_bad_arguments(cli, files, words, text):
    os.rename("run 12:30.h5", "in.h5")
    Path("cut.npz").write_bytes(Path("in.npz").read_bytes()[:-30])
    with h5py.File("kept.h5", "w") as file:
        file["x"] = X
    assert text in cli("run k.krn a=1 y=x.npy", words, status=2).err
