"""Which device a back end's name means in this process."""

from __future__ import annotations

import os
import warnings
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

from krn.backends.device import Device
from krn.backends.errors import BackendError
from krn.runtime.callers import user_stack_level
from krn.runtime.cores import share_of_cores
from krn.runtime.errors import UsageError
from krn.runtime.launcher import launched
from krn.runtime.tracing import log


def devices_of(backend: str) -> list[Device]:
    found: list[Device] = import_module(f"krn.backends.{backend}.device").devices()
    return found


def _present(backend: str) -> list[Device]:
    with suppress(BackendError):
        return devices_of(backend)
    return []


def _usable(backend: str) -> list[Device]:
    return [device for device in _present(backend) if device.obstacle is None]


def why_unusable(device: Device) -> str:
    return f"{device.name} ({device.description}) cannot be used: {device.obstacle}"


def devices() -> list[Device]:
    """Every device that this process can use."""
    return [device for backend in ("cpu", "cuda", "opencl") for device in _usable(backend)]


@cache
def host() -> Device:
    """The CPU, whose memory is also where buffers wait until a launch needs them."""
    return devices_of("cpu")[0]


def backend_of(device: Device) -> str:
    return device.name.partition(":")[0]


def is_cuda(device: Device) -> bool:
    return backend_of(device) == "cuda"


def _gpus(found: list[Device]) -> list[Device]:
    return [device for device in found if getattr(device, "is_gpu", False)]


def _set_threads(cpu: Any) -> None:
    asked = os.environ.get("KRN_THREADS", "").strip()
    if asked and not (asked.isdecimal() and int(asked) > 0):
        raise UsageError(f"KRN_THREADS must be a positive integer, not {asked!r}")
    if asked or launched().local_size > 1:
        threads = int(asked or share_of_cores(launched()))
        cpu.set_threads(threads)
        log().info("uses %d CPU thread%s", threads, "s" * (threads > 1))


@cache
def choose(backend: str) -> Device:
    """Unless one is named, the ranks of a node take the devices of one driver in turn."""
    kind, _, number = backend.partition(":")
    found = _usable("cuda") or _gpus(_usable("opencl")) or [host()] if kind == "auto" else devices_of(kind)
    if not found or (number and int(number) >= len(found)):
        there = ", ".join(f"{device.name} ({device.description})" for device in found) or "none"
        raise BackendError(f"there is no device {backend}; the {kind} devices are: {there}")
    preferred = [device for device in found if device.obstacle is None] or found
    preferred = _gpus(preferred) or preferred
    # Another driver may offer the same card again, and its functions round in their own way.
    preferred = [device for device in preferred if device.driver == preferred[0].driver]
    device = found[int(number)] if number else preferred[launched().local_rank % len(preferred)]
    if device.obstacle is not None:
        raise BackendError(why_unusable(device))
    if kind == "auto" and not is_cuda(device) and (passed_over := _present("cuda")):
        text = f"krn runs on {device.name}, because {why_unusable(passed_over[0])}"
        warnings.warn(text, RuntimeWarning, stacklevel=user_stack_level())
    log().info("took %s (%s)", device.name, device.description)
    if device is host():
        _set_threads(device)
    return device
