"""Lays each temporary out along its writer's lanes. A reader with other lanes gets a transposed copy of a tile's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

from krn.backends.cpu.lowering.stages import over_tile
from krn.backends.cpu.lowering.transposes import transposed
from krn.backends.cpu.target import Target
from krn.compiler import build, ir
from krn.compiler.nest.allocation import Room, Workspace, homes, in_rooms, room, room_for
from krn.compiler.nest.model import Axis, Nest, Stage, Temporary
from krn.compiler.traverse import accesses_in, walk
from krn.dsl.types import Scalar

_PADDING = 16  # elements, so that rows whose length is a power of two do not evict one another


def _lanes_of(stage: Stage, memory: Temporary) -> Axis | None:
    """The temporary's axis along which a stage's lanes touch it."""
    bound = {binding.axis for binding in stage.bound("vector")}
    names = {each.var.name for each in walk(stage.body) if isinstance(each, ir.Let | ir.For)} & bound
    for place in (access.place for access in accesses_in(stage.body) if access.place.memory is memory):
        for axis, index in zip(memory.axes, place.indices, strict=True):
            if isinstance(index, ir.Var) and index.name in (bound if axis in stage.axes else names):
                return axis
    return None


class Temporaries:
    def __init__(self, nest: Nest, target: Target) -> None:
        self._target, self._nest, self._homes = target, nest, homes(nest)
        self._rooms: dict[Temporary, Room] = {}
        self._turned: dict[tuple[str, Temporary], tuple[Axis, Axis, Room]] = {}
        for memory, loops in self._homes.items():
            writers = [stage for stage in nest.stages if memory in stage.temporaries(ir.Store)]
            fastest = _lanes_of(writers[-1], memory) if writers else None
            self._rooms[memory] = room_for(memory, loops, fastest, _padded if loops else lambda length: length)
            for stage in nest.stages if fastest and loops and len(writers) == 1 else ():
                own = _lanes_of(stage, memory) if stage is not writers[0] and not stage.staging else None
                is_one_tile = len(nest.around(stage.name)) == len(loops)
                in_loops = {axis for loop in loops for axis in loop.axes} >= {*memory.axes}
                crosses = own is not fastest and is_one_tile and in_loops
                if fastest and own and crosses and build.ONE not in (room(own, loops)[1], room(fastest, loops)[1]):
                    self._turned[stage.name, memory] = own, fastest, room_for(memory, loops, own, _padded)

    @property
    def workspaces(self) -> tuple[ir.Memory, ...]:
        return tuple(own.memory for own in self._rooms.values() if isinstance(own.memory, Workspace))

    def placing(self, stage: Stage) -> Callable[[ir.Block], ir.Block]:
        def room_of(memory: Temporary) -> Room:
            turned = self._turned.get((stage.name, memory))
            return turned[2] if turned else self._rooms[memory]

        return partial(in_rooms, room_of=room_of) if self._rooms else lambda block: block

    def copies_for(self, stage: Stage, lengths: Mapping[Axis, ir.Expr]) -> ir.Block:
        block: list[ir.Statement] = []
        for (name, memory), (rows, columns, own) in self._turned.items():
            if name == stage.name:
                assert isinstance(memory.element, Scalar)
                load = ir.Load(ir.Var(memory.name, memory.element), self._rooms[memory].place(memory.place))
                ranges = (rows.var, *rows.tile), (columns.var, *columns.tile)
                copy = transposed(load, own.place(memory.place), *ranges, self._target)
                block += over_tile([axis for axis in memory.axes if axis not in (rows, columns)], copy, lengths)
        return tuple(block)


def _padded(length: ir.Expr) -> ir.Expr:
    fixed = build.integer_value(length)
    return length if fixed is not None and fixed < 64 else build.add(length, _PADDING)
