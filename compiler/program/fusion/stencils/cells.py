"""A scalar that each turn computes on the device, as in `let pulse = sin(f32(t));`, is computed where it is used."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from krn.compiler import build, ir
from krn.compiler.formula import Formula
from krn.compiler.nest.model import Refused
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.program import host
from krn.compiler.program.fusion.binding import buffers_in
from krn.compiler.program.fusion.context import Context
from krn.compiler.traverse import accesses_in, clone, rewrite
from krn.dsl.types import Scalar

Branches = tuple[Formula, ...]  # the conditions of the host's that enclose a statement


@dataclass(frozen=True)
class _Definition:
    block: ir.Block  # assigns `result`
    result: ir.Var
    branches: Branches


class Cells:
    def __init__(self, context: Context, is_loop: bool) -> None:
        """A chain has no turn after it that could leave the values in their cells, so it keeps them there."""
        self._views, self._definitions = context.names.views, dict[str, _Definition]()
        cells = (own for own in context.program.temporaries if is_loop and own.is_cell and not own.axes)
        self._types = {own.name: own.element for own in cells if isinstance(own.element, Scalar)}
        self._inputs: set[str] = set()

    @property
    def names(self) -> Collection[str]:
        """Of those that the pipeline does not store."""
        return self._definitions.keys()

    def stale(self, live: Collection[str]) -> list[str]:
        """Those that a last turn of the launches must set. Raises `Refused` if it might not."""
        found = [name for name in self.names if name in live]
        if some := [name for name in found if self._definitions[name].branches]:
            raise Refused(f"only some turns set {some[0]}")
        return found

    def _cell(self, statement: ir.Statement) -> str | None:
        view = self._views.get(statement.place.memory) if isinstance(statement, ir.Load | ir.Store) else None
        return view.buffer if view and view.buffer in self._types else None

    def _buffers(self, block: ir.Block) -> set[str]:
        return {self._views[memory].buffer for memory in buffers_in(block, ir.Load, ir.Store)}

    def fill(self, fill: host.Fill, branches: Branches) -> bool:
        """Whether it is of such a scalar."""
        if (type_ := self._types.get(fill.buffer)) is None or isinstance(fill.value, tuple):
            return False
        result = ir.Var(fill.buffer, type_, mutable=True)
        value = build.const(0 if fill.value is None else fill.value, type_)
        self._definitions[fill.buffer] = _Definition((ir.Assign(result, value),), result, branches)
        return True

    def inlined(self, body: ir.Block, branches: Branches, is_scalar: bool) -> ir.Block:
        """A launch's body without the cells that are known. One of a single work-item may define more."""
        stored = {self._cell(own) for own in accesses_in(body) if isinstance(own, ir.Store)}

        def computed(load: ir.Statement) -> ir.Block:
            cell = self._cell(load)
            if not isinstance(load, ir.Load) or cell in stored or not (own := self._definitions.get(cell or "")):
                return (load,)
            if branches[: len(own.branches)] != own.branches:
                raise Refused(f"reads {cell}, which only some turns set")
            value = ir.Var(own.result.name, own.result.type, mutable=True)
            start, end = ir.Let(value, build.const(0, value.type)), build.select(load.place.when, value, 0)
            return start, *clone(own.block, {own.result: value}), ir.Let(load.var, end)

        body = rewrite(body, computed)
        for store in body if is_scalar else ():
            if isinstance(store, ir.Store) and store.place.when == ir.TRUE and (cell := self._cell(store)):
                self._define(cell, store, body, branches)
                body = tuple(own for own in body if own is not store)
        return body

    def _define(self, cell: str, store: ir.Store, body: ir.Block, branches: Branches) -> None:
        def kept(own: ir.Statement) -> ir.Block:
            is_effect = isinstance(own, ir.Store) and own.place.memory.space == ir.Space.BUFFER
            return (ir.Assign(result, store.value),) if own is store else () if is_effect else (own,)

        result = ir.Var(cell, store.value.type, mutable=True)
        self._definitions[cell] = _Definition(block := simplify_block(rewrite(body, kept)), result, branches)
        self._inputs |= self._buffers(block)

    def verify(self, bodies: Iterable[ir.Block], changed: Collection[str]) -> None:
        """Raises `Refused` unless each depends only on the turn, and on buffers that the loop leaves alone."""
        if found := sorted(self._inputs.union(*map(self._buffers, bodies)) & set(self.names)):
            raise Refused(f"the scalar {found[0]} is carried from one turn to the next")
        if found := sorted(self._inputs.intersection(changed)):
            raise Refused(f"each turn computes a scalar from {found[0]}")
