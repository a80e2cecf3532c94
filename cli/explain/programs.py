"""All that `krn explain` knows of a program, as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from krn.cli.explain import facts
from krn.cli.inputs import Fill, Inputs
from krn.compiler.program import host
from krn.compiler.program.calls import Calls
from krn.compiler.program.printer import kernel_names, steps_of
from krn.runtime.launching.preview import preview
from krn.runtime.planning.splits import grid_of
from krn.runtime.programs.forecast import Effect, Forecast
from krn.runtime.programs.rehearsal import LAUNCH, WAIT, Outcome, Rehearsal, Tally


def explain(inputs: Inputs, ranks: int, assumed: dict[str, str]) -> dict[str, Any]:
    kernel, specialization = inputs.kernel, inputs.specialization
    program = specialization.program
    assert program is not None
    setting, calls, names = inputs.setting(), Calls(program), kernel_names(program)
    missing = inputs.missing_sizes()
    rehearsal = (
        None if missing else Rehearsal(inputs.geometry, setting, inputs.given | inputs.capacities, on_ranks=ranks > 1)
    )
    missing = rehearsal.missing if rehearsal else missing
    steps = steps_of(program)
    found: dict[str, Any] = {
        "kernel": kernel.name,
        "is_program": True,
        "file": kernel.header.span.source.name,
        "missing": missing,
        "values": assumed | (inputs.geometry.values if rehearsal else {}),
        "steps": [text for _, text in steps],
    }
    outcome, forecast = Outcome(), None
    if rehearsal and not missing:
        scalars = (name for name, _ in specialization.value_block.fields if isinstance(inputs.given.get(name), int))
        found["values"] |= {name: inputs.given[name] for name in scalars}
        outputs = [own.name for own in program.signature.accessors if own.mode in ("write", "reduce")]
        filled = [name for name in outputs if inputs.is_omitted(name)]
        filled += [name for name, recipe in inputs.recipes.items() if isinstance(recipe, Fill)]
        outcome = rehearsal.run(forecast := Forecast(rehearsal, ranks, filled))
        found["run"] = _run(outcome, forecast, ranks, [own for own, _ in steps])
    found["kernels"] = []
    for number, own in enumerate(specialization.kernels):
        launches = [launch for launch in calls.launches if launch.kernel == number]
        entry: dict[str, Any] = {"kernel": names[number], "lines": sorted({each.span.line for each in launches})}
        launch = next((each for each in launches if id(each) in outcome.first), None)
        if launch is None or rehearsal is None or forecast is None:
            entry |= {"checks": facts.checks(own, None), "schedule": facts.schedule_for_any(own, setting)}
        else:
            arrangement, stepping = rehearsal.links[id(launch)].arrangement, rehearsal.stepping(number)
            values = arrangement.named(outcome.first[id(launch)])
            geometry, share = own.geometry(values), tuple[Any, ...]()
            if planned := forecast.first.get(id(launch)):
                rank = next(rank for rank, part in enumerate(planned.parts) if part is not None)
                share = planned.parts[rank], {at: each[rank] for at, each in planned.blocks.items()}, planned.private
                entry["split"] = {"grid": grid_of(planned.parts), "unsplit": planned.unsplit}
            entry |= {
                "domain": geometry.domain,
                "work_items": facts.work_items(geometry),
                "group": geometry.signature.group,
                "checks": facts.checks(own, geometry.values),
                "schedule": facts.schedule(own, setting, *preview(arrangement, values, stepping, *share)),
            }
        found["kernels"].append(entry)
    return found


def _run(outcome: Outcome, forecast: Forecast, ranks: int, statements: Sequence[host.Statement]) -> dict[str, Any]:
    loops = ((at, own) for at, own in enumerate(statements, 1) if id(own) in outcome.each_turn)
    return {
        "ranks": ranks,
        "total": _amounts(outcome.total, ranks),
        "each_further_turn": [{"step": at} | _amounts(outcome.each_turn[id(own)], ranks) for at, own in loops],
        "peak_bytes": forecast.peak.tolist(),
        "is_sampled": outcome.is_sampled,
        "has_branches_on_data": outcome.has_guessed,
        "has_windows_from_data": forecast.has_windows,
        "lines_left_out": sorted(outcome.left_out),
    }


def _amounts(tally: Tally, ranks: int) -> dict[str, Any]:
    effects = [(own, times) for own, times in tally.items() if isinstance(own, Effect)]

    def for_ranks(side: str) -> list[int]:
        by_times: dict[int | Fraction, Any] = {}
        for own, times in effects:
            by_times[times] = by_times.get(times, 0) + getattr(own, side)
        terms = (amounts.astype(object) * times for times, amounts in by_times.items())  # these cannot overflow
        return [round(own) for own in sum(terms, np.zeros(ranks, object))]

    sent = for_ranks("sent")
    return {
        "launches": round(tally.get(LAUNCH, 0)),
        "waits": round(tally.get(WAIT, 0)),
        "messages": round(sum(own.messages * times for own, times in effects)),
        "collectives": round(sum(own.collectives * times for own, times in effects)),
        "bytes_moved": sum(sent),
        "bytes_sent": sent,
        "bytes_received": for_ranks("received"),
    }
