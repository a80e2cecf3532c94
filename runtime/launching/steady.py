"""On ranks: a launch whose plan only trades messages and runs its code, as straight-line Python.

It does what `Site` and `Plan` would, with their loops over buffers and their tests unrolled. If ghosts are still under
way, it returns the rest of the launch as a function, and all its ghosts; see `ranks.postponed`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from zlib import crc32

from krn.runtime.launching.agreement import describe_launch
from krn.runtime.launching.arrangement import Arrangement
from krn.runtime.launching.inspection import Inspector, Prospect
from krn.runtime.launching.planner import Planner
from krn.runtime.launching.plans import Plan
from krn.runtime.launching.runs import Run
from krn.runtime.launching.script import MISS, Script, as_tuple
from krn.runtime.memory.store import DATA
from krn.runtime.process import COUNTERS

_PARAMETERS = "values", "integers", "operands", "checksums", "where"


def steady_finder(arrangement: Arrangement, planner: Planner) -> Callable[..., Any]:
    """Takes a launch's arguments, and makes it if its plan has a steady form. Else it gives `MISS`."""
    script, numbers = Script(), [number for number, _ in arrangement.stores]
    script.add(*(f"s{number} = operands[{number}]" for number in numbers))
    script.miss_if(*(f"s{number}.may_have_holes" for number in numbers))
    steps = f"{script.name(planner.known_steps)}(integers)" if planner.may_step else "integers"
    script.add(f"plan = {script.name(planner.plans.get)}({as_tuple([steps, *(f's{n}.placement' for n in numbers)])})")
    script.miss_if("plan is None", "plan.steady is None")
    script.add(f"return plan.steady({', '.join([*_PARAMETERS, *(f's{number}' for number in numbers)])})")
    return script.function(*_PARAMETERS)


def steady_lookup(inspector: Inspector, prospect: Prospect) -> Callable[..., Any]:
    """Stands for the steady form of the plan for what is known of a launch's indices."""

    def launch(values: bytes, integers: Any, operands: Any, checksums: Any, where: Any, *stores: Any) -> Any:
        findings = inspector.known(prospect, values, integers, operands, checksums)
        if findings is None or (plan := findings.plans.get(prospect)) is None or plan.steady is None:
            return MISS
        return plan.steady(values, integers, operands, checksums, where, *stores, findings.ghosts)

    return launch


def steady_form(
    arrangement: Arrangement, plan: Plan, nowhere: object, start: Callable[..., bool]
) -> Callable[..., Any]:
    """Of a plan that has been followed. `start` takes the runs that may fault."""
    script, stores = Script(), [f"s{number}" for number, _ in arrangement.stores]
    name, runs = script.name, [f"run{number}" for number in range(len(plan.early) + len(plan.late))]
    if plan.is_swept:
        script.miss_if(f"not {name(arrangement.has_work)}(integers)")
    script.add(*(f"{run} = {name(own)}[integers]" for run, own in zip(runs, (*plan.early, *plan.late), strict=True)))
    script.add(*[f"{name(plan.idle)}[integers]"] * (plan.idle is not None))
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
    if plan.ghostings:
        script.add(f"{name(plan.point_to_ghosts)}(ghosts, handles)")
    awaited, late = [f"ghosts{number}" for number in range(len(plan.ghostings))], runs[len(plan.early) :]
    for each, own in zip(awaited, plan.ghostings, strict=True):
        found = f"ghosts[{name(own.name)}]"
        script.add(f"{each} = {name(own.bring)}({found}, integers, operands) and {found}")
    if awaited and not plan.scatters and not plan.has_copies:
        rest = f"{name(start)}, {as_tuple(awaited)}, {as_tuple(late)}, values, handles, integers, operands, where"
        script.add(f"if {' or '.join(awaited)}:", *(f"    {line}" for line in updates))
        rest = f"{name(partial)}({name(_finish)}, {rest}, {name(arrangement.communicator)}.calls)"
        script.add(f"    return {rest}, ghosts.values()")
    else:
        script.add(*(f"if {each}: {each}.receive()" for each in awaited))
    for run in late:
        launch(run)
    script.add(*(f"{name(own.send_back)}(ghosts[{name(own.name)}], integers, operands)" for own in plan.scatters))
    script.add(*updates, *[f"{name(plan.combine_copies)}(operands)"] * plan.has_copies)
    return script.function(*_PARAMETERS, *stores, "ghosts=None")


def _finish(start: Callable[..., bool], awaited: Sequence[Any], runs: Sequence[Run | None], *launch: Any) -> None:
    for ghosts in awaited:
        if ghosts:
            ghosts.receive()
    for run in runs:
        if run:
            start(run, *launch)
