"""The traffic model: about how many cycles one point of a stage takes, for each place that its lanes could have."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from krn.compiler import ir
from krn.compiler.nest.effects import has_loop
from krn.compiler.nest.extents import Extents
from krn.compiler.nest.model import Axis, Stage
from krn.compiler.nest.strides import Stride, Strides, buffer_accesses
from krn.compiler.traverse import MemoryAccess, blocks_of, is_seldom, walk
from krn.compiler.uniformity import variation

LANES = 8
# For a whole vector.
_LOAD = {Stride.ZERO: 1, Stride.UNIT: 1, Stride.NEAR: 3, Stride.CONSTANT: 9, Stride.ROW: 12, Stride.UNKNOWN: 12}
_STORE = {Stride.ZERO: 6, Stride.UNIT: 2, Stride.NEAR: 6, Stride.CONSTANT: 14, Stride.ROW: 20, Stride.UNKNOWN: 20}
_OPERATION = 0.4
_ROW_START, _LOOP_START, _FOLD_END = 20, 4, 20
_WHILE_TRIPS = 32
_LIGHT_STEP = 40  # operations, with checks
_FAR = (Stride.CONSTANT, Stride.ROW, Stride.UNKNOWN)


class Traffic:
    def __init__(self, extents: Extents, stage: Stage) -> None:
        self._extents, self._stage, self._body = extents, stage, stage.usual_body

    def along(self, axis: Axis) -> float:
        length = self._extents.of(axis)
        vectors = -(-length // LANES) + (length > LANES) / 2  # the estimate hides a last one that is partly idle
        return (vectors * self._cost(self._body, Strides(self._body, axis.var), ()) + _ROW_START) / length

    def in_loops(self, loops: Sequence[ir.For]) -> float:
        return self._cost(self._body, None, {loop.var for loop in loops})

    def gains_by_lanes(self, loop: ir.For, *, is_ragged: bool) -> bool:
        if not is_ragged:
            return self._cost((loop,), None, {loop.var}) < self._cost((loop,), None, ())
        is_light = self._extents.work(self._stage, loop.body) <= _LIGHT_STEP
        return not is_light or self._extents.trips(self._stage, loop) > LANES

    def ragged_rows(self) -> list[ir.For]:
        """The innermost loops whose bounds come from data, and that walk along memory."""
        loops = [each for each in walk(self._body) if isinstance(each, ir.For) and not has_loop(each.body)]
        memories = {each.place.memory for each, _ in buffer_accesses(self._body)}
        from_data = variation(self._body, memories if loops else ())
        return [
            loop
            for loop in loops
            if from_data.varies(loop.begin)
            if Stride.UNIT in (Strides(loop.body, loop.var).of(each.place) for each, _ in buffer_accesses(loop.body))
        ]

    def differs(self, loop: ir.For, axis: Axis) -> bool:
        """Whether lanes along an axis would begin a loop in different places."""
        return variation(self._body, [axis.var]).varies(loop.begin)

    def _cost(self, block: ir.Block, strides: Strides | None, with_lanes: Container[ir.Var]) -> float:
        """Of one vector, or without `strides` of one point."""
        total = 0.0
        for statement in block:
            total += _OPERATION * self._extents.operations(statement)
            if isinstance(statement, MemoryAccess):
                costs = _LOAD if isinstance(statement, ir.Load) else _STORE
                is_private = statement.place.memory.space == ir.Space.PRIVATE
                total += costs[strides.of(statement.place)] if strides and not is_private else 1
            elif isinstance(statement, ir.For) and statement.var in with_lanes:
                vectors = -(-self._extents.trips(self._stage, statement) // LANES)
                total += vectors * self._cost(statement.body, Strides(self._body, statement.var), ())
                total += _FOLD_END if statement.fold else _LOOP_START
            elif not is_seldom(statement):
                inner = sum(self._cost(own, strides, with_lanes) for own in blocks_of(statement))
                trips = self._extents.trips(self._stage, statement) if isinstance(statement, ir.For) else 1
                total += inner * (_WHILE_TRIPS if isinstance(statement, ir.Loop) else trips)
        return total

    def is_contiguous(self, axis: Axis) -> bool:
        """Whether lanes along it would load no element singly."""
        strides = Strides(self._body, axis.var)
        loads = (each.place for each, _ in buffer_accesses(self._body) if isinstance(each, ir.Load))
        return all(strides.of(place) not in _FAR for place in loads)

    def column_axis(self, loop: ir.For) -> Axis | None:
        """The axis along which a loop's accesses are contiguous, if each of its steps takes them to another row."""
        steps = Strides(self._body, loop.var)
        moving = [each.place for each, _ in buffer_accesses(loop.body) if steps.of(each.place) != Stride.ZERO]
        for axis in reversed(self._stage.axes) if not has_loop(loop.body) else ():
            strides = Strides(self._body, axis.var)
            pairs = [(strides.of(place), steps.of(place)) for place in moving]
            is_dense = all(along not in _FAR for along, _ in pairs)
            if is_dense and any(
                along == Stride.UNIT and step in (Stride.ROW, Stride.CONSTANT) for along, step in pairs
            ):
                return axis
        return None

    def walks_a_row(self, loop: ir.For) -> bool:
        """Whether an innermost loop goes along memory that lanes across points would have to gather or scatter."""
        steps, others = Strides(self._body, loop.var), [Strides(self._body, axis.var) for axis in self._stage.axes]
        places = [each.place for each, _ in buffer_accesses(loop.body) if steps.of(each.place) != Stride.ZERO]
        if has_loop(loop.body) or any(steps.of(place) in _FAR for place in places):
            return False
        return bool(others) and all(any(strides.of(place) in _FAR for place in places) for strides in others)

    def slow_accesses(self, along: Axis | None, targets: Container[str]) -> Iterator[str]:
        """In a user's terms."""
        loops = [each for each in walk(self._body) if isinstance(each, ir.For) and each.var.name in targets]
        for var, block in [(along.var, self._body)] if along else [(loop.var, loop.body) for loop in loops]:
            strides = Strides(self._body, var)
            for access, _ in buffer_accesses(block):
                name, stride = access.place.memory.name, strides.of(access.place)
                if isinstance(access, ir.Atomic) and not name.startswith("launch."):
                    yield f"{name} is updated atomically, a lane at a time"
                elif isinstance(access, ir.Reduce) and stride in (*_FAR, Stride.NEAR):
                    yield (
                        f"{name} is updated a lane at a time, since its index does not step by 1 with {var.name}: "
                        "in a copy for each thread, or atomically if the launch is too short to repay that"
                    )
                elif self._stage.transposes and isinstance(access, ir.Load) and stride != Stride.UNKNOWN:
                    continue
                elif stride in _FAR and not isinstance(access, ir.Atomic):
                    why = "its index is not affine in" if stride == Stride.UNKNOWN else "it is not contiguous along"
                    yield f"{name} is {'gathered' if isinstance(access, ir.Load) else 'scattered'}: {why} {var.name}"
