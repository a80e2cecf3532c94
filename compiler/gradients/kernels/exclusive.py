"""Finds the updates whose element no other work-item may touch, beyond those that the kernel's own analysis finds.

An update races with a plain access, and with an update by another operator. So a work-item that also makes one of those
has the element to itself, and its update is a plain store: `y[p[i]] *= y[p[i]]`. So is one whose index keeps work-items
apart in a larger box than the domain, as `y * W + x` does for `x in max(y - 2, 0)..min(y + 3, W)`.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import islice, product

from krn.compiler import ir
from krn.compiler.analysis.injective import Injectivity
from krn.compiler.gradients.kernels.model import storage
from krn.compiler.passes.updates import accesses_with_updates, updates_in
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

_MAX_BOXES = 16


def exclusive_updates(kernel: ir.Kernel) -> set[int]:
    """Their `id`s."""
    return _apart_in_a_box(kernel) | (set() if has_barrier(kernel.body) else _beside_other_accesses(kernel))


def _apart_in_a_box(kernel: ir.Kernel) -> set[int]:
    options = (
        [replace(own, begin=begin, end=end) for begin in _bounds(own.begin, "max") for end in _bounds(own.end, "min")]
        for own in kernel.axes
    )
    proofs = [Injectivity(replace(kernel, axes=axes)) for axes in islice(product(*options), _MAX_BOXES)]
    found = set[int]()
    for updates in updates_in(kernel.body).values():
        if any(proof.holds_for([own.place for own in updates]) for proof in proofs):
            found.update(map(id, updates))
    return found


def _bounds(edge: ir.Expr, op: str) -> Iterator[ir.Expr]:
    """Each operand of a `min` is an end too, and each of a `max` a begin."""
    if isinstance(edge, ir.Op) and edge.name == op:
        for arg in edge.args:
            yield from _bounds(arg, op)
    else:
        yield edge


def _beside_other_accesses(kernel: ir.Kernel) -> set[int]:
    """The kernel has no exits, so all statements of the blocks around an update run whenever it does."""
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
