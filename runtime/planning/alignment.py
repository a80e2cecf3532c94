"""How a domain lies over a buffer, so that a split of one gives a split of the other.

This only guides the choice of parts. Any answer leads to a correct launch, since transfers follow the footprints.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial
from math import ceil, floor

from krn.compiler.boxes import Boxes, Shape, hull, is_empty, total_volume, volume, whole, with_axis
from krn.compiler.signature import Box
from krn.runtime.planning.placement import Layout


@dataclass(frozen=True)
class Link:
    """Position `t` on an axis of the domain lies at `scale * t + offset` on an axis of the buffer."""

    domain_axis: int
    buffer_axis: int
    scale: Fraction
    offset: Fraction


@dataclass(frozen=True)
class Alignment:
    domain: Box
    group: Shape
    shape: Shape
    links: tuple[Link, ...]
    anchor: Shape  # an element that the launch touches: on the axes without a link, its owners take the work

    def parts_along(self, home: Layout) -> Layout | None:
        """The parts that leave each element with its owner."""
        linked = {link.buffer_axis for link in self.links}
        parts: list[Box | None] = []
        # Many ranks share each cut, and fractions are slow.
        cuts = [(link, cache(partial(self._in_domain, link))) for link in self.links]
        for box in home:
            if box is None or any(
                axis not in linked and not begin <= self.anchor[axis] < end for axis, (begin, end) in enumerate(box)
            ):
                parts.append(None)
                continue
            part = self.domain
            for link, in_domain in cuts:
                part = with_axis(part, link.domain_axis, *sorted(map(in_domain, box[link.buffer_axis])))
            parts.append(None if is_empty(part) else part)
        return _if_tiling(parts, self.domain)

    def home_under(self, parts: Layout) -> Layout | None:
        """The owners that these parts would leave in place."""
        home: list[Box | None] = []
        cuts = [(link, cache(partial(self._in_buffer, link))) for link in self.links]
        for part in parts:
            box = whole(self.shape)
            for link, in_buffer in cuts if part is not None else ():
                ends = sorted(map(in_buffer, (part or ())[link.domain_axis]))
                box = with_axis(box, link.buffer_axis, *ends)
            home.append(None if part is None or is_empty(box) else box)
        return _if_tiling(home, whole(self.shape))

    def _in_domain(self, link: Link, cut: int) -> int:
        begin, end = self.domain[link.domain_axis]
        if cut in (0, self.shape[link.buffer_axis]):
            return begin if (cut == 0) == (link.scale > 0) else end
        size = self.group[link.domain_axis]
        groups = ceil(((cut - link.offset) / link.scale - begin) / size)
        return min(max(begin + groups * size, begin), end)

    def _in_buffer(self, link: Link, cut: int) -> int:
        begin, end = self.domain[link.domain_axis]
        extent = self.shape[link.buffer_axis]
        if cut in (begin, end):
            return 0 if (cut == begin) == (link.scale > 0) else extent
        return min(max(floor(link.scale * cut + link.offset), 0), extent)


def _if_tiling(boxes: Sequence[Box | None], everything: Box) -> Layout | None:
    """Monotone maps leave no gap, so the volumes tell whether some boxes came out twice."""
    return tuple(boxes) if total_volume(box for box in boxes if box is not None) == volume(everything) else None


def align(domain: Box, group: Shape, shape: Shape, touched: Callable[[Box], Boxes]) -> Alignment | None:
    """Look at how the touched box moves with a slab one group thick, near the middle of the domain."""
    everything = touched(domain)
    if not everything:
        return None
    links: dict[int, Link] = {}
    for axis, ((begin, end), size) in enumerate(zip(domain, group, strict=True)):
        groups = (end - begin) // size
        if groups < 2:
            continue
        distance = (1 << max(groups // 4, 1).bit_length() - 1) * size
        first = begin + (groups * size - distance - size) // (2 * size) * size
        here, there = (touched(with_axis(domain, axis, start, start + size)) for start in (first, first + distance))
        if not (here and there):
            continue
        for buffer_axis, ((low, high), (next_low, next_high)) in enumerate(zip(hull(here), hull(there), strict=True)):
            # An edge may have clipped either end, so the larger shift counts.
            scale = Fraction(max(next_low - low, next_high - high, key=abs), distance)
            if scale and buffer_axis not in links:
                own_low = min(scale * first, scale * (first + size))
                slack = max(high - low - abs(scale) * size, Fraction(0))
                # A stencil's centre, if it has one.
                offset = min(max(Fraction(0), low - own_low), low - own_low + slack)
                links[buffer_axis] = Link(axis, buffer_axis, scale, offset)
                break
    anchor = tuple(begin for begin, _ in everything[0])
    return Alignment(domain, group, shape, tuple(links.values()), anchor)
