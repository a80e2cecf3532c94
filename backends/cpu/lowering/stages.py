"""Runs a stage over the current tile: plain loops along its outer axes, and row segments along the one with lanes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from krn.backends.cpu.lowering.guards import without_guard
from krn.backends.cpu.lowering.in_place import with_unconditional_store
from krn.backends.cpu.lowering.inner_loops import InnerLoops
from krn.backends.cpu.lowering.outputs import Output, find_output
from krn.backends.cpu.lowering.plan import Lanes, Plan, index, thread_array
from krn.backends.cpu.lowering.reductions import Totals
from krn.backends.cpu.lowering.row_prefetching import with_later_rows
from krn.backends.cpu.lowering.rows import with_held_rows
from krn.backends.cpu.lowering.segments import Segments
from krn.backends.cpu.lowering.transposes import moves_of, transposed
from krn.backends.cpu.lowering.widths import Widths, choose_widths
from krn.backends.cpu.target import CACHE_LINE, Target
from krn.compiler import build, ir
from krn.compiler.nest.model import Axis, Stage, with_body
from krn.compiler.nest.strides import Stride, Strides, crossing_loads
from krn.compiler.passes.single_stores import with_single_stores
from krn.compiler.traverse import assigned_in

ONE_LANE = Widths(1, None, 32)


def lane_axis(stage: Stage) -> Axis | None:
    bound = {binding.axis for binding in stage.bound("vector")}
    return next((axis for axis in reversed(stage.axes) if axis.name in bound), None)


def over_tile(axes: Sequence[Axis], body: ir.Block, lengths: Mapping[Axis, ir.Expr]) -> ir.Block:
    """`lengths` has the most points that a tile can have along each axis."""
    for axis in reversed(axes):
        is_one = lengths[axis] == build.ONE
        body = (ir.Let(axis.var, axis.tile[0]), *body) if is_one else (ir.For(axis.var, *axis.tile, body),)
    return body


class Stages:
    """Those of one phase. Their temporaries have their rooms."""

    def __init__(self, kernel: ir.Kernel, lengths: Mapping[Axis, ir.Expr], target: Target) -> None:
        self.kernel, self.lengths, self.target = kernel, lengths, target
        self._totals: list[Totals] = []
        self._outputs: list[Output] = []

    def finished(self, plan: Plan) -> Plan:
        for totals in self._totals:
            plan = totals.added_to(plan)
        return replace(plan, outputs=tuple(self._outputs))

    def _new_totals(self, accumulators: tuple[ir.Accumulator, ...], width: int) -> Totals:
        self._totals.append(Totals(accumulators, index("lane"), width))
        return self._totals[-1]

    def _totals_for(self, body: ir.Block, width: int) -> Totals:
        assigned = assigned_in(body) if self.kernel.accumulators else set()
        return self._new_totals(tuple(own for own in self.kernel.accumulators if assigned & {*own.totals}), width)

    def lowered(self, stage: Stage) -> Stage:
        """Without folds and math functions."""
        bound = set() if lane_axis(stage) else {binding.axis for binding in stage.bound("vector")}
        stage = stage if lane_axis(stage) else with_held_rows(self.kernel, replace(stage, interior=None))
        stage = with_body(stage, InnerLoops(self.kernel, bound, self._new_totals, self.target).lowered)
        return with_later_rows(self.kernel, stage)

    def segments(self, stage: Stage, *, may_overhang: bool) -> Segments:
        """Of a lowered stage with axes."""
        along, output = lane_axis(stage), None
        stage, limits = without_guard(self.kernel, stage, along or stage.axes[-1])
        if along and not self.target.has_mask_registers and not self.kernel.aliased:
            fixed = {*self.kernel.scalars, *(axis.var for axis in stage.axes)}
            stage = with_body(stage, lambda body: with_single_stores(body, fixed, lambda a, b: a.memory is b.memory))
        if along and self.target.has_slow_masked_stores:
            axes = tuple(axis.var for axis in stage.axes)
            stage = with_body(stage, partial(with_unconditional_store, axes=axes, var=along.var))
        body = stage.usual_body
        widths = choose_widths(body, along.var, self.target) if along else ONE_LANE
        if along and may_overhang and widths.whole:
            output = find_output(self.kernel, stage, Strides(body, along.var), self.target)
            self._outputs += [output] if output else []
        totals = self._totals_for(stage.body, widths.widest)
        along = along or stage.axes[-1]
        return Segments(
            self.kernel, stage, along, limits=limits, widths=widths, output=output, totals=totals, target=self.target
        )

    def in_tile(self, stage: Stage, *, is_alone: bool, may_stream: bool = True) -> ir.Block:
        """Of a lowered stage. One that is alone in its phase may shift its tile's edges to cache lines."""
        if not stage.axes:
            totals = self._totals_for(stage.body, 1)
            return (Lanes(index("item"), build.ZERO, build.ONE, totals.around(stage.body), lane=totals.lane, width=1),)
        if stage.transposes and not is_alone and (copies := self._transposed_copies(stage)):
            return copies
        along = lane_axis(stage) or stage.axes[-1]
        outer = [axis for axis in stage.axes if axis is not along]
        cross, loads = self._crossing(stage, along)
        places = {load.var: self._staged(load, cross, along) for load in loads if cross}
        body = tuple(
            ir.Load(each.var, places[each.var]) if isinstance(each, ir.Load) and each.var in places else each
            for each in stage.body
        )
        is_whole = self.lengths[along] == along.length
        segments = self.segments(replace(stage, body=body), may_overhang=may_stream and (is_alone or is_whole))
        left, right = along.tile
        row = segments.between(build.sub(left, along.begin), build.sub(right, along.begin))
        if cross is None:
            return over_tile(outer, row, self.lengths)
        reach = build.add(right, build.op("min", build.sub(along.end, right), segments.overhang))
        block: list[ir.Statement] = []
        for load in loads:
            block += transposed(load, places[load.var], (along.var, left, reach), (cross.var, *cross.tile), self.target)
        block += over_tile([cross], row, self.lengths)
        return over_tile([axis for axis in outer if axis is not cross], tuple(block), self.lengths)

    def _transposed_copies(self, stage: Stage) -> ir.Block:
        """A stage that only copies to or from a temporary needs no tile in between."""

        def contiguous(place: ir.Place) -> Axis | None:
            return next((axis for axis in stage.axes if Strides((), axis.var).of(place) == Stride.UNIT), None)

        block: list[ir.Statement] = []
        for load, place in moves_of(stage):
            rows, columns = contiguous(place), contiguous(load.place)
            if not rows or not columns or rows is columns or place.memory.space == load.place.memory.space:
                return ()
            copy = transposed(load, place, (rows.var, *rows.tile), (columns.var, *columns.tile), self.target)
            block += over_tile([axis for axis in stage.axes if axis not in (rows, columns)], copy, self.lengths)
        return tuple(block)

    def _crossing(self, stage: Stage, along: Axis) -> tuple[Axis | None, list[ir.Load]]:
        known = {*self.kernel.scalars, *(axis.var for axis in stage.axes)}
        for axis in reversed(stage.axes) if stage.transposes and lane_axis(stage) else ():
            if axis is not along and (loads := crossing_loads(self.kernel, stage.body, along.var, axis.var, known)):
                return axis, loads
        return None, []

    def _staged(self, load: ir.Load, cross: Axis, along: Axis) -> ir.Place:
        length = build.add(self.lengths[along], CACHE_LINE)  # with any overhang
        array = thread_array(load.var.name, load.var.type, self.lengths[cross], length)
        return ir.Place(array, (build.sub(cross.var, cross.tile[0]), build.sub(along.var, along.tile[0])))
