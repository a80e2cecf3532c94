"""Program slicing for touches. Each step may add elements to those that are touched, and none takes any away."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.inspection.touches import Touch
from krn.compiler.linear import Definitions, expression
from krn.compiler.traverse import (
    assigned_in,
    blocks_of,
    changing_in,
    exits_of,
    expressions_of,
    map_blocks,
    rewrite,
    variables_in,
    walk,
)
from krn.compiler.uniformity import Sweep

_LONGEST = 1 << 62


def touches_in(block: ir.Block) -> list[Touch]:
    return [statement for statement in walk(block) if isinstance(statement, Touch)]


class Relaxed(Sweep):
    """A body without all that depends on some unknown values. It takes both sides of a branch on one, and no exit.

    That is divergence analysis, with the worlds that the unknowns allow in the place of work-items.
    """

    def __init__(self, body: ir.Block, unknown: Iterable[ir.Var | ir.Memory]) -> None:
        super().__init__(set(unknown))
        self._uncertain_exits: set[int] = set()
        self.uncertain: set[int] = set()  # the touches that the kernel may not make
        self.run(body)
        self.body = self._known(body)
        # Those whose indices are unknown, or that are in a loop of unknown length.
        self.lost = {own.number for own in touches_in(body)} - {own.number for own in touches_in(self.body)}

    def statement(self, statement: ir.Statement, varies: bool, depth: int) -> None:
        if isinstance(statement, ir.Exit) and self.split_below(self.depth_of.get(statement.label, 0)):
            self._uncertain_exits.add(id(statement))
        if isinstance(statement, Touch) and (varies or any(self.divergent)):
            self.uncertain.add(statement.number)
        super().statement(statement, varies, depth)

    def _is_known(self, *exprs: ir.Expr) -> bool:
        return self.varying.isdisjoint(variables_in(*exprs))

    def _known(self, block: ir.Block) -> ir.Block:
        return tuple(new for old in block for new in self._known_part(old))

    def _known_part(self, statement: ir.Statement) -> ir.Block:
        match statement:
            case Touch(place, length):
                when = build.all_of(filter(self._is_known, build.conjuncts(place.when)))
                is_kept = self._is_known(*place.indices, length)
                statement = replace(statement, place=replace(place, when=when))
            case ir.Let(var) | ir.Assign(var) | ir.Load(var) | ir.Atomic(var):
                is_kept = var not in self.varying
            case ir.Allocate(memory) | ir.Store(ir.Place(memory)):
                is_kept = memory not in self.varying
            case ir.If(condition, then, otherwise) if not self._is_known(condition):
                return self._known(then + otherwise)
            case ir.Exit():
                is_kept = id(statement) not in self._uncertain_exits
            case _:
                statement = map_blocks(statement, self._known)
                is_endless = isinstance(statement, ir.Loop) and not exits_of(statement.body)
                is_kept = self._is_known(*expressions_of(statement)) and not is_endless
        return (statement,) if is_kept else ()


def sliced(body: ir.Block, is_kept: Callable[[Touch], bool]) -> ir.Block:
    """Just what some touches need. An exit stays if anything else in its scope does."""
    live: set[ir.Var | ir.Memory | ir.Label] = set()

    def needed(block: ir.Block) -> ir.Block:
        result = []
        for statement in reversed(block):
            match statement:
                case Touch():
                    is_needed = is_kept(statement)
                case ir.Let(var) | ir.Assign(var) | ir.Load(var):
                    is_needed = var in live
                case ir.Allocate(memory) | ir.Store(ir.Place(memory)):
                    is_needed = memory in live
                case ir.Exit(label):
                    is_needed = label in live
                case _:
                    statement = map_blocks(statement, needed)
                    is_needed = any(blocks_of(statement))
            if is_needed:
                result.append(statement)
                live.update(variables_in(*expressions_of(statement)))
                if isinstance(statement, ir.Load | ir.Scope):
                    live.add(statement.place.memory if isinstance(statement, ir.Load) else statement.label)
        return tuple(reversed(result))

    while True:
        before, result = len(live), needed(body)
        if len(live) == before:
            return result


def with_ranges(body: ir.Block) -> ir.Block:
    """Moves a touch out of a loop that steps along its last axis or leaves it in place, and drops its conditions.

    for k in a..b { touch x[k + c]; }        touch x[a + c..b + c];
    """

    def hoisted(loop: ir.For) -> ir.Block:
        changing = changing_in(loop)
        definitions, ahead = Definitions(loop.body, ()), []

        def moved(touch: ir.Statement) -> ir.Block:
            if not isinstance(touch, Touch):
                return (touch,)
            place, length = touch.place, touch.value
            *outer, last = map(definitions.form, place.indices)
            if last.coefficient(loop.var) == 1 and length == build.ONE and not place.memory.borders:
                last = last.without(loop.var) + definitions.form(loop.begin)
                length = build.sub(loop.end, loop.begin)
                length = build.select(build.op("inside", length, _LONGEST), length, _LONGEST)
            indices = tuple(map(expression, (*outer, last)))
            if not changing.isdisjoint(variables_in(*indices, length)):
                return (touch,)
            conditions = (own for own in build.conjuncts(place.when) if changing.isdisjoint(variables_in(own)))
            when = build.all_of([build.op("lt", loop.begin, loop.end), *conditions])
            ahead.append(Touch(replace(place, indices=indices, when=when), length, touch.number))
            return ()

        rest = replace(loop, body=rewrite(loop.body, moved))
        return (*ahead, rest)

    return _without_repeats(
        rewrite(body, lambda own: hoisted(own) if isinstance(own, ir.For) and not exits_of(own.body) else (own,))
    )


def _without_repeats(block: ir.Block) -> ir.Block:
    """Each scalar of a row has had a touch of its own."""
    result, seen = [], set[tuple[ir.Place, ir.Expr]]()
    for statement in block:
        if assigned := assigned_in((statement,)):
            seen = {own for own in seen if assigned.isdisjoint(variables_in(*own[0].indices, own[0].when, own[1]))}
        if isinstance(statement, Touch):
            if (statement.place, statement.value) in seen:
                continue
            seen.add((statement.place, statement.value))
        result.append(map_blocks(statement, _without_repeats))
    return tuple(result)
