"""Puts temporaries in a block's local memory where they fit, and else in scratch memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from krn.backends.cfamily.entry import BLOCK, THREAD, Slice
from krn.backends.cfamily.grid import Grid
from krn.compiler import build, ir
from krn.compiler.nest.allocation import Room, homes, in_rooms, room_for
from krn.compiler.nest.model import Axis, Loop, Nest, Temporary
from krn.compiler.traverse import rewrite_expressions, substitute
from krn.dsl.layout import round_up, size_of
from krn.dsl.types import I64

_ALIGNMENT = 16
_PRIVATE_BYTES = 4 << 10  # for all of a thread's temporaries
_SPILLING_BLOCKS = 256  # where each block needs scratch memory of its own


def _bytes(memory: ir.Memory) -> ir.Expr:
    return build.mul(
        build.parts(build.mul(build.product(memory.extents), size_of(memory.element)), _ALIGNMENT), _ALIGNMENT
    )


def _odd(length: ir.Expr) -> ir.Expr:
    """Such rows spread a column over the banks."""
    return build.op("or", length, 1)


class Temporaries:
    def __init__(self, nest: Nest, scratch_bytes: int) -> None:
        """`scratch_bytes` are taken already."""
        self._nest, self._homes = nest, homes(nest)
        self.scratch_bytes: ir.Expr = build.const(round_up(scratch_bytes, _ALIGNMENT))
        self._rooms: dict[Temporary, Room] = {}
        for memory in (memory for memory, loops in self._homes.items() if not loops):
            self._rooms[memory] = self._in_scratch(room_for(memory, [], self._fastest(memory)))

    def _fastest(self, memory: Temporary) -> Axis | None:
        """The axis along which adjacent threads read it."""
        for stage in (stage for stage in self._nest.stages if memory in stage.temporaries(ir.Load)):
            names = [axis.name for axis in stage.axes] + [binding.axis for binding in stage.bound("thread")]
            return next((axis for name in reversed(names) for axis in memory.axes if axis.name == name), None)
        return None

    def _in_scratch(self, room: Room, copies: ir.Expr = build.ONE, copy: ir.Expr = build.ZERO) -> Room:
        own, size = room.memory, _bytes(room.memory)
        offset = build.add(self.scratch_bytes, build.mul(size, copy))
        self.scratch_bytes = build.add(self.scratch_bytes, build.mul(size, copies))
        return replace(
            room, memory=Slice(own.name, ir.Space.BUFFER, own.element, own.extents, own.strides, offset=offset)
        )

    def allocate(self, phase: Loop, grid: Grid, local_bytes: int) -> tuple[Grid, list[ir.Memory], int]:
        """For those that live in one phase. Gives the grid, which may get fewer blocks, each thread's private arrays,
        and the local memory that is left.
        """
        is_shared, private = grid.threads > grid.tiles_in_block, []
        left = local_bytes // 4 * 3 if is_shared or grid.threads == 1 else _PRIVATE_BYTES
        for memory, loops in self._homes.items():
            if not loops or loops[0] is not phase:
                continue
            room = room_for(memory, loops, None, _odd)
            if (size := build.integer_value(_bytes(room.memory))) is not None and size <= left:
                left, local_bytes = left - size, local_bytes - size
                if not is_shared:
                    room = replace(room, memory=replace(room.memory, space=ir.Space.PRIVATE))
                    private.append(room.memory)
            else:
                grid = replace(grid, max_blocks=min(grid.max_blocks or _SPILLING_BLOCKS, _SPILLING_BLOCKS))
                axes = ((axis, size) for axis, size in zip(phase.axes, grid.tile, strict=True) if size)
                tiles = build.product(build.pieces(axis.length, size) for axis, size in axes)
                worker = BLOCK if grid.tiles_in_block == 1 else build.add(build.mul(BLOCK, grid.threads), THREAD)
                workers = build.op("min", tiles, grid.max_blocks * grid.tiles_in_block)
                room = self._in_scratch(room, workers, build.cast(worker, I64))
            self._rooms[memory] = room
        return grid, private, local_bytes

    def addressed(self, block: ir.Block, tiles: Mapping[ir.Var, ir.Expr]) -> ir.Block:
        """`tiles` has the bounds of the current ones."""
        if not self._rooms:
            return block
        return rewrite_expressions(in_rooms(block, self._rooms.__getitem__), lambda expr: substitute(expr, tiles))
