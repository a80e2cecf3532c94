"""Which launches may have their last axes joined. See `passes.fusing`."""

from __future__ import annotations

from math import prod

from krn.compiler.signature import SMALL, Box

_SHORT_ROW = 32


def short_axes(domain: Box, part: Box) -> int:
    """How many last axes a launch of this part may have joined."""
    count = 0
    for axis in reversed(range(1, len(domain))):
        row = prod(end for _, end in domain[axis:])
        if part[axis] != domain[axis] or domain[axis][0] or row >= _SHORT_ROW:
            break
        if row * max(map(abs, domain[axis - 1])) > SMALL:
            break
        count += 1
    return count
