"""The turns of a counted loop, and the variables that follow from a turn's number, which then need not be saved."""

from __future__ import annotations

from dataclasses import replace

from krn.compiler.formula import Formula, names_in, substituted
from krn.compiler.gradients.draft import Draft, renamed, variables_set
from krn.compiler.program import host

_MAX_CHARACTERS = 400  # of a formula that takes a variable's place


def _times(count: Formula, step: Formula) -> Formula:
    return count if step == 1 else 0 if count == 0 else ("mul", count, step)


def turns_of(loop: host.For) -> Formula:
    up, down = loop.end if loop.begin == 0 else ("sub", loop.end, loop.begin), ("sub", loop.begin, loop.end)
    if isinstance(step := loop.step, int):
        distance, size = up if step > 0 else down, abs(step)
        return ("max", distance if size == 1 else ("div", ("add", distance, size - 1), size), 0)
    distance, stride = ("select", ("gt", step, 0), up, down), ("max", step, ("sub", 0, step), 1)
    return ("max", ("div", ("add", distance, stride, -1), stride), 0)


def value_at(loop: host.For, turn: Formula) -> Formula:
    """Of its variable, in the turn with this number."""
    offset = _times(turn, loop.step)
    return offset if loop.begin == 0 else loop.begin if offset == 0 else ("add", loop.begin, offset)


def turn_of(loop: host.For) -> Formula:
    """The number of the present turn. A kernel can compute it too."""
    distance = loop.name if loop.begin == 0 else ("typed", "sub", "i64", loop.name, loop.begin)
    return distance if loop.step == 1 else ("typed", "div", "i64", distance, loop.step)


def backward(loop: host.For, turns: Formula, body: host.Block) -> host.For:
    """Over its first `turns` turns."""
    step = -loop.step if isinstance(loop.step, int) else ("sub", 0, loop.step)
    return host.For(loop.name, value_at(loop, ("sub", turns, 1)), ("add", loop.begin, step), step, body)


def with_closed_forms(draft: Draft, loop: host.For) -> host.Block:
    """Induction variable substitution: after `k += 1` in each turn, `a[k]` is `a[k_first + t + 1]`."""
    changing, before, known = variables_set(loop.body), list[host.Statement](), dict[str, Formula]()
    for node in loop.body:
        match node:
            case host.Set(name, ("typed", "add" | "sub" as op, "i64", old, step)) if old == name:
                if changing.count(name) == 1 and names_in(step).isdisjoint((*changing, loop.name)):
                    before.append(first := host.Set(draft.fresh(f"{name}_first"), name))
                    known[name] = ("typed", op, "i64", first.name, ("typed", "mul", "i64", turn_of(loop), step))
    return *before, replace(loop, body=_propagated(loop.body, known, set(changing)))


def _propagated(block: host.Block, known: dict[str, Formula], changing: set[str]) -> host.Block:
    out, known = list[host.Statement](), dict(known)
    for node in block:
        if isinstance(node, host.Set):
            value = substituted(node.value, known)
            out.append(host.Set(node.name, value))
            known.pop(node.name, None)
            if changing.isdisjoint(names_in(value)) and len(repr(value)) <= _MAX_CHARACTERS:
                known[node.name] = value
            continue
        left = {name: value for name, value in known.items() if name not in variables_set((node,))}
        (head,) = renamed((host.map_blocks(node, lambda _: ()),), {}, known)
        blocks = [
            _propagated(own, known if isinstance(node, host.If) else left, changing) for own in host.blocks_of(node)
        ]
        if isinstance(head, host.If):
            head = host.If(head.condition, *blocks)
        out.append(replace(head, body=blocks[0]) if isinstance(head, host.For | host.Loop) else head)
        known = left
    return tuple(out)
