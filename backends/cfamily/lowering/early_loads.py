"""Moves loads to the start of a block. A GPU's compiler moves none past a division or a root, which have branches."""

from __future__ import annotations

from krn.compiler import ir
from krn.compiler.traverse import accesses_in, defined_by, exits_of, expressions_of, subexpressions, variables_in, walk

_MOST_LOADS = 48  # since each takes a register
_WITH_BRANCHES = ir.APPROXIMATE | {"div", "mod", "sqrt"}


def loads_first(block: ir.Block, aliased: bool) -> ir.Block:
    nodes = (node for each in walk(block) for expr in expressions_of(each) for node in subexpressions(expr))
    if aliased or not any(isinstance(n, ir.Op) and n.type.is_float and n.name in _WITH_BRANCHES for n in nodes):
        return block
    early, late, unknown = list[ir.Statement](), list[ir.Statement](), set[ir.Var | None]()
    changed: set[str] = set()
    for statement in block:
        if isinstance(statement, ir.Load):
            memory = statement.place.memory
            moves = memory.space == ir.Space.BUFFER and memory.name not in changed
        else:
            moves = isinstance(statement, ir.Let) and not statement.var.type.is_float
        if moves and not any(var.mutable or var in unknown for var in variables_in(*expressions_of(statement))):
            early.append(statement)
            continue
        if exits_of((statement,)):
            return block
        late.append(statement)
        unknown.add(defined_by(statement))
        changed |= {each.place.memory.name for each in accesses_in((statement,)) if not isinstance(each, ir.Load)}
    return (*early, *late) if sum(isinstance(each, ir.Load) for each in early) <= _MOST_LOADS else block
