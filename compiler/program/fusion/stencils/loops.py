"""Time tiling: a launch takes several turns of a loop.

    for t in 0..n { step(u, v); swap(u, v); }

becomes

    done = 0
    if no turn can fault, and the sizes gain:
        done = n, less what must be left
        for first in 0..done step depth { tiled(u, shadow, turns = min(depth, done - first)); swap(u, shadow); }
    for t in done..n { step(u, v); swap(u, v); }
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import count

from krn.compiler import build, ir
from krn.compiler.formula import Formula
from krn.compiler.nest.model import Refused
from krn.compiler.program import host
from krn.compiler.program.facts import joined
from krn.compiler.program.fusion.context import Context
from krn.compiler.program.fusion.stencils.assembly import Plan
from krn.compiler.program.fusion.stencils.region import Region
from krn.compiler.program.fusion.stencils.turns import Counter
from krn.compiler.signature import SMALL
from krn.dsl.types import I64

_MAX_PERIOD = 3
_MIN_TURNS = 4
_MIN_TURNS_WITH_SHADOWS = 8  # new memory costs about two sweeps, and the copy back one
_HALOS_IN_A_PART = 2  # on ranks: a part is at least as long as this many of its halos


def tile_loop(loop: host.For, live: Collection[str], context: Context) -> host.Block:
    """Raises `Refused`."""
    if not isinstance(step := loop.step, int):
        raise Refused("its step is not a constant")
    first, turn = context.fresh(f"{loop.name}_first"), ir.Var("turn", I64)
    before_end: Formula = ("sub", loop.end, 1 if step > 0 else -1)
    counter = Counter(loop.name, *(loop.begin, before_end)[:: 1 if step > 0 else -1])

    def planned(period: int) -> Plan:
        start = build.add(context.names.scalar(first), build.mul(turn, period * step))
        values = [build.add(start, number * step) for number in range(period)]
        return Plan(Region(context, loop.body, counter, values), turn, live, is_loop=True)

    plan, period = planned(1), 1
    # After some turns each buffer has its own memory again, and what no launch changes can stay where it is.
    if plan.carries_edges and (turns := _period(plan.region.holders)) <= _MAX_PERIOD:
        plan, period = planned(turns), turns
    tiling, stride = plan.tiling, period * step

    trips: Formula = ("div", ("add", ("sub", before_end, loop.begin), step), step)
    tiled: Formula = ("div", ("sub", trips, int(bool(plan.stale))), period)
    least = 1 if context.target.forced_depth else _MIN_TURNS_WITH_SHADOWS if plan.new_shadows else _MIN_TURNS
    least = -(-least // period)
    if tiling.is_exact:
        tiled, least = ("mul", ("div", tiled, tiling.depth), tiling.depth), max(least, tiling.depth)
    in_range = [(op, end, limit) for end in (loop.begin, loop.end) for op, limit in (("ge", -SMALL), ("le", SMALL))]
    pays = joined("and", [joined("or", [plan.is_large, _saves_messages(plan)]), ("ge", tiled, least)])

    done, turns_name = context.fresh(f"{loop.name}_done"), context.fresh("turns")
    allocations, launch = plan.launch(turns_name, pays)
    left = ("min", tiling.depth, ("div", ("sub", done, first), stride))
    body = host.Set(turns_name, tiling.depth if tiling.is_exact else left), *launch
    fused = (
        host.Set(done, ("add", loop.begin, ("mul", tiled, stride))),
        *allocations,
        host.For(first, loop.begin, done, stride * tiling.depth, body),
    )
    plan.note(f"this loop takes {tiling.depth * period} turns in one pass", least * period)
    holds = joined("and", [*in_range, pays, *plan.region.holds])
    return host.Set(done, loop.begin), host.If(holds, fused), replace(loop, begin=done)


def _period(holders: dict[str, str]) -> int:
    current = dict(holders)
    for turns in count(1):
        if all(name == holder for name, holder in current.items()):
            return turns
        current = {name: holders[holder] for name, holder in current.items()}
    raise AssertionError("unreachable")


def _saves_messages(plan: Plan) -> Formula:
    """Deep halos: on ranks even a small grid gains, unless the halos are much of a part."""
    ranks, reach = plan.context.target.ranks, max(high - low for low, high in plan.outline.reach)
    if ranks == 1 or not reach:
        return 0
    side = _HALOS_IN_A_PART * reach * plan.tiling.depth
    return ("ge", ("mul", 1, *plan.lengths), ranks * side ** len(plan.lengths))
