"""This rank's share of one buffer: a placement, and the memory of each of its blocks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakSet, ref

import numpy as np

from krn.backends.device import Device, MemoryKind
from krn.compiler.boxes import Boxes, Shape, clip, coalesce, disjoint, total_volume, without
from krn.compiler.signature import Box
from krn.runtime.arrays.host import Array, has_padding, raw_dtype, view_of
from krn.runtime.devices import host
from krn.runtime.faults.watch import Suspect
from krn.runtime.memory.plane import Plane, mark_written, marks_dtype, new_marks
from krn.runtime.planning.directory import BLANK
from krn.runtime.planning.moves import Moves, claimed, filled, sources
from krn.runtime.planning.placement import Placement, pieces
from krn.runtime.ranks.communicator import Communicator

if TYPE_CHECKING:
    from krn.runtime.memory.ghosts import Ghosts

DATA, MARKS = 0, 1
_MAX_HOLES = 64  # boxes
_MAX_UNNOTED = 1 << 16
_live: WeakSet[Store] = WeakSet()


class Store:
    def __init__(
        self,
        shape: Shape,
        dtype: np.dtype[Any],
        communicator: Communicator,
        kind: MemoryKind = "device",
        counted: bool = True,
    ) -> None:
        self.communicator, self.kind = communicator, kind
        self.counted = counted  # whether its bytes are a user's elements, for `krn.stats`
        self.number = communicator.next_store_number()  # the same on all ranks
        self.placement = Placement.unwritten(shape, dtype, communicator.rank, communicator.size)
        self.chunks: list[list[Plane]] = []  # for each block: its data and, if tracked, its marks
        self.ghosts: dict[ref[Ghosts], Plane | None] = {}  # that launches keep of it, and where the near ones lie
        self.version = 0  # counts changes of the contents
        self.suspect: Suspect | None = None  # the last launch that wrote it and may fault
        self.exported: Device | None = None  # where another library sees the elements, and may change them
        self.is_announced = False  # another library has asked for its device
        self.lent = False  # its first block is memory that belongs to something else
        self.partial_steps = 0  # how many launches with new integers have brought only a part of it to their device
        self.marks_read_at = -1  # the last version of which ranks have asked whether all is written
        self._writes: dict[tuple[Callable[..., Boxes], Hashable], None] = {}  # that `_holes` does not yet show
        self.set_holes(() if 0 in shape else (self.placement.box,))
        _live.add(self)
        if communicator.size > 1:
            communicator.users.add(self)

    def lodge(self, ghosts: ref[Ghosts], plane: Plane | None) -> None:
        if ghosts not in self.ghosts:
            self.ghosts = {own: held for own, held in self.ghosts.items() if own() is not None}
        self.ghosts[ghosts] = plane

    def keep_only(self, chunks: list[list[Plane]]) -> None:
        """These take the place of its chunks."""
        for reference, plane in self.ghosts.items():
            if plane is not None and all(chunk[DATA] is not plane for chunk in chunks):
                self.ghosts[reference] = None
                if (ghosts := reference()) is not None:
                    ghosts.evict(self, plane)
        self.chunks = chunks

    @property
    def shape(self) -> Shape:
        return self.placement.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.placement.dtype

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def holes(self) -> Boxes:
        """What has never been written, unless marks have taken over. All ranks must ask at the same calls."""
        writes, self._writes = self._writes, {}
        for boxes_of, argument in writes:
            if self._holes or self.placement.tracked:
                self._note_written(boxes_of(argument, self.shape))
        return self._holes

    def set_holes(self, holes: Boxes) -> None:
        self._holes, self._writes, self.may_have_holes = holes, {}, bool(holes)

    def note_written_later(self, boxes_of: Callable[..., Boxes], argument: Hashable) -> None:
        """`boxes_of(argument, shape)` is called only if something asks for the holes."""
        if self.may_have_holes:
            self._writes[boxes_of, argument] = None
            if len(self._writes) > _MAX_UNNOTED:
                self.holes()

    def _note_written(self, boxes: Boxes) -> None:
        if self._holes:
            self.set_holes(coalesce(without(self._holes, boxes)))
        else:
            self.mark(boxes)
        if len(self._holes) > _MAX_HOLES:  # each write would take longer than the last
            self.track()
            self.set_holes(())

    def mark(self, boxes: Boxes) -> None:
        """What this rank has of some boxes of a tracked store counts as written."""
        for (_, marks), block in zip(self.chunks, self.placement.blocks, strict=True):
            for box in (piece for own in block.valid for piece in clip(boxes, own)):
                mark_written(marks, box)

    @property
    def plane_dtypes(self) -> tuple[np.dtype[Any], ...]:
        data = raw_dtype(self.dtype.itemsize)
        return (data, marks_dtype(self.dtype)) if self.placement.tracked else (data,)

    @property
    def device(self) -> Device:
        """Where it was last given memory."""
        return self.chunks[-1][DATA].device if self.chunks else host()

    def release(self) -> None:
        self.placement = Placement.unwritten(self.shape, self.dtype, self.communicator.rank, self.communicator.size)
        self.chunks, self.exported, self.ghosts = [], None, {}
        _live.discard(self)
        self.communicator.users.discard(self)

    def track(self) -> None:
        """Start to keep marks. Until now, all but the holes counts as written."""
        holes = self.holes()
        if not self.placement.tracked:
            pairs = zip(self.chunks, self.placement.blocks, strict=True)
            self.chunks = [[data, new_marks(data, self.dtype, without(block.valid, holes))] for (data,), block in pairs]
            self.placement = self.placement.but(tracked=True)

    def untrack(self) -> None:
        """All of it counts as written from now on."""
        self.set_holes(())
        if self.placement.tracked:
            self.chunks = [chunk[:MARKS] for chunk in self.chunks]
            self.placement = self.placement.but(tracked=False)

    def allocate_for(self, moves: Moves, device: Device) -> list[list[Plane]]:
        """The step that can fail, kept apart so that a failure changes nothing."""
        blocks = moves.during.blocks
        return [self._new_chunk(device, block.box) for block in blocks[len(blocks) - len(moves.new) :]]

    def _new_chunk(self, device: Device, box: Box) -> list[Plane]:
        placement = self.placement
        data = Plane.allocate(device, placement.shape, box, placement.dtype.itemsize, self.kind, self.counted)
        if has_padding(placement.dtype):  # kernels store only the fields, and files get the bytes between them too
            data.clear()
        return [data, new_marks(data, self.dtype, ())] if self.placement.tracked else [data]

    def copy(self) -> Store:
        """Each block is copied within its own memory."""
        holes = self.holes()
        copy = Store(self.shape, self.dtype, self.communicator, self.kind, self.counted)
        for chunk, block in zip(self.chunks, self.placement.blocks, strict=True):
            if block.valid:
                copy.chunks.append(self._new_chunk(chunk[DATA].device, block.box))
                for plane, source in zip(copy.chunks[-1], chunk, strict=True):
                    for box in block.valid:
                        plane.copy_from(source, box)
        blocks = tuple(block for block in self.placement.blocks if block.valid)
        copy.placement = self.placement.but(blocks=blocks, exported=None)
        copy.suspect = self.suspect
        copy.set_holes(holes)
        return copy

    def begin(self, moves: Moves, new: list[list[Plane]]) -> None:
        """Do the part of a plan that needs no other rank."""
        chunks = self.chunks
        if new:
            self.keep_only([own for at, own in enumerate(chunks) if all(at not in each for each in moves.new)] + new)
        for chunk, absorbed in zip(new, moves.new, strict=True):
            for index in absorbed:
                for plane, old in zip(chunk, chunks[index], strict=True):
                    plane.absorb(old, self.placement.blocks[index].valid, release=not self.lent)
        self.placement = moves.during
        for index, target, box in moves.copies:
            for plane, source in zip(self.chunks[target], self.chunks[index], strict=True):
                plane.copy_from(source, box)
        for pattern, target, box in moves.fills:
            self.chunks[target][DATA].fill(box, pattern or bytes(self.dtype.itemsize))
            if self.placement.tracked and pattern != BLANK:
                mark_written(self.chunks[target][MARKS], box)

    def finish(self, moves: Moves, is_write: bool = True) -> None:
        """Without `is_write`, what the moves say has changed may still have holes."""
        self.keep_only([self.chunks[index] for index in moves.kept])
        self.placement = moves.after
        if is_write and moves.changed:
            self.note_written(moves.changed)

    def note_written(self, boxes: Boxes) -> None:
        if self.may_have_holes and self.holes():
            self._note_written(boxes)

    def note_fill(self, box: Box, pattern: bytes) -> None:
        """No memory is touched until something needs it."""
        self.placement = filled(self.placement, box, pattern)
        if pattern == BLANK:
            self.set_holes(coalesce([*without(self.holes(), [box]), box]))
        else:
            self.note_written((box,))

    def claim(self, device: Device, overwritten: bool) -> None:
        """On one rank: give all of it one block, as it is about to be overwritten or as its placement is uniform."""
        box, owners = self.placement.box, self.placement.directory.owners
        for chunk in self.chunks:
            if chunk[DATA].device is device and chunk[DATA].box == box:
                break
        else:
            chunk = self._new_chunk(device, box)
        if overwritten:
            self.set_holes(())
        elif owners:
            chunk[DATA].fill(box, cast(bytes, owners[0][1]) or bytes(self.dtype.itemsize))
        self.chunks, self.placement = [chunk], claimed(self.placement, device.name)

    def read_local(self, box: Box, out: Array, plane: int = DATA) -> None:
        """Copy out what this rank holds of a box."""
        for index, piece in sources(self.placement.blocks, box, host().name):
            self.chunks[index][plane].read(piece, view_of(out, piece, box))


def bytes_held() -> int:
    stores = [store for store in list(_live) if store.counted and not store.lent]
    ghosts = {own for store in stores for reference in store.ghosts if (own := reference()) is not None}
    return sum(_elements_held(store) * store.dtype.itemsize for store in stores) + sum(own.nbytes for own in ghosts)


def _elements_held(store: Store) -> int:
    """An element in two memories counts once, but two blocks in one memory are both held."""
    by_memory: dict[str, list[Box]] = {}
    for block in store.placement.blocks:
        by_memory.setdefault(block.memory, []).extend(pieces(block.box, store.shape))
    everywhere: Sequence[Box] = disjoint(box for boxes in by_memory.values() for box in boxes)
    return max(map(total_volume, [everywhere, *by_memory.values()]))
