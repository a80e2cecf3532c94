"""The boxes of each buffer that one part of a launch touches."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from krn.compiler import ir
from krn.compiler.analysis.algebra import between
from krn.compiler.analysis.covering import Cover, cover
from krn.compiler.analysis.model import Access, Guard, Model, bearing_on, store_whole_element
from krn.compiler.analysis.ranges import Region
from krn.compiler.analysis.sets import System
from krn.compiler.analysis.terms import Form, Launch, Variable, is_exact, number, terms_of
from krn.compiler.boxes import Shape, coalesce, intersect
from krn.compiler.interval_arithmetic import Interval
from krn.compiler.signature import Box, Footprint
from krn.dsl.types import Border


@dataclass(frozen=True)
class _Touch:
    """The accesses to one memory that have the same indices and guard."""

    region: Region
    is_exact: bool
    reads: bool
    writes: bool
    stores_all: bool  # of an element's scalars
    first_load: int | None  # the site of one that no store can have come before


def _touch(accesses: Sequence[Access]) -> _Touch:
    first = accesses[0]
    guard = bearing_on(first.guard, first.indices)
    loads = [access.site for access in accesses if access.kind == "load" and not access.may_follow_store]
    return _Touch(
        Region(first.indices, guard),
        is_exact=guard == first.guard and is_exact(*guard) and all(each.is_exact for each in terms_of(first.indices)),
        reads=any(access.kind in ("load", "atomic") for access in accesses),
        writes=any(access.kind != "load" for access in accesses),
        stores_all=store_whole_element(accesses),
        first_load=loads[0] if loads else None,
    )


def positions_in(model: Model, launch: Launch, part: Box) -> dict[Variable, Interval]:
    positions = {}
    for axis, (begin, end) in zip(model.axes, part, strict=True):
        origin = launch.value(axis.begin) if axis.local else 0
        positions[axis.unit] = ((begin - origin) // axis.size, (end - origin) // axis.size - 1)
    return positions


class Footprints:
    def __init__(self, model: Model, names: Collection[str]) -> None:
        self._model = model
        groups: dict[ir.Memory, dict[tuple[tuple[Form, ...], Guard], list[Access]]]
        groups = {memory: {} for memory in model.extents if memory.name in names}
        for access in model.accesses:
            if access.memory in groups:
                groups[access.memory].setdefault((access.indices, access.guard), []).append(access)
        self._touches = {memory: list(map(_touch, own.values())) for memory, own in groups.items()}

    def of(self, launch: Launch, part: Box, windows: Mapping[str, Box]) -> dict[str, Footprint]:
        positions = positions_in(self._model, launch, part)
        return {
            memory.name: self._footprint(memory, launch, positions, windows.get(memory.name))
            for memory in self._touches
        }

    def _footprint(
        self, memory: ir.Memory, launch: Launch, positions: Mapping[Variable, Interval], window: Box | None
    ) -> Footprint:
        shape = tuple(map(launch.value, self._model.extents[memory]))
        reads, writes, covered, certain = list[Box](), list[Box](), list[Box](), list[tuple[int, Box]]()
        for touch in self._touches[memory]:
            for written, is_full in self._cover(touch.region, launch, positions):
                inside = written if window is None else intersect(written, window)
                boxes = [] if inside is None else list(_mapped(inside, shape, memory.borders))
                reads += boxes * touch.reads
                writes += boxes * touch.writes
                if is_full and touch.is_exact:
                    covered += boxes * touch.stores_all
                    certain += [(touch.first_load, box) for box in boxes if touch.first_load is not None]
        return Footprint(coalesce(reads), coalesce(writes), coalesce(covered), tuple(certain))

    def _cover(self, region: Region, launch: Launch, positions: Mapping[Variable, Interval]) -> Cover:
        estimate = region.estimate(launch, positions)
        if estimate is None:
            return ()
        if estimate.can_improve:
            system = System(self._model.domain + region.guard, launch)
            for variable, (low, high) in positions.items():
                system.require(between(variable.form, number(low), number(high + 1)))
            for index, (begin, end) in zip(region.indices, estimate.box, strict=True):
                system.require(between(index, number(begin), number(end)))
            if (found := cover(system.text(region.indices))) is not None:
                return found
        return ((estimate.box, estimate.is_exact),)


def _mapped(box: Box, shape: Shape, borders: Sequence[Border]) -> Iterator[Box]:
    """The elements that these indices lead to."""
    rules = borders or ["zero"] * len(shape)
    return product(*(_mapped_axis(*bounds, n, rule) for bounds, n, rule in zip(box, shape, rules, strict=True)))


def _mapped_axis(begin: int, end: int, extent: int, rule: Border) -> list[tuple[int, int]]:
    if rule == "zero" or extent <= 0 or 0 <= begin < end <= extent:
        begin, end = max(begin, 0), min(end, extent)
        return [(begin, end)] * (begin < end)
    if rule == "clamp" or extent == 1:
        return [(min(max(begin, 0), extent - 1), max(min(end, extent), 1))]
    if rule == "wrap":
        first, last = begin % extent, (end - 1) % extent
        if end - begin >= extent:
            return [(0, extent)]
        return [(first, last + 1)] if first <= last else [(0, last + 1), (first, extent)]
    period = 2 * (extent - 1)
    turns = [at for offset in (0, extent - 1) if (at := begin + (offset - begin) % period) < end]
    images = [min(at % period, -at % period) for at in (begin, end - 1, *turns)]
    return [(min(images), max(images) + 1)]
