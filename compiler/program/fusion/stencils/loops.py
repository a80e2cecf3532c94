"""Time tiling: a launch takes several turns of a loop.

    for t in 0..n { step(u, v); swap(u, v); }

becomes

    done = 0
    if no turn can fault, and the sizes gain:
        done = n, less what must be left
        for each of about done / depth passes { tiled(u, shadow, turns = its share); swap(u, shadow); }
    for t in done..n { step(u, v); swap(u, v); }
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from itertools import count

from krn.compiler import build, ir
from krn.compiler.formula import Formula
from krn.compiler.nest.model import Refused
from krn.compiler.program import host
from krn.compiler.program.facts import Facts, exact, joined
from krn.compiler.program.fusion.context import Context
from krn.compiler.program.fusion.stencils.assembly import Plan
from krn.compiler.program.fusion.stencils.indices import proved_by_range
from krn.compiler.program.fusion.stencils.region import Region
from krn.compiler.program.fusion.stencils.turns import Counter
from krn.compiler.signature import SMALL

_MAX_PERIOD = 3
_MIN_TURNS, _MIN_TURNS_WITH_LOANS = 4, 8
_WITH_SURVEYS = 6  # times the least traffic, since the host waits for those
_HALOS_IN_A_PART = 2  # on ranks: a part is at least as long as this many of its halos


def tile_loop(loop: host.For, live: Collection[str], context: Context, repeats: bool) -> host.Block:
    """Raises `Refused`. One that `repeats` is inside another."""
    if not isinstance(step := loop.step, int):
        raise Refused("its step is not a constant")
    first = context.fresh(f"{loop.name}_first")
    before_end: Formula = ("sub", loop.end, 1 if step > 0 else -1)
    counter = Counter(loop.name, *(loop.begin, before_end)[:: 1 if step > 0 else -1])

    def planned(period: int) -> Plan:
        def values(turn: ir.Var) -> list[ir.Expr]:
            start = build.add(context.names.scalar(first), build.mul(turn, period * step))
            return [build.add(start, number * step) for number in range(period)]

        launches = (own for own in host.walk(loop.body) if isinstance(own, host.Launch))
        if any(proved_by_range(context.kernels[own.kernel]) for own in launches):
            with suppress(Refused):
                return Plan(Region(context, loop.body, counter, values, inspects_more=True), live, is_loop=True)
        return Plan(Region(context, loop.body, counter, values), live, is_loop=True)

    plan, period = planned(1), 1
    # After some turns each buffer has its own memory again, and what no launch changes can stay where it is.
    if plan.carries_edges and (turns := _period(plan.region.holders)) <= _MAX_PERIOD:
        with suppress(Refused):
            if len((unrolled := planned(turns)).results) < len(plan.results):
                plan, period = unrolled, turns
    tiling, stride = plan.tiling, period * step

    # Swaps may leave a parameter's contents in a shadow, and a copy back costs more than one more launch.
    is_paired = context.target.backend == "cpu" and context.target.ranks == 1 and not repeats and bool(plan.shadows)
    if is_paired:
        plan.lend_insides()
    if plan.new_shadows and tiling.shadow_points is None and context.target.ranks == 1:
        raise Refused("it works in place, and its tiles' margins and second copies would take the gain")

    facts = Facts({})
    tiled = exact(facts.form(("add", ("sub", before_end, loop.begin), step)))
    tiled = tiled if stride == 1 else ("div", tiled, stride)
    tiled = ("sub", tiled, 1) if plan.stale else tiled
    least = max(1 + is_paired, 0 if context.target.forced_depth else _least_turns(plan, period, repeats))
    in_range = [(op, end, limit) for end in (loop.begin, loop.end) for op, limit in (("ge", -SMALL), ("le", SMALL))]
    traffic = tiling.min_traffic * context.target.ranks * (_WITH_SURVEYS if plan.surveys else 1)
    point_turns = traffic // max(1, plan.outline.unfused_bytes)
    is_long = ("gt", tiled, ("div", point_turns, ("max", 1, ("mul", 1, *plan.lengths)))) if traffic else 1
    pays = joined(
        "and", [joined("or", [joined("and", [plan.is_large, is_long]), _saves_messages(plan)]), ("ge", tiled, least)]
    )
    if is_paired and tiling.depth == 1:
        tiled = ("mul", ("div", tiled, 2), 2)

    done, total, passes, number, turns_name = (
        context.fresh(f"{loop.name}_{name}") for name in ("done", "tiled", "passes", "pass", "turns")
    )
    allocations, launches = plan.launches(turns_name, pays)
    at_once, body, listing = 1 + is_paired, list[host.Statement](), plan.surveys.before_a_pass(turns_name)
    for offset, launch in enumerate(launches):
        begin, end = (("div", ("mul", total, ("add", number, offset + own)), passes) for own in (0, 1))
        body += host.Set(first, ("add", loop.begin, ("mul", begin, stride))), host.Set(turns_name, ("sub", end, begin))
        body += (*listing, *launch)
    all_passes = (
        host.Set(passes, ("mul", at_once, ("add", ("div", ("sub", total, 1), at_once * tiling.depth), 1))),
        host.Set(done, ("add", loop.begin, ("mul", total, stride))),
        *allocations,
        host.For(number, 0, passes, len(launches), tuple(body)),
    )
    start = [host.Set(total, tiled), *[host.Set(first, loop.begin)] * bool(plan.surveys)]
    fused = *start, *plan.surveys.around(all_passes, total, tiling.depth)
    plan.note(f"this loop takes up to {tiling.depth * period} turns in one pass", least * period, point_turns * period)
    holds = joined(
        "and", [*map(facts.simplified, in_range), pays, *plan.region.holds, *plan.surveys.fits(tiling.depth)]
    )
    context.remainders.add(done)
    return host.Set(done, loop.begin), host.If(holds, fused), replace(loop, begin=done)


def _least_turns(plan: Plan, period: int, repeats: bool) -> int:
    """Of the pipeline's, to gain. Inside another loop, one pass may do for two."""
    tiling, shadows = plan.tiling, sum(plan.region.layouts[buffer].bytes for buffer in plan.new_shadows)
    turns = max(tiling.min_turns // period, tiling.shadow_cost * shadows // max(1, plan.outline.unfused_bytes))
    return max(_MIN_TURNS_WITH_LOANS if plan.loans else _MIN_TURNS, turns // (1 + repeats))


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
