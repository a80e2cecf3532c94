"""Liveness of buffers' contents: drops the fills that nothing reads, and frees temporaries after their last use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from krn.compiler.instance import Instance
from krn.compiler.program import host

Live = frozenset[str]


def without_dead_fills(block: host.Block, kernels: Sequence[Instance], parameters: Live) -> tuple[host.Block, Live]:
    """Also gives the parameters whose old contents never matter."""
    block, live = _Liveness(kernels, parameters).block(block, parameters, {})
    return block, parameters - live


def live_after(block: host.Block, kernels: Sequence[Instance], parameters: Live) -> dict[int, Live]:
    """The buffers whose contents may matter after each statement, by its identity."""
    liveness = _Liveness(kernels, parameters)
    liveness.block(block, parameters, {})
    return liveness.after


class _Liveness:
    def __init__(self, kernels: Sequence[Instance], parameters: Live) -> None:
        self.kernels, self.parameters = kernels, parameters
        self.overwritten = cache(_overwritten)
        self.at_heads: dict[int, Live] = {}  # of loops, by their identity
        self.after: dict[int, Live] = {}

    def block(self, block: host.Block, live: Live, targets: dict[str, Live]) -> tuple[host.Block, Live]:
        out: list[host.Statement] = []
        for node in reversed(block):
            self.after[id(node)] = self.after.get(id(node), frozenset()) | live
            match node:
                case host.Fill() if node.buffer not in live:
                    continue
                case host.Fill() | host.Allocate():
                    live -= {node.buffer}
                case host.Swap(first, second):
                    live = frozenset({first: second, second: first}.get(name, name) for name in live)
                case host.Launch():
                    live = self.launch(node, live)
                case host.Fetch():
                    live |= {node.cell, *self.parameters}
                case host.Guard():
                    live |= self.parameters
                case host.Jump():
                    live = targets.get(node.kind, self.parameters)
                case host.If():
                    (then, first_live), (rest, second_live) = (
                        self.block(own, live, targets) for own in host.blocks_of(node)
                    )
                    node, live = host.If(node.condition, then, rest), first_live | second_live
                case host.For() | host.Loop():
                    node, live = self.loop(node, live)
            out.append(node)
        return tuple(reversed(out)), live

    def loop(self, node: host.For | host.Loop, after: Live) -> tuple[host.Statement, Live]:
        head = self.at_heads.get(id(node), frozenset()) | (after if isinstance(node, host.For) else frozenset())
        while True:
            body, live = self.block(node.body, head, {"break": after, "continue": head})
            if live <= head:
                self.at_heads[id(node)] = head
                return replace(node, body=body), head
            head |= live

    def launch(self, node: host.Launch, live: Live) -> Live:
        instance = self.kernels[node.kernel]
        modes = {own.name: own.mode for own in instance.signature.accessors}
        stored = [own for own in node.operands if modes[own.accessor] == "write" and own.buffer in live]
        dead = {own.buffer for own in stored if not own.subscripts and own.accessor in self.overwritten(instance)}
        return live - dead | {own.buffer for own in node.operands if modes[own.accessor] != "write"}


def _overwritten(instance: Instance) -> frozenset[str]:
    """The accessors of which each launch stores every element, be its domain empty."""
    conditions = instance.conditions()
    if conditions.checked or conditions.proofs:
        return frozenset()
    return frozenset(name for formula, name in conditions.overwritten if formula == 1)


def with_frees(block: host.Block, kept: Live) -> host.Block:
    """`kept` has the buffers that are never freed. Nor is one that may have traded memory with those."""
    swaps = [{own.first, own.second} for own in host.walk(block) if isinstance(own, host.Swap)]
    while linked := [pair for pair in swaps if len(pair & kept) == 1]:
        kept = kept.union(*linked)
    return _with_frees(block, kept, is_last=True)


def _with_frees(block: host.Block, kept: Live, is_last: bool) -> host.Block:
    waiting = {own.buffer for own in block if isinstance(own, host.Allocate)} - kept
    out: list[host.Statement] = []
    for node in reversed(block):
        ended = waiting & {name for own in host.walk((node,) if waiting else ()) for name in buffers_of(own)}
        waiting -= ended
        ends_program = is_last and not out
        out += [] if ends_program else [host.Free(name) for name in sorted(ended)]
        if isinstance(node, host.If):
            node = host.If(node.condition, *(_with_frees(own, kept, ends_program) for own in host.blocks_of(node)))
        out.append(node)
    return tuple(reversed(out))


def buffers_of(node: host.Statement) -> list[str]:
    match node:
        case host.Allocate() | host.Fill() | host.Free():
            return [node.buffer]
        case host.Fetch():
            return [node.cell]
        case host.Swap():
            return [node.first, node.second]
        case host.Launch():
            return [own.buffer for own in node.operands]
    return []
