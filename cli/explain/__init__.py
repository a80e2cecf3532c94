"""`krn explain`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from krn.cli import flags
from krn.cli.assignments import load_kernels, select, with_default
from krn.cli.explain import drawing, facts, text
from krn.cli.gradients import gradient_of
from krn.cli.inputs import Inputs
from krn.cli.output import say, say_json, working
from krn.cli.targets import protect
from krn.runtime.errors import UsageError
from krn.runtime.files import replacing
from krn.runtime.launching.preview import on_own_buffers
from krn.runtime.planning.explanation import explain


def command(
    file: flags.SourceFile,
    words: flags.Words = None,
    ranks: Annotated[int, typer.Option(metavar="N", min=1, help="Show the split over this many ranks.")] = 1,
    split: flags.Split = None,
    svg: Annotated[Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Draw the parts and halos.")] = None,
    vjp: Annotated[str | None, typer.Option(metavar="INPUT,...", help="Explain the gradient by these.")] = None,
    backend: flags.Backend = None,
    check: flags.Check = None,
    fast_math: flags.FastMath = False,
    no_fuse: flags.NoFuse = False,
    form: flags.Format = flags.Form.text,
    as_json: Annotated[bool, typer.Option("--json", help="Short for `--format json`.")] = False,
) -> None:
    """Show footprints, proofs and checks, the schedule, the split and the bytes moved. Runs nothing.

    For a program, also its steps, and the messages and the peak memory of a whole run.
    """
    form = flags.Form.json if as_json else form
    with working(form):
        kernels = load_kernels(file, fast_math, no_fuse, backend=backend, check=check)
        if vjp is not None:
            gradient = gradient_of(file, kernels, vjp, words or [])
            kernels = {gradient.name: gradient}
        chosen = select(file, kernels, with_default(kernels, words or []))
        if all(kernel.header.is_program for kernel, _ in chosen) and (split is not None or svg):
            raise UsageError(f"{'--svg' if svg else '--split'} is for one launch; name a kernel, not a program")
        axes = None if split is None else tuple(sorted(split))
        launches = [Inputs(kernel, texts) for kernel, texts in chosen]
        explained = [_explain(inputs, ranks, axes) for inputs in launches]
        if (ranks > 1 or svg) and all(own["missing"] for own, _ in explained):
            missing = explained[0][0]["missing"]
            raise UsageError(f"a split needs {', '.join(missing)}; pass arrays, or values as in {missing[0]}=1000")
        if svg:
            rows = {own["kernel"]: panels for own, panels in explained if panels}
            if not rows:
                raise UsageError("there is nothing to draw, because the domain is empty")
            protect(dict(pair for inputs in launches for pair in inputs.paths.items()), [svg], "--svg")
            svg.parent.mkdir(parents=True, exist_ok=True)
            with replacing(svg) as temporary:
                temporary.write_text(drawing.as_svg(rows), "utf-8")
    if form is flags.Form.json:
        say_json({"status": "ok", "kernels": [own for own, _ in explained]})
        return
    for index, (own, _) in enumerate(explained):
        if index:
            say("\n")
        text.show(own)


def _explain(inputs: Inputs, ranks: int, axes: tuple[int, ...] | None) -> tuple[dict[str, Any], list[drawing.Panel]]:
    kernel, assumed = inputs.kernel, inputs.assume_types()
    if kernel.header.is_program:
        from krn.cli.explain import programs

        return programs.explain(inputs, ranks, assumed), []
    missing = inputs.missing_sizes()
    found: dict[str, Any] = {"kernel": kernel.name, "file": kernel.header.span.source.name, "missing": missing}
    if missing:
        found |= {"values": assumed, "checks": facts.checks(inputs.specialization, None)}
        return found | {"schedule": facts.schedule_for_any(inputs.specialization, inputs.setting())}, []
    launch_shape = inputs.launch_shape
    if axes and not 0 <= axes[0] <= axes[-1] < len(launch_shape.domain):
        raise UsageError(f"--split: the domain of {kernel.name} has the axes 0..{len(launch_shape.domain)}")
    found |= {
        "values": assumed | launch_shape.values,
        "domain": launch_shape.domain,
        "work_items": facts.work_items(launch_shape),
        "group": launch_shape.signature.group,
        "footprints": facts.footprints(launch_shape),
        "checks": facts.checks(inputs.specialization, launch_shape.values),
    }
    if launch_shape.is_empty:
        return found, []
    explanation = explain(
        launch_shape,
        ranks,
        axes,
        obstacles=on_own_buffers(launch_shape, inputs.setting()).obstacles if ranks > 1 else None,
    )
    found["schedule"] = facts.schedule_of_launch(launch_shape, inputs.setting(), inputs.capacities, explanation)
    found["split"] = facts.split(launch_shape, explanation) if ranks > 1 else None
    return found, drawing.panels(launch_shape.domain, explanation)
