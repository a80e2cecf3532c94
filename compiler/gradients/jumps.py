"""Turns jumps into branches, which can be run backward. A loop that breaks is whole turns, and then part of one."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from krn.compiler.formula import evaluate, names_in
from krn.compiler.gradients.draft import Draft, renamed, variables_set
from krn.compiler.gradients.turns import turns_of, value_at, with_closed_forms
from krn.compiler.program import host

_Kind = Literal["break", "continue", "return"]
_MAX_UNROLLED_TURNS, _MAX_UNROLLED_STATEMENTS = 4, 32
_BREAK, _RETURN = host.Jump("break"), host.Jump("return")


def normalised(draft: Draft, block: host.Block) -> host.Block:
    """Without `return` and `continue`. No loop changes the variables in its own bounds."""
    return without_jumps(draft, _loops_normalised(draft, block), "return")


def _loops_normalised(draft: Draft, block: host.Block) -> host.Block:
    out: list[host.Statement] = []
    for node in block:
        node = host.map_blocks(node, lambda inner: _loops_normalised(draft, inner))
        if not isinstance(node, host.For | host.Loop):
            out.append(node)
            continue
        node = replace(node, body=without_jumps(draft, node.body, "continue"))
        if isinstance(node, host.For) and names_in(*(ends := (node.begin, node.end, node.step))) & draft.writes(
            node.body
        ):
            sets = [host.Set(draft.fresh(f"{node.name}_bound"), own) for own in ends]
            begin, end, step = (own.value if isinstance(own.value, int) else own.name for own in sets)
            out, node = out + sets, host.For(node.name, begin, end, step, node.body)
        if may_jump(node.body, "return"):
            flag = draft.fresh("returned")
            node = replace(node, body=_replaced(node.body, _RETURN, (host.Set(flag, 1), _BREAK)))
            out += host.Set(flag, 0), *_simplified(draft, node), host.If(flag, (_RETURN,))
        else:
            out += _simplified(draft, node)
    return tuple(out)


def _simplified(draft: Draft, loop: host.For | host.Loop) -> host.Block:
    """A loop that always breaks is no loop."""
    if not must_jump(loop.body, "break"):
        return with_closed_forms(draft, loop) if isinstance(loop, host.For) else (loop,)
    once = without_jumps(draft, loop.body, "break")
    if isinstance(loop, host.Loop):
        return once
    return (host.If(("gt", turns_of(loop), 0), (host.Set(loop.name, loop.begin), *once)),)


def unrolled(block: host.Block) -> host.Block:
    """A few turns, as the stages of a Runge-Kutta step are, need no checkpoints."""
    out: list[host.Statement] = []
    for node in (host.map_blocks(own, unrolled) for own in block):
        if isinstance(node, host.For) and _is_short(node):
            for value in range(*(evaluate(own, {}) for own in (node.begin, node.end, node.step))):
                out += host.Set(node.name, value), *renamed(node.body, {}, {node.name: value})
        else:
            out.append(node)
    return tuple(out)


def _is_short(loop: host.For) -> bool:
    if names_in(loop.begin, loop.end, loop.step) or may_jump(loop.body, "break"):
        return False
    inside, turns = list(host.walk(loop.body)), evaluate(turns_of(loop), {})
    shaping = names_in(*(dim for own in inside if isinstance(own, host.Allocate) for dim in own.dims))
    is_short = turns <= _MAX_UNROLLED_TURNS and turns * len(inside) <= _MAX_UNROLLED_STATEMENTS
    return is_short and shaping.isdisjoint(variables_set((loop,)))


def as_counted(draft: Draft, loop: host.For | host.Loop, turns: str) -> host.Block:
    """The same without `break`, where the variable `turns` has the number of whole ones."""
    whole, last = _whole_turn(loop.body), host.Block()
    if may_jump(loop.body, "break"):
        last = without_jumps(draft, _to_last_break(loop.body), "break")
    if isinstance(loop, host.Loop):
        return *with_closed_forms(draft, host.For(draft.fresh("turn"), 0, turns, 1, whole)), *last
    end = value_at(loop, turns)
    broken = host.If(("lt", turns, turns_of(loop)), (host.Set(loop.name, end), *last))
    return *with_closed_forms(draft, replace(loop, end=end, body=whole)), broken


def _replaced(block: host.Block, jump: host.Jump, new: host.Block) -> host.Block:
    """But not in the loops inside it."""
    out: list[host.Statement] = []
    for node in block:
        if isinstance(node, host.If):
            node = host.map_blocks(node, lambda inner: _replaced(inner, jump, new))
        out += new if node == jump else (node,)
    return tuple(out)


def may_jump(block: host.Block, kind: _Kind) -> bool:
    """Outside the loops inside it."""
    inner = (own for node in block if isinstance(node, host.If) for own in host.blocks_of(node))
    return host.Jump(kind) in block or any(may_jump(own, kind) for own in inner)


def must_jump(block: host.Block, kind: _Kind) -> bool:
    branches = (host.blocks_of(node) for node in block if isinstance(node, host.If))
    return host.Jump(kind) in block or any(all(must_jump(own, kind) for own in pair) for pair in branches)


def without_jumps(draft: Draft, block: host.Block, kind: _Kind) -> host.Block:
    """Those of this kind go to the block's end."""
    for at, node in enumerate(block):
        if not may_jump((node,), kind):
            continue
        if not isinstance(node, host.If):
            return block[:at]
        rest, branches = block[at + 1 :], host.blocks_of(node)
        if not rest or any(must_jump(own, kind) for own in branches):
            then, otherwise = (
                without_jumps(draft, own if must_jump(own, kind) else own + rest, kind) for own in branches
            )
            return *block[:at], host.If(node.condition, then, otherwise)
        flag, jump = draft.fresh("jumped"), host.Jump(kind)
        flagged = without_jumps(draft, _replaced((node,), jump, (host.Set(flag, 1), jump)), kind)
        return *block[:at], host.Set(flag, 0), *flagged, host.If(flag, (), without_jumps(draft, rest, kind))
    return block


def _whole_turn(body: host.Block) -> host.Block:
    """What a turn that does not break runs. Some turn can."""
    out: list[host.Statement] = []
    for node in body:
        if isinstance(node, host.If):
            open_ = [_whole_turn(own) for own in host.blocks_of(node) if not must_jump(own, "break")]
            out += open_[0] if len(open_) == 1 else [host.If(node.condition, *open_)]
        else:
            out.append(node)
    return tuple(out)


def _to_last_break(block: host.Block) -> host.Block:
    """What a turn that breaks runs."""
    at, node = next((at, own) for at, own in reversed(list(enumerate(block))) if may_jump((own,), "break"))
    if not isinstance(node, host.If):
        return block[: at + 1]
    taken = [_to_last_break(own) for own in host.blocks_of(node) if may_jump(own, "break")]
    return *block[:at], *(taken[0] if len(taken) == 1 else [host.If(node.condition, *taken)])
