"""Program slicing: just the statements that some updates need, to run ahead of the rest of the kernel."""

from __future__ import annotations

from collections.abc import Callable

from krn.compiler import build, ir
from krn.compiler.nest.effects import (
    Effect,
    Iterations,
    accumulators_of,
    carried_by,
    changed_arrays,
    storage,
    writes_in,
)
from krn.compiler.nest.model import Refused
from krn.compiler.passes.dead_code import remove_dead_code
from krn.compiler.reductions.sites import with_loops
from krn.compiler.traverse import exits_of, map_blocks, rewrite, used_in, walk

IsKept = Callable[[ir.Statement], bool]


def sliced(kernel: ir.Kernel, is_kept: IsKept) -> ir.Block:
    """A `Require` stays only if its result is used. Raises `Refused` unless the loops around updates carry nothing."""
    totals, unknown, required = accumulators_of(kernel), ir.Var("atomic", ir.TRUE.type), dict[ir.Var, ir.Require]()

    def quiet(block: ir.Block) -> ir.Block:
        result: list[ir.Statement] = []
        for statement in block:
            is_effect = (isinstance(statement, Effect) and statement.place.memory.space != ir.Space.PRIVATE) or (
                isinstance(statement, ir.Assign) and statement.var in totals
            )
            if isinstance(statement, ir.Require):
                required[statement.var] = statement
                result.append(ir.Let(statement.var, statement.condition))
            elif isinstance(statement, ir.Atomic):
                result.append(ir.Let(statement.var, build.cast(unknown, statement.var.type)))
            elif not is_effect or is_kept(statement):
                result.append(map_blocks(statement, quiet))
        return tuple(result)

    def restored(let: ir.Statement) -> ir.Block:
        if isinstance(let, ir.Let) and let.var in required:
            return (ir.Require(let.var, required[let.var].site, let.value),)
        return (let,)

    body = rewrite(remove_dead_code(quiet(kernel.body)), restored)
    if unknown in used_in(body):
        raise Refused("its terms depend on an atomic or a push")
    if any(isinstance(statement, ir.Loop) for statement in walk(body)):
        raise Refused("the kernel has a `while`")
    for loop in (loop for site in with_loops(body) if is_kept(site.statement) for loop in site.loops):
        assert isinstance(loop, ir.For)
        if exits_of(loop.body) or carried_by(kernel, loop) or changed_arrays(loop.body):
            raise Refused(f"loop {loop.var.name} may end early, or carries a value")
    return body


def stale_load(kernel: ir.Kernel, body: ir.Block) -> ir.Memory | None:
    """A buffer that a slice loads, and that the work-item may have changed by then."""
    loads = {load.var for load in walk(body) if isinstance(load, ir.Load)}
    earlier = set[object]()

    def stored(block: ir.Block) -> set[object]:
        return {storage(kernel, write.place.memory) for write in writes_in(block) if not isinstance(write, ir.Reduce)}

    for site in with_loops(kernel.body):
        if isinstance(load := site.statement, ir.Load) and load.var in loads:
            memory, loops = load.place.memory, (loop for loop in site.loops if isinstance(loop, ir.For))
            storing = (loop for loop in loops if storage(kernel, memory) in stored(loop.body))
            if storage(kernel, memory) in earlier or not all(
                Iterations(kernel, kernel.body, loop).keeps_apart(memory) for loop in storing
            ):
                return memory
        elif isinstance(site.statement, Effect):
            earlier |= stored((site.statement,))
    return None
