"""What an installed krn holds."""

import shutil
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from support.machine import ROOT
from support.processes import output_of

SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]


def installed_files():
    """Each file of the source folders, by its path in site-packages."""
    for package, folder in SETUPTOOLS["package-dir"].items():
        for path in (ROOT / folder).rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                yield Path(*package.split("."), path.relative_to(ROOT / folder))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, since setuptools writes beside the source and reuses what it finds there."""
    copy = tmp_path_factory.mktemp("source")
    for folder in SETUPTOOLS["package-dir"].values():
        shutil.copytree(ROOT / folder, copy / folder)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    pytest.importorskip("setuptools", minversion="70.1")
    output_of([sys.executable, "-c", "from setuptools import build_meta; build_meta.build_wheel('dist')"], cwd=copy)
    return next(copy.glob("dist/krn-*.whl"))


def test_the_wheel_holds_every_source_and_data_file_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {Path(name) for name in archive.namelist() if ".dist-info/" not in name}
    assert held == set(installed_files())


def test_the_wheel_runs_a_kernel_outside_the_checkout(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    (tmp_path / "k.krn").write_text(
        "import std.random; kernel k(y: write f32[N]) over (i in 0..N) { y[i] = exp(f32(i)); }"
    )
    script = "import krn, krn.dsl; print(krn.__file__, krn.dsl.__file__, krn.load('k.krn').k(N=1))"
    output = output_of([sys.executable, "-c", script], cwd=tmp_path, env={"PYTHONPATH": tmp_path / "site"})
    assert output.count(str(tmp_path / "site")) == 2
    assert "[1.]" in output
