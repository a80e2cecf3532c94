"""A kernel with work-groups has a tile for each group.

On a processor, one thread runs it as loops between its barriers. That is what such a driver would make of barriers
too, but PoCL crashes on some that are under a condition in a loop.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from krn.backends.cfamily.lowering.tiles import PhaseWriter
from krn.compiler import build, ir
from krn.compiler.groups.splitter import Splitter
from krn.compiler.nest.model import Stage
from krn.compiler.nest.order import without_folds
from krn.compiler.traverse import clone, defined_by, map_blocks, map_expressions, substitute


def lower_groups(writer: PhaseWriter, stage: Stage) -> None:
    kernel, group_ids = replace(writer.kernel, body=without_folds(stage.body)), {}
    assert kernel.group
    pairs = list(zip(kernel.axes, stage.axes, strict=True))
    for (own, axis), size in zip(pairs, kernel.group, strict=True):
        group_id = build.op("div", build.sub(writer.spans[axis].origin, own.begin), size)
        group_ids[own.group_id] = writer.within(own.group_id.name, group_id, writer.limits[own.group_id])
    if writer.machine.serial:
        ids = tuple(ir.Let(own.var, build.add(writer.spans[axis].origin, own.local_id)) for own, axis in pairs)
        writer.emit(*_with_own_variables(Splitter(kernel, ids).block(kernel.body), group_ids))
        return
    places = writer.positions(writer.thread, dict(zip(stage.axes, kernel.group, strict=True)), writer.threads)[0]
    coordinates = {axis.var: writer.let(axis.name, writer.at(places)[axis.var]) for axis in stage.axes}
    writer.emit(*clone(kernel.body, group_ids | coordinates | {own.local_id: places[axis] for own, axis in pairs}))
    writer.shares_writes = True
    if writer.repeats and kernel.locals:
        writer.barrier()  # the block's next group uses the same local arrays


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
        result.append(map_blocks(new, lambda inner: _with_own_variables(inner, current)))
    return tuple(result)
