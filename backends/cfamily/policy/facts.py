"""What the policy asks of a stage: along what its accesses lie side by side, and how many threads a row is worth."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from krn.backends.cfamily.entry import WARP
from krn.backends.cfamily.grid import Machine
from krn.backends.cfamily.lowering.teams import RUN_OF_HALVES
from krn.backends.cfamily.lowering.vectors import ADJACENT_HALVES
from krn.compiler import build, ir
from krn.compiler.linear import Definitions
from krn.compiler.nest.effects import has_loop
from krn.compiler.nest.extents import Extents
from krn.compiler.nest.model import Axis, Stage
from krn.compiler.nest.order import RUN, ranges_of
from krn.compiler.nest.strides import Stride, Strides, buffer_accesses
from krn.compiler.traverse import MemoryAccess, usual_statements
from krn.dsl.types import is_half

# About how many times longer than a coalesced one an access takes, by its distance between adjacent threads.
_COST = {Stride.ZERO: 0.5, Stride.UNIT: 1, Stride.NEAR: 2, Stride.CONSTANT: 5, Stride.ROW: 6, Stride.UNKNOWN: 6}
_SHORT = 8
_MAX_TEAM = 1024
_THREADS_FOR_EACH_PROCESSOR = 512  # that hide the wait for memory, with a few loads each


def enough_threads(machine: Machine) -> int:
    return machine.processors * _THREADS_FOR_EACH_PROCESSOR


def power_below(number: float) -> int:
    return 1 << max(int(number), 1).bit_length() - 1


def power_above(number: int) -> int:
    return 1 << (max(number, 1) - 1).bit_length()


def traffic(stage: Stage, var: ir.Var, block: ir.Block) -> float:
    """Of some of a stage's statements, where adjacent threads differ by one in a variable."""
    strides, total = Strides(stage.usual_body, var), 0.0
    for access, weight in buffer_accesses(block):
        stride = strides.of(access.place)
        is_contended = stride == Stride.ZERO and not isinstance(access, ir.Load)
        total += weight * (1 if isinstance(access, ir.Load) else 2) * (3 if is_contended else _COST[stride])
    return total


def fastest_axis(extents: Extents, stage: Stage) -> Axis:
    """The one along which adjacent threads do best."""

    def cost(axis: Axis) -> float:
        # The last axis is the one that its author expects to be long.
        total = (1 + traffic(stage, axis.var, stage.usual_body)) * (1 if axis is stage.axes[-1] else 1.1)
        return total * (8 if extents.of(axis) < _SHORT else 1)

    return min(reversed(stage.axes), key=cost) if len(stage.axes) > 1 else stage.axes[0]


def streamed_along(stage: Stage, axis: Axis) -> list[MemoryAccess]:
    strides = Strides(stage.usual_body, axis.var)
    return [each for each, _ in buffer_accesses(stage.usual_body) if strides.of(each.place) != Stride.ZERO]


def streams_halves(stage: Stage, axis: Axis) -> bool:
    """Whether it only loads and stores, and halves among that, side by side along an axis."""
    strides, moving = Strides(stage.usual_body, axis.var), streamed_along(stage, axis)
    is_plain = all(isinstance(each, ir.Load | ir.Store) and strides.of(each.place) == Stride.UNIT for each in moving)
    return is_plain and not has_loop(stage.body) and any(is_half(each.place.memory.element) for each in moving)


def halo(body: ir.Block, var: ir.Var) -> int:
    """How far apart the loads from one array lie along an axis."""
    definitions, offsets = Definitions(body, ()), dict[ir.Memory, list[int]]()
    for access, _ in buffer_accesses(body):
        forms = map(definitions.form, access.place.indices)
        offsets.setdefault(access.place.memory, []).extend(
            form.constant for form in forms if form.coefficient(var) == 1
        )
    return max((max(own) - min(own) for own in offsets.values() if own), default=0)


def terms_of(extents: Extents, stage: Stage, loop: ir.For) -> int:
    """An estimate, for all of a fold's ranges."""
    return prod(extents.trips(stage, own) for own in (ranges_of(loop) if loop.fold else [loop]))


def innermost_loops(block: ir.Block) -> Iterator[ir.For]:
    return (each for each in usual_statements(block) if isinstance(each, ir.For) and not has_loop(each.body))


def walks_a_row(stage: Stage, loop: ir.For) -> bool:
    """Whether threads do better along a loop than along any of its stage's axes."""
    if loop.fold and loop.fold.order.lanes > 1 and not stage.axes:
        return True
    if (length := build.integer_value(build.length(loop))) is not None and length < _SHORT:
        return False
    along = traffic(stage, loop.var, loop.body)
    return along > 0 and all(along < traffic(stage, axis.var, loop.body) for axis in stage.axes)


def suits_a_team(extents: Extents, stage: Stage, loop: ir.For, machine: Machine) -> bool:
    """An interleaved fold does, unless the arguments' layout makes it run down the columns of many points."""
    if walks_a_row(stage, loop):
        return True
    if not loop.fold or loop.fold.order.lanes < (2 if loop.fold.ragged else WARP):
        return False
    along = traffic(stage, loop.var, loop.body)
    is_column = any(
        2 * traffic(stage, axis.var, loop.body) < along for axis in stage.axes if extents.of(axis) >= _SHORT
    )
    return loop.fold.ragged or not is_column or extents.points(stage.axes) < enough_threads(machine) // WARP


def team_for(length: int, rows: int, is_reread: bool, machine: Machine, of_halves: bool) -> int:
    """How many threads share a row. One that several loops pass over gets as many as keep it in their registers."""
    run, share = (RUN_OF_HALVES, 2 * ADJACENT_HALVES) if of_halves else (RUN, 4)
    if length <= run:
        return max(2, min(WARP, power_above(length) // share)) if machine.shuffles else WARP
    most = min(WARP * power_above(length) // run, machine.max_threads, _MAX_TEAM)
    if is_reread:
        return most
    return min(most, max(WARP, power_above(16 * enough_threads(machine) // rows)), 256)
