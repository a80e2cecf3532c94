"""Launches a bound call, whatever its arguments are. `fast_path` gets to the same site sooner, for the plain ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import numpy as np

from krn.runtime.binding.binder import Call
from krn.runtime.devices import host
from krn.runtime.faults.fault import KernelFault
from krn.runtime.launching.arrangement import Arrangement, Operands
from krn.runtime.launching.operands import Given
from krn.runtime.launching.setting import Setting
from krn.runtime.launching.slots import Integers
from krn.runtime.ranks.world import SOLO


class AnySite(Protocol):
    """A kernel's or a program's."""

    arrangement: Arrangement

    def launch(self, values: bytes, integers: Integers, operands: Operands, checksums: Integers = ()) -> None: ...

    def overwritten(self, integers: Integers) -> frozenset[str]:
        """On one rank: the accessors whose old contents do not matter."""


SiteFor = Callable[[Arrangement], AnySite]


def launch(call: Call, setting: Setting, site_for: SiteFor) -> tuple[AnySite, Given]:
    """The call has all its outputs."""
    given = Given(call, setting)
    site, communicator = site_for(given.arrangement), given.communicator
    try:
        site.launch(call.packed_values(), given.integers(site.arrangement), given.operands, given.checksums())
    except KernelFault:
        if communicator.size == 1:  # arrays show what was stored, as those that are used in place do
            _finish(given)
        raise
    _finish(given)
    has_host_arrays = any(isinstance(operand, np.ndarray) for operand in call.operands.values())
    if has_host_arrays:
        setting.device.wait()
    if has_host_arrays or (communicator is SOLO and setting.device is host()):
        communicator.settle()
    return site, given


def _finish(given: Given) -> None:
    for step in given.afterwards:
        step()
