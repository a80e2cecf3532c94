"""Keeps a group together when only some of it faults.

A window is checked for each work-item, so a load at a uniform index could give zero to some and a value to others. If
a barrier depends on that load, all make it as long as one may.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.checks.faults import trust
from krn.compiler.traverse import rewrite
from krn.compiler.uniformity import item_variation
from krn.dsl.types import U32


def keep_barriers(kernel: ir.Kernel) -> ir.Kernel:
    if not kernel.group or not (checked := item_variation(kernel)).divergent_barriers:
        return kernel
    parted = checked.varying - item_variation(trust(kernel)).varying
    votes: dict[ir.Var, ir.Var] = {}

    def voting(without: Container[ir.Var]) -> ir.Kernel:
        def agreed(load: ir.Statement) -> ir.Block:
            if not (isinstance(load, ir.Load) and load.var in parted and load.place.memory.space == ir.Space.BUFFER):
                return (load,)
            if (anyone := votes.setdefault(load.var, ir.Var("anyone", U32))) in without:
                return (load,)
            vote = ir.Collective(anyone, "max", build.cast(load.place.when, U32))
            return vote, replace(load, place=replace(load.place, when=build.op("ne", anyone, 0)))

        return replace(kernel, body=rewrite(kernel.body, agreed))

    # No barrier can depend on a load that only some of the group reach, and they could not vote.
    missed = item_variation(trust(voting(()))).divergent_barriers
    return voting({each.var for each in missed if isinstance(each, ir.Collective)})
