"""A kernel in the form that both modes start from.

It is a chain of stages, after launches that find what those cannot compute again. In them, every fold and `reduce` that
a derivative flows through is a sum, and every value follows from the old contents of buffers.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce

from krn.compiler import arguments, build, ir
from krn.compiler.analysis.injective import Injectivity
from krn.compiler.gradients.kernels import folds, reductions
from krn.compiler.gradients.kernels.aliasing import in_registers
from krn.compiler.gradients.kernels.exclusive import exclusive_updates
from krn.compiler.gradients.kernels.exits import with_flags
from krn.compiler.gradients.kernels.lowering import lower_with_slopes
from krn.compiler.gradients.kernels.model import Group, Range, Stage, box_of, storage
from krn.compiler.gradients.kernels.overflows import with_flat_overflows
from krn.compiler.gradients.kernels.plans import Plan
from krn.compiler.gradients.kernels.tapes import taped
from krn.compiler.instance import Instance
from krn.compiler.passes.dead_code import remove_dead_code
from krn.compiler.passes.promote import freeze_variables, frozen, promote_arrays
from krn.compiler.passes.simplify import simplify, simplify_block
from krn.compiler.passes.unroll import unroll
from krn.compiler.passes.updates import only_operators, updates_in
from krn.compiler.traverse import MemoryAccess, accesses_in, map_blocks, rewrite, used_in, walk
from krn.dsl import tree
from krn.dsl.checker.untyped import element_of, shape_of_type
from krn.dsl.source import Span
from krn.dsl.types import Scalar

_INTO_SCALARS = [simplify, *[unroll, promote_arrays, freeze_variables, simplify] * 2]


class Primal:
    def __init__(self, kernel: tree.Kernel, instance: Instance) -> None:
        self.kernel, self._instance = kernel, instance
        lowered, combinations = lower_with_slopes(kernel)
        self._lowered = replace(lowered, accumulators=())
        names = [own.name for own in (*kernel.parameters, *kernel.symbols)]
        self.scalars = tuple(own for own in lowered.scalars if own.name in names)
        self.sizes = tuple(own for own in lowered.sizes if own.name in names)
        self.memories = _memories(kernel, lowered)
        self.spans = tuple(site.span for site in instance.signature.sites)
        self.unproved = instance.unproved(None)
        self.overwritten = {name for formula, name in instance.conditions().overwritten if formula == 1}
        self.plan = plan = Plan(kernel.name, {*names, *(axis.var.name for axis in lowered.axes)})

        domain = tuple(Range(axis.var, axis.begin, axis.end) for axis in lowered.axes)
        ids = tuple(axis.local_id for axis in lowered.axes), tuple(axis.group_id for axis in lowered.axes)
        chains = [reductions.Runs(plan, own, domain) for own in combinations]
        body = reduce(lambda block, runs: runs.around(block), chains, self._unchecked(lowered.body))
        stage = Stage(kernel.name, domain, body, Group(kernel.group, *ids) if kernel.group else None)
        stage = self._in_scalars(stage)
        body = in_registers(self._with_settled_updates(stage), self.scalars)
        stage = taped(plan, replace(stage, body=_tidied(body)), self.scalars, self.overwritten)
        stage = replace(stage, body=with_flat_overflows(_tidied(folds.as_sums(stage.body))))
        self.later = list[Stage]()
        for runs in chains:
            own = [self._in_scalars(replace(each, body=self._unchecked(each.body))) for each in runs.stages()]
            plan.steps += map(runs.values_of, (stage, *own[:-1]))
            self.later += own
        *self.earlier, self.main = reductions.as_sums(plan, stage)

    def as_kernel(self, stage: Stage) -> ir.Kernel:
        """For the passes that take one. Its domain is a box."""
        box = box_of(stage.domain)
        axes = tuple(ir.Axis(*own, *(replace(own.var) for _ in range(4))) for own in box)
        return replace(self._lowered, axes=axes, body=stage.body, group=None)

    def are_apart(self, stage: Stage, name: str) -> bool:
        """Whether work-items plainly keep to different elements of a buffer."""
        places = [own.place for own in accesses_in(stage.body) if storage(own.place.memory) == name]
        return not any(own.memory.borders for own in places) and Injectivity(self.as_kernel(stage)).holds_for(places)

    def _in_scalars(self, stage: Stage) -> Stage:
        body = reduce(lambda kernel, step: step(kernel), _INTO_SCALARS, self.as_kernel(stage)).body
        return replace(stage, body=with_flags(body))

    def _unchecked(self, body: ir.Block) -> ir.Block:
        """The launch itself reports its faults. What a check does besides stays: it guards a fixed array or a span.

        In a `while` it also ends the work-item, which might else never end.
        """
        sites, faulted = self._instance.signature.sites, ir.Label("faulted")
        renewed = {own.place.site for own in accesses_in(body)}

        def unchecked(block: ir.Block, in_loop: bool) -> ir.Block:
            result = list[ir.Statement]()
            for own in block:
                if not isinstance(own, ir.Require):
                    repeats = in_loop or isinstance(own, ir.Loop)
                    result.append(map_blocks(own, partial(unchecked, in_loop=repeats)))
                    continue
                kind, may_fail = sites[own.site].kind, own.site in self.unproved
                is_kept = may_fail and kind == "out-of-bounds" and own.site not in renewed
                result.append(ir.Let(own.var, own.condition if is_kept else ir.TRUE))
                if may_fail and in_loop and kind in ("assert", "division-by-zero") and not self.kernel.group:
                    result.append(ir.If(build.negate(own.condition), (ir.Exit(faulted),)))
            return tuple(result)

        def is_printed(statement: ir.Statement) -> bool:
            return isinstance(statement, ir.Store | ir.Atomic) and statement.place.memory.name == arguments.PRINTS

        def silent(statement: ir.Statement) -> ir.Block:
            if isinstance(statement, ir.Atomic) and is_printed(statement):
                return (ir.Let(statement.var, build.const(0, statement.var.type)),)
            return () if is_printed(statement) else (statement,)

        return (ir.Scope(faulted, unchecked(rewrite(body, silent), in_loop=False)),)

    def _with_settled_updates(self, stage: Stage) -> ir.Block:
        """An update is a `Reduce` where that is all that it needs to be, and a store where no work-item shares it."""
        kernel, apart = self.as_kernel(stage), self._instance.apart(None)
        shared = {own.name for at, own in enumerate(updates_in(self._instance.prepared.body)) if at not in apart}
        uniform = {memory.name: op for memory, op in only_operators(kernel).items()}
        loaded = {own.place.memory.name for own in accesses_in(stage.body) if own.place.memory.borders}
        atomics, exclusive = self._reducing_atomics(stage), exclusive_updates(kernel) if shared else set()

        def settled(own: ir.Statement) -> ir.Block:
            if isinstance(own, ir.Atomic) and own.var in atomics:
                return (ir.Reduce(own.op, own.place, *own.operands),)
            if not isinstance(own, ir.Update) or own.place.memory.space != ir.Space.BUFFER:
                return (own,)
            name = own.place.memory.name
            is_uniform, is_shared = (
                name in uniform and name not in loaded,
                name in shared and own.op != ir.STRUCT_FUNCTION,
            )
            if (is_uniform or is_shared) if own.op == "add" else (is_uniform and is_shared):
                return (ir.Reduce(own.op, own.place, build.widened(own.term)),)
            return (own if is_shared and id(own) not in exclusive else ir.Store(own.place, own.value),)

        return simplify_block(rewrite(stage.body, settled))

    def _reducing_atomics(self, stage: Stage) -> set[ir.Var]:
        """The results of those on a buffer's floats, where all have one operator and none is used."""
        found, used = dict[str, list[ir.Atomic]](), used_in(remove_dead_code(stage.body))
        for own in accesses_in(stage.body):
            if isinstance(own, ir.Atomic) and own.var.type.is_float and own.place.memory.space == ir.Space.BUFFER:
                found.setdefault(own.place.memory.name, []).append(own)
        results = set[ir.Var]()
        for name, atomics in found.items():
            ops, variables = {own.op for own in atomics}, {own.var for own in atomics}
            allowed = ("add", "min", "max") if isinstance(self.memories[name].element, Scalar) else ("add",)
            results |= variables if len(ops) == 1 and ops <= {*allowed} and used.isdisjoint(variables) else set()
        return results

    def span_of(self, wanted: ir.Statement) -> Span:
        """Of a statement of the main stage."""
        if isinstance(wanted, MemoryAccess) and wanted.place.site is not None:
            return self.spans[wanted.place.site]
        if isinstance(wanted, ir.Collective) and wanted.span:
            return wanted.span
        span = self.kernel.span
        for statement in walk(self.main.body):
            if statement is wanted:
                break
            span = statement.span if isinstance(statement, ir.Line) else span
        return span


def _tidied(body: ir.Block) -> ir.Block:
    return simplify_block(frozen(simplify_block(body)))


def _memories(kernel: tree.Kernel, lowered: ir.Kernel) -> dict[str, ir.Memory]:
    """For each parameter, without borders. A value has one in the space of arguments."""
    buffers, found = {own.name: own for own in lowered.buffers}, dict[str, ir.Memory]()
    for own in kernel.parameters:
        if isinstance(own, tree.Accessor):
            found[own.name] = replace(buffers[own.name], borders=())
        else:
            extents = tuple(map(build.const, shape_of_type(own.type)))
            found[own.name] = ir.Memory(
                own.name, ir.Space.ARGUMENT, element_of(own.type), extents, build.dense_strides(extents)
            )
    return found
