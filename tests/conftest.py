"""Fixtures for the whole suite. KRN_TEST_BACKENDS=cpu,opencl narrows the back ends that are tested."""

import os
import sys
import tempfile
import textwrap
from collections import Counter

import pytest

pytest.register_assert_rewrite("support")

from support import machine, processes  # noqa: E402


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        return  # A pytest-xdist worker inherits all of this, and so shares the cache.
    for name in ("KRN_CHECK", "KRN_CHECK_TARGET", "KRN_LOG", "KRN_TRACE"):
        os.environ.pop(name, None)
    cache = tempfile.TemporaryDirectory(prefix="krn-test-cache-", ignore_cleanup_errors=True)
    config.add_cleanup(cache.cleanup)
    os.environ.update(KRN_CACHE_DIR=cache.name, KRN_BACKEND="cpu")


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip, where pytest would print one for each test."""
    reasons = Counter(report.longrepr[-1] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count} x {reason}")


@pytest.fixture(scope="session", params=machine.chosen_backends())
def backend(request):
    """The name of each back end in turn. It is also KRN_BACKEND during the test, which is otherwise `cpu`."""
    machine.require_backend(request.param)
    return request.param


@pytest.fixture(autouse=True)
def _backend_in_environment(request, monkeypatch):
    if "backend" in request.fixturenames:
        monkeypatch.setenv("KRN_BACKEND", request.getfixturevalue("backend"))


@pytest.fixture(scope="session")
def nvrtc():
    """For tests that compile CUDA C, which needs no GPU."""
    machine.require_nvrtc()


@pytest.fixture
def on_ranks(tmp_path):
    """Run a script under mpiexec in `tmp_path`, with `np` and `krn` imported, and return all that it prints."""

    def run(ranks, script, succeeds=True, backend=None, env=None, timeout=180):
        path = tmp_path / "job.py"
        path.write_text(f"import numpy as np, krn\nassert krn.size() == {ranks}\n{textwrap.dedent(script)}", "utf-8")
        settings = ({"KRN_BACKEND": backend} if backend else {}) | (env or {})
        command = [*processes.mpiexec(ranks), sys.executable, path]
        return processes.output_of(command, succeeds=succeeds, cwd=tmp_path, env=settings, timeout=timeout)

    return run
