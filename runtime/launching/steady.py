"""On ranks: a launch whose plan only trades messages and runs its code, as straight-line Python.

It does what `Site` and `Plan` would, with their loops over buffers and their tests unrolled. If ghosts are still under
way, it leaves the rest of the launch to `ranks.postponed`, and returns `POSTPONED`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any
from zlib import crc32

from krn.runtime.launching.agreement import describe_launch
from krn.runtime.launching.arrangement import Arrangement
from krn.runtime.launching.inspection import Inspector, Prospect
from krn.runtime.launching.planner import Planner
from krn.runtime.launching.plans import Plan
from krn.runtime.launching.runs import Run
from krn.runtime.launching.script import Script, as_tuple
from krn.runtime.memory.store import DATA
from krn.runtime.process import COUNTERS

POSTPONED = object()
_PARAMETERS = "values", "integers", "operands", "checksums", "where"
_MOST_POSTPONED = 8


def steady_finder(arrangement: Arrangement, planner: Planner) -> Callable[..., Any]:
    """Takes a launch's arguments, and makes it if its plan has a steady form. Else it gives `MISS`."""
    script, numbers = Script(), [number for number, _ in arrangement.stores]
    script.add(*(f"s{number} = operands[{number}]" for number in numbers))
    script.miss_if(*(f"s{number}.may_have_holes" for number in numbers))
    if planner.may_step:
        script.add(
            f"epoch, first, last, steps = {script.name(planner.last_stretch)}",
            f"if epoch != {script.name(arrangement.communicator)}.epoch or not first <= integers <= last:",
            f"    steps = {script.name(planner.known_steps)}(integers)",
        )
    key = as_tuple(["steps" if planner.may_step else "integers", *(f"s{number}.placement" for number in numbers)])
    script.add(f"plan = {script.name(planner.plans.get)}({key})")
    script.miss_if("plan is None", "plan.steady is None")
    script.add(f"return plan.steady({', '.join([*_PARAMETERS, *(f's{number}' for number in numbers)])})")
    return script.function(*_PARAMETERS)


def steady_lookup(arrangement: Arrangement, inspector: Inspector, prospect: Prospect) -> Callable[..., Any]:
    """Stands for the steady form of the plan for what is known of a launch's indices."""
    script, stores = Script(), [f"s{number}" for number, _ in arrangement.stores]
    last: list[Any] = [None] * 3

    def look_up(key: object, *launch: Any) -> Any:
        findings = inspector.known(prospect, *launch)
        if findings is None or (plan := findings.plans.get(prospect)) is None or plan.steady is None:
            return None
        last[:] = key, plan.steady, findings.ghosts
        return last[1:]

    parts = [f"{script.name(arrangement.communicator)}.epoch"]
    parts += [f"operands[{number}].{own}" for number in prospect.stores for own in ("number", "version")]
    parts += [f"checksums[{number}]" for number in prospect.pointers]
    parts += [f"integers[{at}]" for at in prospect.integers]
    parts += [f"values[{place.start}:{place.stop}]" for place in prospect.values]
    script.add(
        f"known, steady, ghosts = {script.name(last)}",
        f"if known != (key := {as_tuple(parts)}):",
        f"    if not (found := {script.name(look_up)}(key, values, integers, operands, checksums)): return MISS",
        "    steady, ghosts = found",
        f"return steady({', '.join([*_PARAMETERS, *stores])}, ghosts)",
    )
    return script.function(*_PARAMETERS, *stores)


def steady_form(
    arrangement: Arrangement, plan: Plan, nowhere: object, start: Callable[..., bool]
) -> Callable[..., Any]:
    """Of a plan that has been followed. `start` takes the runs that may fault."""
    script, stores = Script(), [f"s{number}" for number, _ in arrangement.stores]
    name, runs = script.name, [f"run{number}" for number in range(len(plan.early) + len(plan.late))]
    script.add(*(f"{run} = {name(own)}[integers]" for run, own in zip(runs, (*plan.early, *plan.late), strict=True)))
    script.add(*[f"idle = {name(plan.idle)}[integers]"] * (plan.idle is not None))
    if plan.is_swept:
        script.miss_if(f"not ({' or '.join(runs or ['idle'])} or {name(arrangement.has_work)}(integers))")
    count = len(arrangement.names.fixed + arrangement.names.free)
    script.add(
        f"agreed = integers[:{count}] + {as_tuple(f'{store}.number' for store in stores)}",
        f"key = {name(crc32)}(values, {arrangement.digest}), agreed, checksums",
        f"{name(arrangement.communicator.note)}({name(describe_launch)}, key, ({name(arrangement)}, values, agreed))",
        f"{name(COUNTERS)}.launches += 1",
    )
    handles = [f"operands[{number}]" for number in range(len(arrangement.slots))]
    handles += [name(nowhere)] * (1 + len(plan.more_pointers))
    for place, number, target in plan.targets:
        handles[place] = handles[-1] if target is None else f"s{number}.chunks[{target}][{DATA}].handle"
    script.add(f"handles = [{', '.join(handles)}]", f"stores = {as_tuple(f's{number}' for number in plan.stores)}")
    script.add(*[f"{name(plan.make_copies)}(operands, handles)"] * plan.has_copies)
    updates: list[str] = []
    for number, (after, is_written) in zip(plan.stores, plan.afters, strict=True):
        updates += f"s{number}.placement = {name(after)}", *[f"s{number}.version += 1"] * is_written

    def launch(run: str) -> None:
        script.add(
            f"if {run}:",
            f"    code, fields = {run}",
            f"    if code.may_fault: {name(start)}({run}, values, handles, integers, operands, where)",
            "    else: code.launcher(code.pack(0, fields, values), handles, None)",
        )

    if plan.stepwise is not None:
        script.add(f"{name(plan.stepwise.exchange)}(integers, operands)")
    if plan.start_exchange is not None:
        script.add(f"{name(plan.start_exchange)}(stores)")
        for run in runs[: len(plan.early)]:
            launch(run)
        script.add(f"{name(plan.finish_exchange)}(stores)")
    device, late = name(arrangement.setting.device), runs[len(plan.early) :]
    ghosts = {own.name: f"ghosts{at}" for at, own in enumerate(plan.ghostings)}
    script.add(*(f"{each} = ghosts[{name(accessor)}]" for accessor, each in ghosts.items()))
    for accessor, place in plan.tables:
        each = ghosts[accessor]
        script.add(f"handles[{place}:{place + 2}] = {each}.handles.get({device}) or {each}.handles_on({device})")
    awaited = [f"awaited{at}" for at in range(len(ghosts))]
    for own, each, result in zip(plan.ghostings, ghosts.values(), awaited, strict=True):
        bring, store = f"{name(own.bring)}({each}, integers, operands)", f"s{own.number}"
        if not own.scatters and own.slicing is None and own.target is not None:
            bring = f"{each}.fetch({device}, {store}, {store}.chunks[{own.target}][{DATA}], None)"
        script.add(f"{result} = not {each}.is_idle and {bring} and {each}")
    if awaited and not plan.scatters and not plan.has_copies:
        postponed = f"{name(arrangement.communicator.postponed)}"
        rest = f"{name(start)}, {as_tuple(awaited)}, {as_tuple(late)}, values, handles, integers, operands, where"
        lines = [*updates, f"uses = {postponed}.uses"]
        lines += [f"uses[s{number}] = {is_written}" for number, is_written in arrangement.stores]
        lines += [f"uses[{each}] = False" for each in ghosts.values()]
        lines += [f"{postponed}.rests.append(({name(_finish)}, ({rest}, {name(arrangement.communicator)}.calls)))"]
        lines += [f"if len({postponed}.rests) > {_MOST_POSTPONED}: {postponed}.finish()", f"return {name(POSTPONED)}"]
        script.add(f"if {' or '.join(awaited)}:", *(f"    {line}" for line in lines))
    else:
        script.add(*(f"if {each}: {each}.receive()" for each in awaited))
    for run in late:
        launch(run)
    for own in plan.scatters:
        each = ghosts[own.name]
        script.add(f"if not {each}.is_idle: {name(own.send_back)}({each}, integers, operands)")
    script.add(*updates, *[f"{name(plan.combine_copies)}(operands)"] * plan.has_copies)
    return script.function(*_PARAMETERS, *stores, "ghosts=None")


def _finish(start: Callable[..., bool], awaited: Sequence[Any], runs: Sequence[Run | None], *launch: Any) -> None:
    for ghosts in awaited:
        if ghosts:
            ghosts.receive()
    for run in runs:
        if run:
            start(run, *launch)
