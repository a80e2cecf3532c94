"""The boxes of each buffer that one part of a launch touches, or of any launch in a range."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import product
from typing import Any

from krn.compiler import ir
from krn.compiler.analysis.algebra import between
from krn.compiler.analysis.covering import Cover, cover
from krn.compiler.analysis.formulas import form_formula
from krn.compiler.analysis.listing import Listing, constant, every, listed, named
from krn.compiler.analysis.model import Access, Guard, Model, bearing_on, store_whole_element
from krn.compiler.analysis.periodic import with_wrapped_updates
from krn.compiler.analysis.ranges import Region, Span, Spans, result_bounds, span_of
from krn.compiler.analysis.sets import System
from krn.compiler.analysis.terms import Form, Role, Variable, bounds_of, is_exact, number, terms_of
from krn.compiler.boxes import Boxes, Shape, coalesce, disjoint, is_empty
from krn.compiler.formula import Ranges, Values, bounds, closure, names_in
from krn.compiler.interval_arithmetic import Interval, whole
from krn.compiler.signature import Box, Footprint, Selection
from krn.dsl.types import I64, Border

_KEPT_COVERS = 64  # for each touch


class _Touch:
    """The accesses to one memory that have the same indices and guard."""

    def __init__(self, accesses: Sequence[Access], in_part: Guard, positions: Collection[Variable]) -> None:
        first, self.sites = accesses[0], {access.site for access in accesses}
        guard = bearing_on(first.guard, first.indices)
        self.region = Region(first.indices, guard + in_part)
        self.is_exact = guard == first.guard and is_exact(*guard) and all(v.is_exact for v in terms_of(first.indices))
        self.reads = any(access.kind in ("load", "atomic") for access in accesses)
        self.writes = any(access.kind != "load" for access in accesses)
        self.stores_all = store_whole_element(accesses)
        # The site of a load that no store can have come before.
        self.first_load = next((own.site for own in accesses if own.kind == "load" and not own.may_follow_store), None)
        self.inputs = [variable for variable in self.region.variables if variable.is_fixed or variable in positions]
        self.scalars = names_in(*(variable.formula or 0 for variable in self.inputs))
        self.cover = lru_cache(_KEPT_COVERS)(self._cover)

    def _cover(self, box: Box, inputs: tuple[Interval, ...]) -> Cover | None:
        system = System(self.region.guard, dict(zip(self.inputs, inputs, strict=True)))
        for index, (begin, end) in zip(self.region.indices, box, strict=True):
            system.require(between(index, number(begin), number(end)))
        return cover(system.text(self.region.indices))


# A touch's box, whether that is exact, whether it is inside the buffer, and its inputs if isl may do better.
_Estimate = tuple[Box, bool, bool, tuple[Interval, ...] | None]
_Estimates = Sequence[_Estimate | None]


class Footprints:
    def __init__(self, model: Model, names: Collection[str]) -> None:
        self._model = model = with_wrapped_updates(model)
        groups: dict[ir.Memory, dict[tuple[tuple[Form, ...], Guard], list[Access]]]
        groups = {memory: {} for memory in model.extents if memory.name in names}
        for access in model.accesses:
            if access.memory in groups:
                groups[access.memory].setdefault((access.indices, access.guard), []).append(access)
        self._memories, out = list(groups), Listing()
        self._places = {memory.name: at for at, memory in enumerate(groups)}
        given, in_part = _part(out, model)
        self._touches = [[_Touch(own, in_part, given) for own in groups[memory].values()] for memory in groups]
        forms = [extent for memory in groups for extent in model.extents[memory]]
        forms += [bound for axis in model.axes for bound in (axis.begin, axis.end)]
        inputs = (variable for touches in self._touches for touch in touches for variable in touch.inputs)
        self._fixed = [own for own in dict.fromkeys((*terms_of(forms), *inputs)) if own.is_fixed and own not in given]
        given |= {variable: _ends(variable) for variable in self._fixed}
        for end, name in enumerate(("lows", "highs")):
            out.lines.insert(0, f"{listed(out.text(given[own][end]) for own in self._fixed)} = {name}")
        buffers = zip(groups, self._touches, strict=True)
        result = listed([_estimates(out, model.extents[memory], touches, given) for memory, touches in buffers])
        self._estimate = out.function(("lows", "highs", "part"), result, {"result_bounds": result_bounds})
        self._values = closure(("tuple", *(variable.formula for variable in self._fixed)))

    def of(self, values: Values, part: Box, selection: Selection | None) -> dict[Any, Footprint]:
        fixed = self._values(values)
        found = self._estimate(fixed, fixed, part)
        return {
            key: _footprint(self._touches[at], pick(found[at][1]), found[at][0], self._memories[at].borders)
            for key, at, pick in self._selected(selection)
        }

    def _selected(self, selection: Selection | None) -> Iterator[tuple[Any, int, Callable[[_Estimates], _Estimates]]]:
        """Each key with its memory's place, and a function that leaves out the other sites' estimates."""
        if selection is None:
            yield from ((name, at, _unchanged) for name, at in self._places.items())
        for key, (name, sites) in (selection or {}).items():
            yield key, self._places[name], partial(_of_sites, self._touches[self._places[name]], sites)

    def reads_around(self, values: Values, part: Box) -> dict[str, Boxes]:
        """A box around what each access reads. That takes microseconds, where isl may take milliseconds."""
        fixed, found = self._values(values), {}
        for memory, touches, (shape, estimates) in zip(
            self._memories, self._touches, self._estimate(fixed, fixed, part), strict=True
        ):
            boxes: list[Box] = []
            for touch, own in zip(touches, estimates, strict=True):
                if own is not None and touch.reads:
                    boxes += (own[0],) if own[2] else _mapped(own[0], shape, memory.borders)
            found[memory.name] = tuple(boxes)
        return found

    def touched(self, name: str, with_writes: bool, values: Values, part: Box) -> Boxes:
        """One accessor's reads, or also its writes. A launch with new values asks this, so one plain box is quick."""
        fixed, at = self._values(values), self._places[name]
        shape, estimates = self._estimate(fixed, fixed, part)[at]
        match self._touches[at], estimates:
            case [touch], [(box, _, True, None)] if with_writes or touch.reads:
                return (box,)
        found = _footprint(self._touches[at], estimates, shape, self._memories[at].borders)
        return disjoint(found.reads + found.writes if with_writes else found.reads)

    def over(self, ranges: Ranges, part: Box, selection: Selection | None) -> dict[Any, Footprint]:
        """See `Instance.footprints_over`. `ranges` has every scalar of the model."""
        varying, axes = {name for name, (low, high) in ranges.items() if low < high}, self._model.axes
        with_work = self._with_work(ranges, part)
        if any(low > high for low, high in with_work.values()):
            return {key: Footprint() for key, _, _ in self._selected(selection)}
        found = {}
        outer = self._clipped(with_work, part, in_all=False)
        inner = self._clipped(ranges, part, in_all=True)
        is_aligned = not any(axis.local and names_in(form_formula(axis.begin)) & varying for axis in axes)
        for key, at, pick in self._selected(selection):
            memory, touches, shape = self._memories[at], self._touches[at], outer[at][0]
            some, each = pick(outer[at][1]), pick(inner[at][1])
            is_resized = bool(names_in(*map(form_formula, self._model.extents[memory])) & varying)
            if is_resized and memory.borders:  # where a border leads depends on the extent
                some = [own and (tuple((0, extent) for extent in shape), False, False, None) for own in some]
            touched = _footprint(touches, some, shape, memory.borders)
            each = [
                own if is_aligned and not touch.scalars & varying else None
                for touch, own in zip(touches, each, strict=True)
            ]
            covered = () if is_resized else _footprint(touches, each, shape, memory.borders).covered
            found[key] = Footprint(touched.reads, touched.writes, covered)
        return found

    def _with_work(self, ranges: Ranges, part: Box) -> Ranges:
        """Without some of the values for which the domain has nothing of the part."""
        ranges = dict(ranges)
        for axis, (begin, end) in zip(self._model.axes, part, strict=True):
            for gap in (axis.end - axis.begin - 1, axis.end - begin - 1, number(end - 1) - axis.begin):
                for variable, factor in gap.terms.items():
                    if variable.name and all(low <= high for low, high in ranges.values()):
                        limit = bounds_of(gap.without(variable), partial(_range_of, ranges))[1] // abs(factor)
                        low, high = ranges[variable.name]
                        ranges[variable.name] = (max(low, -limit), high) if factor > 0 else (low, min(high, limit))
        return ranges

    def _clipped(self, ranges: Ranges, part: Box, *, in_all: bool) -> Sequence[tuple[Shape, _Estimates]]:
        """For each buffer, from what the part has of some domain, or of all."""
        known = {variable: _range_of(ranges, variable) for variable in self._fixed}
        part = tuple(
            (
                max(begin, bounds_of(axis.begin, known.__getitem__)[in_all]),
                min(end, bounds_of(axis.end, known.__getitem__)[not in_all]),
            )
            for axis, (begin, end) in zip(self._model.axes, part, strict=True)
        )
        lows, highs = ([own[end] for own in known.values()] for end in (0, 1))
        if in_all:  # of whole groups only
            part = tuple(
                (begin + (origin - begin) % axis.size, end - (end - origin) % axis.size)
                for axis, (begin, end) in zip(self._model.axes, part, strict=True)
                for origin in bounds_of(axis.begin, known.__getitem__)[:1]
            )
        found = self._estimate(lows, highs, part)
        return [(shape, [None] * len(estimates) if is_empty(part) else estimates) for shape, estimates in found]


def _range_of(ranges: Ranges, variable: Variable) -> Interval:
    assert variable.formula is not None
    low, high = bounds(variable.formula, ranges)
    return max(low, variable.bounds[0]), min(high, variable.bounds[1])


def _ends(variable: Variable) -> Span:
    return named(f"low{variable.number}"), named(f"high{variable.number}")


def _part(out: Listing, model: Model) -> tuple[dict[Variable, Span], Guard]:
    """The spans of the positions, and for groups whose begin may vary, that a work-item lies in the part."""
    given, in_part = dict[Variable, Span](), Guard()
    out.lines.append(f"{listed(f'(begin{at}, end{at})' for at in range(len(model.axes)))} = part")
    for at, axis in enumerate(model.axes):
        begin, end = named(f"begin{at}"), named(f"end{at}")
        if axis.local is None:
            given[axis.unit] = begin, end - 1
            continue
        first, last = span_of(axis.begin, {variable: _ends(variable) for variable in axis.begin.terms})
        units = out.quotient(begin - last, axis.size), out.quotient(end - 1 - first, axis.size)
        given |= {axis.unit: (out.greatest(units[0], constant(0)), units[1])}
        given |= {axis.local: (constant(0), constant(axis.size - 1))}
        if axis.begin.terms:
            limits = [Variable(-1, Role.PARAMETER, whole(I64), formula=0) for _ in range(2)]
            given |= {limits[0]: (begin, begin), limits[1]: (end, end)}
            in_part += between(axis.position, limits[0].form, limits[1].form)
    return given, in_part


def _estimates(out: Listing, extents: Sequence[Form], touches: Iterable[_Touch], given: Spans) -> str:
    """An expression for a buffer's greatest shape, and an `_Estimate` or None for each touch."""
    shape, estimates = [span_of(extent, given)[1] for extent in extents], []
    for touch in touches:
        found = touch.region.estimate(out, given)
        spans = [(low, high + 1) for low, high in found.spans]
        box = listed(listed(map(out.text, span)) for span in spans)
        is_inside = every(
            test
            for (begin, end), extent in zip(spans, shape, strict=True)
            for test in (out.at_least(begin, constant(0)), out.at_least(extent, end))
        )
        inputs = "None"
        if found.can_improve:
            inputs = (
                f"{listed(listed(map(out.text, given[own])) for own in touch.inputs)} if {found.can_improve} else None"
            )
        estimates.append(f"{listed([box, found.is_exact, is_inside, inputs])} if {found.is_reached} else None")
    return listed([listed(map(out.text, shape)), listed(estimates)])


def _unchanged(estimates: _Estimates) -> _Estimates:
    return estimates


def _of_sites(touches: Sequence[_Touch], sites: frozenset[int], estimates: _Estimates) -> _Estimates:
    return [None if sites.isdisjoint(touch.sites) else own for touch, own in zip(touches, estimates, strict=True)]


def _footprint(touches: Sequence[_Touch], estimates: _Estimates, shape: Shape, borders: Sequence[Border]) -> Footprint:
    reads: Boxes = ()
    writes: Boxes = ()
    covered: Boxes = ()
    certain: tuple[tuple[int, Box], ...] = ()
    for touch, estimate in zip(touches, estimates, strict=True):
        if estimate is None:
            continue
        box, is_dense, is_inside, inputs = estimate
        pieces = None if inputs is None else touch.cover(box, inputs)
        for written, is_full in ((box, is_dense),) if pieces is None else pieces:
            boxes = (written,) if is_inside else tuple(_mapped(written, shape, borders))
            if touch.reads:
                reads += boxes
            if touch.writes:
                writes += boxes
            if is_full and touch.is_exact:
                if touch.stores_all:
                    covered += boxes
                if touch.first_load is not None:
                    certain += tuple([(touch.first_load, own) for own in boxes])
    if len(reads) > 1 or len(writes) > 1:
        joined = coalesce(writes)
        return Footprint(coalesce(reads), joined, joined if covered == writes else coalesce(covered), certain)
    return Footprint(reads, writes, covered, certain)


def _mapped(box: Box, shape: Shape, borders: Sequence[Border]) -> Iterator[Box]:
    """The elements that these indices lead to."""
    rules = borders or ["zero"] * len(shape)
    return product(*(_mapped_axis(*span, n, rule) for span, n, rule in zip(box, shape, rules, strict=True)))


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
