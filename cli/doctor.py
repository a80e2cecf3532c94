"""`krn doctor`. Each trial has its own process, since a broken driver or MPI may crash or hang."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import typer

import krn
from krn.backends.errors import BackendError
from krn.cli import flags
from krn.cli.devices import BACKENDS
from krn.cli.output import say, say_json, say_table
from krn.runtime.compiled import cache
from krn.runtime.devices import devices_of

_PATIENCE_SECONDS = 90
_TRIAL = (sys.executable, "-m", "krn.cli.trial")
# Open MPI refuses root, and more ranks than cores.
_OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


class Finding(NamedTuple):
    part: str
    state: Literal["ok", "missing", "failed"]
    detail: str


def command(form: flags.Format = flags.Form.text) -> None:
    """Run a small kernel on each device and under MPI, or say what to install."""
    with ThreadPoolExecutor() as pool:
        mpi = pool.submit(_mpi)
        findings = [finding for own in pool.map(_backend, BACKENDS) for finding in own]
    findings += [mpi.result(), _extra("images", "PIL", "Pillow", "image"), _extra("hdf5", "h5py", "h5py", "hdf5")]
    findings.append(_cache())
    if form is flags.Form.json:
        say_json([finding._asdict() for finding in findings])
    else:
        say(f"krn {krn.__version__}, Python {sys.version.split()[0]}")
        say_table(findings)
    raise typer.Exit(4 if any(finding.state == "failed" for finding in findings) else 0)


def _trial(part: str, command: list[str], success: str) -> Finding:
    environment = _OPEN_MPI | dict(os.environ)
    try:
        done = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Finding(part, "failed", f"a small kernel had not ended after {_PATIENCE_SECONDS} s")
    if done.returncode == 0:
        return Finding(part, "ok", success)
    lines = (done.stdout or done.stderr).decode(errors="replace").strip().splitlines()
    return Finding(part, "failed", lines[-1] if lines else f"the trial ended with status {done.returncode}")


def _backend(backend: str) -> list[Finding]:
    try:
        found = devices_of(backend)
    except BackendError as error:
        return [Finding(backend, "failed" if backend == "cpu" else "missing", str(error))]
    tried = [
        _trial(own.name, [*_TRIAL, own.name, "1"], f"{own.description} ran a kernel with structs")
        if own.obstacle is None
        else Finding(own.name, "missing", f"{own.description} cannot be used: {own.obstacle}")
        for own in found
    ]
    return tried or [Finding(backend, "missing", "the driver shows no device")]


def _mpi() -> Finding:
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}")
    if find_spec("mpi4py") is None:
        library = "" if mpiexec else ", and an MPI library with `pip install mpich`"
        return Finding("mpi", "missing", f"install mpi4py with `pip install 'krn[mpi]'`{library}")
    if mpiexec is None:
        return Finding("mpi", "missing", "there is no mpiexec; load your cluster's MPI module, or `pip install mpich`")
    return _trial("mpi", [mpiexec, "-n", "2", *_TRIAL, "cpu", "2"], f"{mpiexec} ran a kernel on 2 ranks")


def _extra(part: str, module: str, package: str, extra: str) -> Finding:
    if find_spec(module) is None:
        return Finding(part, "missing", f"install {package} with `pip install 'krn[{extra}]'`")
    return Finding(part, "ok", f"{package} is installed")


def _cache() -> Finding:
    """The trials have made the folder, if that can be done."""
    if cache.folder().is_dir() and os.access(cache.folder(), os.W_OK):
        return Finding("cache", "ok", str(cache.folder()))
    return Finding("cache", "missing", f"cannot write to {cache.folder()}, so each run compiles; set KRN_CACHE_DIR")
