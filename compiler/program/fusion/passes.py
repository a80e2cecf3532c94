"""The order of the fusion passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from krn.compiler.formula import names_in
from krn.compiler.instance import Instance
from krn.compiler.program import host
from krn.compiler.program.fusion.context import Context
from krn.compiler.program.fusion.runs import merge_launches
from krn.compiler.program.fusion.stencils.room import free_bytes_needed
from krn.compiler.program.fusion.stencils.search import find_pipelines
from krn.compiler.program.fusion.target import Target
from krn.compiler.program.fusion.temporaries import share_memory, shorten_lifetimes
from krn.dsl.limits import deep_recursion

Pass = Callable[[host.Block, Context], host.Block]


def _choose_for_ranks(block: host.Block, context: Context) -> host.Block:
    out: list[host.Statement] = []
    for node in (host.map_blocks(own, partial(_choose_for_ranks, context=context)) for own in block):
        if context.target.ranks > 1 and isinstance(node, host.If) and host.ON_ONE_RANK in names_in(node.condition):
            out += node.otherwise
        else:
            out.append(node)
    return tuple(out)


_PASSES: list[Pass] = [_choose_for_ranks, find_pipelines, merge_launches, shorten_lifetimes, share_memory]


@dataclass(frozen=True)
class Fused:
    program: host.Program  # with the same signature, constants and checks
    kernels: tuple[Instance, ...]


def fuse(program: host.Program, kernels: Sequence[Instance], target: Target) -> Fused:
    context, body = Context(program, kernels, target), program.body
    with deep_recursion():
        for step in _PASSES:
            body = step(body, context)
    return Fused(replace(context.finished(body), room=free_bytes_needed(context)), tuple(context.kernels))
