"""Redundant load elimination, for where a compiler would not see it: under a mask, or in a product's operands."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

from krn.compiler import ir
from krn.compiler.nest.effects import storage, writes_in
from krn.compiler.traverse import assigned_in, expressions_of, map_blocks, map_expressions, substitute, variables_in


def without_repeated_loads(
    kernel: ir.Kernel, body: ir.Block, base_of: Callable[[ir.Memory], ir.Memory] = lambda memory: memory
) -> ir.Block:
    """Equal integers get one name, so that equal places show. `base_of` sees through a back end's views of a buffer."""
    changing, same = assigned_in(body), dict[ir.Var, ir.Expr]()

    def unless_written(known: dict[Hashable, ir.Var], statement: ir.Statement) -> dict[Hashable, ir.Var]:
        stored = {storage(kernel, base_of(each.place.memory)) for each in writes_in((statement,))}
        loads = (key for key in known if isinstance(key, tuple))
        stale = {key for key in loads if storage(kernel, key[0].memory) in stored} if stored else ()
        return {key: var for key, var in known.items() if key not in stale} if stale else known

    def visit(block: ir.Block, outer: dict[Hashable, ir.Var]) -> ir.Block:
        known, result = dict(outer), []
        for statement in block:
            statement = map_expressions(statement, lambda expr: substitute(expr, same))
            key: Hashable = None
            if isinstance(statement, ir.Load) and statement.place.memory.space == ir.Space.BUFFER:
                key = replace(statement.place, memory=base_of(statement.place.memory)), statement.var.type
            elif isinstance(statement, ir.Let) and not statement.var.type.is_float:
                key = statement.value
            if key is not None and isinstance(statement, ir.Let | ir.Load):
                is_fixed = changing.isdisjoint({statement.var, *variables_in(*expressions_of(statement))})
                if is_fixed and known.setdefault(key, statement.var) is not statement.var:
                    same[statement.var] = known[key]
                    continue
            known = unless_written(known, statement)
            result.append(map_blocks(statement, partial(visit, outer=known)))
        return tuple(result)

    return visit(body, {})
