"""Lays the local arrays whose size a launch fixes side by side in the group's dynamic local memory."""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.formula import Formula
from krn.compiler.lowering.kernel import formula_of
from krn.compiler.traverse import replace_memories
from krn.dsl.layout import size_of

_ALIGNMENT = 16


def _dynamic(kernel: ir.Kernel) -> list[ir.Memory]:
    return [memory for memory in kernel.locals if not all(isinstance(n, ir.Const) for n in memory.extents)]


def place_dynamic_locals(kernel: ir.Kernel) -> ir.Kernel:
    offset: ir.Expr = build.ZERO
    placed = {}
    for memory in _dynamic(kernel):
        placed[memory] = replace(memory, dynamic_offset=offset)
        size = build.mul(build.product(memory.extents), size_of(memory.element))
        offset = build.add(offset, build.op("and", build.add(size, _ALIGNMENT - 1), -_ALIGNMENT))
    return replace_memories(kernel, placed) if placed else kernel


def dynamic_local_bytes(kernel: ir.Kernel) -> Formula:
    """Exact, so that a size that would wrap is refused as too large."""
    sizes = [("mul", size_of(memory.element), *map(formula_of, memory.extents)) for memory in _dynamic(kernel)]
    padded = [("mul", ("div", ("add", size, _ALIGNMENT - 1), _ALIGNMENT), _ALIGNMENT) for size in sizes]
    return ("add", *padded) if padded else 0
