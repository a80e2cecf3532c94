"""Frees a nest from the order of its checks.

A work-item reports its first fault, which ties all of its statements together. Here each check keeps its guard, but a
failure only marks the launch as suspect. A last phase, which runs only then, repeats the checks alone, in their order.
"""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import arguments, build, ir, records
from krn.compiler.checks.faults import FAULTED, RECORD
from krn.compiler.lowering.services import word
from krn.compiler.nest.effects import Effect, accumulators_of, loaded, written
from krn.compiler.nest.model import Loop, Nest, Refused, Stage, domain_axes
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import assigned_in, map_blocks, rewrite, used_in

SUSPECT = word(RECORD, records.FAULT_SUSPECT)  # holds the id of a launch in which a check has failed
REPLAY = "replay"  # the stage
_OLD_VALUE = "a check depends on the result of an atomic, or on a total"


def launch_id(kernel: ir.Kernel) -> ir.Var:
    return next(scalar for scalar in kernel.scalars if scalar.name == arguments.LAUNCH_ID)


def is_suspicion(statement: ir.Statement) -> bool:
    """Whether it is what `deferred` leaves of a check. It may run any number of times, at any time."""
    match statement:
        case ir.If(_, [ir.Store(place)], rare=True):
            return place == SUSPECT
    return False


def movable(nest: Nest, name: str) -> Nest:
    """Every step that moves a stage's statements past one another begins with this."""
    if nest.around(name)[0].replays:
        raise Refused("its checks come in order")
    return deferred(nest)


def deferred(nest: Nest) -> Nest:
    if nest.phases[-1].replays or not any(FAULTED in assigned_in(stage.body) for stage in nest.stages):
        return nest
    kernel = nest.kernel
    suspect = (ir.Store(SUSPECT, launch_id(kernel)),)

    def noted(statement: ir.Statement) -> ir.Block:
        if not (isinstance(statement, ir.If) and statement.rare):
            return (statement,)
        if statement.condition is FAULTED:
            return ()
        return (replace(statement, then=suspect) if ir.Assign(FAULTED, ir.TRUE) in statement.then else statement,)

    def without_checks(body: ir.Block) -> ir.Block:
        if FAULTED in used_in(body := rewrite(body, noted)):
            raise Refused("a failed check could keep a loop from ending")
        return simplify_block(body)

    nest, axes = nest.with_bodies(without_checks), domain_axes(kernel)
    replay = Loop(axes, (Stage(REPLAY, axes, _checks_alone(kernel)),), replays=True)
    return replace(nest, phases=(*nest.phases, replay))


def _checks_alone(kernel: ir.Kernel) -> ir.Block:
    totals = accumulators_of(kernel)
    unknown = set(totals)

    def quiet(block: ir.Block) -> ir.Block:
        result: list[ir.Statement] = []
        for statement in block:
            if isinstance(statement, ir.If) and statement.rare:
                result.append(statement)
            elif isinstance(statement, ir.Atomic):
                unknown.add(statement.var)
            elif not (
                (isinstance(statement, Effect) and statement.place.memory.space != ir.Space.PRIVATE)
                or (isinstance(statement, ir.Assign) and statement.var in totals)
            ):
                result.append(map_blocks(statement, quiet))
        return tuple(result)

    body = simplify_block(quiet(kernel.body))
    if unknown & used_in(body):
        raise Refused(_OLD_VALUE)
    if written(kernel, kernel.body) & loaded(kernel, body):
        raise Refused("a check depends on memory that the kernel writes")
    return body


def if_suspect(kernel: ir.Kernel, block: ir.Block) -> ir.Block:
    """The condition of a phase that replays."""
    marked = ir.Var("suspect", launch_id(kernel).type)
    return (ir.Load(marked, SUSPECT), ir.If(build.op("eq", marked, launch_id(kernel)), block))
