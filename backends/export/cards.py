"""Which CUDA code an exported product has for each kind of card with matrix units. See host/cuda.h.

The user's nvcc decides which instructions a library may hold. `KRN_BUILD` tells: it is `__CUDA_ARCH__`, or a number of
its own for sm_90a, whose code runs on no other card.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from krn.backends.cfamily.compiling import large_nest
from krn.backends.cfamily.grid import CUDA_SERVER, Machine, cuda_machine
from krn.backends.export.text import braced
from krn.compiler import ir
from krn.compiler.nest.effects import has_loop
from krn.compiler.traverse import walk

FIRST_WITH_UNITS, _HOPPER_ALONE = 800, 9999
BUILD = f"""#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define KRN_BUILD {_HOPPER_ALONE}
#elif defined(__CUDA_ARCH__)
#define KRN_BUILD __CUDA_ARCH__
#else
#define KRN_BUILD 0
#endif
"""


@dataclass(frozen=True)
class Card:
    capabilities: tuple[int, int]  # the first and the last, as `__CUDA_ARCH__` has them
    machine: Machine

    @property
    def builds(self) -> tuple[int, int]:
        """The first and the last that can hold its code, and run on it."""
        assert self.machine.matrices
        return (_HOPPER_ALONE,) * 2 if self.machine.matrices.has_warpgroups else (FIRST_WITH_UNITS, self.capabilities[1])

    @property
    def initialiser(self) -> str:
        return braced([*self.capabilities, *self.builds])


assert CUDA_SERVER.matrices
CARDS = (
    Card((800, 800), cuda_machine(8, 0)),
    Card((810, 890), cuda_machine(8, 6)),
    Card((900, 900), CUDA_SERVER),
    Card((900, 900), replace(CUDA_SERVER, matrices=replace(CUDA_SERVER.matrices, has_warpgroups=False))),
    Card((1000, 1290), cuda_machine(12, 0)),
)


def rounds_as_units(kernel: ir.Kernel) -> bool:
    """Whether matrix units change its bits."""
    return any(isinstance(each, ir.For) and each.fold and each.fold.factors for each in walk(kernel.body))


def takes_units(kernel: ir.Kernel) -> bool:
    if kernel.group or kernel.pipeline or not has_loop(kernel.body):
        return rounds_as_units(kernel)
    return rounds_as_units(kernel) or any(own.staging and own.staging.units for own in large_nest(kernel, CUDA_SERVER).stages)


def only_for(cards: Sequence[Card], text: str) -> str:
    """Other builds get empty functions, since the host's table names them all."""
    ranges = dict.fromkeys(card.builds for card in cards)
    condition = " || ".join(f"({first} <= KRN_BUILD && KRN_BUILD <= {last})" for first, last in ranges)
    return re.sub(r'(?ms)^(extern "C" __global__ .*?^\{\n)(.*?)^\}$', rf"\1#if {condition}\n\2#endif\n}}", text)
