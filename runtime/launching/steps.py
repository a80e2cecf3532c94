"""Finds the stretches of a step number for which ranks can keep one plan.

The ranks must choose alike. So a choice follows only from the launches of a communicator and from what all its ranks
know of their buffers, and never from what one rank has cached.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from operator import le

from krn.compiler.formula import Formula, evaluate
from krn.compiler.program.guards import is_empty
from krn.compiler.signature import SMALL
from krn.runtime.compiled.launch_shape import SweptLaunchShape
from krn.runtime.launching.arrangement import Arrangement, Operands
from krn.runtime.launching.slots import Integers, SliceNames
from krn.runtime.planning.sweeps import may_sweep, split_sweep, written_owners

_EXACT_VALUES = 3  # so many, as the colours of a red-black sweep, each get a plan of their own
_KEPT_STRETCHES = 8
_REACHES = (SMALL, 1 << 16, 1 << 12, 1 << 9, 1 << 7, 1 << 5)  # in steps; the short ones only lead onward
_SHORT = 1 << 7


@dataclass(frozen=True, eq=False)
class Stretch:
    first: Integers  # of the launch that began it, less the local ones, which another site may not have
    lows: Integers  # of the free integers, ends included
    highs: Integers
    ranges: dict[str, tuple[int, int]]  # of those that vary
    launch_shape: SweptLaunchShape
    tables: frozenset[int]  # the accessors whose stores seem not to change, so that it pays to fetch them ahead


class Steps:
    """One kernel's launches on buffers of one shape."""

    def __init__(self) -> None:
        self._stretches: deque[Stretch] = deque(maxlen=_KEPT_STRETCHES)
        self._exact: set[Integers] = set()
        self._last: Integers = ()
        self._moved: set[int] = set()  # which of the free integers have ever changed
        self._rises: list[bool] = []  # for each: whether it did so last time
        self._versions: list[tuple[int, int, int]] = []
        self._failures = self._skips = 0

    def known(self, free: Integers) -> Stretch | bool:
        """The stretch that has these values, or else whether they have a plan of their own."""
        if len(free) == 1:
            for stretch in self._stretches:
                if stretch.lows <= free <= stretch.highs:
                    return stretch
        else:
            for stretch in self._stretches:
                if all(map(le, stretch.lows, free)) and all(map(le, free, stretch.highs)):
                    return stretch
        return free in self._exact

    def is_covered(self, stretch: Stretch) -> bool:
        """Whether `known` gives a later stretch for some of its values."""
        later = takewhile(lambda own: own is not stretch, self._stretches)
        return any(all(map(le, own.lows + stretch.lows, stretch.highs + own.highs)) for own in later)

    def stretch_of(
        self, arrangement: Arrangement, integers: Integers, free: Integers, operands: Operands
    ) -> Stretch | None:
        if known := self.known(free):
            return None if known is True else known
        arrangement.communicator.epoch += 1
        self._moved |= {at for at, (old, new) in enumerate(zip(self._last, free, strict=False)) if old != new}
        versions = [(number, operands[number].number, operands[number].version) for number, _ in arrangement.stores]
        tables = frozenset(own[0] for own in versions if own in self._versions)
        self._rises = [new >= old for old, new in zip(self._last or free, free, strict=True)]
        self._last, self._versions = free, versions
        if len(self._exact) < _EXACT_VALUES:
            self._exact.add(free)
            return None
        self._skips -= 1
        if self._skips < 0 and (found := self._new_stretch(arrangement, integers, free, operands, tables)):
            self._stretches.appendleft(found)
            self._failures = 0
            return found
        if self._skips < 0:
            self._failures += 1
            self._skips = 4**self._failures
        return None

    def _new_stretch(
        self, arrangement: Arrangement, integers: Integers, free: Integers, operands: Operands, tables: frozenset[int]
    ) -> Stretch | None:
        values, launch_shape, names = (
            arrangement.named(integers),
            arrangement.launch_shape(integers),
            arrangement.names.free,
        )
        moved = [names[at] for at in sorted(self._moved)]
        if not may_sweep(launch_shape, moved):
            return None
        limits = {name: _limits(arrangement, values, name, moved) for name in moved}
        at_first = [use for _, use in arrangement.uses(integers, operands)]
        if arrangement.indirections:
            launch_shape, _ = arrangement.split(integers, at_first, at_first[0].placement.ranks)
        owners = written_owners(at_first, launch_shape.whole_footprints)

        def keeps_owners(name: str, value: int) -> bool:
            ranges = {name: (min(value, values[name]), max(value, values[name]))}
            swept, uses = SweptLaunchShape(launch_shape, ranges), arrangement.uses(integers, operands, ranges)
            return swept.is_valid and written_owners([use for _, use in uses], swept.whole_footprints) <= owners

        # A plan takes all that its steps may write, and another kernel in the loop would take that back each time.
        for name in moved if owners else ():
            low, high = (_last_inside(partial(keeps_owners, name), values[name], end) for end in limits[name])
            limits[name] = low, high
        tried = None
        for reach in _REACHES:
            ranges = {}
            for name, (low, high) in limits.items():
                rises = self._rises[names.index(name)]
                back, on = (reach * (reach > _SHORT or rises == is_onward) for is_onward in (False, True))
                ranges[name] = max(low, values[name] - back), min(high, values[name] + on)
            if ranges == tried:
                continue
            swept, numbered, tried = (
                SweptLaunchShape(launch_shape, ranges),
                arrangement.uses(integers, operands, ranges),
                ranges,
            )
            fetched = [number in tables and reach > _REACHES[-1] for number, _ in numbered]
            if split_sweep(swept, [use for _, use in numbered], at_first, fetched, arrangement.setting.axes):
                ends = [ranges.get(name, (value, value)) for name, value in zip(names, free, strict=True)]
                lows, highs = zip(*ends, strict=True)
                return Stretch(integers[: len(arrangement.names.fixed) + len(free)], lows, highs, ranges, swept, tables)
        return None


def _limits(arrangement: Arrangement, values: dict[str, int], name: str, moved: list[str]) -> tuple[int, int]:
    """How far an integer is likely to go: while there is work, no more checks are needed, and slices fit.

    Where several move, one's limits may follow the others, so only a slice's count.
    """
    for accessor, slot in zip(arrangement.signature.accessors, arrangement.slots, strict=True):
        if slot.pattern is not None and name in (names := SliceNames.of(accessor.name, slot.pattern)).begins:
            axis = names.begins.index(name)
            step, kept = values[names.steps[axis]], sum(kind != "index" for kind in slot.pattern[:axis])
            reach = step and step * (evaluate(accessor.dims[kept], values) - 1)
            return max(0, -reach), values[names.shape[axis]] - 1 - max(0, reach)
    if len(moved) > 1:
        return -SMALL, SMALL
    proofs = (formula for formula, _ in arrangement.specialization.conditions.proofs if evaluate(formula, values))
    holds: Formula = ("and", ("eq", is_empty(arrangement.signature), 0), *proofs)

    def is_inside(value: int) -> bool:
        return bool(evaluate(holds, values | {name: value}))

    return _last_inside(is_inside, values[name], -SMALL), _last_inside(is_inside, values[name], SMALL)


def _last_inside(is_inside: Callable[[int], bool], inside: int, end: int) -> int:
    if is_inside(end):
        return end
    while abs(end - inside) > 1:
        middle = (inside + end) // 2
        inside, end = (middle, end) if is_inside(middle) else (inside, middle)
    return inside
