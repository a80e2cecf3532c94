"""The adjoint of any stage, over the stage's own domain: each load becomes an update of a cotangent.

`compiler.reductions` makes folds of the affine updates, and gives all but those from data the same bits on any ranks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from functools import cache, partial

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.activity import Activity
from krn.compiler.gradients.kernels.model import MAX_AXES, columns, is_formula, moved, storage
from krn.compiler.gradients.kernels.parts import Part, index_taken, on_free_axes, over_part
from krn.compiler.gradients.kernels.plans import Plan
from krn.compiler.gradients.kernels.reverse import transposed
from krn.compiler.gradients.kernels.slopes import Derivative
from krn.compiler.lowering.values import Path, each_scalar, scalar_at
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import (
    MemoryAccess,
    accesses_in,
    assigned_in,
    changing_in,
    defined_in,
    place_expressions,
    rewrite,
    variables_in,
    walk,
)
from krn.compiler.writer import Writer
from krn.dsl.types import BOOL, Complex, Struct

_MANY_UPDATES = 16  # of one element. With far more, they become atomics, which are slow to compile and to run.


def scatter(plan: Plan, activity: Activity, cotangents: Mapping[str, ir.Memory], fresh: Collection[str]) -> None:
    stage, out, buffers = activity.flow.stage, Writer(), _Buffers(plan, activity, cotangents)
    for name in fresh:
        plan.fill(cotangents[name])
    for scalar, own in transposed(out, stage.body, activity, buffers).items():
        out.emit(ir.Reduce("add", ir.Place(cotangents[scalar.name], ()), own.value))
    plan.steps.append(replace(stage, body=_with_running_sums(simplify_block(out.draft.block))))
    buffers.sums.commit()


def _with_running_sums(body: ir.Block) -> ir.Block:
    """What a loop adds to one element is first added up in a variable, and so is what many branches add."""
    loaded = {storage(own.place.memory) for own in accesses_in(body) if not isinstance(own, ir.Reduce)}

    def summed(block: ir.Block, changing: set[ir.Var], least: int) -> ir.Block:
        """For the elements with that many updates in its text."""

        def element(own: ir.Statement) -> Hashable:
            if not isinstance(own, ir.Reduce) or (place := own.place).memory.name in loaded:
                return None
            is_fixed = changing.isdisjoint(variables_in(*place_expressions(place)))
            return (
                (place.memory.name, place.memory.borders, place.indices, place.path, place.when) if is_fixed else None
            )

        counts, totals = Counter(map(element, walk(block))), dict[Hashable, tuple[ir.Place, ir.Var, ir.Var]]()

        def added(own: ir.Statement) -> ir.Block:
            if not isinstance(own, ir.Reduce) or not (key := element(own)) or counts[key] < least:
                return (own,)
            variables = ir.Var("sum", own.value.type, mutable=True), ir.Var("is_used", BOOL, mutable=True)
            _, total, is_used = totals.setdefault(key, (own.place, *variables))
            return ir.Assign(total, build.add(total, own.value)), ir.Assign(is_used, ir.TRUE)

        block = rewrite(block, added)
        starts = (ir.Let(var, build.const(0, var.type)) for own in totals.values() for var in own[1:])
        ends = (ir.If(is_used, (ir.Reduce("add", place, total),)) for place, total, is_used in totals.values())
        return *starts, *block, *ends

    def outside(loop: ir.Statement) -> ir.Block:
        if not isinstance(loop, ir.For):
            return (loop,)
        return summed((loop,), changing_in(loop), 1)

    body = rewrite(body, outside)
    nested = tuple(own for own in body if isinstance(own, ir.If | ir.For))
    return summed(body, defined_in(nested) | assigned_in(body), _MANY_UPDATES)


class Sums:
    """Temporaries that take a cotangent's updates, and are added to it afterwards. Each field has its own.

    They are for what cannot be a `reduce`: a struct, or a buffer that the stage also loads. They leave out an axis on
    which the launch's scalars give the index, as in `history[t - 1, i]`.
    """

    def __init__(self, plan: Plan, scalars: Collection[ir.Var]) -> None:
        self._plan, self._scalars = plan, set(scalars)
        self._found: dict[tuple[str, Part], tuple[ir.Memory, dict[tuple[str, ...], ir.Memory]]] = {}

    def place(self, place: ir.Place) -> ir.Place:
        """In the stead of one in a cotangent."""
        part = tuple(
            index_taken(place, axis) if not isinstance(own, ir.Const) and is_formula(own, self._scalars) else None
            for axis, own in enumerate(place.indices)
        )
        return self._in_part(place, part)

    def _in_part(self, place: ir.Place, part: Part) -> ir.Place:
        memory = place.memory
        _, temporaries = self._found.setdefault((memory.name, part), (replace(memory, borders=()), {}))
        fields = tuple(step for step in place.path if isinstance(step, str))
        _, shape, scalar = next(column for column in columns(memory.element) if column[0] == fields)
        extents, indices = on_free_axes(part, memory.extents), on_free_axes(part, place.indices)
        borders = on_free_axes(part, memory.borders)
        if shape and len(extents) == MAX_AXES:
            return place
        if shape:
            lengths, steps = tuple(map(build.const, shape)), [own for own in place.path if not isinstance(own, str)]
            extents, indices = (*extents, build.product(lengths)), (*indices, build.row_major(steps, lengths))
            borders = borders and (*borders, "zero")
        if fields not in temporaries:
            temporaries[fields] = self._plan.temporary("_".join((memory.name, *fields)), scalar.computed_in, extents)
        return ir.Place(replace(temporaries[fields], borders=borders), indices, (), place.when, place.site)

    def commit(self) -> None:
        for (_, part), (memory, temporaries) in self._found.items():
            self._commit(memory, part, temporaries)

    def _commit(self, memory: ir.Memory, part: Part, temporaries: Collection[tuple[str, ...]]) -> None:
        out, (domain, indices, exists) = Writer(), over_part(memory, part)

        def add(path: Path) -> None:
            if tuple(step for step in path if isinstance(step, str)) in temporaries:
                place, type_ = ir.Place(memory, indices, path), scalar_at(memory.element, path)
                term = out.load("term", type_.computed_in, self._in_part(place, part))
                out.emit(
                    ir.Store(place, build.cast(build.add(build.widened(out.load("old", type_, place)), term), type_))
                )

        with out.when(exists):
            each_scalar(out, memory.element, add)
        self._plan.launch(domain, out.draft.block)


def is_struct(memory: ir.Memory) -> bool:
    return isinstance(memory.element, Struct) and not isinstance(memory.element, Complex)


class _Buffers:
    def __init__(self, plan: Plan, activity: Activity, cotangents: Mapping[str, ir.Memory]) -> None:
        self.activity, self.aliasing, self.cotangents = activity, activity.flow.aliasing, cotangents
        self.tracked, self.sums = activity.tracked, Sums(plan, activity.flow.primal.scalars)
        self.are_apart = cache(partial(activity.flow.primal.are_apart, activity.flow.stage))

    def is_tracked(self, write: MemoryAccess) -> bool:
        memory = write.place.memory
        is_float = isinstance(write, ir.Store | ir.Reduce) and write.value.type.is_float
        return is_float and memory.space == ir.Space.BUFFER and memory.name in self.tracked

    def clears(self, store: ir.Store) -> bool:
        return store.place.memory.name in self.activity.inputs or self.aliasing.follows_a_write(store)

    def is_in_place(self, load: ir.Load) -> bool:
        """The others see only old contents, so their cotangents can wait until the stores have taken theirs."""
        if load.place.memory.name not in self.tracked:
            return False
        is_own = self.are_apart(load.place.memory.name) or self.aliasing.is_beside_a_store(load)
        return is_own or self.aliasing.follows_a_write(load)

    def is_ordered(self, access: MemoryAccess) -> bool:
        if access.place.memory.space != ir.Space.BUFFER:
            return False
        if isinstance(access, ir.Load):
            return self.activity.is_source(access) and self.is_in_place(access)
        return isinstance(access, ir.Store) and self.is_tracked(access) and self.clears(access)

    def take(self, out: Writer, write: ir.Store | ir.Reduce, place: ir.Place) -> Derivative:
        place, type_ = moved(place, self.cotangents[place.memory.name]), scalar_at(place.memory.element, place.path)
        cotangent = build.widened(out.load(place.memory.name, type_, place))
        if isinstance(write, ir.Store) and self.clears(write):
            out.emit(ir.Store(place, build.const(0, type_)))
        return Derivative(cotangent, self.activity.flow.is_loaded_again(write.place.memory.name))

    def give(self, out: Writer, load: ir.Load, place: ir.Place, cotangent: ir.Expr) -> None:
        name = place.memory.name
        place = moved(place, self.cotangents[name])
        if not self.is_in_place(load) and (
            name in self.tracked or (is_struct(place.memory) and not self.are_apart(name))
        ):
            place = self.sums.place(place)
        out.emit(ir.Reduce("add", place, cotangent))
