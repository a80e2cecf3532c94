"""One plan for all the launches in which some integers lie in given ranges.

Each rank keeps one box of the domain and one block of each buffer, and owns all that it may write in any of the steps.
What the steps read of other ranks moves in one of three ways:

- as in any launch, if all steps read the same, as a halo;
- once for all steps, if the buffer is a table that does not change;
- or else stepwise: each launch works out which of those elements it reads.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from math import prod
from operator import and_

from krn.compiler.boxes import Boxes, intersect, total_volume, volume, without
from krn.compiler.formula import names_in
from krn.compiler.signature import SMALL
from krn.runtime.compiled.launch_shape import LaunchShape, SweptLaunchShape
from krn.runtime.planning.directory import EVERYONE
from krn.runtime.planning.launches import plan_private
from krn.runtime.planning.moves import receives_of
from krn.runtime.planning.placement import Layout
from krn.runtime.planning.rooms import held_elements, lodgings
from krn.runtime.planning.splits import Split, choose_split
from krn.runtime.planning.uses import Footprints, Use

_FEW_BYTES = 1 << 20  # that a rank may fetch, or hold of a table, beyond what one step needs
_MORE_ROOM, _FEW_SPARE_BYTES = 1.25, 1 << 17  # and what it may hold of any other buffer
_FEW_ITEMS = 1 << 14  # whose balance does not matter
_SMALL_SHARE = 1 << 14  # bytes of a buffer for each rank
_GROWTH = 1.5
_STEPS_TAKEN = 130  # whose stores a rank may take from their owners, since another kernel may take them back each time


def may_sweep(launch_shape: LaunchShape, names: Collection[str]) -> bool:
    """Groups and the runs of a `reduce` are counted from the domain's begin, which must then stay put."""
    signature = launch_shape.signature
    if any(abs(value) > SMALL for value in launch_shape.values.values()):
        return False
    if signature.quanta or any(accessor.cuts for accessor in signature.accessors):
        return signature.sizing.isdisjoint(names) and names_in(*sum(signature.domain, ())).isdisjoint(names)
    return not signature.group or names_in(*sum(signature.domain, ())).isdisjoint(names)


def _is_small(use: Use) -> bool:
    return prod(use.placement.shape) * use.placement.dtype.itemsize <= _SMALL_SHARE * use.placement.ranks


def written_owners(uses: Sequence[Use], footprints: Footprints) -> set[tuple[str, int]]:
    """The ranks that own what may be written of each buffer, but for buffers so small that it does not matter."""
    return {
        (use.name, holder)
        for use in uses
        if not _is_small(use)
        for box in use.writes(footprints)
        for _, holder in use.placement.directory.entries_in(box)
        if isinstance(holder, int) and holder != EVERYONE
    }


def split_sweep(
    swept: SweptLaunchShape,
    uses: Sequence[Use],
    at_first: Sequence[Use],
    tables: Sequence[bool],
    axes: tuple[int, ...] | None,
) -> Split | None:
    """None if that would cost much more than a plan for the first step alone, whose uses are `at_first`."""
    ranks, first = uses[0].placement.ranks if uses else 0, swept.first
    if not uses or len(uses) != len(at_first) or not swept.is_valid or any(use.placement.tracked for use in uses):
        return None
    split, exact = choose_split(swept, uses, ranks, axes, False), choose_split(first, at_first, ranks, axes, False)
    parts = _parts_at_first(swept, split)
    if split.unsplit or exact.unsplit or _largest(parts) > max(_GROWTH * _largest(exact.parts), _FEW_ITEMS):
        return None
    footprints = _footprints(first, parts)
    for use, own, is_table in zip(uses, at_first, tables, strict=True):
        size, share = use.placement.dtype.itemsize, prod(use.placement.shape) / ranks
        private, own_private = plan_private(use, split), plan_private(own, Split(parts, footprints, split.homes))
        if private is not None and (own_private is None or private.boxes != own_private.boxes):
            return None
        for rank, (wide, narrow) in enumerate(zip(split.footprints, footprints, strict=True)):
            held = held_elements(lodgings(swept, use, split, rank, is_full=False))
            needed = held_elements(lodgings(first, own, exact, rank, is_full=False))
            fetched = _missing(use, use.writes(wide) + use.reads(wide) * is_table, rank) if wide else 0
            fetched -= _missing(own, own.touched(narrow), rank) if narrow else 0
            spare = (held - _MORE_ROOM * max(share, needed)) * size
            if spare > (_FEW_BYTES if is_table else _FEW_SPARE_BYTES) or fetched * size > _FEW_BYTES:
                return None
            if wide and narrow and not _is_small(use):
                taken, needed = _missing(use, use.writes(wide), rank), _missing(own, own.writes(narrow), rank)
                if taken > _STEPS_TAKEN * max(needed, 1):
                    return None
    return split


def choose_sweep(
    swept: SweptLaunchShape,
    uses: Sequence[Use],
    at_first: Sequence[Use],
    tables: Sequence[bool],
    axes: tuple[int, ...] | None,
) -> tuple[Split, list[bool]] | None:
    """A split, and whether each use is fetched stepwise."""
    for fetched in dict.fromkeys([tuple(tables), (False,) * len(tables)]):
        if (split := split_sweep(swept, uses, at_first, fetched, axes)) is not None:
            footprints = _footprints(swept.first, _parts_at_first(swept, split))
            triples = zip(uses, at_first, fetched, strict=True)
            stepwise = [not is_table and _reads_vary(use, own, split, footprints) for use, own, is_table in triples]
            inspected = (any(own.name in swept.inspected for own in use.accessors) for use in uses)
            if not any(map(and_, stepwise, inspected)):
                return split, stepwise
    return None


def _parts_at_first(swept: SweptLaunchShape, split: Split) -> Layout:
    return tuple(None if part is None else intersect(part, swept.first.domain) for part in split.parts)


def _footprints(launch_shape: LaunchShape, parts: Layout) -> tuple[Footprints | None, ...]:
    return tuple(None if part is None else launch_shape.footprints(part) for part in parts)


def _largest(parts: Layout) -> int:
    return max((volume(part) for part in parts if part is not None), default=0)


def _missing(use: Use, boxes: Boxes, rank: int) -> int:
    return total_volume(box for _, box in receives_of(use.placement.directory, boxes, rank))


def _reads_vary(use: Use, at_first: Use, split: Split, footprints: Sequence[Footprints | None]) -> bool:
    """Whether some rank lacks what another step reads and the first does not."""
    for rank, (wide, narrow) in enumerate(zip(split.footprints, footprints, strict=True)):
        lacking = [box for _, box in receives_of(use.placement.directory, use.reads(wide), rank)] if wide else []
        if without(lacking, at_first.reads(narrow) if narrow else ()):
            return True
    return False
