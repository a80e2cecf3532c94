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
from krn.compiler.traverse import assigned_in, walk
from krn.dsl.types import F64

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
        return (
            (_HOPPER_ALONE,) * 2 if self.machine.matrices.has_warpgroups else (FIRST_WITH_UNITS, self.capabilities[1])
        )

    @property
    def initialiser(self) -> str:
        return braced([*self.capabilities, *self.builds])


# Only the warpgroups gain much from more local memory than all cards have, so the others can share their code.
CARDS = (
    Card((800, 800), replace(cuda_machine(8, 6), f64_matrices=True)),
    Card((810, 890), cuda_machine(8, 6)),
    Card((900, 900), CUDA_SERVER),
    Card((900, 900), replace(cuda_machine(12, 0), f64_matrices=True)),
    Card((1000, 1290), cuda_machine(12, 0)),
)


def rounds_as_units(kernel: ir.Kernel) -> bool:
    """Whether matrix units change its bits."""
    return any(isinstance(each, ir.For) and each.fold and each.fold.factors for each in walk(kernel.body))


def machines_for(kernel: ir.Kernel) -> list[Machine]:
    """One for each of `CARDS`, without the differences that this kernel would not show. Empty if it takes no units."""
    stages = (
        [] if kernel.group or kernel.pipeline or not has_loop(kernel.body) else large_nest(kernel, CUDA_SERVER).stages
    )
    products = [stage for stage in stages if stage.staging and stage.staging.units]
    if not products and not rounds_as_units(kernel):
        return []
    has_f64 = any(var.type == F64 for stage in products for var in assigned_in(stage.body))
    return [replace(card.machine, f64_matrices=card.machine.f64_matrices and has_f64) for card in CARDS]


def only_for(cards: Sequence[Card], text: str) -> str:
    """Other builds get empty functions, since the host's table names them all."""
    ranges = dict.fromkeys(card.builds for card in cards)
    condition = " || ".join(f"({first} <= KRN_BUILD && KRN_BUILD <= {last})" for first, last in ranges)
    return re.sub(r'(?ms)^(extern "C" __global__ .*?^\{\n)(.*?)^\}$', rf"\1#if {condition}\n\2#endif\n}}", text)
