"""This rank's share of one buffer: a placement, and the memory of each of its blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import numpy as np

from krn.backends.device import Device, MemoryKind
from krn.compiler.boxes import Shape, clip, disjoint, total_volume
from krn.compiler.signature import Box
from krn.runtime.arrays.host import Array, has_padding, raw_dtype, view_of
from krn.runtime.devices import host
from krn.runtime.faults.watch import Suspect
from krn.runtime.memory.plane import Plane, mark_written, marks_dtype, new_marks
from krn.runtime.planning.directory import BLANK
from krn.runtime.planning.moves import Moves, sources
from krn.runtime.planning.placement import Placement, pieces
from krn.runtime.ranks.team import Team

DATA, MARKS = 0, 1
_live: WeakSet[Store] = WeakSet()


class Store:
    def __init__(
        self, shape: Shape, dtype: np.dtype[Any], team: Team, kind: MemoryKind = "device", counted: bool = True
    ) -> None:
        self.team, self.kind = team, kind
        self.counted = counted  # whether its bytes are a user's elements, for `krn.stats`
        self.number = team.next_store_number()  # the same on all ranks
        self.placement = Placement.unwritten(shape, dtype, team.rank, team.size)
        self.chunks: list[list[Plane]] = []  # for each block: its data and, if tracked, its marks
        self.version = 0  # counts changes of the contents
        self.suspect: Suspect | None = None  # the last launch that wrote it and may fault
        self.exported: Device | None = None  # where another library sees the elements, and may change them
        self.is_announced = False  # another library has asked for its device
        self.lent = False  # its first block is memory that belongs to something else
        _live.add(self)
        if team.size > 1:
            team.users.add(self)

    @property
    def shape(self) -> Shape:
        return self.placement.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.placement.dtype

    @property
    def plane_dtypes(self) -> tuple[np.dtype[Any], ...]:
        data = raw_dtype(self.dtype.itemsize)
        return (data, marks_dtype(self.dtype)) if self.placement.tracked else (data,)

    @property
    def device(self) -> Device:
        """Where it was last given memory."""
        return self.chunks[-1][DATA].device if self.chunks else host()

    def release(self) -> None:
        self.placement = Placement.unwritten(self.shape, self.dtype, self.team.rank, self.team.size)
        self.chunks, self.exported = [], None
        _live.discard(self)
        self.team.users.discard(self)

    def track(self) -> None:
        """Start to keep marks. Until now, whatever the directory has counts as written."""
        if not self.placement.tracked:
            written, chunks = self.placement.directory.written, []
            for (data,), block in zip(self.chunks, self.placement.blocks, strict=True):
                marked = (piece for box in block.valid for piece in clip(written, box))
                chunks.append([data, new_marks(data, self.dtype, marked)])
            self.chunks = chunks
            self.placement = self.placement.but(tracked=True)

    def untrack(self) -> None:
        if self.placement.tracked:
            self.chunks = [chunk[:MARKS] for chunk in self.chunks]
            self.placement = self.placement.but(tracked=False)

    def allocate_for(self, moves: Moves, device: Device) -> list[Plane] | None:
        """The step that can fail, kept apart so that a failure changes nothing."""
        return self._new_chunk(device, moves.during.blocks[-1].box) if moves.is_new else None

    def _new_chunk(self, device: Device, box: Box) -> list[Plane]:
        data = Plane.allocate(device, self.shape, box, self.dtype.itemsize, self.kind, self.counted)
        if has_padding(self.dtype):  # kernels store only the fields, and files get the bytes between them too
            data.clear()
        return [data, new_marks(data, self.dtype, ())] if self.placement.tracked else [data]

    def copy(self) -> Store:
        """Each block is copied within its own memory."""
        copy = Store(self.shape, self.dtype, self.team, self.kind, self.counted)
        for chunk, block in zip(self.chunks, self.placement.blocks, strict=True):
            if block.valid:
                copy.chunks.append(self._new_chunk(chunk[DATA].device, block.box))
                for plane, source in zip(copy.chunks[-1], chunk, strict=True):
                    for box in block.valid:
                        plane.copy_from(source, box)
        blocks = tuple(block for block in self.placement.blocks if block.valid)
        copy.placement = self.placement.but(blocks=blocks, exported=None)
        copy.suspect = self.suspect
        return copy

    def begin(self, moves: Moves, new: list[Plane] | None) -> None:
        """Do the part of a plan that needs no other rank."""
        if new is not None:
            for index in moves.absorbed:
                valid = self.placement.blocks[index].valid
                for plane, old in zip(new, self.chunks[index], strict=True):
                    plane.absorb(old, valid, release=not self.lent)
            self.chunks = [chunk for index, chunk in enumerate(self.chunks) if index not in moves.absorbed] + [new]
        self.placement = moves.during
        if moves.target is None:
            return
        target = self.chunks[moves.target]
        for index, box in moves.copies:
            for plane, source in zip(target, self.chunks[index], strict=True):
                plane.copy_from(source, box)
        for pattern, box in moves.fills:
            target[DATA].fill(box, pattern or bytes(self.dtype.itemsize))
            if self.placement.tracked and pattern != BLANK:
                mark_written(target[MARKS], box)

    def finish(self, moves: Moves) -> None:
        self.chunks = [self.chunks[index] for index in moves.kept]
        self.placement = moves.after

    def read_local(self, box: Box, out: Array, plane: int = DATA) -> None:
        """Copy out what this rank holds of a box."""
        for index, piece in sources(self.placement.blocks, box, host().name):
            self.chunks[index][plane].read(piece, view_of(out, piece, box))


def bytes_held() -> int:
    return sum(
        _elements_held(store) * store.dtype.itemsize for store in list(_live) if store.counted and not store.lent
    )


def _elements_held(store: Store) -> int:
    """An element in two memories counts once, but two blocks in one memory are both held."""
    by_memory: dict[str, list[Box]] = {}
    for block in store.placement.blocks:
        by_memory.setdefault(block.memory, []).extend(pieces(block.box, store.shape))
    everywhere: Sequence[Box] = disjoint(box for boxes in by_memory.values() for box in boxes)
    return max(map(total_volume, [everywhere, *by_memory.values()]))
