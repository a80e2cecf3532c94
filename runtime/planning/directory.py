"""Who holds which elements of a buffer. Every rank keeps the same directory, so no rank has to ask another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from krn.compiler.boxes import Boxes, clip, coalesce, disjoint, intersect, without
from krn.compiler.signature import Box

EVERYONE = -1
# A rank, EVERYONE, or the bytes of the one element that fills a box, which each rank can make for itself.
Holder: TypeAlias = int | bytes
Entry: TypeAlias = tuple[Box, Holder]
BLANK = b""  # fills a box with zeros that do not count as written


@dataclass(frozen=True)
class Directory:
    owners: tuple[Entry, ...]  # disjoint; what they leave out is unwritten, and may hold anything
    copies: tuple[Boxes, ...]  # for each rank: what it has fetched since that was last written. These may overlap.

    @staticmethod
    def unwritten(ranks: int) -> Directory:
        return Directory((), ((),) * ranks)

    def owned_by(self, rank: int) -> Boxes:
        return tuple(box for box, holder in self.owners if holder == rank)

    def entries_in(self, region: Box) -> Iterator[Entry]:
        return ((common, holder) for box, holder in self.owners if (common := intersect(box, region)) is not None)

    def missing(self, rank: int, needs: Boxes, owned: Box) -> Boxes:
        """What the owner of a box must send to a rank. Sender and receiver both call this, and get the same boxes."""
        return without(disjoint(clip(needs, owned)), self.copies[rank])

    def after_reads(self, needs: Sequence[Boxes]) -> Directory:
        if len(self.copies) == 1:
            return self
        return Directory(self.owners, tuple(map(_with_copies, self.copies, needs)))

    def forgetting(self, forgotten: Sequence[Boxes]) -> Directory:
        """Without some of each rank's copies."""
        return Directory(self.owners, tuple(map(without, self.copies, forgotten))) if any(forgotten) else self

    def after_writes(self, entries: Iterable[Entry]) -> Directory:
        """`entries` are disjoint."""
        new = list(entries)
        if not new:
            return self
        changed = coalesce(box for box, _ in new)
        held: dict[Holder, list[Box]] = {}
        for box, holder in self.owners:
            held.setdefault(holder, []).extend(without([box], changed))
        for box, holder in new:
            held.setdefault(holder, []).append(box)
        owners = sorted((box, holder) for holder, boxes in held.items() for box in coalesce(boxes))
        return Directory(tuple(owners), tuple(coalesce(without(copies, changed)) for copies in self.copies))


def _with_copies(copies: Boxes, fetched: Boxes) -> Boxes:
    if not copies:
        return fetched
    new = [box for box in fetched if box not in copies and without([box], copies)]
    return coalesce([*copies, *new]) if new else copies
