"""Gives each temporary its room: for one tile of the innermost loop around all its users, or else for the launch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from krn.compiler import build, ir
from krn.compiler.nest.model import WHOLE, Axis, Loop, Nest, Temporary
from krn.compiler.traverse import MemoryAccess, accesses_in, rewrite


@dataclass(frozen=True, eq=False)
class Workspace(ir.Memory):
    """A buffer that lasts for one launch. It may have more elements than `Kernel.small` says."""


def homes(nest: Nest) -> dict[Temporary, list[Loop]]:
    """The loops around all the stages that touch each temporary. None, if those are in different phases."""
    found: dict[Temporary, list[Loop]] = {}
    for stage in nest.stages:
        around = nest.around(stage.name)
        for memory in (access.place.memory for access in accesses_in(stage.body)):
            if isinstance(memory, Temporary):
                pairs = zip(found.get(memory, around), around, strict=False)
                found[memory] = [a for a, b in pairs if a is b]
    return found


def room(axis: Axis, loops: list[Loop]) -> tuple[ir.Expr, ir.Expr]:
    """Where the points of an axis that exist at one time inside some loops begin, and how many they can be."""
    size = next((loop.tile(axis) for loop in loops if axis in loop.axes), WHOLE)
    return (axis.begin, axis.length) if size == WHOLE else (axis.tile[0], build.const(size))


@dataclass(frozen=True)
class Room:
    """A temporary's memory. It has no axis for one of which it holds a single point."""

    memory: ir.Memory
    axes: tuple[tuple[int, ir.Expr], ...]  # for each: which of the temporary's it is, and the first point

    def place(self, place: ir.Place) -> ir.Place:
        indices = tuple(build.sub(place.indices[number], first) for number, first in self.axes)
        return replace(place, memory=self.memory, indices=indices)


def room_for(
    memory: Temporary, loops: list[Loop], fastest: Axis | None, padded: Callable[[ir.Expr], ir.Expr] = lambda n: n
) -> Room:
    """Elements lie side by side along `fastest`, in rows that are `padded` to some length."""
    rooms = [(number, *room(axis, loops)) for number, axis in enumerate(memory.axes)]
    rooms = sorted((own for own in rooms if own[2] != build.ONE), key=lambda own: memory.axes[own[0]] is fastest)
    extents = [length for _, _, length in rooms]
    extents[-1:] = map(padded, extents[-1:]) if len(extents) > 1 else extents
    kind, space = (ir.Memory, ir.Space.LOCAL) if loops else (Workspace, ir.Space.BUFFER)
    own = kind(memory.name, space, memory.element, tuple(extents), build.dense_strides(extents))
    return Room(own, tuple((number, first) for number, first, _ in rooms))


def in_rooms(block: ir.Block, room_of: Callable[[Temporary], Room]) -> ir.Block:
    def moved(access: ir.Statement) -> ir.Block:
        if isinstance(access, MemoryAccess) and isinstance(access.place.memory, Temporary):
            return (replace(access, place=room_of(access.place.memory).place(access.place)),)
        return (access,)

    return rewrite(block, moved)
