"""On a processor, one thread runs a whole group, as loops between its barriers.

That is what such a driver would make of barriers too, but PoCL crashes on some that are under a condition in a loop.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from krn.backends.cfamily.entry import Entry
from krn.backends.cfamily.grid import Grid
from krn.backends.cfamily.passes.tiles import Tiling
from krn.compiler import build, ir
from krn.compiler.groups.splitter import Splitter
from krn.compiler.traverse import defined_by, map_blocks, map_expressions, substitute


def thread_for_each_group(kernel: ir.Kernel, group: tuple[int, ...], most_blocks: int) -> Entry:
    tiling = Tiling(kernel, Grid(1, group, [0] * len(group), fixed=True, most_blocks=most_blocks))
    corner = tiling.corner()
    group_ids = {axis.group_id: tiling.group_id(number) for number, axis in enumerate(kernel.axes)}
    ids = tuple(ir.Let(axis.var, build.add(corner[axis.var], axis.local_id)) for axis in kernel.axes)
    body = Splitter(kernel, ids).block(kernel.body)
    tiling.statements += _with_own_variables(body, group_ids)
    return tiling.entry()


def _with_own_variables(block: ir.Block, outer: Mapping[ir.Var, ir.Expr]) -> ir.Block:
    """The loops define the same variables again and again. Here each definition gets a new one."""
    current, result = dict(outer), list[ir.Statement]()
    for old in block:
        new = map_expressions(old, lambda expr: substitute(expr, current))
        if isinstance(new, ir.Let | ir.Assign | ir.Load | ir.Atomic | ir.For):
            if defined_by(new):
                current[new.var] = replace(new.var)
            var = current.get(new.var, new.var)
            assert isinstance(var, ir.Var)
            new = replace(new, var=var)
        if isinstance(new, ir.For):
            new = replace(new, fold=None)
        result.append(map_blocks(new, lambda inner: _with_own_variables(inner, current)))
    return tuple(result)
