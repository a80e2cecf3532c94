"""What this machine has, and what a test does when something is missing."""

import importlib
import os
import shutil
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest

ROOT = Path(__file__).resolve().parents[2]
BACKENDS = ("cpu", "opencl", "cuda")


def missing(reason):
    """Skip the test. CI installs all that is asked for through here, so there the test fails."""
    if os.environ.get("CI", "").lower() not in ("", "0", "false"):
        pytest.fail(f"required in CI: {reason}", pytrace=False)
    pytest.skip(reason)


def chosen_backends():
    names = os.environ.get("KRN_TEST_BACKENDS", "").replace(",", " ").split() or BACKENDS
    if unknown := set(names) - set(BACKENDS):
        raise pytest.UsageError(f"KRN_TEST_BACKENDS takes {', '.join(BACKENDS)}, not {', '.join(sorted(unknown))}")
    return list(names)


@cache
def _why_unusable(backend):
    from krn.backends.errors import BackendError

    try:
        found = importlib.import_module(f"krn.backends.{backend}.device").devices()
    except BackendError as error:
        return str(error)
    return None if found else "no device"


def require_backend(backend):
    if reason := _why_unusable(backend):
        # CI has no GPU.
        (pytest.skip if backend == "cuda" else missing)(f"no {backend} back end: {reason}")


def as_gpu(backend, **changes):
    """Inside, an OpenCL processor takes the schedules of a GPU."""
    from krn.runtime.devices import choose

    device = choose(backend)
    return patch.object(device, "machine", replace(device.machine, serial=False, **changes))


def require_nvrtc():
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        missing(f"no NVRTC (pip install cuda-bindings nvidia-cuda-nvrtc): {error}")


def require_torch():
    try:
        return importlib.import_module("torch")
    except ImportError:
        missing("no PyTorch (pip install torch)")


def find_program(name):
    """A program's path or None. The virtual environment comes first, whether or not it is activated."""
    return shutil.which(name, path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}")


def require_program(name):
    return find_program(name) or missing(f"{name} is not installed")
