"""What a block does to memory, and which of its statements may therefore be moved, repeated or dropped."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Set
from functools import cached_property

from krn.compiler import build, ir
from krn.compiler.checks.faults import FAULTED
from krn.compiler.linear import Definitions, Linear
from krn.compiler.nest.model import Refused, Temporary
from krn.compiler.traverse import (
    MemoryAccess,
    accesses_in,
    assigned_in,
    changing_in,
    defined_in,
    exits_of,
    has_barrier,
    is_fault_path,
    map_blocks,
    rewrite,
    usual_statements,
    variables_in,
    walk,
)
from krn.dsl.types import I64

Effect = ir.Store | ir.Atomic | ir.Reduce
MAX_LOOPS = 12  # in a stage; more would take long to schedule


def accumulators_of(kernel: ir.Kernel) -> frozenset[ir.Var]:
    return frozenset(total for accumulator in kernel.accumulators for total in accumulator.totals)


def storage(kernel: ir.Kernel, memory: ir.Memory) -> Hashable:
    """Equal for two memories that may be one array."""
    return (memory.element, len(memory.extents)) if kernel.aliased and memory.space == ir.Space.BUFFER else memory


def _is_shared(memory: ir.Memory) -> bool:
    return memory.space != ir.Space.PRIVATE


def writes_in(block: ir.Block) -> list[Effect]:
    """To memory that is not private, and not on a fault's path."""
    return [each for each in usual_statements(block) if isinstance(each, Effect) and _is_shared(each.place.memory)]


def written(kernel: ir.Kernel, block: ir.Block) -> set[Hashable]:
    return {storage(kernel, write.place.memory) for write in writes_in(block)}


def loaded(kernel: ir.Kernel, block: ir.Block) -> set[Hashable]:
    return {storage(kernel, load.place.memory) for load in usual_statements(block) if isinstance(load, ir.Load)}


def has_effect(kernel: ir.Kernel, block: ir.Block) -> bool:
    """Whether a user could tell if it ran twice, or not at all. A failed check does not count."""
    return (
        any(isinstance(own, ir.Reduce) or not isinstance(own.place.memory, Temporary) for own in writes_in(block))
        or not accumulators_of(kernel).isdisjoint(assigned_in(block))
        or has_barrier(block)
    )


def has_loop(block: ir.Block) -> bool:
    return any(isinstance(statement, ir.For | ir.Loop) for statement in usual_statements(block))


def definition(value: ir.Expr, block: ir.Block) -> ir.Expr:
    """Looks through the block's names for a value."""
    lets = {each.var: each.value for each in walk(block) if isinstance(each, ir.Let) and not each.var.mutable}
    while isinstance(value, ir.Var) and value in lets:
        value = lets[value]
    return value


def carried_by(kernel: ir.Kernel, statement: ir.Statement) -> list[ir.Var]:
    """The variables from outside that it assigns, in the order of the text, without the kernel's accumulators."""
    own = defined_in((statement,)) | accumulators_of(kernel)
    assigned = (each.var for each in walk((statement,)) if isinstance(each, ir.Assign))
    return list(dict.fromkeys(var for var in assigned if var not in own))


def changed_arrays(block: ir.Block) -> set[ir.Memory]:
    """The private arrays from outside that it stores to."""
    own = {statement.memory for statement in walk(block) if isinstance(statement, ir.Allocate)}
    stored = {each.place.memory for each in accesses_in(block) if not isinstance(each, ir.Load)}
    return {memory for memory in stored if not _is_shared(memory)} - own


def without_effects(kernel: ir.Kernel, block: ir.Block, unknown: Callable[[ir.Var], ir.Statement]) -> ir.Block:
    """Faults' paths go too. `unknown` defines the result of an atomic."""
    totals = accumulators_of(kernel)

    def quiet(statement: ir.Statement) -> ir.Block:
        if isinstance(statement, ir.Atomic):
            return (unknown(statement.var),)
        is_dropped = (
            (isinstance(statement, Effect) and _is_shared(statement.place.memory))
            or (isinstance(statement, ir.Assign) and statement.var in totals)
            or is_fault_path(statement)
        )
        return () if is_dropped else (statement,)

    return rewrite(block, quiet)


# A stage's body as a tree: the branches that hold loops are its inner nodes, and all other statements its leaves.


def _is_inner_node(statement: ir.Statement) -> bool:
    return isinstance(statement, ir.If) and has_loop((statement,))


def leaves(block: ir.Block) -> Iterator[ir.Statement]:
    for statement in block:
        if isinstance(statement, ir.If) and _is_inner_node(statement):
            yield from leaves(statement.then + statement.otherwise)
        else:
            yield statement


def map_leaves(block: ir.Block, function: Callable[[int, ir.Statement], ir.Block]) -> ir.Block:
    """`function` gets each leaf with its position among `leaves(block)`."""
    position = -1

    def visit(statements: ir.Block) -> ir.Block:
        nonlocal position
        result: list[ir.Statement] = []
        for statement in statements:
            if _is_inner_node(statement):
                result.append(map_blocks(statement, visit))
            else:
                position += 1
                result += function(position, statement)
        return tuple(result)

    return visit(block)


def loops_in(block: ir.Block) -> list[ir.For]:
    """The outermost ones, where steps can reach them."""
    loops = (leaf for leaf in leaves(block) if isinstance(leaf, ir.For))
    return [loop for loop in loops if not loop.fold or loop.fold.kind != "seldom"]


def find_loop(block: ir.Block, name: str) -> tuple[int, ir.For]:
    for position, leaf in enumerate(leaves(block)):
        if isinstance(leaf, ir.For) and leaf.var.name == name:
            return position, leaf
    raise Refused(f"loop {name} is inside another loop, or behind an early exit")


def in_place_of(block: ir.Block, position: int, statements: ir.Block, keep_rest: bool = True) -> ir.Block:
    """The block with one leaf replaced."""
    return map_leaves(
        block, lambda at, leaf: statements if at == position else (leaf,) if at < position or keep_rest else ()
    )


def path_to(block: ir.Block, loop: ir.For) -> tuple[ir.Block, list[ir.Expr]]:
    """The statements that run before one of `loops_in(block)`, and the conditions under which it runs."""
    for position, statement in enumerate(block):
        if statement is loop:
            return block[:position], []
        if isinstance(statement, ir.If):
            for inner, condition in (
                (statement.then, statement.condition),
                (statement.otherwise, build.negate(statement.condition)),
            ):
                if any(leaf is loop for leaf in leaves(inner)):
                    before, conditions = path_to(inner, loop)
                    return block[:position] + before, [condition, *conditions]
    raise AssertionError("the loop is not in the block")


# Dependences between a loop's iterations


class Iterations:
    """Which elements the iterations of one loop touch."""

    def __init__(self, kernel: ir.Kernel, context: ir.Block, loop: ir.For) -> None:
        """`context` is a block that holds the loop."""
        self._kernel, self._context, self._loop = kernel, context, loop
        self._changing = changing_in(loop)
        self._accesses = [each for each in usual_statements(loop.body) if isinstance(each, MemoryAccess)]

    @cached_property
    def definitions(self) -> Definitions:
        return Definitions(self._context, self._kernel.scalars)

    def accesses_to(self, memory: ir.Memory) -> list[MemoryAccess]:
        own = storage(self._kernel, memory)
        return [access for access in self._accesses if storage(self._kernel, access.place.memory) == own]

    def is_invariant(self, *exprs: ir.Expr) -> bool:
        return self._changing.isdisjoint(variables_in(*exprs))

    def forms(self, place: ir.Place) -> tuple[Linear[ir.Expr], ...]:
        return tuple(map(self.definitions.form, place.indices))

    def keeps_apart(self, memory: ir.Memory) -> bool:
        """Whether no two iterations touch one element of a memory."""
        var = self._loop.var
        return any(
            len(set(forms)) == 1
            and 0 < abs(forms[0].coefficient(var)) < 1 << 16
            and self.is_invariant(*forms[0].without(var).terms)
            for forms in zip(*(self.forms(access.place) for access in self.accesses_to(memory)), strict=True)
        )

    def why_ordered(self, allowed: Set[ir.Var] = frozenset()) -> str | None:
        """None if the iterations may run in any order, or at once, but for their updates of `allowed`."""
        loop = self._loop
        if loop.var.type != I64 or exits_of(loop.body) or has_barrier(loop.body):
            return "it may end early"
        if carried := [var for var in carried_by(self._kernel, loop) if var not in allowed]:
            return "its checks come in order" if carried == [FAULTED] else f"it carries {carried[0].name}"
        if arrays := changed_arrays(loop.body):
            return f"it changes {min(array.name for array in arrays)}"
        for write in writes_in(loop.body):
            if isinstance(write, ir.Atomic):
                return "it has an atomic, a push or a print"
            if isinstance(write, ir.Store) and not self.keeps_apart(write.place.memory):
                return f"two of its iterations may touch one element of {write.place.memory.name}"
        return None
