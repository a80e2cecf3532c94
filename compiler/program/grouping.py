"""Gathers the statements that run on the device into as few blocks of one work-item as it can.

A launch costs as much as thousands of operations, so a cheap `let` is rematerialised: each kernel that uses it computes
it again. The host's own statements move up past a block that does not depend on them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations

from krn.compiler import ir
from krn.compiler.program import trees
from krn.compiler.program.integers import is_formula, may_divide_by_zero
from krn.compiler.program.names import Names
from krn.compiler.program.placement import Placement
from krn.compiler.program.trees import Named
from krn.dsl import tree
from krn.dsl.traverse import Part, Tree, walk
from krn.dsl.types import BOOL, Array, Scalar

_MAX_RECOMPUTED_PARTS = 48
_CHEAP = (
    tree.Constant | tree.Name | tree.Variable | tree.Accessor | tree.Field | tree.Cast | tree.Chain | tree.Conditional
    | tree.Logical
)  # fmt: skip
Definition = tree.Let | tree.LetView


def group(block: tree.Block, names: Names, placement: Placement) -> tree.Block:
    return _Grouper(names, placement).block(block)


def may_share_a_kernel(names: Names, mentioned: Iterable[Named]) -> bool:
    """A kernel's operands must not overlap in part."""
    accessors = [own for own in mentioned if isinstance(own, tree.Accessor) and own.dims != (None,)]
    pairs = (pair for pair in combinations(accessors, 2) if names.root(pair[0]) is names.root(pair[1]))
    return all({own.mode for own in pair} == {"read"} for pair in pairs)


class _Grouper:
    def __init__(self, names: Names, placement: Placement) -> None:
        self.names, self.placement = names, placement
        self.recomputed: dict[Named, Definition] = {}
        self.costs: dict[Named, int] = {}

    def block(self, block: tree.Block) -> tree.Block:
        self.choose_recomputed(block)
        placement, out, pending, mentioned = (
            self.placement,
            list[tree.Statement](),
            list[tree.Statement](),
            set[Named](),
        )
        owners = set[str]()

        def flush() -> None:
            if any(not self.is_recomputed(own) for own in pending):
                out.append(self.scalar_stage(pending))
            pending.clear()
            mentioned.clear()
            owners.clear()

        def add(node: tree.Statement) -> None:
            own = self.closure(node)
            if not may_share_a_kernel(self.names, mentioned | own) or len(owners | self.owners([node])) > 1:
                flush()
            pending.append(node)
            mentioned.update(own)
            owners.update(self.owners([node]))

        for node in block:
            if isinstance(node, tree.Buffer | tree.Alias):
                out.append(node)
            elif node in placement.structure:
                flush()
                out.append(self.structure(node, out))
            elif placement.is_on_host(node):
                may_fault = may_divide_by_zero(node) or any(isinstance(own, tree.Assert) for own in walk(node))
                if may_fault or not mentioned.isdisjoint(trees.changed_in(node)):
                    flush()
                out.append(node)
            elif isinstance(node, tree.Let) and node.variable in placement.needed:
                value = trees.initial_value(node)
                if is_formula(value):
                    flush()
                    out.append(replace(node, value=self.fetched(value, value, out)))
                    continue
                cell: Named = replace(node.variable)
                if isinstance(value, tree.Element) and value.accessor in self.names.cells and not value.indices:
                    cell = value.accessor
                elif isinstance(cell, tree.Variable):
                    placement.device.add(cell)
                    add(replace(node, variable=cell))
                flush()
                out.append(tree.Fetch(node.span, node.variable, cell))
            else:
                add(node)
        flush()
        return tuple(out)

    def structure(self, node: tree.Statement, out: list[tree.Statement]) -> tree.Statement:
        sizes, span = self.placement.sizes_of(node), node.span
        match node:
            case tree.If(_, ((condition, then),), otherwise):
                return tree.If(span, ((self.fetched(condition, sizes, out), self.block(then)),), self.block(otherwise))
            case tree.For(_, range_, body):
                return tree.For(span, self.fetched(range_, sizes, out), self.block(body))
            case tree.While(_, condition, body):
                head: list[tree.Statement] = []
                condition = self.fetched(condition, sizes, head)
                if head:
                    head.append(trees.when(tree.Builtin(span, BOOL, "not", (condition,)), tree.Jump(span, "break")))
                return tree.While(
                    span, tree.Constant(span, BOOL, True) if head else condition, (*head, *self.block(body))
                )
            case tree.Over():
                node = self.fetched(node, sizes, out)
                return replace(node, body=(*map(_rounded, self.prologue(node)), *node.body))
            case tree.Launch():
                return replace(node, prologue=tuple(map(_rounded, self.prologue(node))))
        return node

    def fetched(self, root: Tree, sizes: object, out: list[tree.Statement]) -> Tree:
        """With copies on the host in place of those variables in `sizes` that lie on the device."""
        copies: dict[Named, Named] = {}
        for variable in trees.variables_in(sizes):
            if variable in self.placement.device:
                copies[variable] = copy = replace(variable, mutable=False)
                out.append(tree.Fetch(variable.span, copy, variable))
        return trees.substitute(root, copies)

    def scalar_stage(self, statements: list[tree.Statement]) -> tree.Over:
        kept, used = list[tree.Statement](), set[Named]()
        for node in reversed(statements):
            if not self.is_recomputed(node) or (isinstance(node, tree.Let) and node.variable in used):
                kept.append(node)
                used |= self.closure(node)
        body = tuple(reversed(kept))
        (program,) = self.owners(body) or {self.names.program_at(body[0].span)}
        return tree.Over(body[0].span, program, (), None, (*self.prologue(body), *body))

    def owners(self, statements: Sequence[tree.Statement]) -> set[str]:
        """The programs whose names a fault in these must report."""
        harmless = (
            isinstance(own, trees.Reset) or (isinstance(own, tree.Let) and self.is_cheap(own)) for own in statements
        )
        return {self.names.program_at(own.span) for own, skip in zip(statements, harmless, strict=True) if not skip}

    def is_recomputed(self, node: tree.Statement) -> bool:
        """A span is too, but also stays where it is, to have its bounds checked."""
        return isinstance(node, tree.Let) and node.variable in self.recomputed

    def prologue(self, root: object) -> tuple[Definition, ...]:
        found: dict[Named, Definition] = {}

        def add(names: list[Named]) -> None:
            for name in names:
                if name in self.recomputed and name not in found:
                    add(trees.free_names(self.recomputed[name]))
                    found[name] = self.recomputed[name]

        add(trees.free_names(root))
        return tuple(found.values())

    def closure(self, node: tree.Statement) -> set[Named]:
        return set(trees.names_in((node, self.prologue(node))))

    def choose_recomputed(self, block: tree.Block) -> None:
        """A `let` must be cheap, and what it uses must not change before its last use."""
        for node in block:
            if isinstance(node, tree.Let) and node.variable in self.placement.device and self.is_cheap(node):
                self.costs[node.variable] = sum(self.costs.get(own, 1) for own in walk(node.value))  # type: ignore[call-overload]
                if self.costs[node.variable] > _MAX_RECOMPUTED_PARTS:
                    del self.costs[node.variable]
        if not any(
            isinstance(own, tree.LetView) or (isinstance(own, tree.Let) and own.variable in self.costs) for own in block
        ):
            return
        last_use: dict[Named, int] = {}
        next_change: dict[Named, int] = {}  # the first statement that cannot compute it beforehand from the old value
        for at, node in reversed(list(enumerate(block))):
            used, end = list(trees.names_in(node)), at
            if isinstance(node, tree.LetView) and isinstance(node.view, tree.Slice):
                self.recomputed[node.accessor], end = node, last_use.get(node.accessor, at)
            elif isinstance(node, tree.Let) and node.variable in self.costs:
                last = last_use.get(node.variable, at)
                if all(next_change.get(self.names.root(own), len(block)) > last for own in used):
                    self.recomputed[node.variable], end = node, last
            last_use |= {name: max(end, last_use.get(name, end)) for name in used}
            first = at + (node not in self.placement.structure)
            next_change |= {self.names.root(name): first for name in trees.changed_in(node)}

    def is_cheap(self, node: tree.Let) -> bool:
        """And free of faults."""

        def is_cheap(part: Part) -> bool:
            if isinstance(part, tree.Typed) and isinstance(part.type, Array):
                return False
            if isinstance(part, tree.Element):
                return not part.indices and part.accessor not in self.names.slices
            if isinstance(part, tree.Builtin):
                return part.name not in ir.APPROXIMATE
            if isinstance(part, tree.Link):
                return part.op != "mod" or not (isinstance(part.type, Scalar) and part.type.is_float)
            return isinstance(part, _CHEAP)

        return not node.variable.mutable and all(map(is_cheap, walk(node.value))) and not may_divide_by_zero(node)


def _rounded(node: Definition) -> Definition:
    """A kernel must treat it as it would a parameter, and so must not see that it is a product."""
    if isinstance(node, tree.Let) and node.value and isinstance(type_ := node.value.type, Scalar) and type_.is_float:
        return replace(node, value=tree.Builtin(node.span, type_, "rounded", (node.value,)))
    return node
