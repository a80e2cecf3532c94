"""Chooses what to merge and what to inline, among launches and fills that follow one another."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

from krn.compiler import build, ir
from krn.compiler.nest.model import Refused
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.program import host
from krn.compiler.program.fusion import costs
from krn.compiler.program.fusion.binding import require_same_functions
from krn.compiler.program.fusion.inlining import Producer
from krn.compiler.program.fusion.merging import HAS_LOOP, merged
from krn.compiler.program.fusion.parts import Item, Origin, Part, conflicts, overwrites, reads_of, writes_of
from krn.compiler.traverse import rewrite, variables_in
from krn.dsl.types import Scalar

_MAX_DISTANCE = 12  # between two items that are merged


@dataclass(frozen=True)
class Surroundings:
    """What the rest of the program does with the temporaries that are never swapped."""

    removable: frozenset[str]  # all of them
    dead: frozenset[str]  # their contents do not matter afterwards
    private: frozenset[str]  # no launch elsewhere touches them
    filled: Mapping[str, host.Fill]  # private, and their only fill comes with their allocation
    is_constant: Callable[[ir.Var], bool]  # throughout the call
    on_ranks: bool


class Plan:
    """`items` do what the given ones do, as far as the rest of the program can tell."""

    def __init__(self, items: Sequence[Item], surroundings: Surroundings, prices: costs.Prices) -> None:
        self.items, self._around, self._prices = list(items), surroundings, prices
        self.reasons: dict[tuple[Origin, Origin], str] = {}  # why they stay apart
        self.is_priced_out = False  # whether another tier's prices might give another plan
        writers = [name for item in items if isinstance(item, Part) for name in item.writes]
        self._written_once = {name for name in writers if writers.count(name) == 1}
        self._cost = cache(costs.cost_of)
        self._merge(allows_margins=False)
        while self._inline_one():
            pass
        self._merge(allows_margins=False)
        self._merge(allows_margins=True)

    @property
    def outline(self) -> list[object]:
        """Equal for two plans of one run that do the same."""
        return list(map(outline_of, self.items))

    def _refuse(self, first: Part, second: Part, reason: str, *, overrides: bool) -> None:
        for pair in product(first.origins, second.origins):
            if overrides or pair not in self.reasons:
                self.reasons[pair] = reason

    def _require_gain(self, before: Sequence[Part], after: Sequence[Part], reason: str) -> None:
        if not costs.pays(list(map(self._cost, before)), list(map(self._cost, after)), self._prices):
            self.is_priced_out = True
            raise Refused(reason)

    def _merge(self, *, allows_margins: bool) -> None:
        at = 1
        while at < len(self.items):
            earlier = reversed(range(max(0, at - _MAX_DISTANCE), at))
            if not any(self._merge_pair(first, at, allows_margins) for first in earlier):
                at += 1
            else:
                at = max(1, at - 1)

    def _merge_pair(self, first: int, second: int, allows_margins: bool) -> bool:
        one, other, between = self.items[first], self.items[second], self.items[first + 1 : second]
        if not isinstance(one, Part) or not isinstance(other, Part) or one.obstacle or other.obstacle:
            return False
        before, after = list[Item](), list[Item]()
        for item in between:
            (after if any(conflicts(item, own) for own in (one, *after)) else before).append(item)
        try:
            if any(conflicts(item, other) for item in after):
                raise Refused("the second needs a step that needs the first")
            both = merged(one, other, allows_margins=allows_margins)
            require_same_functions(both.body, one.body, other.body)
            # All else saves both work and traffic.
            if self._prices.edge and costs.has_edges(both):
                self._require_gain([one, other], [both], "the code for the edges would cost more than is saved")
        except Refused as refusal:
            self._refuse(one, other, str(refusal), overrides=False)
            return False
        self.items[first : second + 1] = [*before, both, *after]
        self._drop_dead_stores()
        return True

    def _is_dead(self, buffer: str, at: int, items: Sequence[Item]) -> bool:
        """Whether nothing loads what it holds after an item."""
        if buffer in self._around.private and not any(buffer in reads_of(item) for item in items):
            return True
        for item in items[at + 1 :] if buffer in self._around.removable else ():
            if buffer in reads_of(item) or overwrites(item, buffer):
                return buffer not in reads_of(item)
        return buffer in self._around.dead

    def _drop_dead_stores(self) -> None:
        items = self.items
        for at in reversed(range(len(items))):
            item = items[at]
            dead = {own for own in writes_of(item) - reads_of(item) if self._is_dead(own, at, items)}
            if dead and (isinstance(item, host.Fill) or item.is_changed):
                rest = None if isinstance(item, host.Fill) else _without_stores(item, dead)
                items[at : at + 1] = [rest] if rest and rest.writes else []

    def _inline_one(self) -> bool:
        """The last producers come first, so that a value which several of them load is then computed once."""
        for at in reversed(range(len(self.items))):
            part = self.items[at]
            if not isinstance(part, Part) or part.obstacle or not part.axes:
                continue
            buffers = sorted(part.writes & part.arrays & self._around.removable)
            # Only when all of a launch's outputs go does it stop loading its inputs.
            for group in [buffers] * (len(buffers) > 1) + [[own] for own in buffers]:
                readers = [own for own in self.items[at + 1 :] if isinstance(own, Part) and own.reads & {*group}]
                try:
                    if readers:
                        self.items = self._inlined(at, group)
                        self._drop_dead_stores()
                        return True
                except Refused as refusal:
                    for reader in readers:
                        self._refuse(part, reader, str(refusal), overrides=conflicts(part, reader) <= {*buffers})
        return False

    def _inlined(self, at: int, buffers: Sequence[str]) -> list[Item]:
        items = list(self.items)
        for buffer in buffers:
            self._inline(items, at, buffer)
        pairs = [(old, new) for old, new in zip(self.items, items, strict=True) if old is not new]
        before, after = (
            [own for own in side if isinstance(own, Part) and own.writes] for side in zip(*pairs, strict=True)
        )
        names = " and ".join(buffers)
        if any(own.obstacle for own in after):  # a loop's cost is not known, but this way nothing is done twice
            if len(after) > 1 or len(buffers) > 1:
                raise Refused(f"{names} would be computed twice, for a loop")
            return [item for item in items if writes_of(item)]
        old, new = (sum(self._cost(own).halo for own in side) for side in (before, after))
        if self._around.on_ranks and new > old:
            raise Refused(f"computing {names} where it is read would move more data between ranks")
        self._require_gain(before, after, f"computing {names} where it is read would cost more than storing it")
        return [item for item in items if writes_of(item)]

    def _inline(self, items: list[Item], at: int, buffer: str) -> None:
        part = items[at]
        assert isinstance(part, Part)
        fill = self._fill_before(items, at, buffer)
        element = next(part.accesses(buffer)).place.memory.element
        outside = None
        if fill and fill.value is not None:
            is_number = isinstance(element, Scalar)
            outside, fill = (build.const(fill.value, element), fill) if is_number else (None, None)  # type: ignore[arg-type]
        producer = Producer(part, buffer, outside, is_filled=fill is not None)
        changed = set(part.writes - {buffer})
        for later, item in enumerate(items[at + 1 :], at + 1):
            if overwrites(item, buffer):
                break
            changed |= writes_of(item)
            if isinstance(item, Part) and buffer in item.reads:
                if item.obstacle and (item.obstacle != HAS_LOOP or self._around.on_ranks):
                    raise Refused(f"line {item.line} {item.obstacle}")
                if stale := sorted(changed & (producer.reads | {buffer})):
                    raise Refused(f"{stale[0]} changes before {buffer} has been read")
                on_ranks = self._around.on_ranks
                items[later] = new = (
                    producer.inlined_in_loop(item) if item.obstacle else producer.inlined_in(item, on_ranks)
                )
                require_same_functions(new.body, item.body, part.body)
        items[at] = producer.rest()
        if not self._is_dead(buffer, at, items):
            raise Refused(f"{buffer} is needed later")

    def _fill_before(self, items: Sequence[Item], at: int, buffer: str) -> host.Fill | None:
        """The fill whose value is still in all that an item does not store."""
        part = items[at]
        assert isinstance(part, Part)
        if last := next((item for item in reversed(items[:at]) if buffer in writes_of(item)), None):
            return last if isinstance(last, host.Fill) else None
        places = [own.place for own in part.accesses(buffer)]
        bounds = (*(end for axis in part.domain for end in axis), *(index for own in places for index in own.indices))
        is_still = all(self._around.is_constant(var) for var in variables_in(*bounds) - {*part.axes})
        is_whole = not any(part.names.views[own.memory].subscripts for own in places)
        return self._around.filled.get(buffer) if is_still and is_whole and buffer in self._written_once else None


def outline_of(item: Item) -> object:
    return (frozenset(item.origins), item.reads, item.writes) if isinstance(item, Part) else item


def _without_stores(part: Part, buffers: set[str]) -> Part:
    def kept(own: ir.Statement) -> ir.Block:
        view = part.names.views.get(own.place.memory) if isinstance(own, ir.Store) else None
        return () if view and view.buffer in buffers else (own,)

    return part.with_body(simplify_block(rewrite(part.body, kept)))
