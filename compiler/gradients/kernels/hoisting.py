"""Gives a loop that does not use all axes of the domain a stage of its own, as the scheduler does for the kernel.

    over (i, j) { let s = fold(merge, ... for k); y[i, j] = f(s) }

    over (i) { kept[i] = fold(merge, ... for k) }   over (i, j) { y[i, j] = f(kept[i]) }

Else each work-item would go back through all of that loop. `gathers` needs none of this.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.model import Range, Stage, box_of, carried_by, is_private, outer_arrays
from krn.compiler.gradients.kernels.plans import Plan, replayed
from krn.compiler.passes.dead_code import remove_dead_code
from krn.compiler.traverse import accesses_in, clone, used_in, variables_in, walk


def hoisted(plan: Plan, stage: Stage) -> list[Stage]:
    """The new stages, and then what is left of this one. The plan computes their values."""
    if stage.group:
        return [stage]
    stages, body, box = list[Stage](), list[ir.Statement](), box_of(stage.domain)
    for statement in stage.body:
        carried, block = carried_by((statement,)), (statement,)
        part = remove_dead_code((*replayed(tuple(body)), statement), carried) if _only_computes(block) else ()
        axes = _axes_of(stage.domain, part)
        others = [own for own in stage.domain if own not in axes]
        has_work = build.all_of(build.op("lt", own.begin, own.end) for own in others)
        if not part or not others or any(own.var in variables_in(has_work) for own in others):
            body.append(statement)
            continue
        kept_box = [own for own, axis in zip(box, stage.domain, strict=True) if axis in axes]
        at, lengths = tuple(build.sub(own.var, own.begin) for own in kept_box), [own.length for own in kept_box]
        places = [ir.Place(plan.temporary(var.name, var.type, lengths), at) for var in carried]
        stages.append(Stage(stage.name, axes, clone((ir.If(has_work, (*part, *map(ir.Store, places, carried))),))))
        for var, place in zip(carried, places, strict=True):
            body += ir.Load(kept := replace(var, mutable=False), place), ir.Assign(var, kept)
    plan.steps += stages
    return [*stages, replace(stage, body=remove_dead_code(tuple(body)))] if stages else [stage]


def _only_computes(block: ir.Block) -> bool:
    """Whether it has a loop, and changes nothing but variables."""
    writes = (own for own in accesses_in(block) if not isinstance(own, ir.Load))
    has_loop = any(isinstance(own, ir.For) for own in walk(block))
    return has_loop and all(is_private(own.place.memory) for own in writes) and not outer_arrays(block, ir.Store)


def _axes_of(domain: Sequence[Range], block: ir.Block) -> tuple[Range, ...]:
    """Those that it uses, and those that their bounds use."""
    used = used_in(block)
    for own in reversed(domain):
        used |= variables_in(own.begin, own.end) if own.var in used else set()
    return tuple(own for own in domain if own.var in used)
