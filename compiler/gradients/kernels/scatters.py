"""The adjoint of any stage, over the stage's own domain: each load becomes an update of a cotangent.

`compiler.reductions` makes folds of the affine updates, and gives all but those from data the same bits on any ranks.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.activity import Activity
from krn.compiler.gradients.kernels.model import MAX_AXES, columns, moved
from krn.compiler.gradients.kernels.plans import Plan
from krn.compiler.gradients.kernels.reverse import transposed
from krn.compiler.lowering.values import scalar_at
from krn.compiler.traverse import MemoryAccess
from krn.compiler.writer import Writer
from krn.dsl.types import Complex, Scalar, Struct


def scatter(plan: Plan, activity: Activity, cotangents: Mapping[str, ir.Memory], fresh: Collection[str]) -> None:
    stage, out, buffers = activity.flow.stage, Writer(), _Buffers(plan, activity, cotangents)
    for name in fresh:
        plan.fill(cotangents[name])
    for scalar, own in transposed(out, stage.body, activity, buffers).items():
        out.emit(ir.Reduce("add", ir.Place(cotangents[scalar.name], ()), own.value))
    plan.steps.append(replace(stage, body=out.draft.block))
    buffers.sums.commit()


class Sums:
    """Temporaries that take a cotangent's updates, and are added to it afterwards. Each field has its own.

    They are for what cannot be a `reduce`: a struct, or a buffer that the stage also loads.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._found = plan, dict[str, tuple[ir.Memory, dict[tuple[str, ...], ir.Memory]]]()

    def place(self, place: ir.Place) -> ir.Place:
        """In the stead of one in a cotangent."""
        memory = replace(place.memory, borders=())
        _, own = self._found.setdefault(memory.name, (memory, {}))
        fields = tuple(step for step in place.path if isinstance(step, str))
        steps = tuple(step for step in place.path if not isinstance(step, str))
        _, shape, scalar = next(column for column in columns(memory.element) if column[0] == fields)
        extents, indices, borders = memory.extents, place.indices, place.memory.borders
        if shape and len(extents) == MAX_AXES:
            return place
        if shape:
            lengths = tuple(map(build.const, shape))
            extents, indices = (*extents, build.product(lengths)), (*indices, build.row_major(steps, lengths))
            borders = borders and (*borders, "zero")
        if fields not in own:
            own[fields] = self._plan.temporary("_".join((memory.name, *fields)), scalar.computed_in, extents)
        return ir.Place(replace(own[fields], borders=borders), indices, (), place.when, place.site)

    def commit(self) -> None:
        for memory, _ in self._found.values():
            self._plan.for_each_scalar(memory, self._add)

    def _add(self, out: Writer, place: ir.Place, type_: Scalar) -> None:
        if tuple(step for step in place.path if isinstance(step, str)) in self._found[place.memory.name][1]:
            term = out.load("term", type_.computed_in, self.place(place))
            total = build.add(build.widened(out.load("old", type_, place)), term)
            out.emit(ir.Store(place, build.cast(total, type_)))


def is_struct(memory: ir.Memory) -> bool:
    return isinstance(memory.element, Struct) and not isinstance(memory.element, Complex)


class _Buffers:
    def __init__(self, plan: Plan, activity: Activity, cotangents: Mapping[str, ir.Memory]) -> None:
        self.activity, self.aliasing, self.cotangents = activity, activity.flow.aliasing, cotangents
        self.tracked, self.sums = activity.tracked, Sums(plan)
        self.apart: dict[str, bool] = {}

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
        return self.aliasing.follows_a_write(load) or self.aliasing.is_beside_a_store(load)

    def is_ordered(self, access: MemoryAccess) -> bool:
        if access.place.memory.space != ir.Space.BUFFER:
            return False
        if isinstance(access, ir.Load):
            return self.activity.is_source(access) and self.is_in_place(access)
        return isinstance(access, ir.Store) and self.is_tracked(access) and self.clears(access)

    def take(self, out: Writer, write: ir.Store | ir.Reduce, place: ir.Place) -> ir.Expr:
        place, type_ = moved(place, self.cotangents[place.memory.name]), scalar_at(place.memory.element, place.path)
        cotangent = build.widened(out.load(place.memory.name, type_, place))
        if isinstance(write, ir.Store) and self.clears(write):
            out.emit(ir.Store(place, build.const(0, type_)))
        return cotangent

    def give(self, out: Writer, load: ir.Load, place: ir.Place, cotangent: ir.Expr) -> None:
        name, flow = place.memory.name, self.activity.flow
        place = moved(place, self.cotangents[name])
        if name not in self.apart:
            self.apart[name] = flow.primal.are_apart(flow.stage, name)
        if not self.is_in_place(load) and (name in self.tracked or (is_struct(place.memory) and not self.apart[name])):
            place = self.sums.place(place)
        out.emit(ir.Reduce("add", place, cotangent))
