"""All that `krn explain` knows of one kernel, as plain data: this is its JSON, and the text is made from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from krn.compiler.boxes import coalesce, disjoint, volume
from krn.compiler.formula import Values
from krn.compiler.nest.describing import describe
from krn.compiler.signature import Box, Sizes, Variant
from krn.runtime.kernels.emitting import variant_for_any
from krn.runtime.launching.preview import on_own_buffers, preview
from krn.runtime.launching.setting import Setting
from krn.runtime.planning.excess import Excess
from krn.runtime.planning.explanation import Explanation

if TYPE_CHECKING:
    from krn.runtime.compiled.launch_shape import LaunchShape
    from krn.runtime.compiled.specialization import Specialization


def checks(specialization: Specialization, values: Values | None) -> list[dict[str, Any]]:
    """Without values, what holds for every launch."""
    sites = sorted(
        specialization.instance.explain(values),
        key=lambda found: (found[0].span.source.name, found[0].span.line, found[0].span.column),
    )
    return [
        {
            "file": site.span.source.name,
            "line": site.span.line,
            "column": site.span.column,
            "text": site.span.text,
            "kind": site.kind,
            "proved": proved,
            "reason": reason,
        }
        for site, proved, reason in sites
    ]


def work_items(launch_shape: LaunchShape) -> dict[str, Any]:
    """Where bounds use earlier axes, `domain` is a box around the work-items, in which an axis may be `skewed`."""
    bounds, work = launch_shape.signature.bounds, launch_shape.work
    return {
        "count": _count(launch_shape, launch_shape.domain),
        "exact": work is None or work.is_exact,
        "bounds": [own.text for own in bounds],
        "skewed": [own.name for own, slopes in zip(bounds, launch_shape.slopes, strict=True) if any(slopes)],
    }


def _count(launch_shape: LaunchShape, part: Box | None) -> int:
    if part is None or launch_shape.is_empty:
        return 0
    return launch_shape.work.items_in(part) if launch_shape.work else volume(part)


def footprints(launch_shape: LaunchShape) -> dict[str, dict[str, Any]]:
    found, indirections = {}, launch_shape.specialization.indirections
    for own in launch_shape.signature.accessors:
        footprint = None if launch_shape.is_empty or own.mode == "push" else launch_shape.whole_footprints[own.name]
        found[own.name] = {
            "mode": own.mode,
            "type": str(own.element),
            "shape": None if own.mode == "push" else launch_shape.shapes[own.name],
            "reads": coalesce(disjoint(footprint.reads)) if footprint else (),
            "writes": coalesce(disjoint(footprint.writes)) if footprint else (),
            "indices_from": sorted(indirections[own.name].inputs) if own.name in indirections else [],
        }
    return found


def schedule(specialization: Specialization, setting: Setting, variant: Variant, sizes: Sizes) -> dict[str, Any]:
    chosen = specialization.scheduler(setting.device, variant, sizes)
    return {"device": setting.device.name, "loops": describe(chosen.nest), "notes": chosen.notes, "steps": chosen.steps}


def schedule_for_any(specialization: Specialization, setting: Setting) -> dict[str, Any]:
    """For a large launch, on row-major arrays that are all different."""
    return schedule(specialization, setting, variant_for_any(specialization, setting.check, setting.fast_math), Sizes())


def schedule_of_launch(
    launch_shape: LaunchShape, setting: Setting, capacities: Values, explanation: Explanation
) -> dict[str, Any]:
    """On ranks, that of the first one with work."""
    share: tuple[Any, ...] = ()
    if len(explanation.parts) > 1:
        rank = next(rank for rank, part in enumerate(explanation.parts) if part is not None)
        numbers = {own.name: number for number, own in enumerate(launch_shape.signature.accessors)}
        blocks = {numbers[own.name]: own.held[rank] for own in explanation.buffers}
        share = explanation.parts[rank], blocks, [numbers[own.name] for own in explanation.buffers if own.is_combined]
    code = preview(on_own_buffers(launch_shape, setting), {**launch_shape.values, **capacities}, {}, *share)
    return schedule(launch_shape.specialization, setting, *code)


def split(launch_shape: LaunchShape, explanation: Explanation) -> dict[str, Any]:
    parts: list[dict[str, Any]] = [
        {"items": part, "count": _count(launch_shape, part), "bytes_received": 0, "receives": []}
        for part in explanation.parts
    ]
    buffers = {
        own.name: {"bytes_moved": 0, "combined": own.is_combined, "has_ghosts": own.depends_on_data}
        for own in explanation.buffers
    }
    for own in explanation.transfers:
        parts[own.target]["receives"].append(
            {"name": own.buffer, "box": own.box, "from": own.source, "bytes": own.bytes}
        )
        parts[own.target]["bytes_received"] += own.bytes
        buffers[own.buffer]["bytes_moved"] += own.bytes
    return {
        "ranks": len(parts),
        "grid": explanation.grid,
        "unsplit": explanation.unsplit,
        "bytes_moved": explanation.bytes_moved,
        "buffers": buffers,
        "parts": parts,
        "excesses": excesses(explanation.excesses),
    }


def excesses(found: Sequence[Excess]) -> list[dict[str, Any]]:
    return [
        {
            "buffer": own.buffer,
            "rank": own.rank,
            "bytes": own.bytes,
            "share_bytes": own.share,
            "file": own.access.source.name,
            "line": own.access.line,
            "column": own.access.column,
            "text": own.access.text,
            "reason": own.reason,
        }
        for own in found
    ]
