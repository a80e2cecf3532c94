"""Running other processes, alone or under mpiexec, so that none outlives its test."""

import importlib.util
import os
import subprocess

import pytest

from support.machine import ROOT, missing, require_program

# Open MPI refuses root and more ranks than cores, and would pin the jobs of parallel tests to the same cores.
OPEN_MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "HWLOC_COMPONENTS": "-opencl",  # else the launcher passes on only the first of OCL_ICD_FILENAMES
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def mpiexec(ranks):
    """The words that start a command on this many ranks. MPICH treats three as two nodes, joined by its network."""
    if importlib.util.find_spec("mpi4py") is None:
        missing("mpi4py is not installed")
    nodes = ["env", "MPIR_CVAR_NUM_CLIQUES=2"] if ranks == 3 and "MPIR_CVAR_NUM_CLIQUES" not in os.environ else []
    return [*nodes, require_program("mpiexec"), "-n", str(ranks)]


def importing_support():
    """The environment in which another Python finds this package."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))}


def run(command, *, cwd=None, env=None, timeout=180):
    """Run to the end and capture the output as text. `env` adds to the environment."""
    words = [str(word) for word in command]
    environment = OPEN_MPI_SETTINGS | dict(os.environ) | {name: str(value) for name, value in (env or {}).items()}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, cwd=cwd, env=environment, encoding="utf-8", errors="replace", **pipes) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as expired:
            output = (expired.stdout or b"") + (expired.stderr or b"")
            pytest.fail(f"{' '.join(words)} still ran after {timeout} s:\n{output.decode(errors='replace')}")
        finally:
            _stop(process)
    return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)


def _stop(process):
    # A launcher takes its ranks with it on SIGTERM, but not on SIGKILL.
    process.terminate()
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()


def output_of(command, *, succeeds=True, **settings):
    """All that a command prints, after checking how it ended."""
    done = run(command, **settings)
    assert (done.returncode == 0) == succeeds, f"exit status {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr
