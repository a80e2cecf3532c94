"""A job that goes wrong ends, and says why."""

import json
import sys

import pytest

from support.processes import output_of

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


def test_a_launcher_from_another_mpi_is_named():

    command = [sys.executable, "-c", "import krn; krn.zeros(3, 'f32')"]
    foreign = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": 0}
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
