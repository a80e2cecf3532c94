"""A scheduled nest in a few plain lines, for `krn explain` and for tests."""

from __future__ import annotations

from collections.abc import Iterator

from krn.compiler import ir
from krn.compiler.nest.model import WHOLE, Axis, Binding, Loop, Nest, Node, Stage
from krn.compiler.printer import show
from krn.compiler.traverse import rewrite

_ROLES = {"vector": "lanes", "unroll": "copies", "thread": "threads"}


def describe(nest: Nest, *, with_bodies: bool = False) -> list[str]:
    return [line for phase in nest.phases for line in _lines(phase, "", with_bodies)]


def _lines(node: Node, indent: str, with_bodies: bool) -> Iterator[str]:
    if isinstance(node, Stage):
        yield indent + _stage(node)
        if with_bodies:
            yield from (f"{indent}    {line}" for line in _body(node))
    elif node.replays:
        yield "only if a check has failed: the checks again, in order"
    else:
        kind = "in order" if any(axis.ordered for axis in node.axes) else "in parallel"
        axes = ", ".join(_tiled(node, axis) for axis in node.axes)
        yield indent + (f"{kind} over {axes}" if axes else "once")
        for child in node.children:
            yield from _lines(child, indent + "  ", with_bodies)


def _body(stage: Stage) -> Iterator[str]:
    def lines(block: ir.Block) -> list[str]:
        return show(rewrite(block, lambda each: () if isinstance(each, ir.Line) else (each,))).splitlines()

    yield from lines(stage.body)
    if stage.interior:
        box = zip(stage.axes, stage.interior.bounds, strict=True)
        yield "or, for " + ", ".join(f"{axis.name} in {show(begin)}..{show(end)}" for axis, (begin, end) in box)
        yield from lines(stage.interior.body)


def _tiled(loop: Loop, axis: Axis) -> str:
    size = loop.tile(axis)
    return axis.name if size == 1 else f"{axis.name} (whole)" if size == WHOLE else f"{axis.name} (tiles of {size})"


def _stage(stage: Stage) -> str:
    facts = []
    if staging := stage.staging:
        rows, columns = ", ".join(staging.rows), ", ".join(staging.columns)
        facts.append(f"product over {staging.loop} of {rows} by {columns}, {staging.depth} steps at a time")
        facts += [f"{staging.units} instructions"] * bool(staging.units)
    facts += map(_binding, stage.bindings)
    facts += ["loads pass through transposed tiles"] * stage.transposes
    facts += ["common loads are fetched once for a tile"] * stage.broadcasts
    facts += (f"{loop} has at most {trips} steps" for loop, trips in stage.lengths)
    facts += ["borders apart"] * bool(stage.interior)
    axes = f" over {', '.join(axis.name for axis in stage.axes)}" if stage.axes else ""
    return f"{stage.name}{axes}: {'; '.join(facts) or 'one point at a time'}"


def _binding(binding: Binding) -> str:
    return f"{binding.count or ''} {_ROLES[binding.role]} along {binding.axis}".lstrip()
