"""What a launch costs for each point, in operations on 4 bytes. It decides whether a producer is worth computing again.

They are those of the interior, where no border applies, and a share for the edges.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from krn.compiler import build, ir
from krn.compiler.linear import linear
from krn.compiler.program.fusion.binding import buffers_in, with_memories
from krn.compiler.program.fusion.parts import Part, without_borders
from krn.compiler.program.fusion.sharing import shared
from krn.compiler.program.fusion.target import Target
from krn.compiler.traverse import accesses_in, expressions_of, rewrite_expressions, subexpressions, transform, walk
from krn.dsl.layout import size_of

LARGE_BYTES = 24 << 20  # for each rank; arrays that are larger together are taken to pass the caches by
LONG_ROW = 128
_WEIGHTS = {"div": 8, "mod": 8, "sqrt": 8, "neg": 0} | dict.fromkeys(ir.APPROXIMATE, 24)
_MASKED, _GATHER = 4, 40  # a load in the code for the borders
_OVERLAP = 0.25  # of the lesser of traffic and work, which the greater does not hide


@dataclass(frozen=True)
class Prices:
    byte: float  # that comes from memory, or goes there
    access: float  # a load or a store of 4 bytes, near at hand
    edge: float = 0  # the share of the points that run the code for the borders
    launch: float = 0  # a point's share of starting one
    spread: float = 0  # for each further byte of arrays that are loaded at several offsets, which takes registers


Tier = Literal["narrow", "cached", "large"]  # rows shorter than `LONG_ROW`; arrays in the caches; and beyond them
_CPU: dict[Tier, Prices] = {
    "narrow": Prices(byte=2, access=2, edge=1, launch=10),
    "cached": Prices(byte=2.5, access=2, edge=1 / 6, launch=2),
    "large": Prices(byte=6, access=2, edge=1 / 64),
}


def prices_for(target: Target) -> dict[Tier, Prices]:
    """Each tier favours fusion more than the one before. On a GPU, what a cache saves a launch costs."""
    if target.forced_inlining:
        return {"large": Prices(byte=1e9, access=0)}
    return _CPU if target.backend == "cpu" else {"large": Prices(byte=7, access=3, spread=9)}


@dataclass(frozen=True)
class Cost:
    operations: float
    accesses: float
    edge: float  # what the code for the borders takes for a point, if there is any
    traffic: int  # in bytes
    spread: int  # the part of that which is loaded at several offsets
    halo: int  # the bytes that a rank needs from others, for each point of its faces

    def time(self, prices: Prices) -> float:
        both = self.traffic * prices.byte, self.operations + self.accesses * prices.access
        return max(both) + _OVERLAP * min(both) + prices.edge * self.edge + prices.launch


def _inner(expr: ir.Expr) -> ir.Expr:
    match expr:
        case ir.Op("inside"):
            return ir.TRUE
        case ir.Op("min", (ir.Op("max", (index, build.ZERO)), _)):
            return index
    return expr


def cost_of(part: Part) -> Cost:
    names = part.names
    plain = {own: without_borders(names, own) for own in buffers_in(part.body, ir.Load)}
    body = shared(with_memories(rewrite_expressions(part.body, lambda expr: transform(expr, _inner)), plain), names)
    computed = (own.value if isinstance(own, ir.Store) else None for own in walk(body))
    exprs = [expr for own in walk(body) if not isinstance(own, ir.Load | ir.Store) for expr in expressions_of(own)]
    nodes = {node for expr in (*exprs, *filter(None, computed)) for node in subexpressions(expr)}
    operations = sum(
        _WEIGHTS.get(node.name, 1) * max(1, max(own.type.bits for own in (node, *node.args)) // 32)
        for node in nodes
        if isinstance(node, ir.Op)
    )
    # A stream is the accesses that differ only by offsets along the axes.
    streams: dict[object, tuple[int, list[list[int]]]] = {}
    accesses = 0.0
    for access in accesses_in(body):
        place = access.place
        if place.memory.space != ir.Space.BUFFER or not place.indices or isinstance(access, ir.Reduce | ir.Atomic):
            continue
        size = size_of((access.var if isinstance(access, ir.Load) else access.value).type)
        forms = [linear(index) for index in place.indices]
        key = type(access), place.memory, place.path, *(form - form.constant if form.terms else form for form in forms)
        streams.setdefault(key, (size, []))[1].append([form.constant for form in forms])
        accesses += max(size, 4) / 4
    halo = sum(size * (max(own) - min(own)) for size, rows in streams.values() for own in zip(*rows, strict=True))
    places = [own.place for own in accesses_in(part.body) if own.place.indices]
    edge = operations + sum(_GATHER if _is_gathered(part, place) else _MASKED for place in places)
    spread = sum(size for size, rows in streams.values() if len(rows) > 1)
    return Cost(operations, accesses, edge * has_edges(part), sum(size for size, _ in streams.values()), spread, halo)


def has_edges(part: Part) -> bool:
    """Whether its interior gets code of its own."""
    places = (own.place for own in accesses_in(part.body))
    is_bordered = any(not part.is_inside(own, axis) for own in places for axis in range(len(own.memory.borders)))
    nodes = (node for own in walk(part.body) for expr in expressions_of(own) for node in subexpressions(expr))
    return is_bordered or any(_inner(node) is not node for node in nodes)


def _is_gathered(part: Part, place: ir.Place) -> bool:
    is_mapped = place.memory.borders and place.memory.borders[-1] != "zero" and not part.is_inside(place, -1)
    return bool(is_mapped) or linear(part.in_interior(place.indices[-1])) != linear(place.indices[-1])


def pays(before: list[Cost], after: list[Cost], prices: Prices) -> bool:
    spread = max(0, sum(own.spread for own in after) - sum(own.spread for own in before))
    return sum(own.time(prices) for own in after) + prices.spread * spread <= sum(own.time(prices) for own in before)
