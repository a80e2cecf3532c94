"""Finds the launches that make a rank hold far more than its share of a buffer, and the accesses that cause that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING

from krn.compiler.boxes import hull, volume
from krn.dsl.source import Span
from krn.runtime.planning.launches import plan_private
from krn.runtime.planning.rooms import held_elements, lodgings
from krn.runtime.planning.splits import Split
from krn.runtime.planning.uses import Use

if TYPE_CHECKING:
    from krn.runtime.compiled.launch_shape import LaunchShape

_FAR_MORE = 1.75  # times the share; with two ranks, all of a buffer is 2
_FEW_BYTES = 1 << 16
_SAMPLED_RANKS = 8


@dataclass(frozen=True)
class Excess:
    buffer: str
    rank: int
    bytes: int
    share: int
    access: Span  # or the accessor, if the compiler has made the kernel
    reason: str

    def __str__(self) -> str:
        place = f"{self.access.source.name}:{self.access.line}:{self.access.column}"
        return (
            f"rank {self.rank} holds {self.bytes:,} bytes of {self.buffer}, {self.bytes / self.share:.1f} times its "
            f"share, for `{self.access.text}` at {place}: {self.reason}"
        )


def excess_of(
    launch_shape: LaunchShape, use: Use, split: Split, rank: int, obstacles: Mapping[str, str], is_full: bool = False
) -> Excess | None:
    """`obstacles` say why accessors with indices from data cannot be inspected."""
    part, size = split.parts[rank], use.placement.dtype.itemsize
    if (private := plan_private(use, split, is_full)) is not None:
        held = 0 if (box := private.boxes[rank]) is None else volume(box)
    else:
        held = held_elements(lodgings(launch_shape, use, split, rank, is_full))
    for name, reach in split.reaches.items():
        if reach.table and any(accessor.name == name for accessor in use.accessors):
            held += reach.table[0] * prod(launch_shape.shapes[name][reach.axes :])
    share = -(-prod(use.placement.shape) // len(split.parts))
    if part is None or held <= _FAR_MORE * share or (held - share) * size <= _FEW_BYTES:
        return None
    sites = launch_shape.specialization.access_sites
    selection = {
        (own, site): (own.name, frozenset({site})) for own in use.accessors for site in sorted(sites.get(own.name, ()))
    }
    found = launch_shape.select(part, selection).items() if selection else ()
    widths = {key: volume(hull(own.reads + own.writes)) for key, own in found if own.reads or own.writes}
    accessor, site = max(widths, key=widths.__getitem__, default=(use.accessors[0], None))
    indirection, every_site = launch_shape.specialization.indirections.get(accessor.name), launch_shape.signature.sites
    if split.unsplit is not None:
        reason = f"one rank runs it all, because {split.unsplit}"
    elif indirection is not None and site in indirection.sites:
        reason = obstacles.get(accessor.name, "its indices from data reach that much")
    elif site is not None and widths[accessor, site] <= _FAR_MORE * share:
        reason = "it shares a block with accesses far from it"
    else:
        reason = "each rank reduces into a copy of that" if private else "the rank's work-items reach that much"
    span = every_site[site].span if site is not None and site < len(every_site) else accessor.span
    return Excess(accessor.name, rank, held * size, share * size, span, reason)


def worst_excesses(
    launch_shape: LaunchShape, uses: Sequence[Use], split: Split, obstacles: Mapping[str, str]
) -> tuple[Excess, ...]:
    """For each buffer that has any. Of many ranks, it looks at some that are evenly spaced."""
    count = len(split.parts)
    ranks = sorted({*range(0, count, -(-count // _SAMPLED_RANKS)), count - 1})
    found = ([own for rank in ranks if (own := excess_of(launch_shape, use, split, rank, obstacles))] for use in uses)
    return tuple(max(own, key=lambda excess: excess.bytes) for own in found if own)
