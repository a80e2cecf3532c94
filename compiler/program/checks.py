"""Moves the guards that a program's arguments decide out of its body, to run before anything else.

They take along the program slice that leads to them. A loop of that slice runs only if a cheaper test fails:

    for t in 0..steps { guard t + 1 < T }        if !(steps < T) { for t in 0..steps { guard t + 1 < T } }
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal, TypeAlias

from krn.compiler.formula import Formula, Ranges, bounds, names_in
from krn.compiler.linear import Linear
from krn.compiler.program import host
from krn.compiler.program.facts import Facts, Form, exact, joined, negated, op_of, parts_of
from krn.compiler.signature import SMALL
from krn.dsl.types import I64

# When a guard is checked beforehand: never; if the arguments say that it is reached; or also if data may lead to it.
Strength: TypeAlias = Literal["assertion", "reached", "always"]
_BREAK, _RETURN = host.Jump("break"), host.Jump("return")


@dataclass(frozen=True)
class Demand(host.Guard):
    strength: Strength = "reached"

    @property
    def guard(self) -> host.Guard:
        return host.Guard(self.condition, self.text, self.values, self.span, self.kind, self.loops)


def split_checks(block: host.Block) -> tuple[host.Block, host.Block]:
    """The checks, and the body without them. Its guards are `Demand`s."""
    slicer, size = _Slicer(), -1
    while size < (size := len(slicer.unknown)):
        slicer.wavering.clear()
        checks, body = slicer.block(block, is_certain=True)
    checks = _pruned(checks)
    return _collapsed(checks, Counter(_names_read(checks)), is_outermost=True), body


def _with_blocks(node: host.Statement, blocks: list[host.Block]) -> host.Statement:
    if isinstance(node, host.If):
        return host.If(node.condition, *blocks)
    return replace(node, body=blocks[0]) if isinstance(node, host.For | host.Loop) else node


def _formulas(node: host.Statement) -> tuple[Formula, ...]:
    match node:
        case host.Set():
            return (node.value,)
        case host.Guard():
            return node.condition, *node.values
        case host.If():
            return (node.condition,)
        case host.For():
            return node.begin, node.end, node.step
    return ()


def _names_read(block: host.Block) -> Iterator[str]:
    return (name for node in host.walk(block) for name in names_in(*_formulas(node)))


def _jumps(node: host.Statement) -> set[str]:
    """Those that leave it."""
    inner = set[str]().union(*(_jumps(own) for block in host.blocks_of(node) for own in block))
    return {node.kind} if isinstance(node, host.Jump) else inner if isinstance(node, host.If) else inner & {"return"}


class _Slicer:
    def __init__(self) -> None:
        self.unknown: set[str] = set()  # the names whose values depend on data
        self.wavering: dict[int, bool] = {}  # by a statement's identity, for one pass

    def knows(self, node: host.Statement) -> bool:
        return self.unknown.isdisjoint(names_in(*_formulas(node)))

    def wavers(self, node: host.Statement) -> bool:
        """Whether data decides if a jump leaves it."""
        if id(node) not in self.wavering:
            inside = (own for block in host.blocks_of(node) for own in block)
            self.wavering[id(node)] = (not self.knows(node) or any(map(self.wavers, inside))) and bool(_jumps(node))
        return self.wavering[id(node)]

    def block(self, block: host.Block, is_certain: bool, is_repeated: bool = False) -> tuple[host.Block, host.Block]:
        """`is_certain`: the arguments decide how often it runs. `is_repeated`: the checks run its loop once."""
        checks, body = list[host.Statement](), list[host.Statement]()
        for node in block:
            is_known = self.knows(node)
            match node:
                case host.Fetch():
                    self.unknown.add(node.name)
                case host.Set() if is_certain and is_known and node.name not in self.unknown:
                    checks.append(node)
                case host.Set():
                    self.unknown.add(node.name)
                case Demand(strength="assertion"):
                    # The body fails here, with the user's own message, so what follows need not hold.
                    checks += [host.If(negated(node.condition), (_BREAK if is_repeated else _RETURN,))] * is_known
                    body.append(node.guard)
                    continue
                case Demand():
                    is_moved = is_known and (is_certain or node.strength == "always")
                    loops = tuple(loop for loop in node.loops if loop[1] not in self.unknown)
                    checks += [replace(node.guard, loops=loops)] * is_moved
                    body += [node.guard] * (not is_moved)
                    continue
                case host.Jump():
                    checks.append(_BREAK if is_repeated else node)
                case host.If() if is_known:
                    parts = [self.block(own, is_certain, is_repeated) for own in host.blocks_of(node)]
                    checks.append(_with_blocks(node, [own for own, _ in parts]))
                    body.append(_with_blocks(node, [own for _, own in parts]))
                case host.If():
                    parts = [self.block(own, False, True) for own in host.blocks_of(node)]
                    checks += [_once(own) for own, _ in parts]
                    body.append(_with_blocks(node, [own for _, own in parts]))
                case host.For() | host.Loop():
                    body.append(self.loop(node, is_certain and is_known, checks))
            body += [] if isinstance(node, host.If | host.For | host.Loop) else [node]
            is_certain = is_certain and not self.wavers(node)
        return tuple(checks), tuple(body)

    def loop(self, node: host.For | host.Loop, is_certain: bool, checks: list[host.Statement]) -> host.Statement:
        ends = isinstance(node, host.For) or any(_jumps(own) - {"continue"} for own in node.body)
        if is_certain and ends and not any(map(self.wavers, node.body)):
            inner, body = self.block(node.body, True)
            checks.append(replace(node, body=inner))
            return replace(node, body=body)
        self.unknown |= {node.name} if isinstance(node, host.For) else set()
        inner, body = self.block(node.body, False, True)
        once = _once(inner)
        checks.append(host.If(_runs(node), (once,)) if isinstance(node, host.For) and self.knows(node) else once)
        return replace(node, body=body)


def _once(block: host.Block) -> host.Statement:
    """Runs it up to its first `break`."""
    return host.Loop((*takewhile(lambda own: own != _BREAK, block), _BREAK))


def _runs(loop: host.For) -> Formula:
    up, down = ("lt", loop.begin, loop.end), ("gt", loop.begin, loop.end)
    return (up if loop.step > 0 else down) if isinstance(loop.step, int) else ("select", ("gt", loop.step, 0), up, down)


def _pruned(block: host.Block) -> host.Block:
    """Without what no guard depends on."""
    needed = set[str]()

    def kept(block: host.Block, later: frozenset[str]) -> host.Block:
        """`later` has the jumps that would skip something."""
        out: list[host.Statement] = []
        for node in reversed(block):
            skips = frozenset({"break", "continue", "return"}) if out else later
            if isinstance(node, host.If):
                node = _with_blocks(node, [kept(own, skips) for own in host.blocks_of(node)])
            elif isinstance(node, host.For | host.Loop):
                acts = any(
                    isinstance(own, host.Guard) or (isinstance(own, host.Set) and own.name in needed)
                    for own in host.walk(node.body)
                )
                if not acts and not _jumps(node) & skips:
                    continue
                node = replace(node, body=kept(node.body, frozenset({"break", "continue", "return"})))
            if isinstance(node, host.Set | host.Jump) and (
                node.name not in needed if isinstance(node, host.Set) else node.kind not in skips
            ):
                continue
            if isinstance(node, host.If) and not (node.then or node.otherwise):
                continue
            needed.update(names_in(*_formulas(node)))
            is_once = isinstance(node, host.Loop) and node.body[-1:] == (_BREAK,)
            is_once = is_once and isinstance(node, host.Loop) and not any(map(_jumps, node.body[:-1]))
            out += reversed(node.body[:-1]) if is_once and isinstance(node, host.Loop) else [node]
        return tuple(reversed(out))

    size = -1
    while size < (size := len(needed)):
        result = kept(block, frozenset())
    return result


def _collapsed(block: host.Block, reads: Counter[str], is_outermost: bool) -> host.Block:
    out: list[host.Statement] = []
    for node in block:
        is_loop = isinstance(node, host.For | host.Loop)
        if isinstance(node, host.For) and _is_invariant(node):
            out.append(replace(node, body=(*_collapsed(node.body, reads, is_outermost=False), _BREAK)))
            continue
        repeats = is_loop and _BREAK not in host.blocks_of(node)[0]
        test = _shortcut(node, reads, is_outermost) if repeats else 0
        node = _with_blocks(
            node, [_collapsed(own, reads, is_outermost and not is_loop) for own in host.blocks_of(node)]
        )
        out += [] if test == 1 else [node] if test == 0 else [host.If(negated(test), (node,))]
    return tuple(out)


def _is_invariant(loop: host.For) -> bool:
    """Whether its first turn tells as much as all."""
    has_state = any(isinstance(own, host.Set | host.Jump) for own in host.walk(loop.body))
    return not has_state and loop.name not in _names_read(loop.body)


def _shortcut(loop: host.Statement, reads: Counter[str], is_outermost: bool) -> Formula:
    """If it holds, no guard in the loop fails and it does not return, so it need not run."""
    inside, changed = (
        Counter(_names_read((loop,))),
        {own.name for own in host.walk((loop,)) if isinstance(own, host.Set)},
    )
    if any(reads[name] > inside[name] or not is_outermost for name in changed):
        return 0
    counters = {own.name for own in host.walk((loop,)) if isinstance(own, host.For)}
    fixed: Ranges = dict.fromkeys(sorted(inside.keys() - changed - counters), (-SMALL, SMALL))
    holds = _holds((loop,), Facts(fixed), changed)
    assumed = [own for own in host.walk((loop,)) if isinstance(own, host.Guard | host.For) or _returns(own)]
    small = names_in(*(part for own in assumed for part in _formulas(own))) & fixed.keys()
    sizes: list[Formula] = [
        (op, name, limit) for name in sorted(small) for op, limit in (("ge", -SMALL), ("le", SMALL))
    ]
    return joined("and", [*sizes, holds])


def _returns(node: host.Statement) -> bool:
    return isinstance(node, host.If) and (node.then, node.otherwise) == ((_RETURN,), ())


def _holds(block: host.Block, facts: Facts, changed: set[str]) -> Formula:
    conditions: list[Formula] = []
    for node in block:
        if node == _RETURN:
            return 0
        if isinstance(node, host.Guard) or _returns(node):
            condition = node.condition if isinstance(node, host.Guard) else negated(*_formulas(node))
            conditions.append(facts.simplified(condition) if changed.isdisjoint(names_in(condition)) else 0)
        elif isinstance(node, host.For):
            inner = facts.in_loop(node.name, node.begin, node.end, node.step, is_stable=False)
            body = _holds(node.body, inner, changed)
            if node.name in names_in(body) and not changed.isdisjoint(names_in(*_formulas(node))):
                return 0
            conditions.append(_Sweep(inner, node.name, *facts.ends(node.begin, node.end, node.step)).always(body))
        else:
            conditions += [_holds(own, facts, changed) for own in host.blocks_of(node)]
    return joined("and", conditions)


@dataclass(frozen=True)
class _Sweep:
    """Eliminates a loop's variable by symbolic interval arithmetic."""

    facts: Facts
    name: str
    low: Formula
    high: Formula

    def always(self, condition: Formula) -> Formula:
        """Implies that the condition holds for each of its values."""
        op, parts = op_of(condition), parts_of(condition)
        if self.name not in names_in(condition):
            return condition
        if op in ("and", "or"):
            return joined(op, [self.always(own) for own in parts])
        if op in ("eq", "ne"):
            sides = ("le", "ge") if op == "eq" else ("lt", "gt")
            return self.always(("and" if op == "eq" else "or", *((side, *parts) for side in sides)))
        if op not in ("lt", "le", "gt", "ge"):
            return 0
        low, high = self.extremes(("sub", *parts))
        return self.facts.simplified((op, high if op in ("lt", "le") else low, 0))

    def extremes(self, formula: Formula) -> tuple[Formula, Formula]:
        form = self.facts.form(formula)
        low: Form = Linear({}, form.constant)
        high = low
        for term, factor in form.terms.items():
            least, greatest = (self.facts.form(end) * factor for end in self.of_term(term)[:: 1 if factor > 0 else -1])
            low, high = low + least, high + greatest
        return exact(low), exact(high)

    def of_term(self, term: Formula) -> tuple[Formula, Formula]:
        if term == self.name:
            return self.low, self.high
        if self.name not in names_in(term):
            return term, term
        op, parts = op_of(term), parts_of(term)
        numbers, ends = bounds(term, self.facts.ranges), [self.extremes(own) for own in parts]
        if op in ("min", "max", "typed min i64", "typed max i64"):
            op = "min" if "min" in op else "max"
            return (op, *(low for low, _ in ends)), (op, *(high for _, high in ends))
        if op in ("div", "typed div i64") and isinstance(divisor := parts[1], int) and divisor > 0:
            return ("div", ends[0][0], divisor), ("div", ends[0][1], divisor)
        if op == "typed mod i64":
            return ("min", 0, ends[1][0]), ("max", 0, ("sub", ends[1][1], 1))
        if op == "mul" or (op == "typed mul i64" and numbers != (I64.lowest, I64.highest)):
            low, high = ends[0]
            for other in ends[1:]:
                products = dict.fromkeys(("mul", a, b) for a in (low, high) for b in other)
                low, high = ("min", *products), ("max", *products)
            return (low, high) if len(parts) <= 4 else numbers
        return numbers
