"""Holds a row of costly values from one loop for a later one over the same range.

for k { total += exp(x[i, k] - top); }                  for k { y[i, k] = exp(x[i, k] - top) / total; }
for k { row[k] = exp(x[i, k] - top);  total += row[k]; }  for k { y[i, k] = row[k] / total; }
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from krn.backends.cpu.lowering.plan import thread_array
from krn.compiler import build, ir
from krn.compiler.nest.model import Stage
from krn.compiler.nest.numbering import Numbering
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import (
    assigned_in,
    exits_of,
    expressions_of,
    map_expressions,
    subexpressions,
    transform,
    variables_in,
)

_MAX_ROWS = 4


@dataclass(frozen=True)
class _Use:
    loop: ir.For
    statement: ir.Statement  # directly in the loop's body, so that every iteration computes it
    value: ir.Op


def _repeated(kernel: ir.Kernel, body: ir.Block) -> Iterator[list[_Use]]:
    """For each call of a math function that several loops make alike, its uses in order."""
    loops = [each for each in body if isinstance(each, ir.For) and not exits_of(each.body)]
    numbering = Numbering(kernel, {}, {loop.var: loops[0].var for loop in loops})
    uses: dict[tuple[int, ...], list[_Use]] = {}
    for loop in body if len(loops) > 1 else ():
        numbering.passes(loop)
        if isinstance(loop, ir.For) and any(loop is own for own in loops):
            bounds, changing = (numbering.of(loop.begin), numbering.of(loop.end)), assigned_in(loop.body)
            for statement in loop.body if changing.isdisjoint(variables_in(loop.begin, loop.end)) else ():
                nodes = (node for expr in expressions_of(statement) for node in subexpressions(expr))
                for node in nodes if isinstance(statement, ir.Let | ir.Assign | ir.Store) else ():
                    if isinstance(node, ir.Op) and node.name in ir.APPROXIMATE:
                        uses.setdefault((*bounds, numbering.of(node)), []).append(_Use(loop, statement, node))
                numbering.passes(statement)
            numbering.passes(loop)
    return (own for own in uses.values() if own[0].loop is not own[-1].loop)


def repeated_work(kernel: ir.Kernel, stage: Stage) -> list[str]:
    """The loops whose length must be limited, for their rows to be held."""
    return list(dict.fromkeys(uses[0].loop.var.name for uses in _repeated(kernel, stage.body)))


def with_held_rows(kernel: ir.Kernel, stage: Stage) -> Stage:
    """Only where no axis has lanes, since a row belongs to a thread."""
    lengths, body = dict(stage.lengths), stage.body
    for _ in range(_MAX_ROWS if lengths else 0):
        if not (uses := next((own for own in _repeated(kernel, body) if own[0].loop.var.name in lengths), None)):
            break
        first = uses[0]
        row = thread_array("row", first.value.type, lengths[first.loop.var.name])
        for use in (first, *{id(own.loop): own for own in uses if own.loop is not first.loop}.values()):
            body = tuple(_through(row, use, is_first=use is first) if each is use.loop else each for each in body)
    return stage if body is stage.body else replace(stage, body=simplify_block(body))


def _through(row: ir.Memory, use: _Use, *, is_first: bool) -> ir.For:
    loop, var = use.loop, ir.Var("held", use.value.type)
    place = ir.Place(row, (build.sub(loop.var, loop.begin),))
    before = (ir.Let(var, use.value), ir.Store(place, var)) if is_first else (ir.Load(var, place),)
    new = map_expressions(use.statement, lambda expr: transform(expr, lambda node: var if node == use.value else node))
    return replace(
        loop, body=tuple(own for each in loop.body for own in ((*before, new) if each is use.statement else (each,)))
    )
