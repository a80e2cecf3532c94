"""Chooses how each `reduce` is added up. That fixes a float's bits, so it follows from the source alone.

| The indices | Method |
|---|---|
| Are a few, and the same in all work-items | Registers, where a float sum is binned; see `accumulators` |
| Give each update an element of its own | A load and a store |
| Are affine | The fold that it means; see `folds` |
| Are anything else but data | A float sum is binned in a workspace; see `workspaces` |
| Come from data | The back end's private copies, locks or atomics, in no set order |

A float product, and a user's function that rounds, are folds even where they have one element.
Halves are combined in f32 and rounded once, so a sum with indices from data has a workspace too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from krn.compiler import build, ir
from krn.compiler.binning import Binning, binning_of
from krn.compiler.lowering.kernel import formula_of
from krn.compiler.nest.distribution import saved
from krn.compiler.nest.effects import has_effect, has_loop
from krn.compiler.nest.model import Refused, Stage, Temporary, temporary
from krn.compiler.nest.reduce_stages import ReduceStage, writers_of
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.reductions import commits, folds
from krn.compiler.reductions.accumulators import has_few_elements, hold_in_registers
from krn.compiler.reductions.inversion import Inverter
from krn.compiler.reductions.sites import (
    MAX_FOLDS,
    MAX_UPDATES,
    Site,
    as_element,
    is_float,
    old_value,
    reductions_in,
    with_loops,
)
from krn.compiler.reductions.slicing import stale_load
from krn.compiler.reductions.workspaces import in_bins, in_f32
from krn.compiler.signature import AccessorParameter, Signature, ValueParameter, Variant
from krn.compiler.traverse import expressions_of, rewrite, subexpressions, walk
from krn.compiler.writer import Writer
from krn.dsl.types import F32, is_half

_UNORDERED = ", so its rounding may differ between runs"
_ROUNDING = frozenset({"add", "sub", "mul", "div", "fma", "sqrt", *ir.APPROXIMATE})


@dataclass
class Methods:
    """Of buffers, by name."""

    binned: dict[str, Binning] = field(default_factory=dict)  # the float sums that are neither direct nor from data
    direct: set[str] = field(default_factory=set)
    folded: set[str] = field(default_factory=set)
    ordered: set[str] = field(default_factory=set)  # those of `folded` that round
    stored: dict[str, list[Temporary]] = field(default_factory=dict)  # those whose terms the body leaves to its stage
    stages: list[Stage] = field(default_factory=list)
    quanta: folds.Quanta = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    survives_aliasing: bool = True  # else nothing is folded where one array is passed twice

    def aliased(self) -> Methods:
        note = "no `reduce` is a fold: one array is passed twice, and may change before its terms are loaded"
        return self if self.survives_aliasing else Methods(self.binned, self.direct, notes=[note])


def choose_methods(kernel: ir.Kernel) -> Methods:
    """For a prepared kernel."""
    return _Chooser(kernel).methods if kernel.accumulators or reductions_in(kernel.body) else Methods()


class _Chooser:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel, self.inverter, self.methods = kernel, Inverter(kernel), Methods()
        self.sites = list(with_loops(kernel.body))
        folded = [memory for memory, updates in reductions_in(kernel.body).items() if self.choose(memory, updates)]
        for group in folds.grouped(self.inverter, self.sites_of(*folded)):
            self.add(folds.stages_of(kernel, self.inverter, group))
        for accumulator in kernel.accumulators:
            self.choose_for_function(accumulator)

    def sites_of(self, *memories: ir.Memory) -> list[Site]:
        updates = ((site, site.statement) for site in self.sites)
        return [site for site, own in updates if isinstance(own, ir.Reduce) and own.place.memory in memories]

    def add(self, found: tuple[list[Stage], folds.Quanta]) -> None:
        self.methods.stages += found[0]
        self.methods.quanta += found[1]

    def choose(self, memory: ir.Memory, updates: list[ir.Reduce]) -> bool:
        """Whether it is folded."""
        methods, name, type_ = self.methods, memory.name, updates[0].value.type
        is_sum, rounds = is_float(updates, "add"), is_float(updates, "add", "mul")
        if has_few_elements(self.kernel, memory) and not is_float(updates, "mul"):
            methods.binned |= {name: binning_of(type_, "registers")} if is_sum else {}
            return False
        if self.inverter.indices.follow_data(updates):
            return False
        methods.binned |= {name: binning_of(type_, "memory")} if is_sum else {}
        try:
            if len(updates) > MAX_UPDATES:
                raise Refused(f"it has more than {MAX_UPDATES} updates")
            groups = folds.grouped(self.inverter, self.sites_of(memory))
            if self.is_direct(groups, self.sites_of(memory)):
                methods.direct.add(name)
                methods.binned.pop(name, None)
                return False
            if len(groups) > MAX_FOLDS:
                raise Refused(f"its updates would take more than {MAX_FOLDS} of them")
            slices = [group.slice(self.kernel) for group in groups]
            if self.repeats_a_loop(groups, slices):
                raise Refused("that would repeat a loop")
            self.require_ahead(slices)
        except Refused as refusal:
            cost = ", so each term is added exactly, which is slow" if is_sum else _UNORDERED * rounds
            methods.notes.append(f"{name} is not a fold{cost}: {refusal}")
            return False
        methods.folded.add(name)
        methods.ordered |= {name} if rounds else set()
        return True

    def is_direct(self, groups: Sequence[folds.Group], sites: Sequence[Site]) -> bool:
        (group, *others), changes = groups, groups[0].inversion.changes
        counters = [loop.var for site in sites for loop in site.loops if isinstance(loop, ir.For)]
        variables = [*(axis.var for axis in self.kernel.axes), *counters]
        has_one_term = not group.rounds or len({place for _, place in group.updates}) == len(sites)
        return not others and has_one_term and all(var in changes and not changes[var].counter for var in variables)

    def repeats_a_loop(self, groups: Sequence[folds.Group], slices: Sequence[ir.Block]) -> bool:
        """Whether the terms come from a loop that would run too often. Twice is cheaper than binning each term."""
        loops = (loop for block in slices for loop in walk(block) if isinstance(loop, ir.For))
        if all(reductions_in(loop.body) for loop in loops):
            return False
        if len(groups) > 1 + groups[0].rounds or any(group.inversion.is_skewed for group in groups):
            return True
        own = {id(update.place) for update, _ in groups[0].updates}
        rest = rewrite(self.kernel.body, lambda each: () if id(getattr(each, "place", None)) in own else (each,))
        return not groups[0].rounds and has_effect(self.kernel, rest) and has_loop(simplify_block(rest))

    def require_ahead(self, slices: Sequence[ir.Block]) -> None:
        """That slices can run before the rest of the kernel."""
        if self.kernel.group:
            raise Refused("the kernel has work-groups")
        for block in slices:
            if memory := stale_load(self.kernel, block):
                raise Refused(f"its terms load {memory.name} after the kernel has stored to it")
        aliased = replace(self.kernel, aliased=True)
        self.methods.survives_aliasing &= not any(stale_load(aliased, block) for block in slices)

    def choose_for_function(self, accumulator: ir.Accumulator) -> None:
        """One that only compares and chooses gives the same bits in any order."""
        exprs = (expr for statement in walk(accumulator.merge) for expr in expressions_of(statement))
        operations = (node for expr in exprs for node in subexpressions(expr) if isinstance(node, ir.Op))
        if not any(node.type.is_float and node.name in _ROUNDING for node in operations):
            return
        name = accumulator.places[0].memory.name
        if not all(isinstance(each, ir.Let | ir.Assign | ir.If | ir.Line) for each in walk(accumulator.merge)):
            self.methods.notes.append(
                f"{name} is not a fold{_UNORDERED}: its function loops, reads a table or may fault"
            )
            return
        try:
            self.require_ahead([body := folds.function_slice(self.kernel, accumulator)])
            self.add(folds.function_stages(self.kernel, self.inverter, accumulator, body))
        except Refused as refusal:
            self.methods.notes.append(f"{name} is folded from a value that each work-item stores: {refusal}")
            kept = [temporary(total.name, total.type, self.inverter.domain) for total in accumulator.totals]
            body = (*map(ir.Load, accumulator.others, (own.place for own in kept)), *accumulator.merge)
            (stage,), quanta = folds.function_stages(self.kernel, self.inverter, accumulator, body)
            assert isinstance(stage, ReduceStage)
            self.add(([replace(stage, follows_body=True)], quanta))
            self.methods.stored[name] = kept
        self.methods.folded.add(name)
        self.methods.ordered.add(name)


def described(signature: Signature, methods: Methods) -> Signature:
    """With what the runtime needs to keep the bits on several ranks."""
    writers = {memory.name: stages for memory, stages in writers_of(methods.stages).items()}

    def with_method(parameter: ValueParameter | AccessorParameter) -> ValueParameter | AccessorParameter:
        if isinstance(parameter, ValueParameter):
            return parameter
        cuts = tuple(stage.cut for stage in writers[parameter.name]) if parameter.name in methods.ordered else ()
        return replace(parameter, binning=methods.binned.get(parameter.name), cuts=cuts)

    return replace(
        signature,
        parameters=tuple(map(with_method, signature.parameters)),
        quanta=tuple(dict.fromkeys((axis, formula_of(own or build.ZERO)) for axis, own in methods.quanta)),
        folds_survive_aliasing=methods.survives_aliasing,
    )


def _in_halves(kernel: ir.Kernel, buffer: ir.Memory) -> ir.Kernel:
    def narrowed(update: ir.Statement) -> ir.Block:
        if isinstance(update, ir.Reduce) and update.place.memory is buffer:
            return (replace(update, value=as_element(update.place, update.value)),)
        return (update,)

    return replace(kernel, body=rewrite(kernel.body, narrowed))


def lower_reductions(kernel: ir.Kernel, methods: Methods, variant: Variant) -> ir.Kernel:
    """The kernel has the methods' stages, and its checks."""
    for memory, (first, *others) in writers_of(kernel.stages).items():
        if others and is_half(memory.element) and first.commits[0].op == "add" and memory.name not in variant.partial:
            kernel = in_f32(kernel, memory)
    gone = [own for own in kernel.accumulators if own.places[0].memory.name in methods.folded]
    body, totals = kernel.body, set[ir.Var]()
    for own in gone:
        if kept := methods.stored.get(own.places[0].memory.name):
            body = (*map(ir.Let, own.totals, own.identity), *body, *saved(own.totals, kept))
        else:
            totals |= {*own.totals}

    def lowered(update: ir.Statement) -> ir.Block:
        if isinstance(update, ir.Reduce) and update.place.memory.name in methods.direct:
            out, place = Writer(), update.place
            new = build.op(update.op, old_value(out, place, update.value.type), update.value)
            return (*out.draft.block, ir.Store(place, as_element(place, new)))
        is_folded = isinstance(update, ir.Reduce) and update.place.memory.name in methods.folded
        return () if is_folded or (isinstance(update, ir.Assign) and update.var in totals) else (update,)

    if methods.direct or methods.folded:
        kernel = replace(
            kernel,
            body=simplify_block(rewrite(body, lowered)),
            accumulators=tuple(own for own in kernel.accumulators if own not in gone),
            stages=tuple(
                commits.specialized(kernel, stage, variant) if isinstance(stage, ReduceStage) else stage
                for stage in kernel.stages
            ),
        )
    in_registers = {name for name, form in methods.binned.items() if form.low_bits}
    kernel = hold_in_registers(kernel, in_registers, variant.partial)
    for memory, sites in [(own, sites) for own, sites in reductions_in(kernel.body).items() if own in kernel.buffers]:
        if form := methods.binned.get(memory.name):
            kernel = in_bins(kernel, memory, form, is_partial=memory.name in variant.partial)
        elif is_half(memory.element) and sites[0].value.type == F32:
            kernel = in_f32(kernel, memory) if sites[0].op == "add" else _in_halves(kernel, memory)
    return replace(kernel, notes=tuple(methods.notes))
