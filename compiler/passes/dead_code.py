"""Removes variables, private arrays and control flow that nothing observes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.traverse import blocks_of, defined_by, expressions_of, rewrite, variables_in, walk

_Storage = ir.Var | ir.Memory
_JOINT = ("argmin", "argmax", "function")  # folds whose shares merge with all their totals


def remove_dead_code(block: ir.Block, keep: Iterable[ir.Var] = ()) -> ir.Block:
    own: set[_Storage | None] = {
        statement.memory if isinstance(statement, ir.Allocate) else defined_by(statement) for statement in walk(block)
    }
    live = _live(block, own, keep)

    def needed(statement: ir.Statement) -> ir.Block:
        target = _target(statement)
        if target is not None and target in own and target not in live:
            return ()
        if isinstance(statement, ir.If | ir.For | ir.Scope) and all(map(_is_empty, blocks_of(statement))):
            return ()
        if isinstance(statement, ir.If) and _is_empty(statement.then):
            return (ir.If(build.negate(statement.condition), statement.otherwise),)
        if isinstance(statement, ir.For) and statement.fold:
            totals = tuple(total for total in statement.fold.totals if total in live or total not in own)
            return (replace(statement, fold=replace(statement.fold, totals=totals) if totals else None),)
        return (statement,)

    return rewrite(block, needed)


def _is_empty(block: ir.Block) -> bool:
    return all(isinstance(statement, ir.Line) for statement in block)


def _target(statement: ir.Statement) -> _Storage | None:
    """All that a statement changes, if that is one variable or one private array."""
    match statement:
        case ir.Let() | ir.Assign() | ir.Load():
            return statement.var
        case ir.Allocate(memory) | ir.Store(ir.Place(memory)) if memory.space == ir.Space.PRIVATE:
            return memory
    return None


def _live(block: ir.Block, own: set[_Storage | None], keep: Iterable[ir.Var]) -> set[_Storage | int]:
    """A branch or a `for` counts as a node too, under its identity: what is live in it needs its condition."""
    needs: dict[_Storage | int, list[_Storage | int]] = defaultdict(list)
    pending: list[_Storage | int] = list(keep)

    def visit(statements: ir.Block, parent: list[int]) -> None:
        for statement in statements:
            inputs: list[_Storage | int] = [*variables_in(*expressions_of(statement)), *parent]
            if isinstance(statement, ir.Load):
                inputs.append(statement.place.memory)
            target = _target(statement)
            if isinstance(statement, ir.If | ir.For | ir.Scope):
                needs[id(statement)] += inputs
            elif target is not None and target in own:
                needs[target] += inputs
            elif not isinstance(statement, ir.Line):
                pending.extend(inputs)
            if isinstance(statement, ir.For) and statement.fold and statement.fold.op in _JOINT:
                for total in statement.fold.totals:
                    needs[total] += statement.fold.totals
            for inner in blocks_of(statement):
                visit(inner, parent if isinstance(statement, ir.Loop) else [id(statement)])

    visit(block, [])
    live: set[_Storage | int] = set()
    while pending:
        node = pending.pop()
        if node not in live:
            live.add(node)
            pending += needs[node]
    return live
