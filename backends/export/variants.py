"""The code that an exported kernel needs for any launch. Python compiles for each launch's own sizes instead."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import combinations

from krn.compiler import ir
from krn.compiler.arguments import Arguments
from krn.compiler.instance import Instance
from krn.compiler.signature import Signature, Variant


@dataclass(frozen=True)
class Built:
    label: str
    variant: Variant
    kernel: ir.Kernel
    arguments: Arguments


@dataclass(frozen=True)
class Exported:
    signature: Signature
    doc: str
    may_be_same: frozenset[tuple[int, int]]  # pairs of accessors, by number, that may be one written array
    variants: tuple[Built, ...]


def exported(instance: Instance, doc: str, check: str, fast_math: bool) -> Exported:
    signature = instance.signature
    may_be_same = frozenset(
        (i, j)
        for (i, a), (j, b) in combinations(enumerate(signature.accessors), 2)
        if {a.mode, b.mode} <= {"read", "write", "readwrite"}
        and {a.mode, b.mode} != {"read"}
        and (a.element, len(a.dims)) == (b.element, len(b.dims))
        and instance.own_elements(None, a.name, b.name)
    )

    def built(label: str, small: bool, aliased: bool) -> Built:
        sites = instance.unproved(None) if small else frozenset(range(len(signature.sites)))
        checked = frozenset() if check == "off" else sites
        variant = Variant(checked, check == "full", aliased=aliased, small=small, fast_math=fast_math)
        variant = replace(variant, apart=instance.apart(None)) if small else variant
        return Built(label, variant, *instance.build(variant))

    in_place = [built("in_place", True, True)] if may_be_same else []
    variants = built("usual", True, False), *in_place, built("huge", False, bool(may_be_same))
    return Exported(signature, doc, may_be_same, variants)
