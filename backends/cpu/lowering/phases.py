"""Cuts each phase of a nest into tasks: vectors of one stage's rows, or else tiles."""

from __future__ import annotations

from dataclasses import replace

from krn.backends.cpu.lowering.cost import block_cost
from krn.backends.cpu.lowering.functions import expand_functions, is_function
from krn.backends.cpu.lowering.groups import plan_groups
from krn.backends.cpu.lowering.jamming import jammed
from krn.backends.cpu.lowering.plan import FIRST, LAST, Launch, Plan, index, let
from krn.backends.cpu.lowering.products import Blocking
from krn.backends.cpu.lowering.reductions import with_reductions
from krn.backends.cpu.lowering.segments import Segments
from krn.backends.cpu.lowering.stages import Stages, over_tile
from krn.backends.cpu.lowering.temporaries import Temporaries
from krn.backends.cpu.target import Target
from krn.compiler import build, ir
from krn.compiler.nest.faults import SUSPECT, launch_id
from krn.compiler.nest.model import WHOLE, Axis, Loop, Nest, Node, Stage, loops_of, stages_in, with_body
from krn.compiler.nest.order import unravel, without_folds
from krn.compiler.traverse import expressions_of, subexpressions, walk
from krn.dsl.types import F64

_LANES = 8  # for a guess at the cost


def lower(nest: Nest, target: Target) -> Launch:
    kernel = nest.kernel
    merges = (replace(own, merge=expand_functions(own.merge, kernel, target)) for own in kernel.accumulators)
    kernel = replace(kernel, accumulators=tuple(merges))
    temporaries = Temporaries(nest, target)

    def plan(phase: Loop) -> Plan:
        if not nest.has_groups(phase):
            return _Phase(kernel, phase, temporaries, target).plan()
        (stage,) = stages_in(phase)
        body = expand_functions(without_folds(temporaries.placing(stage)(stage.body)), kernel, target)
        return plan_groups(replace(kernel, body=body), target)

    plans = tuple(_with_last_functions(with_reductions(plan(phase), kernel), kernel, target) for phase in nest.phases)
    return Launch(kernel, plans, nest.limits, temporaries.workspaces)


def _with_last_functions(plan: Plan, kernel: ir.Kernel, target: Target) -> Plan:
    """An axis's bounds and an accumulator's place may be any expression of the scalars, such as `i64(exp(p))`."""
    tasks, cost = ir.Let(ir.Var("tasks", plan.tasks.type), plan.tasks), ir.Let(ir.Var("cost", F64), plan.cost)
    blocks = (*plan.opening, tasks, cost), plan.setup, plan.run, plan.finish
    nodes = (
        node for block in blocks for own in walk(block) for expr in expressions_of(own) for node in subexpressions(expr)
    )
    if not any(map(is_function, nodes)):
        return plan
    opening, setup, run, finish = (expand_functions(own, kernel, target) for own in blocks)
    return replace(plan, tasks=tasks.var, cost=cost.var, opening=opening, setup=setup, run=run, finish=finish)


def _count(points: ir.Expr) -> ir.Expr:
    return build.cast(points, F64)


class _Phase:
    def __init__(self, kernel: ir.Kernel, phase: Loop, temporaries: Temporaries, target: Target) -> None:
        self.kernel, self.phase, self.temporaries, self.target = kernel, phase, temporaries, target
        self.lengths = {
            axis: axis.length if loop.tile(axis) == WHOLE else build.const(loop.tile(axis))
            for loop in loops_of(phase)
            for axis in loop.axes
        }
        self.stages = Stages(kernel, self.lengths, target)
        self.cost: ir.Expr = build.const(0, F64)

    def plan(self) -> Plan:
        match self.phase:
            case Loop(axes, [Stage(staging=None, transposes=False) as stage], ()) if axes and stage.axes == axes:
                plan = self._by_vectors(self.stages.segments(self._lowered(stage), may_overhang=True))
            case _:
                plan = self._by_tiles()
        if self.phase.replays:
            marked = ir.Var("suspect", launch_id(self.kernel).type)
            tasks = build.select(build.op("eq", marked, launch_id(self.kernel)), plan.tasks, 0)
            plan = replace(plan, opening=(ir.Load(marked, SUSPECT),), tasks=tasks)
        return self.stages.finished(plan)

    def _lowered(self, stage: Stage) -> Stage:
        return self.stages.lowered(with_body(stage, self.temporaries.placing(stage)))

    def _by_vectors(self, segments: Segments) -> Plan:
        """A claim of tasks is then a few rows, or a segment of one."""
        stage, along, step = segments.stage, segments.along, segments.widths.widest
        outer = [axis for axis in stage.axes if axis is not along]
        row, run = index("row"), list[ir.Statement]()
        per_row = let(run, "per_row", build.pieces(along.length, step))
        first_row = let(run, "first_row", build.quotient(FIRST, per_row))
        offsets = unravel(run, first_row, [axis.length for axis in outer])
        counters = [replace(axis.var, mutable=True) for axis in outer]
        run += (ir.Let(at, build.add(axis.begin, by)) for at, axis, by in zip(counters, outer, offsets, strict=True))

        block: list[ir.Statement] = [ir.Let(axis.var, counter) for axis, counter in zip(outer, counters, strict=True)]
        passed = let(block, "passed", build.mul(row, per_row))
        begin = build.op("max", build.sub(FIRST, passed), 0)
        end = build.op("min", build.sub(LAST, passed), per_row)
        block += segments.between(build.mul(begin, step), build.mul(end, step))
        run.append(ir.For(row, first_row, build.pieces(LAST, per_row), (*block, *_next_row(outer, counters))))

        tasks = build.mul(build.product(axis.length for axis in outer), build.pieces(along.length, step))
        per_task = build.mul(block_cost(self.kernel, stage.usual_body), step / segments.widths.masked)
        return Plan(tasks, build.mul(_count(tasks), per_task), tuple(run))

    def _by_tiles(self) -> Plan:
        task = index("task")
        tasks, body = self._tiles(self.phase, task, build.const(1, F64))
        return Plan(tasks, self.cost, (ir.For(task, FIRST, LAST, body),))

    def _tiles(self, loop: Loop, number: ir.Var, repeats: ir.Expr) -> tuple[ir.Expr, ir.Block]:
        """How many tiles a loop has, and what runs for one of them, in row-major order."""
        lengths = [self._even_length(loop, axis) for axis in loop.axes]
        counts = [
            build.op("min", axis.length, 1) if loop.tile(axis) == WHOLE else build.pieces(axis.length, length)
            for axis, length in zip(loop.axes, lengths, strict=True)
        ]
        block: list[ir.Statement] = []
        for axis, position, length in zip(loop.axes, unravel(block, number, counts), lengths, strict=True):
            begin, end = axis.tile
            block.append(ir.Let(begin, build.add(axis.begin, build.mul(position, length))))
            block.append(ir.Let(end, build.add(begin, build.op("min", build.sub(axis.end, begin), length))))
        if any(axis.ordered for axis in loop.axes):
            repeats = build.mul(repeats, _count(build.product(axis.length for axis in loop.axes)))
        for child in loop.children:
            block += self._node(child, repeats)
        return build.product(counts), tuple(block)

    def _even_length(self, loop: Loop, axis: Axis) -> ir.Expr:
        """A product's tiles are whole blocks, and about equal, since a sliver would pack as much as any other."""
        blocks = [
            own.count for stage in stages_in(loop) if stage.staging for own in stage.bindings if own.axis == axis.name
        ]
        size = loop.tile(axis)
        if size == WHOLE or not blocks or not blocks[0]:
            return self.lengths[axis]
        share = build.pieces(axis.length, build.op("max", build.pieces(axis.length, size), 1))
        return build.clamp(build.mul(build.pieces(share, blocks[0]), blocks[0]), build.ONE, build.const(size))

    def _node(self, node: Node, repeats: ir.Expr) -> ir.Block:
        if isinstance(node, Loop):
            number = index("tile")
            count, body = self._tiles(node, number, repeats)
            return (ir.For(number, build.ZERO, count, body),)
        before = self.temporaries.copies_for(node, self.lengths)
        if node.staging:
            blocking = Blocking(self.stages, node, self.temporaries.placing(node))
            block, per_point = over_tile(blocking.other_axes, blocking.tile(), self.lengths), blocking.cost
        else:
            stage = self._lowered(jammed(self.kernel, node))
            block = self.stages.in_tile(stage, is_alone=self.phase.children == (node,))
            per_point = build.mul(block_cost(self.kernel, node.usual_body), 1 / _LANES if stage.bound("vector") else 1)
        points = _count(build.product(axis.length for axis in node.axes if not axis.ordered))
        self.cost = build.add(self.cost, build.mul(build.mul(points, repeats), per_point))
        return (*before, *block)


def _next_row(axes: list[Axis], counters: list[ir.Var]) -> ir.Block:
    """Counting costs less than a division for each row."""
    block: ir.Block = ()
    for axis, counter in zip(axes, counters, strict=True):
        carry = ir.If(build.op("eq", counter, axis.end), (ir.Assign(counter, axis.begin), *block))
        block = (ir.Assign(counter, build.add(counter, 1)), *([carry] if block else []))
    return block
