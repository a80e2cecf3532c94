"""What each `border` rule makes of an index past the edge."""

from __future__ import annotations

from krn.compiler import build, ir
from krn.compiler.writer import Writer
from krn.dsl.types import Border


def bordered_index(out: Writer, rule: Border, index: ir.Expr, extent: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """The index to load from, and whether there is anything to load. The axis is not empty, except under `zero`."""
    inside = build.op("inside", index, extent)
    if rule == "zero":
        return index, inside
    if rule == "clamp":
        return build.clamp(index, 0, build.sub(extent, 1)), ir.TRUE
    # Division is slow, so only what is past the edge pays for it.
    mapped = out.let("wrapped" if rule == "wrap" else "mirrored", index, mutable=True)
    with out.when(build.negate(inside)):
        if rule == "wrap":
            out.emit(ir.Assign(mapped, build.op("mod", index, extent)))
        else:
            period = build.mul(build.sub(extent, 1), 2)
            phase = out.let("phase", build.op("mod", index, period))
            out.emit(ir.Assign(mapped, build.op("min", phase, build.sub(period, phase))))
    return out.let("index", mapped), ir.TRUE


def bordered_expression(rule: Border, index: ir.Expr, extent: ir.Expr) -> ir.Expr:
    """As `bordered_index`, but as one expression, which can be shared. Not for `zero`."""
    if rule == "clamp":
        return build.clamp(index, 0, build.sub(extent, 1))
    period = extent if rule == "wrap" else build.mul(build.sub(extent, 1), 2)
    phase = build.op("mod", index, period)
    beyond = phase if rule == "wrap" else build.op("min", phase, build.sub(period, phase))
    return build.select(build.op("inside", index, extent), index, beyond)
