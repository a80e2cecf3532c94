"""Turns a `reduce` into the fold that it means (scatter to gather), in a stage that runs ahead of the kernel's body.

    over (i, j) { y[i, j] = 2 * x[i, j];  s[j] += x[i, j]; }

    stage s over j:         s[j] += sum(x[i, j] for i)
    stage body over i, j:   y[i, j] = 2 * x[i, j]

Updates with the same axes share a stage. Those of one buffer that cannot are added to it one stage after another.
`nest.reduce_stages` makes phases of the stages.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

from krn.compiler import build, ir
from krn.compiler.linear import expression, linear
from krn.compiler.lowering import complexes
from krn.compiler.nest.distribution import extracted, restored
from krn.compiler.nest.effects import carried_by, leaves, loops_in
from krn.compiler.nest.model import Axis, Stage
from krn.compiler.nest.order import MATRIX_RUN, MAX_RUN, PRODUCT_RUN, RUN, fold_of, fresh, identity, ranges_of
from krn.compiler.nest.reduce_stages import FUNCTION, ReduceStage
from krn.compiler.passes.fold_kinds import classify_folds
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.passes.trips import has_step
from krn.compiler.passes.unroll import unroll
from krn.compiler.reductions.inversion import SHORT, Change, Inversion, Inverter
from krn.compiler.reductions.sites import Site, surely_differ
from krn.compiler.reductions.slicing import sliced
from krn.compiler.traverse import (
    accesses_in,
    assigned_in,
    clone,
    map_blocks,
    rewrite,
    variables_in,
    walk,
    without_lines,
)
from krn.compiler.writer import ProductPart
from krn.dsl.types import BOOL

# Ranks may cut an axis of the domain only at multiples of some length from its begin. None forbids any cut.
Quanta = list[tuple[int, ir.Expr | None]]


def _quantum(fold: ir.Fold) -> int:
    """A multiple of its runs' length on every device."""
    return MATRIX_RUN if fold.factors else {"plain": RUN, "product": PRODUCT_RUN, "row": MAX_RUN}[fold.kind]


@dataclass(frozen=True)
class Group:
    """Updates that share a stage."""

    op: str
    rounds: bool  # the order of the terms shows in the result
    inversion: Inversion
    updates: list[tuple[ir.Reduce, ir.Place]] = field(default_factory=list)  # each with its element, from the axes

    def elements(self, memory: ir.Memory) -> list[tuple[ir.Expr, ...]]:
        return [place.indices for _, place in self.updates if place.memory is memory]

    def slice(self, kernel: ir.Kernel) -> ir.Block:
        """Raises `Refused`."""
        places = {id(update.place) for update, _ in self.updates}
        return sliced(kernel, lambda each: isinstance(each, ir.Reduce) and id(each.place) in places)


def grouped(inverter: Inverter, sites: Sequence[Site]) -> list[Group]:
    """Raises `Refused`."""
    groups: list[Group] = []
    for site in sites:
        update, inversion = site.statement, inverter.invert(site)
        assert isinstance(update, ir.Reduce)
        place = ir.Place(update.place.memory, tuple(expression(linear(index)) for index in inversion.indices))
        place = replace(place, path=update.place.path)
        new = Group(update.op, update.op in ("add", "mul") and update.value.type.is_float, inversion)
        for group in (group for group in groups if replace(group, updates=[]) == new):
            others = group.elements(place.memory)
            are_known = all(own == place.indices or surely_differ(own, place.indices) for own in others)
            if are_known and inverter.are_apart(inversion.axes, [*others, place.indices]):
                break
        else:
            groups.append(group := new)
        group.updates.append((update, place))
    return sorted(groups, key=_wraps)  # only neighbours are fused; see `nest.shifting`


def _wraps(group: Group) -> bool:
    return any(isinstance(index, ir.Op) and index.name == "mod" for index in group.inversion.indices)


def stages_of(kernel: ir.Kernel, inverter: Inverter, group: Group) -> tuple[list[Stage], Quanta]:
    totals = {place: ir.Var(place.memory.name, update.value.type, mutable=True) for update, place in group.updates}
    total_of = {id(update.place): totals[place] for update, place in group.updates}

    def accumulated(update: ir.Statement) -> ir.Block:
        if not isinstance(update, ir.Reduce):
            return (update,)
        total = total_of[id(update.place)]
        return (ir.If(update.place.when, (ir.Assign(total, _combined(group.op, total, update.value)),)),)

    fold = ir.Fold(group.op, tuple(totals.values()))
    starts = tuple(ir.Let(total, identity(group.op, total.type)) for total in totals.values())
    commits = tuple(ir.Reduce(group.op, place, total) for place, total in totals.items())
    builder = _Builder(kernel, inverter.domain, group.inversion, fold, rounds=group.rounds)
    return builder.stages(starts, rewrite(group.slice(kernel), accumulated), commits)


def _combined(op: str, total: ir.Var, term: ir.Expr) -> ir.Expr:
    """A product is fused, as in a `sum`."""
    match term:
        case ProductPart():
            return complexes.accumulated(total, term)
        case ir.Op("mul", (a, b)) if op == "add" and total.type.is_float:
            return build.op("fma", a, b, total)
        case ir.Op("neg", (ir.Op("mul", (a, b)),)) if op == "add" and total.type.is_float:
            return build.op("fma", build.op("neg", a), b, total)
    return build.op(op, total, term)


def function_slice(kernel: ir.Kernel, accumulator: ir.Accumulator) -> ir.Block:
    """For a `reduce` with a user's function. Raises `Refused`."""
    return sliced(kernel, lambda each: isinstance(each, ir.Assign) and each.var in accumulator.totals)


def function_stages(
    kernel: ir.Kernel, inverter: Inverter, accumulator: ir.Accumulator, body: ir.Block
) -> tuple[list[Stage], Quanta]:
    """`body` gives a work-item's terms. A share of a fold starts empty, and takes the identity with its first step."""
    totals, has_value = fresh(accumulator.totals), ir.Var("has_value", BOOL, mutable=True)
    merge = rewrite(accumulator.merge, lambda each: without_lines((each,)))
    fold = ir.Fold(FUNCTION, (*totals, has_value), combiner=ir.Combiner(accumulator.totals, accumulator.others, merge))
    pairs = list(zip(totals, accumulator.identity, strict=True))
    opening = (
        *(ir.Assign(total, build.select(has_value, total, start)) for total, start in pairs),
        ir.Assign(has_value, ir.TRUE),
    )
    body = clone(body, dict(zip(accumulator.totals, totals, strict=True)))
    starts = (*(ir.Let(*pair) for pair in pairs), ir.Let(has_value, ir.FALSE))
    commits = tuple(ir.Reduce(FUNCTION, *pair) for pair in zip(accumulator.places, totals, strict=True))
    builder = _Builder(kernel, inverter.domain, Inversion((), {}, ()), fold, rounds=True, opening=opening)
    return builder.stages(starts, body, (*opening, *commits))


@dataclass(frozen=True)
class _Builder:
    kernel: ir.Kernel
    domain: tuple[Axis, ...]
    inversion: Inversion
    fold: ir.Fold
    rounds: bool = field(kw_only=True)
    opening: ir.Block = field(kw_only=True, default=())  # of each step of a fold

    def stages(self, starts: ir.Block, body: ir.Block, commits: ir.Block) -> tuple[list[Stage], Quanta]:
        """`body` is a work-item's, and assigns the fold's totals."""
        changes = {axis: self._change(axis) for axis in self._in_memory_order(body)}
        body = self._with_counters(body)
        if not changes:  # the only work-item is the only step
            body = self._opened(body)
        for axis, change in changes.items():
            body = _defined(axis.var, axis.begin, axis.end, change, body)
        for change in reversed(changes.values()):
            body = self._folded(change, body)
        name = next(access.place.memory.name for access in accesses_in(commits))
        axes = self.inversion.axes
        hoisted, body = self._hoisted(name, simplify_block((*starts, *body, *commits)))
        stage = ReduceStage(name, axes, self._classified(body), combiner=self.fold.combiner)
        cut, quanta = self._cuts(stage, changes)
        # What is known of an axis of the domain does not hold for a `let` of its variable.
        return [*hoisted, replace(stage, body=clone(stage.body), cut=cut)], quanta

    def _change(self, axis: Axis) -> Change:
        if axis.var in self.inversion.changes:
            return self.inversion.changes[axis.var]
        if self._is_short(axis):
            return Change(axis.var, axis.domain, quantum=None)
        return Change(axis.var, (axis.begin, axis.end))

    def _is_short(self, axis: Axis) -> bool:
        return len(self.domain) > 1 and (axis.fixed_length or SHORT + 1) <= SHORT

    def _in_memory_order(self, body: ir.Block) -> list[Axis]:
        """However the domain was written. Short axes come last, to be unrolled."""
        loads = [load.place.indices for load in walk(body) if isinstance(load, ir.Load)]

        def depth(axis: Axis) -> float:
            depths = [at - len(own) for own in loads for at, index in enumerate(own) if axis.var in variables_in(index)]
            return sum(depths) / len(depths) if depths else 0

        return sorted(self.domain, key=lambda axis: (self._is_short(axis), depth(axis)))

    def _with_counters(self, block: ir.Block) -> ir.Block:
        """The loops that tell an element are gone, and the others around its terms are folds."""
        result: list[ir.Statement] = []
        for loop in block:
            if not isinstance(loop, ir.For) or assigned_in(loop.body).isdisjoint(self.fold.totals):
                result.append(map_blocks(loop, self._with_counters))
                continue
            change = self.inversion.changes.get(loop.var, Change(loop.var, (loop.begin, loop.end)))
            body = _defined(loop.var, loop.begin, loop.end, change, self._with_counters(loop.body))
            result += self._folded(change, body)
        return tuple(result)

    def _folded(self, change: Change, body: ir.Block) -> ir.Block:
        if not change.counter:
            return body
        body = self._opened(body)
        assigned = assigned_in(body)
        fold = replace(self.fold, totals=tuple(total for total in self.fold.totals if total in assigned))
        return (ir.For(change.counter, *change.bounds, body, fold),)

    def _opened(self, step: ir.Block) -> ir.Block:
        match without_lines(step):
            case [ir.For(fold=ir.Fold(totals=totals))] if totals == self.fold.totals:
                return step
        return (*self.opening, *step)

    def _is_own(self, loop: ir.Statement) -> bool:
        return isinstance(loop, ir.For) and not assigned_in(loop.body).isdisjoint(self.fold.totals)

    def _hoisted(self, name: str, body: ir.Block) -> tuple[list[Stage], ir.Block]:
        """A loop that the kernel ran once for several elements still runs once, in an earlier stage."""
        axes, stages, opened = self.inversion.axes, list[Stage](), dict[ir.Var, Axis]()
        scalars = {*self.kernel.scalars}

        def open_(loop: ir.Statement) -> ir.Block:
            if not (isinstance(loop, ir.For) and self._is_own(loop) and variables_in(loop.begin, loop.end) <= scalars):
                return (loop,)
            if has_step(loop.end):
                return (loop,)
            bounds = loop.begin, build.op("max", loop.begin, loop.end)
            known = next((axis for axis in self.domain if axis.var is loop.var), Axis(loop.var, *bounds, bounds))
            opened.setdefault(loop.var, known)
            return loop.body

        def replaced(old: ir.Var, new: ir.Block) -> Callable[[ir.Statement], ir.Block]:
            return lambda loop: new if isinstance(loop, ir.For) and loop.var is old else (loop,)

        for var in [loop.var for loop in loops_in(rewrite(body, open_)) if not self._is_own(loop)]:
            flat = Stage(name, (*reversed(opened.values()), *axes), rewrite(body, open_))
            position = next(at for at, leaf in enumerate(leaves(flat.body)) if getattr(leaf, "var", None) is var)
            loop = list(leaves(flat.body))[position]
            assert isinstance(loop, ir.For)
            found = extracted(self.kernel, flat, position, loop)
            if found and not {*axes} <= {*found[0].axes}:
                stages.append(replace(found[0], name=f"{name}.{var.name}"))
                results = restored(carried_by(self.kernel, loop), found[0].temporaries(ir.Store))
                body = simplify_block(rewrite(body, replaced(var, results)))
        return stages, body

    def _classified(self, body: ir.Block) -> ir.Block:
        """The kernel's own folds keep their order, so that they have the values that its body sees."""
        axes = tuple(ir.Axis(axis.var, *axis.domain, *axis.tile, *axis.tile) for axis in self.inversion.axes)
        kernel = unroll(replace(self.kernel, axes=axes, body=body, accumulators=()))
        return classify_folds(replace(kernel, body=simplify_block(kernel.body)), only={*self.fold.totals}).body

    def _cuts(self, stage: Stage, changes: dict[Axis, Change]) -> tuple[int | None, Quanta]:
        """Ranks may share out the runs of the outermost fold. All other terms of an element stay on one rank."""
        cut, quanta = None, Quanta()
        loops = [loop for loop in loops_in(stage.body) if self._is_own(loop)]
        for axis, change in changes.items():
            (number,), quantum = axis.sources, change.quantum
            if not self.rounds:
                quantum = None if change.counter is axis.var and change.bounds == axis.domain else quantum or build.ONE
            elif quantum and change.counter and axis.begin in variables_in(change.bounds[0]):
                is_cut = [loop.var for loop in loops] == [change.counter] and self._has_fixed_runs(loops[0])
                quantum = build.mul(quantum, _quantum(fold_of(loops[0]))) if is_cut else None
                cut = number if is_cut else cut
            quanta.append((number, quantum))
        return cut, quanta

    def _has_fixed_runs(self, loop: ir.For) -> bool:
        """Whether the planner can count them."""
        known = variables_in(*self.kernel.sizes, *(end for a in self.domain for end in (a.begin, a.end, *a.domain)))
        bounds = (bound for own in ranges_of(loop) for bound in (own.begin, own.end))
        return variables_in(*bounds) <= known


def _defined(var: ir.Var, begin: ir.Expr, end: ir.Expr, change: Change, body: ir.Block) -> ir.Block:
    """Runs a body where the old variable is in its range."""
    if any(change.guards):
        body = (
            ir.If(build.all_of(compress((build.op("ge", var, begin), build.op("lt", var, end)), change.guards)), body),
        )
    return (ir.Let(var, change.value), *body) if change.value else body
