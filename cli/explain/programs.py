"""All that `krn explain` knows of a program, as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from krn.cli.explain import facts
from krn.cli.inputs import Fill, Inputs
from krn.compiler.formula import Values, evaluate, names_in
from krn.compiler.program import host
from krn.compiler.program.printer import fusion_conditions, kernel_names, steps_of
from krn.runtime.compiled.specialization import Specialization
from krn.runtime.launching.preview import preview
from krn.runtime.planning.splits import grid_of
from krn.runtime.programs.forecast import Effect, Forecast
from krn.runtime.programs.rehearsal import LAUNCH, WAIT, Outcome, Rehearsal, Tally


def explain(inputs: Inputs, ranks: int, assumed: dict[str, str]) -> dict[str, Any]:
    kernel, setting, missing = inputs.kernel, inputs.setting(), inputs.missing_sizes()
    known = {name: value for name, value in (kernel.header.defaults | inputs.given).items() if isinstance(value, int)}
    known |= {} if missing else inputs.launch_shape.values
    specialization, notes = _as_it_runs(inputs, ranks, known)
    program, plain = specialization.program, inputs.specialization.program
    assert program is not None and plain is not None
    names, rehearsal = kernel_names(program), None
    if not missing:
        whole = specialization.launch_shape(inputs.launch_shape.values)
        rehearsal = Rehearsal(whole, setting, inputs.given | inputs.capacities, on_ranks=ranks > 1)
    missing = rehearsal.missing if rehearsal else missing
    steps = steps_of(program, fusion_conditions(plain, known))
    found: dict[str, Any] = {
        "kernel": kernel.name + "_vjp" * (kernel.request is not None),
        "is_program": True,
        "file": kernel.header.span.source.name,
        "missing": missing,
        "values": assumed | (inputs.launch_shape.values if rehearsal else {}),
        "steps": [text for _, text in steps],
        "fusion": notes,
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
        launches = [step for step, _ in steps if isinstance(step, host.Launch) and step.kernel == number]
        if not launches:
            continue
        entry: dict[str, Any] = {"kernel": names[number], "lines": sorted({each.span.line for each in launches})}
        launch = next((each for each in launches if id(each) in outcome.first), None)
        if launch is None or rehearsal is None or forecast is None:
            entry |= {"checks": facts.checks(own, None), "schedule": facts.schedule_for_any(own, setting)}
        else:
            arrangement, stepping = rehearsal.links[id(launch)].arrangement, rehearsal.stepping(number)
            values = arrangement.named(outcome.first[id(launch)])
            launch_shape, share = own.launch_shape(values), tuple[Any, ...]()
            if planned := forecast.first.get(id(launch)):
                rank = next(rank for rank, part in enumerate(planned.parts) if part is not None)
                share = planned.parts[rank], {at: each[rank] for at, each in planned.blocks.items()}, planned.private
                entry["split"] = {
                    "grid": grid_of(planned.parts),
                    "unsplit": planned.unsplit,
                    "excesses": facts.excesses(planned.excesses),
                }
            entry |= {
                "domain": launch_shape.domain,
                "work_items": facts.work_items(launch_shape),
                "group": launch_shape.signature.group,
                "checks": facts.checks(own, launch_shape.values),
                "schedule": facts.schedule(own, setting, *preview(arrangement, values, stepping, *share)),
            }
        found["kernels"].append(entry)
    return found


def _as_it_runs(inputs: Inputs, ranks: int, known: Values) -> tuple[Specialization, list[str]]:
    """Fused or not, and what there is to say of that."""
    plain, setting = inputs.specialization, inputs.setting()
    if (target := setting.fusion_target(ranks)) is None:
        return plain, [f"nothing is fused: {'check is full' if setting.fuse else 'the option fuse is off'}"]
    fused = plain.fused(target)
    assert fused.program is not None
    if names_in(fused.program.applies) <= known.keys() and not evaluate(fused.program.applies, known):
        return plain, ["nothing is fused: with these arguments a launch has no work, or may fault"]
    return fused, [note.text for note in fused.program.notes]


def _run(outcome: Outcome, forecast: Forecast, ranks: int, statements: Sequence[host.Statement]) -> dict[str, Any]:
    loops = ((at, own) for at, own in enumerate(statements, 1) if id(own) in outcome.each_turn)
    return {
        "ranks": ranks,
        "total": _amounts(outcome.total, ranks),
        "each_further_turn": [{"step": at} | _amounts(outcome.each_turn[id(own)], ranks) for at, own in loops],
        "peak_bytes": forecast.peak.tolist(),
        "is_sampled": outcome.is_sampled,
        "has_branches_on_data": outcome.has_guessed,
        "has_ghosts": forecast.has_ghosts,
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
