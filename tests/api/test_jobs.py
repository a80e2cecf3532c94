"""A job that goes wrong ends, and says why."""

import json
import sys

import pytest

from support.processes import mpiexec, output_of

OPENING = "import os, sys\nb = krn.zeros(8, 'f32')\nb.numpy()\n"


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [
        ("raise ValueError('no mesh')", "no mesh"),
        ("sys.exit(1)", ""),
        ("os.kill(os.getpid(), 9)", ""),
        ("b.fill(1)", "DivergenceError"),
    ],
)
def test_one_ranks_mishap_ends_the_job(on_ranks, mishap, cause):
    script = f"{OPENING}if krn.rank() == 1: {mishap}\nkrn.sync()\nb.numpy()\nprint('went on')"
    output = on_ranks(2, script, succeeds=False, timeout=60)
    assert cause in output
    assert "went on" not in output


@pytest.mark.parametrize("foreign", [{"SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": 0}, {"PALS_RANKID": 1}])
def test_a_launcher_from_another_mpi_is_named(foreign):
    command = [sys.executable, "-c", "import krn; krn.zeros(3, 'f32')"]
    assert "BackendError" in output_of(command, succeeds=False, env=foreign)


def test_the_trace_has_all_ranks(on_ranks, tmp_path):
    script = """
        k = krn.compile("kernel k(x: read f32[N] border wrap, y: write f32[N]) over (i in 0..N) { y[i] = x[i + 1]; }").k
        k(k(krn.zeros(100, "f32"))).numpy()
    """
    on_ranks(2, script, env={"KRN_TRACE": "trace.json"})
    trace = json.loads((tmp_path / "trace.json").read_text())
    events = trace["traceEvents"] if isinstance(trace, dict) else trace
    assert {event["pid"] for event in events if event.get("name") == "k"} == {0, 1}


def test_mpi_tells_what_the_launcher_does_not():
    launcher, *ranks = mpiexec(2)
    if "HYDRA" not in output_of([launcher, "--version"]):
        pytest.skip("needs MPICH")
    script = """
import os, krn
from krn.runtime.launcher import launched
os.environ.pop("MPI_LOCALNRANKS")
print(f"<{krn.size()} {launched().told_local_size}>")
"""
    command = [launcher, "-pmi-port", *ranks, sys.executable, "-c", script]
    assert output_of(command, env={"MPIR_CVAR_NUM_CLIQUES": 1}).count("<2 2>") == 2


@pytest.mark.parametrize(("call", "label"), [("b.numpy()", "numpy()"), ("krn.zeros(1, 'u8', comm=own)", "zeros(...)")])
def test_a_long_wait_names_its_call_and_line(on_ranks, call, label):
    script = f"""
        import os, sys, time
        from mpi4py import MPI
        from krn.runtime.ranks import stalls
        class Told:
            def write(self, text):
                sys.__stderr__.write(text)
                open("told", "w").close()
            def flush(self): pass
        b, own = krn.zeros(8, "f32"), MPI.COMM_WORLD.Dup()
        stalls.STALL_SECONDS, sys.stderr = 0.3, Told()
        while krn.rank() == 1 and not os.path.exists("told"): time.sleep(0.01)
        {call}
    """
    first = next(line for line in on_ranks(2, script).splitlines() if "rank 0 has waited" in line)
    assert f"{label}, at " in first
    assert first.endswith(f"job.py:15: {call}")


@pytest.mark.slow
def test_a_freed_communicator_goes_with_its_last_buffer(on_ranks):
    script = """
        from mpi4py import MPI
        mod = krn.compile('''
            kernel shift(x: read i64[N] border wrap, y: write i64[N]) over (i in 0..N) { y[i] = x[i + 1]; }
            kernel wild(x: read i64[N], y: write i64[N]) over (i in 0..N) { y[i] = x[x[i] + 100]; }
        ''')
        def used(kernel):
            comm = MPI.COMM_WORLD.Dup()
            result = kernel(krn.buffer(np.arange(4), comm=comm))
            comm.Free()
            return result
        kept = used(mod.shift)
        used(mod.wild)
        for _ in range(2100):  # MPICH has 2048
            used(mod.shift)
        assert kept.numpy().tolist() == [1, 2, 3, 0]
        try:
            krn.sync()
        except krn.KernelFault as fault:
            print(fault.kind)
    """
    assert on_ranks(2, script).count("out-of-bounds") == 2
