"""Turns a `return` into a flag and `break`s."""

from __future__ import annotations

from dataclasses import replace

from krn.compiler.program import trees
from krn.compiler.program.trees import name_of
from krn.dsl import tree
from krn.dsl.source import Span
from krn.dsl.types import BOOL


def without_returns(body: tree.Block, span: Span) -> tree.Block:
    """For an inlined program, whose `return` must not end its caller."""
    if "return" not in trees.jumps_from(body):
        return body
    out: list[tree.Statement] = []
    once = *_breaking(body, _flag(span, out)), tree.Jump(span, "break")
    return *out, tree.While(span, tree.Constant(span, BOOL, True), once)


def _flag(span: Span, out: list[tree.Statement]) -> tree.Name:
    out.append(let := tree.Let(span, tree.Variable(span, "returned", BOOL, mutable=True), None))
    return name_of(let.variable)


def _breaking(block: tree.Block, flag: tree.Name) -> tree.Block:
    """The body of a loop, in which `return` sets the flag and leaves that loop."""
    out: list[tree.Statement] = []
    for node in block:
        leave = tree.Jump(node.span, "break")
        if "return" not in trees.jumps_from((node,)):
            out.append(node)
        elif isinstance(node, tree.Jump):
            out += tree.Assign(node.span, flag, tree.Constant(node.span, BOOL, True)), leave
        else:
            out.append(trees.with_blocks(node, [_breaking(inner, flag) for inner in trees.blocks_of(node)]))
            out += [] if isinstance(node, tree.If) else [trees.when(flag, leave)]
    return tuple(out)


def with_returns_hoisted(block: tree.Block) -> tree.Block:
    """A loop without launches can be one kernel once its `return` comes after it."""
    out: list[tree.Statement] = []
    for node in block:
        if "return" not in trees.jumps_from((node,)):
            out.append(node)
        elif isinstance(node, tree.For | tree.While) and not trees.has_stages(node.body):
            flag = _flag(node.span, out)
            out += replace(node, body=_breaking(node.body, flag)), trees.when(flag, tree.Jump(node.span, "return"))
        else:
            out.append(trees.with_blocks(node, [with_returns_hoisted(inner) for inner in trees.blocks_of(node)]))
    return tuple(out)
