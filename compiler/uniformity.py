"""Which values differ between the work-items that run together: a work-group, or the lanes of a vector."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from krn.compiler import ir
from krn.compiler.traverse import defined_by, expressions_of, subexpressions


@dataclass(frozen=True)
class Variation:
    """A value that is not varying is the same in all the work-items that can still see it."""

    varying: frozenset[ir.Var | ir.Memory]  # variables and private arrays
    divergent_labels: frozenset[ir.Label]  # those that some work-items exit to while others go on in the scope
    divergent_barriers: tuple[ir.Barrier | ir.Collective, ...]  # those that some work-items may miss

    def varies(self, expr: ir.Expr) -> bool:
        return _uses(expr, self.varying)


def variation(block: ir.Block, seeds: Iterable[ir.Var | ir.Memory]) -> Variation:
    """Loads at uniform places are uniform; atomics and scans vary. Seed what is assigned here but defined outside."""
    sweep = Sweep(set(seeds))
    sweep.run(block)
    return Variation(frozenset(sweep.varying), frozenset(sweep.labels), tuple(sweep.barriers))


def item_variation(kernel: ir.Kernel) -> Variation:
    """Between the work-items of one group."""
    seeds = [var for axis in kernel.axes for var in (axis.var, axis.local_id)]
    return variation(kernel.body, seeds + [total for each in kernel.accumulators for total in each.totals])


def _uses(expr: ir.Expr, varying: set[ir.Var | ir.Memory] | frozenset[ir.Var | ir.Memory]) -> bool:
    return any(isinstance(node, ir.Var) and node in varying for node in subexpressions(expr))


class Sweep:
    def __init__(self, varying: set[ir.Var | ir.Memory]) -> None:
        self.varying = varying
        self.labels: set[ir.Label] = set()
        self.barriers: list[ir.Barrier | ir.Collective] = []
        self.divergent = [False]  # for each enclosing construct: whether only some of those that entered it are here
        self.depth_of: dict[ir.Var | ir.Memory | ir.Label, int] = {}
        self.loops: list[tuple[int, int]] = []  # the enclosing loops' identities and depths
        self.left_loops: set[tuple[int, int]] = set()  # a loop, and the depth of a scope that only some leave it for

    @property
    def progress(self) -> tuple[int, int]:
        return len(self.varying), len(self.left_loops)

    def run(self, block: ir.Block) -> None:
        known = None
        while known != self.progress:
            known = self.progress
            self.barriers.clear()
            self.block(block)

    def split_below(self, depth: int) -> bool:
        return any(self.divergent[depth + 1 :])

    def nested(self, block: ir.Block, divergent: bool) -> None:
        self.divergent.append(divergent)
        self.block(block)
        self.divergent.pop()

    def loop(self, statement: ir.For | ir.Loop, divergent: bool) -> None:
        # Those that left in one iteration miss all of the next.
        for depth in range(len(self.divergent)):
            self.divergent[depth] |= (id(statement), depth) in self.left_loops
        self.loops.append((id(statement), len(self.divergent)))
        self.nested(statement.body, divergent)
        self.loops.pop()

    def update(self, target: ir.Var | ir.Memory, varies: bool) -> None:
        if varies or self.split_below(self.depth_of.get(target, 0)):
            self.varying.add(target)

    def block(self, block: ir.Block) -> None:
        depth = len(self.divergent) - 1
        for statement in block:
            varies = any(_uses(expr, self.varying) for expr in expressions_of(statement))
            if (var := defined_by(statement)) is not None:
                self.depth_of[var] = depth
            if isinstance(statement, ir.Barrier | ir.Collective) and any(self.divergent):
                self.barriers.append(statement)
            self.statement(statement, varies, depth)

    def statement(self, statement: ir.Statement, varies: bool, depth: int) -> None:
        match statement:
            case ir.Let() | ir.Assign():
                self.update(statement.var, varies)
            case ir.Require():
                self.update(statement.var, _uses(statement.condition, self.varying))
            case ir.Load():
                self.update(statement.var, varies or statement.place.memory in self.varying)
            case ir.Atomic():
                self.varying.add(statement.var)
            case ir.Collective():
                self.update(statement.var, statement.op == "scan")
            case ir.Allocate():
                self.depth_of[statement.memory] = depth
            case ir.Store() if statement.place.memory.space == ir.Space.PRIVATE:
                self.update(statement.place.memory, varies)
            case ir.If():
                self.branches(statement, varies)
            case ir.For():
                self.update(statement.var, _uses(statement.begin, self.varying))
                self.loop(statement, varies)
            case ir.Loop():
                self.loop(statement, False)
            case ir.Scope():
                self.depth_of[statement.label] = depth + 1
                self.nested(statement.body, False)
            case ir.Exit():
                self.exit(statement.label)

    def branches(self, statement: ir.If, varies: bool) -> None:
        # An exit in one branch of a uniform `if` takes no work-item from the other.
        before = self.divergent.copy()
        self.nested(statement.then, varies)
        after_then, self.divergent = self.divergent, before
        self.nested(statement.otherwise, varies)
        self.divergent = [a or b for a, b in zip(after_then, self.divergent, strict=True)]

    def exit(self, label: ir.Label) -> None:
        depth = self.depth_of.get(label, 0)
        if self.split_below(depth):
            self.labels.add(label)
            self.divergent[depth] = True
            self.left_loops.update((loop, depth) for loop, loop_depth in self.loops if loop_depth > depth)
