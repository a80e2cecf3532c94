"""The stages that fold the terms of a `reduce`, where several ranks hold terms of one element.

A float fold has a fixed order, so a rank cannot add its share up. It stores each run's result in a slot of its private
copy instead, and `runtime.launching.partials` combines the slots of all ranks as the fold would have.

    stage s over j:         s[j] += sum(x[i, j] for i in part)

    stage s over run, j:    s[j, run] = sum(x[i, j] for i in that run)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from krn.compiler import build, ir
from krn.compiler.nest.effects import loops_in
from krn.compiler.nest.model import Axis, Stage
from krn.compiler.nest.order import MAX_RUN, flattened, fold_of, run_numbers, run_of
from krn.compiler.traverse import accesses_in, assigned_in, rewrite, variables_in
from krn.dsl.types import F32, I64, is_half

FUNCTION = "function"  # as the operator of an `ir.Reduce` in such a stage, and of its fold


@dataclass(frozen=True, kw_only=True)
class ReduceStage(Stage):
    """Adds each element's total to a `reduce` buffer. Any `ir.Reduce` that is left in it goes to a slot."""

    combiner: ir.Combiner | None = None
    follows_body: bool = False
    cut: int | None = None  # the axis of the domain along which ranks share out the runs of its outermost fold

    @property
    def commits(self) -> list[ir.Reduce]:
        return [access for access in accesses_in(self.body) if isinstance(access, ir.Reduce)]

    @property
    def outermost_fold(self) -> ir.For:
        totals = variables_in(*(commit.value for commit in self.commits))
        return next(loop for loop in loops_in(self.body) if totals & assigned_in(loop.body))

    @property
    def slots(self) -> ir.Expr:
        """How many one rank fills for each element. The stage's folds have their orders."""
        if self.cut is None or not fold_of(self.outermost_fold).order.runs:
            return build.ONE
        return run_numbers(flattened(self.outermost_fold))[1]


def writers_of(stages: Sequence[Stage]) -> dict[ir.Memory, list[ReduceStage]]:
    found: dict[ir.Memory, list[ReduceStage]] = {}
    for stage in (stage for stage in stages if isinstance(stage, ReduceStage)):
        for memory in dict.fromkeys(commit.place.memory for commit in stage.commits):
            found.setdefault(memory, []).append(stage)
    return found


def with_slots(kernel: ir.Kernel, stages: Sequence[Stage]) -> tuple[ir.Kernel, list[Stage]]:
    """A private copy gets a last axis, with the slots of one stage after another."""
    writers = writers_of(stages)
    copies = {}
    for memory, own in writers.items():
        is_widened = is_half(memory.element) and not own[0].combiner
        slot = replace(memory, element=F32) if is_widened else memory
        copies[memory] = with_last_axis(slot, build.total(stage.slots for stage in own))

    def storing(stage: ReduceStage) -> Stage:
        axes, run, body = stage.axes, build.ZERO, stage.body
        if stage.commits and stage.slots != build.ONE:
            bounds, loop, block = (build.ZERO, stage.slots), stage.outermost_fold, list[ir.Statement]()
            assert MAX_RUN % fold_of(loop).order.runs[0] == 0
            axes = (Axis(run := ir.Var(f"{loop.var.name}.share", I64), *bounds, bounds), *axes)
            block.append(run_of(flattened(loop), run, block))
            body = rewrite(body, lambda each: block if isinstance(each, ir.For) and each.var is loop.var else (each,))

        def stored(commit: ir.Statement) -> ir.Block:
            if not isinstance(commit, ir.Reduce):
                return (commit,)
            place, others = commit.place, writers[commit.place.memory]
            earlier = others[: next(at for at, other in enumerate(others) if other is stage)]
            slot = build.add(build.total(other.slots for other in earlier), run)
            return (
                ir.Store(replace(place, memory=copies[place.memory], indices=(*place.indices, slot)), commit.value),
            )

        return Stage(stage.name, axes, rewrite(body, stored))

    kernel = replace(kernel, buffers=tuple(copies.get(memory, memory) for memory in kernel.buffers))
    return kernel, [storing(stage) if isinstance(stage, ReduceStage) else stage for stage in stages]


def with_last_axis(memory: ir.Memory, length: ir.Expr) -> ir.Memory:
    strides = (*(build.mul(stride, length) for stride in memory.strides), build.ONE)
    return replace(memory, extents=(*memory.extents, length), strides=strides, shift=build.mul(memory.shift, length))
