"""The part of a buffer at indices that a launch's scalars give, such as `history[t - 1]`.

A temporary that stands for a part leaves those axes out. So its cost does not grow with the turns of the loop around.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias, TypeVar

from krn.compiler import build, ir
from krn.compiler.borders import bordered_expression
from krn.compiler.gradients.kernels.model import Range, over_elements

Part: TypeAlias = tuple[ir.Expr | None, ...]  # for each axis its index, or None for all of it
_Item = TypeVar("_Item")


def on_free_axes(part: Part, items: Iterable[_Item]) -> tuple[_Item, ...]:
    return tuple(item for index, item in zip(part, items, strict=False) if index is None)


def index_taken(place: ir.Place, axis: int) -> ir.Expr:
    """After the border's rule. It is outside the axis if there is no such element."""
    index, rules = place.indices[axis], place.memory.borders
    is_mapped = rules and rules[axis] != "zero"
    return bordered_expression(rules[axis], index, place.memory.extents[axis]) if is_mapped else index


def over_part(memory: ir.Memory, part: Part) -> tuple[tuple[Range, ...], tuple[ir.Expr, ...], ir.Expr]:
    """A domain with a work-item for each element, its indices in the buffer, and whether the part exists."""
    domain, indices = over_elements(memory)
    inside = (build.op("inside", index, n) for index, n in zip(part, memory.extents, strict=True) if index is not None)
    indices = tuple(own if index is None else index for own, index in zip(indices, part, strict=True))
    return on_free_axes(part, domain), indices, build.all_of(inside)
