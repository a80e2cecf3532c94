"""Which axis the lanes run along, and which one needs tiles."""

from __future__ import annotations

from krn.backends.cpu.lowering.plan import fixed_extent, usual_body
from krn.compiler import ir
from krn.compiler.nest.strides import Stride, Strides, buffer_accesses

_SHORT = 8
# About how many times longer than a contiguous one an access takes.
_COST = {
    Stride.ZERO: 1, Stride.UNIT: 1, Stride.NEAR: 3, Stride.CONSTANT: 5, Stride.ROW: 6, Stride.SCATTERED: 6,
}  # fmt: skip


def choose_axes(kernel: ir.Kernel) -> tuple[ir.Axis, ir.Axis | None]:
    if len(kernel.axes) == 1:
        return kernel.axes[0], None
    body = usual_body(kernel)
    accesses = list(buffer_accesses(body))
    patterns: dict[ir.Axis, list[Stride]] = {}
    for axis in reversed(kernel.axes):
        strides = Strides(body, axis.var)
        patterns[axis] = [strides.of(access.place) for access, _ in accesses]

    def cost(axis: ir.Axis) -> float:
        total = 1.0
        for (access, weight), pattern in zip(accesses, patterns[axis], strict=True):
            is_load = isinstance(access, ir.Load)
            total += weight * (1 if is_load else 2) * (_COST[pattern] if is_load or pattern != Stride.ZERO else 3)
        # The last axis is the one that its author expects to be long.
        return total * (1 if axis is kernel.axes[-1] else 1.1) * (8 if _is_short(axis) else 1)

    along = min(patterns, key=cost)
    for axis, own in patterns.items():
        crosses = any(
            far in (Stride.ROW, Stride.CONSTANT, Stride.NEAR) and near == Stride.UNIT
            for far, near in zip(patterns[along], own, strict=True)
        )
        if crosses:
            return along, axis
    return along, None


def _is_short(axis: ir.Axis) -> bool:
    extent = fixed_extent(axis)
    return extent is not None and extent < _SHORT
