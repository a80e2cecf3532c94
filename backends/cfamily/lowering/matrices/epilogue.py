"""What follows a product's loop. The sums pass through local memory, to be finished in the order of memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from krn.backends.cfamily.lowering.addresses import cost
from krn.backends.cfamily.lowering.matrices.operands import Operand
from krn.backends.cfamily.lowering.points import lower_points
from krn.backends.cfamily.lowering.tiles import PhaseWriter
from krn.backends.cfamily.lowering.vectors import VECTOR_BYTES, adjacent_places
from krn.compiler import build, ir
from krn.compiler.nest.effects import has_loop
from krn.compiler.nest.model import Axis, Binding, Role, Stage
from krn.compiler.nest.operands import Product
from krn.dsl.layout import size_of
from krn.dsl.types import BOOL, U32

PADDING = 8  # elements of a row, which spread a warp's rows over the banks
_MAX_COST, _MAX_COPIES = 600, 16  # of the points that a thread takes at once


class Epilogue:
    def __init__(self, stage: Stage, found: Product, rows: Operand, columns: Operand) -> None:
        self.writer: PhaseWriter = rows.writer
        self.stage, self.found, self.rows, self.columns = stage, found, rows, columns
        self.buffers, self.pitch = rows.room.buffers, columns.length + PADDING

    def keep(self, totals: Mapping[tuple[int, ...], Sequence[ir.Var]]) -> None:
        """Stores a thread's sums, in pairs."""
        rows, columns, writer = self.rows, self.columns, self.writer
        first = writer.let("first", build.add(build.mul(rows.own, self.pitch), columns.own))
        numbers = {distance: number for number, distance in enumerate(columns.distances)}
        for row, down in enumerate(rows.distances):
            for across in sorted(numbers)[::2]:
                place = self.buffers.place(build.add(first, down * self.pitch + across))
                pair = (totals[row, numbers[at]][0] for at in (across, across + 1))
                writer.emit(*map(ir.Store, adjacent_places(place, self.buffers.element, 2), pair))

    def finish(self, totals: Sequence[ir.Var]) -> None:
        """`totals` are all of the thread's."""
        writer, result = self.writer, ir.Var("result", self.buffers.element)
        row, column = (
            build.row_major(
                [build.sub(axis.var, writer.spans[axis].origin) for axis in side.sizes],
                list(map(build.const, side.sizes.values())),
            )
            for side in (self.rows, self.columns)
        )
        load = ir.Load(result, self.buffers.place(build.add(build.mul(row, self.pitch), column)))
        body = self.found.finished((), [result])
        if not result.type.is_float or self.rows.factor.mask == self.columns.factor.mask:
            self._for_each_point((load, *body))
            return
        # A masked term was zero times the other factor, which may be infinite. So a NaN is found again, term by term.
        self._for_each_point((load, ir.If(build.negate(build.op("isnan", result)), body)))
        has_nan = writer.let("has_nan", ir.FALSE, mutable=True)
        writer.emit(*(ir.Assign(has_nan, build.op("or", has_nan, build.op("isnan", total))) for total in totals))
        writer.emit(ir.Collective(anywhere := ir.Var("has_nan", U32), "max", build.cast(has_nan, U32)))
        with writer.when(build.cast(anywhere, BOOL)):
            self._for_each_point((load, ir.If(build.op("isnan", result), self.stage.body)))

    def _for_each_point(self, body: ir.Block) -> None:
        left: dict[Axis, int] = {**self.rows.sizes, **self.columns.sizes}
        copies = 1 if has_loop(body) else min(_MAX_COPIES, 1 << max(1, _MAX_COST // cost(body)).bit_length() - 1)
        last, writer = self.found.columns.axes[-1], self.writer
        lanes = min(copies, left[last], VECTOR_BYTES // size_of(self.buffers.element))
        lanes = lanes if left[last] <= lanes * writer.threads else 1
        left[last] //= lanes
        counts: dict[Role, int] = {"thread": writer.threads, "unroll": copies // lanes}
        bindings = [Binding(last.name, "vector", lanes)]
        for role, count in counts.items():
            shares: dict[Axis, int] = {}
            for axis in reversed(left):
                shares[axis] = min(left[axis], count // prod(shares.values()))
                left[axis] //= shares[axis]
            bindings += (Binding(axis.name, role, shares[axis]) for axis in left)
        with writer.often_aligned(last, lanes):
            lower_points(writer, replace(self.stage, body=body, bindings=tuple(bindings), staging=None, interior=None))
