"""Where a buffer's elements are: on which ranks, and in which of this rank's blocks of memory."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from krn.compiler.boxes import Boxes, Shape, runs, whole, without
from krn.compiler.signature import Box
from krn.runtime.planning.directory import EVERYONE, Directory

Layout: TypeAlias = tuple[Box | None, ...]  # a box for each rank, or None; together they tile a buffer or a domain


def use_of(memory: str, is_written: bool) -> str:
    """One string, as that is quick to look up."""
    return f"{memory} written" if is_written else memory


class Block(NamedTuple):
    """One row-major allocation. Its box may run past the end of an axis, and then goes on from the start."""

    memory: str  # a device's name
    box: Box
    valid: Boxes  # disjoint: where it is up to date


@dataclass(frozen=True, eq=False)
class Placement:
    """Equal placements are one object, so that plans can be looked up by identity. Only `blocks` differs by rank."""

    shape: Shape
    dtype: np.dtype[Any]
    rank: int
    directory: Directory
    home: Layout | None = None  # the parts that launches try to leave in place
    settled: bool = False  # a launch or the user chose `home`; until then the first launch may choose another
    tracked: bool = False  # blocks have marks that say which scalars have been written
    exported: str | None = None  # the memory whose block another library sees, and may change; that block stays
    blocks: tuple[Block, ...] = ()

    @property
    def ranks(self) -> int:
        return len(self.directory.copies)

    @cached_property
    def box(self) -> Box:
        return whole(self.shape)

    @cached_property
    def ready(self) -> dict[str, int]:
        """On one rank: for each `use_of` a memory, the block that it can use with nothing to do."""
        everything, owners, found = whole(self.shape), self.directory.owners, {}
        if self.ranks == 1 and not self.tracked and not (self.exported and len(self.blocks) > 1):
            for index, (memory, box, valid) in enumerate(self.blocks):
                if box == everything and (valid == (everything,) or not without((own for own, _ in owners), valid)):
                    found[use_of(memory, False)] = index
                    if len(self.blocks) == 1 and owners == ((everything, 0),):
                        found[use_of(memory, True)] = index
        return found

    @cached_property
    def is_on_all_ranks(self) -> bool:
        return not any(isinstance(holder, int) and holder != EVERYONE for _, holder in self.directory.owners)

    @property
    def is_uniform(self) -> bool:
        """Whether it is unwritten or filled with one value, and no memory holds that yet."""
        owners = self.directory.owners
        is_filled = len(owners) == 1 and owners[0][0] == whole(self.shape) and isinstance(owners[0][1], bytes)
        return (is_filled or not owners) and not any(block.valid for block in self.blocks)

    @staticmethod
    @lru_cache(maxsize=256)
    def unwritten(shape: Shape, dtype: np.dtype[Any], rank: int, ranks: int) -> Placement:
        return Placement(shape, dtype, rank, Directory.unwritten(ranks)).but()

    def but(self, **changes: Any) -> Placement:
        state = _state_of(vars(self) | changes)
        return _interned.setdefault(state, Placement(*state))


_state_of = itemgetter(*(field.name for field in fields(Placement)))
_interned: WeakValueDictionary[tuple[Any, ...], Placement] = WeakValueDictionary()


def pieces(box: Box, shape: Shape) -> Boxes:
    """A block's box as boxes inside the buffer."""
    found: list[Box] = [()]
    for (begin, end), extent in zip(box, shape, strict=True):
        spans = [(begin, end)] if end <= extent else [(begin, extent), (0, end - extent)]
        found = [(*rest, span) for rest in found for span in spans]
    return tuple(found)


def encloses(box: Box, inner: Box, shape: Shape) -> bool:
    """Whether a block's box holds all of another's."""
    return all(
        end - begin == extent or (inner_begin - begin) % extent + inner_end - inner_begin <= end - begin
        for (begin, end), (inner_begin, inner_end), extent in zip(box, inner, shape, strict=True)
    )


def cover(boxes: Boxes, shape: Shape, circular: frozenset[int]) -> Box:
    """The least block around some boxes. On a circular axis it leaves out the widest gap, wherever that is."""
    around = list(whole(shape))
    for axis, extent in enumerate(shape):
        spans = runs(box[axis] for box in boxes)
        around[axis] = (spans[0][0], spans[-1][1])
        if axis in circular:
            wrapped = [(spans[k][0], spans[k - 1][1] + extent) for k in range(1, len(spans))]
            around[axis] = min([around[axis], *wrapped], key=lambda span: span[1] - span[0])
    return tuple(around)
