"""Loop fission at barriers: the code between two barriers becomes a loop over the group's work-items."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from math import prod

from krn.compiler import build, ir
from krn.compiler.groups.carried import Carried, local_array
from krn.compiler.traverse import exits_of, expressions_of, has_barrier, map_blocks, rewrite, variables_in
from krn.compiler.writer import Writer
from krn.dsl.types import BOOL, I64, Scalar

SUM_LANES = 8  # the same on every processor, since it fixes the order of a float sum


def lane_axis(group: tuple[int, ...]) -> int:
    """The last that fills a short vector, or else the longest."""
    return max(range(len(group)), key=lambda axis: (min(group[axis], 4), axis))


class Splitter:
    """Control flow that holds a barrier runs once for the group. It takes the first work-item's conditions.

    Its loops define the same variables again and again. A back end with vectors overrides `item_loop` and `sum_loop`.
    """

    def __init__(self, kernel: ir.Kernel, ids: ir.Block) -> None:
        """`ids` defines the axes' variables."""
        assert kernel.group
        self.axes, self.group = kernel.axes, kernel.group
        self.along = lane_axis(self.group)
        # The lanes' axis goes last, so that a vector's items are adjacent in the arrays that carry values.
        self.order = [axis for axis in range(len(self.group)) if axis != self.along] + [self.along]
        slot = ir.Var("slot", I64)
        local_ids = [self.axes[axis].local_id for axis in self.order]
        self.ids = (*ids, ir.Let(slot, build.row_major(local_ids, [build.const(self.group[a]) for a in self.order])))
        self.carried = Carried(kernel, slot)
        self.gone: dict[ir.Label, ir.Var] = {}  # whether a work-item has left a scope that holds a barrier
        self.parted: list[ir.Label] = []  # the open scopes that some work-items may have left

    def item_loop(self, loop: ir.For) -> ir.Statement:
        """The innermost loop over work-items, whose iterations may run at once."""
        return loop

    def sum_loop(self, loop: ir.For, lane: ir.Var) -> ir.Statement:
        """A loop whose iterations may run `SUM_LANES` at a time. `lane` is an iteration's number among those."""
        return replace(loop, body=(ir.Let(lane, build.op("mod", loop.var, SUM_LANES)), *loop.body))

    def for_items(self, body: ir.Block) -> ir.Statement:
        size, var = self.group[self.along], self.axes[self.along].local_id
        loop = self.item_loop(ir.For(var, build.ZERO, build.const(size), (*self.ids, *body)))
        for axis in reversed(self.order[:-1]):
            loop = ir.For(self.axes[axis].local_id, build.ZERO, build.const(self.group[axis]), (loop,))
        return loop

    def as_first_item(self, *exprs: ir.Expr) -> ir.Block:
        """Defines the variables of expressions."""
        zeros = (ir.Let(axis.local_id, build.ZERO) for axis in self.axes)
        return (*zeros, *self.ids, *self.carried.restored(variables_in(*exprs)))

    def block(self, block: ir.Block, opening: Iterable[ir.Statement] = ()) -> ir.Block:
        result: list[ir.Statement] = []
        segment = list(opening)
        for statement in block:
            if not has_barrier((statement,)):
                segment.append(statement)
                continue
            if isinstance(statement, ir.Collective):
                values = local_array(statement.var.name, statement.var.type, prod(self.group))
                item = build.row_major([axis.local_id for axis in self.axes], list(map(build.const, self.group)))
                segment.append(ir.Store(ir.Place(values, (item,)), statement.value))
            result += self.segment(tuple(segment))
            result += self.leave(self.parted)
            segment = []
            if isinstance(statement, ir.Collective):
                result += self.combine(statement.op, values)
                segment.append(
                    ir.Load(statement.var, ir.Place(values, (item if statement.op == "scan" else build.ZERO,)))
                )
            elif not isinstance(statement, ir.Barrier):
                result += self.compound(statement)
        return (*result, *self.segment(tuple(segment)))

    def compound(self, statement: ir.Statement) -> ir.Block:
        if isinstance(statement, ir.Scope):
            gone = self.gone[statement.label] = ir.Var("gone", BOOL, mutable=True)
            self.carried.add(gone, varies=statement.label in self.carried.variation.divergent_labels)
            body = self.block(statement.body, [ir.Let(gone, ir.FALSE)])
            self.parted = [label for label in self.parted if label is not statement.label]
            return (replace(statement, body=body),)
        if isinstance(statement, ir.If):
            split = map_blocks(statement, self.block)
        else:
            split = map_blocks(statement, lambda body: (*self.block(body), *self.leave(self.parted)))
        return (*self.as_first_item(*expressions_of(statement)), split)

    def leave(self, labels: Iterable[ir.Label]) -> ir.Block:
        """Where a barrier may follow, either all work-items have left or none has."""
        exits: list[ir.Statement] = []
        for label in labels:
            exits += (*self.as_first_item(self.gone[label]), ir.If(self.gone[label], (ir.Exit(label),)))
        return tuple(exits)

    def segment(self, body: ir.Block) -> ir.Block:
        if all(isinstance(statement, ir.Line) for statement in body):
            return ()
        left = [label for label in self.gone if label in exits_of(body)]
        end = ir.Label("segment")

        def local_exit(statement: ir.Statement) -> ir.Block:
            if isinstance(statement, ir.Exit) and statement.label in left:
                return (ir.Assign(self.gone[statement.label], ir.TRUE), ir.Exit(end))
            return (statement,)

        present = build.all_of(build.negate(self.gone[label]) for label in self.parted)
        body, commits = self.carried.through(rewrite(body, local_exit), end if left else None, present)
        divergent = self.carried.variation.divergent_labels
        self.parted += [label for label in left if label in divergent and label not in self.parted]
        return (self.for_items(body), *commits, *self.leave(label for label in left if label not in divergent))

    def combine(self, op: str, values: ir.Memory) -> ir.Block:
        """Leaves a scan in place, and any other result in the first element."""
        type_ = values.element
        assert isinstance(type_, Scalar)
        out, at, lane, count = Writer(), ir.Var("at", I64), ir.Var("lane", I64), prod(self.group)

        def value(index: ir.Expr) -> ir.Var:
            return out.load(values.name, type_, ir.Place(values, (index,)))

        if op != "scan" and count >= 2 * SUM_LANES:
            with out.into() as step:
                out.emit(ir.Store(ir.Place(values, (lane,)), build.op(op, value(lane), value(at))))
            out.emit(self.sum_loop(ir.For(at, build.const(SUM_LANES), build.const(count), step.block), lane))
            count = SUM_LANES
        total = out.let("total", value(build.ZERO), mutable=True)
        with out.into() as step:
            out.emit(ir.Assign(total, build.op("add" if op == "scan" else op, total, value(at))))
            out.emit(ir.Store(ir.Place(values, (at if op == "scan" else build.ZERO,)), total))
        return (*out.draft.block, ir.For(at, build.ONE, build.const(count), step.block))
