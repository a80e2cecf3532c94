"""The values that a work-item keeps across barriers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import prod

from krn.compiler import build, ir
from krn.compiler.traverse import (
    MemoryAccess,
    accesses_in,
    assigned_in,
    blocks_of,
    defined_by,
    expressions_of,
    has_barrier,
    rewrite,
    used_in,
    variables_in,
    walk,
)
from krn.compiler.uniformity import variation
from krn.dsl.types import ElementType

_MAX_RECOMPUTED = 16
_READ, _WRITTEN = build.ZERO, build.ONE


def local_array(name: str, element: ElementType, *shape: ir.Expr | int) -> ir.Memory:
    extents = tuple(build.const(extent) if isinstance(extent, int) else extent for extent in shape)
    return ir.Memory(name, ir.Space.LOCAL, element, extents, build.dense_strides(extents))


class Carried:
    """A segment is the code between two barriers. What lives longer is computed again, or kept in an array.

    A uniform variable has two elements: each vector of a segment reads the first, and writes the second.
    """

    def __init__(self, kernel: ir.Kernel, slot: ir.Var) -> None:
        """`slot` numbers the group's work-items."""
        assert kernel.group
        self._size, self._slot = prod(kernel.group), slot
        ids = [var for axis in kernel.axes for var in (axis.var, axis.local_id)]
        totals = [total for accumulator in kernel.accumulators for total in accumulator.totals]
        self.variation = variation(kernel.body, [*ids, *totals])
        self._arrays: dict[ir.Var, ir.Memory] = {}
        self._uniform: set[ir.Var] = set()
        self._recipes: dict[ir.Var, tuple[ir.Let, ...]] = {}
        self._private: dict[ir.Memory, ir.Memory] = {}

        segments = list(_segments(kernel.body))
        users: dict[ir.Var | ir.Memory, set[int]] = defaultdict(set)
        for number, segment in enumerate(segments):
            memories = {each.place.memory for each in accesses_in(segment)}
            for used in used_in(segment) | assigned_in(segment) | memories:
                users[used].add(number)
        everywhere = {*ids, *kernel.scalars, *(axis.group_id for axis in kernel.axes)}
        everywhere |= {loop.var for loop in walk(kernel.body) if isinstance(loop, ir.For) and has_barrier(loop.body)}
        # After an early exit, the lanes of one vector may hold a uniform variable's old value and its new one.
        parts = any(
            isinstance(each, ir.Scope) and each.label in self.variation.divergent_labels and has_barrier(each.body)
            for each in walk(kernel.body)
        )
        for number, segment in enumerate(segments):
            for statement in segment:
                var = defined_by(statement)
                if isinstance(statement, ir.Allocate) and users[statement.memory] - {number}:
                    memory = statement.memory
                    self._private[memory] = local_array(memory.name, memory.element, *memory.extents, self._size)
                elif var and not self._recomputes(statement, everywhere) and users[var] - {number}:
                    self.add(var, varies=var in self.variation.varying or (var.mutable and parts))

    def add(self, var: ir.Var, varies: bool) -> None:
        self._arrays[var] = local_array(var.name, var.type, self._size if varies else 2)
        if not varies:
            self._uniform.add(var)

    def _recomputes(self, statement: ir.Statement, everywhere: set[ir.Var]) -> bool:
        """Indices are computed again, so that it stays plain which accesses are contiguous."""
        if not isinstance(statement, ir.Let) or statement.var.mutable or statement.var.type.is_float:
            return False
        inputs = variables_in(statement.value) - everywhere
        if not inputs <= self._recipes.keys():
            return False
        steps = {step for var in inputs for step in self._recipes[var]}
        if len(steps) >= _MAX_RECOMPUTED:
            return False
        self._recipes[statement.var] = (*steps, statement)
        return True

    def _place(self, var: ir.Var, element: ir.Expr) -> ir.Place:
        return ir.Place(self._arrays[var], (element if var in self._uniform else self._slot,))

    def restored(self, needed: set[ir.Var], defined: Iterable[ir.Var | None] = ()) -> ir.Block:
        needed = needed.difference(defined)
        recomputed = {step.var for var in needed & self._recipes.keys() for step in self._recipes[var]}
        lets = [steps[-1] for var, steps in self._recipes.items() if var in recomputed]
        return (*lets, *(ir.Load(var, self._place(var, _READ)) for var in self._arrays if var in needed))

    def through(self, body: ir.Block, end: ir.Label | None, present: ir.Expr) -> tuple[ir.Block, ir.Block]:
        """A segment as one work-item runs it, if it is `present`, and what the group then does once.

        The segment may leave early, for `end`.
        """
        body = rewrite(body, self._with_arrays)
        defined, assigned = set(map(defined_by, body)), assigned_in(body)
        inputs = self.restored(used_in(body) | assigned | variables_in(present), defined)
        new = [var for var in self._arrays if var in defined]
        changed = [var for var in self._arrays if var in assigned and var not in defined]
        body += self._saved(new)
        body = ((ir.Scope(end, body),) if end else body) + self._saved(changed)
        commits: list[ir.Statement] = []
        for var in (*new, *changed):
            if var in self._uniform:
                written = ir.Load(replace(var, mutable=False), self._place(var, _WRITTEN))
                commits += (written, ir.Store(self._place(var, _READ), written.var))
        return (*inputs, *(body if present == ir.TRUE else (ir.If(present, body),))), tuple(commits)

    def _saved(self, variables: list[ir.Var]) -> ir.Block:
        return tuple(ir.Store(self._place(var, _WRITTEN), var) for var in variables)

    def _with_arrays(self, statement: ir.Statement) -> ir.Block:
        if isinstance(statement, ir.Allocate) and statement.memory in self._private:
            return ()
        if isinstance(statement, MemoryAccess) and (array := self._private.get(statement.place.memory)):
            place = replace(statement.place, memory=array, indices=(*statement.place.indices, self._slot))
            return (replace(statement, place=place),)
        return (statement,)


def _segments(block: ir.Block) -> Iterator[ir.Block]:
    """In the order of the text. What the group evaluates once counts as a segment too."""
    segment: list[ir.Statement] = []
    for statement in block:
        if not has_barrier((statement,)):
            segment.append(statement)
            continue
        reads = [ir.If(expr, ()) for expr in expressions_of(statement)]
        if isinstance(statement, ir.Collective):
            yield (*segment, *reads)
            segment = [replace(statement, value=build.ZERO)]
            continue
        yield from (tuple(segment), tuple(reads))
        segment = []
        for inner in blocks_of(statement):
            yield from _segments(inner)
    yield tuple(segment)
