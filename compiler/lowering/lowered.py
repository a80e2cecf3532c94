"""A statement of the typed tree that holds IR, for kernels that the compiler derives from others.

Its accesses to buffers come without checks, and get the same ones as a user's.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from krn.compiler import build, ir
from krn.compiler.lowering import views
from krn.compiler.lowering.values import Stored, scalar_at
from krn.compiler.traverse import MemoryAccess, clone, map_blocks
from krn.dsl import tree
from krn.dsl.source import Span

if TYPE_CHECKING:
    from krn.compiler.lowering.expressions import ExpressionLowering


@dataclass(frozen=True, eq=False)
class Code:
    """A memory counts by its name, so that each access can have its own borders."""

    block: ir.Block
    variables: tuple[ir.Var, ...]  # that it uses but does not define
    memories: tuple[str | ir.Memory, ...]  # likewise buffers and arguments, and local arrays
    spans: tuple[Span, ...]  # by `ir.Place.site`


@dataclass(frozen=True, eq=False)
class Lowered(tree.Node):
    """A `Reduce` is an update in place unless its accessor is a `reduce`."""

    code: Code
    values: tuple[tree.Expr, ...]  # for each of the code's variables
    memories: tuple[tree.Accessor | tree.Variable, ...]  # for each of its memories


def splice(lowering: ExpressionLowering, node: Lowered) -> None:
    values = dict(zip(node.code.variables, map(lowering.shared, node.values), strict=True))
    _Splicer(lowering, node).block(clone(node.code.block, values))


class _Splicer:
    def __init__(self, lowering: ExpressionLowering, node: Lowered) -> None:
        self.lowering, self.out, self.node = lowering, lowering.out, node
        self.names = dict(zip(node.code.memories, node.memories, strict=True))

    def block(self, block: ir.Block) -> None:
        for statement in block:
            if isinstance(statement, MemoryAccess) and (name := self.name_of(statement.place.memory)):
                self.access(statement, name)
            else:
                self.out.emit(map_blocks(statement, self.nested))

    def nested(self, block: ir.Block) -> ir.Block:
        with self.out.into() as draft:
            self.block(block)
        return draft.block

    def name_of(self, memory: ir.Memory) -> tree.Accessor | tree.Variable | None:
        return self.names.get(memory.name if memory.space in (ir.Space.BUFFER, ir.Space.ARGUMENT) else memory)

    def access(self, access: MemoryAccess, name: tree.Accessor | tree.Variable) -> None:
        out, place = self.out, access.place
        if place.when != ir.TRUE:  # the check must be skipped too
            self.conditional_access(access, name)
        elif isinstance(name, tree.Variable):
            assert isinstance(access, ir.Load)
            out.emit(ir.Let(access.var, self.lowering.variables[name].read((*place.indices, *place.path))))
        elif isinstance(access, ir.Reduce) and name.mode != "reduce":
            self.update(access, name)
        elif isinstance(access, ir.Reduce) and not place.indices:
            out.emit(replace(access, place=ir.Place(self.lowering.views[name].memory, (), place.path)))
        else:
            (found,) = self.places(place, name, "read" if isinstance(access, ir.Load) else "write")
            out.emit(replace(access, place=found))

    def conditional_access(self, access: MemoryAccess, name: tree.Accessor | tree.Variable) -> None:
        out, plain = self.out, replace(access, place=replace(access.place, when=ir.TRUE))
        if not isinstance(plain, ir.Load | ir.Atomic):
            with out.when(access.place.when):
                self.access(plain, name)
            return
        result, found = out.let(plain.var.name, build.const(0, plain.var.type), mutable=True), replace(plain.var)
        with out.when(access.place.when):
            self.access(replace(plain, var=found), name)
            out.emit(ir.Assign(result, found))
        out.emit(ir.Let(plain.var, result))

    def update(self, update: ir.Reduce, accessor: tree.Accessor) -> None:
        out, type_ = self.out, scalar_at(accessor.element, update.place.path)
        loaded, stored = self.places(update.place, accessor, "read", "write")
        term = out.named("term", update.value)
        new = build.op(update.op, build.widened(out.load("old", type_, loaded)), term)
        out.emit(ir.Update(stored, build.cast(new, type_), update.op, build.cast(term, type_)))

    def places(self, place: ir.Place, accessor: tree.Accessor, *uses: views.Access) -> list[ir.Place]:
        view = self.lowering.views[accessor]
        view = replace(view, borders=view.borders or place.memory.borders)
        span = self.node.span if place.site is None else self.node.code.spans[place.site]
        found = views.element(self.out, view, place.indices, accessor.element, span, uses[0])
        assert isinstance(found.holder, Stored)
        return [found.holder.place(place.path, found.when, use) for use in uses]
