"""A buffer or a slice of one, in the host's formulas, and when two overlap."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from krn.compiler.formula import Formula
from krn.compiler.program import host
from krn.compiler.program.facts import joined
from krn.dsl.types import I64


@dataclass(frozen=True)
class Region:
    buffer: str
    dims: tuple[Formula, ...]
    whole: tuple[Formula, ...]  # the buffer's dimensions
    subscripts: tuple[host.Subscript, ...] = ()
    is_reshaped: bool = False  # all of the buffer, with `dims` in the place of its own

    @property
    def axes(self) -> tuple[host.Subscript, ...]:
        return self.subscripts or tuple(host.Subscript(0, dim) for dim in self.whole)

    def sliced(self, given: Sequence[host.Subscript]) -> Region:
        """`given` has a subscript for each of its own axes."""
        inner, subscripts = iter(given), []
        for outer in self.axes:
            own = host.Subscript(0) if outer.end is None else next(inner)
            end = None if own.end is None else _i64("add", outer.begin, own.end)
            subscripts.append(host.Subscript(_i64("add", outer.begin, own.begin), end))
        dims = tuple(_i64("sub", own.end, own.begin) for own in given if own.end is not None)
        return Region(self.buffer, dims, self.whole, tuple(subscripts))


def _i64(op: str, first: Formula, second: Formula) -> Formula:
    return first if second == 0 else second if (op, first) == ("add", 0) else ("typed", op, I64.name, first, second)


def _end(subscript: host.Subscript) -> Formula:
    return ("add", subscript.begin, 1) if subscript.end is None else subscript.end


def are_disjoint(first: Region, second: Region) -> Formula:
    pairs = (pair for a, b in zip(first.axes, second.axes, strict=True) for pair in ((a, b), (b, a), (a, a), (b, b)))
    return joined("or", [("le", _end(a), b.begin) for a, b in pairs])


def are_same(first: Region, second: Region) -> Formula:
    pairs = list(zip(first.axes, second.axes, strict=True))
    if any((a.end is None) != (b.end is None) for a, b in pairs):
        return 0
    return joined(
        "and",
        [("eq", *ends) for a, b in pairs for ends in ((a.begin, b.begin), (_end(a), _end(b))) if ends[0] != ends[1]],
    )
