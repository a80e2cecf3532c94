"""Finds the updates whose element no other work-item may touch, whatever the indices are.

An update races with a plain access, and with an update by another operator. So a work-item that also makes one of those
has the element to itself, and its update is a plain store: `y[p[i]] *= y[p[i]]`.
"""

from __future__ import annotations

from collections.abc import Hashable

from krn.compiler import ir
from krn.compiler.gradients.kernels.model import storage
from krn.compiler.passes.updates import accesses_with_updates
from krn.compiler.traverse import (
    MemoryAccess,
    accesses_in,
    assigned_in,
    blocks_of,
    has_barrier,
    map_place,
    place_expressions,
    substitute,
    variables_in,
    walk,
)


def exclusive_updates(kernel: ir.Kernel) -> set[int]:
    """Their `id`s. The kernel has no exits, so all statements of the blocks around one run whenever it does."""
    if has_barrier(kernel.body):
        return set()
    elements, found = _Elements(kernel.body), set[int]()
    plain = {own.var for own in accesses_with_updates(kernel) if isinstance(own, ir.Load)}  # not an update's own

    def visit(block: ir.Block, around: dict[Hashable, set[str]]) -> None:
        """`around` has the operators that surely meet each element, with "" for a plain access."""
        here, updates = dict(around), list[tuple[ir.Update, Hashable]]()
        for own in block:
            is_counted = own.var in plain if isinstance(own, ir.Load) else isinstance(own, ir.Store)
            if is_counted and isinstance(own, MemoryAccess) and (element := elements.of(own.place)):
                here[element] = here.get(element, set()) | {own.op if isinstance(own, ir.Update) else ""}
                updates += [(own, element)] if isinstance(own, ir.Update) else []
        found.update(id(own) for own, element in updates if len(here[element]) > 1)
        for inner in (inner for own in block for inner in blocks_of(own)):
            visit(inner, here)

    visit(kernel.body, {})
    return found


class _Elements:
    """Value numbering, so that `p[i]` is one index however often it is loaded."""

    def __init__(self, body: ir.Block) -> None:
        self._assigned, self._same = assigned_in(body), dict[ir.Var, ir.Expr]()
        written = {storage(own.place.memory) for own in accesses_in(body) if not isinstance(own, ir.Load)}
        firsts = dict[Hashable, ir.Var]()
        for own in walk(body):
            key: Hashable = None
            if isinstance(own, ir.Let) and self._assigned.isdisjoint((own.var, *variables_in(own.value))):
                key = substitute(own.value, self._same)
            elif isinstance(own, ir.Load) and storage(own.place.memory) not in written:
                key = (element := self.of(own.place)) and (element, own.place.memory.borders)
            if key and isinstance(own, ir.Let | ir.Load):
                self._same[own.var] = firsts.setdefault(key, own.var)

    def of(self, place: ir.Place) -> Hashable:
        """Equal for places that are surely the same. None if a variable may change it."""
        if not self._assigned.isdisjoint(variables_in(*place_expressions(place))):
            return None
        own = map_place(place, lambda expr: substitute(expr, self._same))
        return storage(place.memory), own.indices, own.path, own.when
