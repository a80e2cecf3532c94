"""CUDA C to machine code. It needs no GPU and no driver."""

from __future__ import annotations

from functools import cache
from typing import Any

from krn.backends.errors import BackendError

INSTALL = "pip install 'krn[cuda]', or 'krn[cuda12]' for a driver before 580 or a Volta card"
_FIRST_WITH_CACHE = (12, 9)
_FIRST_DRIVERS = {12: 525, 13: 580}  # of each major version of CUDA
_OLDEST_ARCHITECTURE = 70  # the first with `__grid_constant__`
_SWITCH_TO_12 = "pip uninstall nvidia-cuda-nvrtc; pip install 'krn[cuda12]'"


@cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise BackendError(f"the cuda back end needs NVRTC: {INSTALL} ({error})") from error
    return nvrtc


def version() -> str:
    _, major, minor = _library().nvrtcVersion()
    return f"{major}.{minor}"


def obstacle(architecture: int, driver_version: int) -> str | None:
    """Why this NVRTC's code cannot run on, say, sm_70 under a driver for CUDA 12040, and what would help."""
    _, major, _ = _library().nvrtcVersion()
    _, supported = _library().nvrtcGetSupportedArchs()
    card = f"compute capability {architecture // 10}.{architecture % 10}"
    driver = f"the driver is for CUDA {driver_version // 1000}.{driver_version % 1000 // 10}"
    if architecture < _OLDEST_ARCHITECTURE:
        return f"it has {card}, and the cuda back end needs 7.0; use the opencl back end"
    if driver_version // 1000 < min(_FIRST_DRIVERS):
        return f"{driver}; install driver {_FIRST_DRIVERS[12]} or later, and 'krn[cuda12]' if it is before 580"
    if architecture < min(supported):
        return f"NVRTC {version()} no longer compiles for {card}; use CUDA 12's: {_SWITCH_TO_12}"
    if architecture not in supported:
        return f"NVRTC {version()} is too old for {card}: pip install --upgrade --upgrade-strategy eager 'krn[cuda]'"
    if driver_version // 1000 < major:
        needed = f"driver {_FIRST_DRIVERS[major]} or later" if major in _FIRST_DRIVERS else "a newer driver"
        return f"{driver}, but NVRTC {version()} needs {needed}; update it, or use CUDA 12's: {_SWITCH_TO_12}"
    return None


def compile_cuda(source: str, architecture: str = "sm_90", fast_math: bool = False) -> bytes:
    """A cubin."""
    nvrtc = _library()
    # Contraction stays off with `fast_math` too: a work-item's bits must not depend on which path runs it.
    options = [f"--gpu-architecture={architecture}", *["--use_fast_math"] * fast_math, "--fmad=false"]
    if nvrtc.nvrtcVersion()[1:] >= _FIRST_WITH_CACHE:
        options.append("--no-cache")  # it can answer with the same text's code from a build with fast math
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            text = log.rstrip(b"\0").decode(errors="replace")
            raise BackendError(f"NVRTC {version()} could not compile the kernel for {architecture}:\n{text}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
