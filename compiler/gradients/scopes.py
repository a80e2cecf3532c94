"""Turns a draft into a program: each temporary has one allocation, and lives from its first use to its last."""

from __future__ import annotations

from dataclasses import replace

from krn.compiler.formula import names_in
from krn.compiler.gradients.draft import Draft, renamed, variables_set
from krn.compiler.instance import Instance
from krn.compiler.program import host
from krn.compiler.program.lifetimes import buffers_of, with_frees, without_dead_fills
from krn.compiler.signature import Signature


def finished(
    draft: Draft, body: host.Block, signature: Signature, checks: host.Block
) -> tuple[host.Program, tuple[Instance, ...]]:
    parameters = frozenset(own.name for own in signature.accessors)
    body = _scoped(draft, body, set())
    statements = list(host.walk(body))
    buffers = dict.fromkeys(name for own in statements for name in buffers_of(own) if name not in parameters)
    cells = [name for name in buffers if name in draft.cells]
    used = dict.fromkeys(own.kernel for own in statements if isinstance(own, host.Launch))
    numbers, kernels = {old: new for new, old in enumerate(used)}, tuple(draft.stages[old].instance for old in used)

    def numbered(block: host.Block) -> host.Block:
        """Whoever runs a program tells its statements apart by their identity."""
        nodes = (replace(host.map_blocks(own, numbered)) for own in block)
        return tuple(replace(own, kernel=numbers[own.kernel]) if isinstance(own, host.Launch) else own for own in nodes)

    body = *(host.Allocate(name, draft.dims[name]) for name in cells), *numbered(body)
    body, overwritten = without_dead_fills(body, kernels, parameters)
    temporaries = (
        host.Temporary(name, draft.label(name), draft.elements[name], len(draft.dims[name]), name in cells)
        for name in buffers
    )
    program = host.Program(
        signature=signature,
        kernels=tuple(own.signature for own in kernels),
        temporaries=tuple(temporaries),
        constants=tuple(draft.constants),
        checks=checks,
        body=with_frees(body, parameters.union(cells)),
        overwritten=overwritten,
        origins=tuple(own.origin for own in kernels),
    )
    return program, kernels


def _scoped(draft: Draft, block: host.Block, seen: set[str]) -> host.Block:
    out, waiting, names = list[host.Statement](), list[host.Allocate](), dict[str, str]()
    for node in block:
        if isinstance(node, host.Allocate):
            names[node.buffer] = (
                draft.like(node.buffer, draft.label(node.buffer)) if node.buffer in seen else node.buffer
            )
            seen.add(node.buffer)
            waiting.append(replace(node, buffer=names[node.buffer]))
            continue
        (node,) = renamed((host.map_blocks(node, lambda inner: _scoped(draft, inner, seen)),), names)
        buffers, variables = {name for own in host.walk((node,)) for name in buffers_of(own)}, variables_set((node,))
        due = [own for own in waiting if own.buffer in buffers or not names_in(*own.dims).isdisjoint(variables)]
        waiting = [own for own in waiting if own not in due]
        out += *due, node
    return tuple(out)
