"""Runs a launch's inspector, and keeps what it finds until the data behind that changes.

Inspecting is collective, so all ranks must know alike whether it is needed. What they keep follows only from the
launches of their communicator, from their stores' versions and from their arrays' checksums.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import Any

import numpy as np

from krn.compiler import ghosts as formats
from krn.compiler.boxes import extents, intersect, volume, whole
from krn.compiler.formula import names_in
from krn.dsl.layout import dtype_of, layout_of, size_of
from krn.dsl.types import I64
from krn.runtime.arrays.host import Array
from krn.runtime.compiled.launch_shape import LaunchShape
from krn.runtime.launching.agreement import UNKNOWN
from krn.runtime.launching.arrangement import Arrangement, Operands
from krn.runtime.launching.slots import Integers, SliceNames, Slot
from krn.runtime.launching.staging import stage
from krn.runtime.memory.ghosts import Ghosts
from krn.runtime.memory.store import Store
from krn.runtime.planning import indirect, lists
from krn.runtime.planning.indirect import Subject, Survey
from krn.runtime.planning.placement import Layout
from krn.runtime.planning.splits import Reach, Split
from krn.runtime.recent import Recent
from krn.runtime.tracing import log, span

_KEPT_FINDINGS = 64  # of one kernel on one shape
_KEPT_BYTES = 1 << 19  # of ghosts in all but the last two, unless that is a small part of the rank's share
_KEPT_PLANS = 64
_MIN_SLOTS = 1 << 8
_SMALL_TABLE = 1 << 18  # bytes; one that stays the same while its indices change so many times is fetched whole
_PATIENCE = 8
_MAX_SKIPS = 256


class Prospect:
    """A launch that has its split, and whose plan waits for what its inspector finds."""

    def __init__(
        self,
        arrangement: Arrangement,
        launch_shape: LaunchShape,
        split: Split,
        subjects: Mapping[str, Subject],
        stepwise: Sequence[bool] = (),
    ) -> None:
        self.launch_shape, self.split, self.subjects, self.stepwise = launch_shape, split, subjects, stepwise
        self.steady: Callable[..., Any] | None = None  # see `steady`
        signature, names, block = arrangement.signature, arrangement.names, arrangement.specialization.value_block
        indirections = [subject.indirection for subject in subjects.values()]
        used = names_in(*sum(signature.domain, ())).union(*(own.scalars for own in indirections))
        self.stores, self.pointers = list[int](), list[int]()
        for number, (accessor, slot) in enumerate(zip(signature.accessors, arrangement.slots, strict=True)):
            if any(accessor.name in own.inputs for own in indirections):
                (self.stores if slot.kind == "store" else self.pointers).append(number)
                used |= {*SliceNames.of(accessor.name, slot.pattern or ()).begins}
        self.integers = [len(names.fixed) + at for at, name in enumerate(names.free) if name in used]
        places = zip(block.fields, layout_of(block).offsets, strict=True)
        self.values = [slice(at, at + size_of(type_)) for (name, type_), at in places if name in used]
        setting, uses_floats = arrangement.setting, any(own.uses_floats for own in indirections)
        self._kind = (
            (setting.device.name, setting.fast_math) if uses_floats else None,  # which may round differently
            split.parts,
            tuple((name, own.axes, own.may_list, own.is_confined) for name, own in subjects.items()),
        )

    def inputs(self, operands: Operands) -> list[Any]:
        return [operands[number] for number in self.stores]

    def key(self, values: bytes, integers: Integers, operands: Operands, checksums: Integers) -> list[Any] | None:
        """All that the lists depend on, but for the homes. None if some array has no checksum."""
        key: list[Any] = [self._kind]
        for number in self.stores:
            key += operands[number].number, operands[number].version
        for number in self.pointers:
            if checksums[number] == UNKNOWN:
                return None
            key.append(checksums[number])
        for at in self.integers:
            key.append(integers[at])
        for place in self.values:
            key.append(values[place])
        return key

    def fits(self, findings: Findings) -> bool:
        return all(
            not own.is_listed or own.boxes == self.subjects[name].homes for name, own in findings.reaches.items()
        )


@dataclass(eq=False)
class Findings:
    reaches: dict[str, Reach] = field(default_factory=dict)
    ghosts: dict[str, Ghosts] = field(default_factory=dict)  # of those that are listed
    key: list[Any] | None = None
    versions: dict[int, int] = field(default_factory=dict)  # of its inputs' stores, by their numbers
    weight: int = 0  # the most bytes of ghosts that a rank has
    plans: Recent[Prospect, Any] = field(
        default_factory=lambda: Recent(_KEPT_PLANS)
    )  # for the placements that the prospect was made for
    watched: list[Any] = field(default_factory=list)

    def is_outdated_by(self, versions: Mapping[int, int]) -> bool:
        return any(versions.get(number, old) != old for number, old in self.versions.items())


@dataclass
class History:
    """Of one kernel's launches on buffers of one shape."""

    findings: list[Findings] = field(default_factory=list)  # the latest first
    count: int = 0  # of inspections
    in_vain: int = 0  # how many of the last have narrowed nothing
    skips: int = 0  # so many launches will not be inspected
    tables: dict[str, tuple[tuple[int, int], int]] = field(default_factory=dict)  # each one's contents, and since when
    slots: dict[Hashable, int] = field(default_factory=dict)  # that this rank's sets will need

    def drop(self, findings: Findings) -> None:
        self.findings.remove(findings)
        findings.ghosts.clear()  # a steady form may still have the dict


class Inspector:
    def __init__(self, arrangement: Arrangement, make_site: Callable[[Arrangement], Any]) -> None:
        self._arrangement, self._make_site, self._communicator = arrangement, make_site, arrangement.communicator
        self._fixed, self._digest = len(arrangement.names.fixed), arrangement.digest
        self._numbers = {own.name: number for number, own in enumerate(arrangement.signature.accessors)}
        self._sites: dict[Hashable, Any] = {}

    def known(
        self, prospect: Prospect, values: bytes, integers: Integers, operands: Operands, checksums: Integers
    ) -> Findings | None:
        history = self._communicator.inspections.get((self._digest, integers[: self._fixed]))
        if history is not None and (key := prospect.key(values, integers, operands, checksums)) is not None:
            for findings in history.findings:
                if findings.key == key and (prospect in findings.plans or prospect.fits(findings)):
                    return findings  # type: ignore[no-any-return]
        return None

    def inspect(
        self, prospect: Prospect, values: bytes, integers: Integers, operands: Operands, checksums: Integers
    ) -> Findings:
        """Collective."""
        histories, key, subjects = (
            self._communicator.inspections,
            (self._digest, integers[: self._fixed]),
            prospect.subjects,
        )
        self._communicator.epoch += 1
        history: History = histories.get(key) or histories.add(key, History())
        unnarrowed = {name: indirect.all_allowed(subject) for name, subject in subjects.items()}
        if history.skips:
            history.skips -= 1
            return Findings(unnarrowed)
        stores = prospect.inputs(operands)
        versions = {store.number: store.version for store in stores}
        for each in histories.values():  # also of kernels that may never run again
            for outdated in [own for own in each.findings if own.is_outdated_by(versions)]:
                each.drop(outdated)
        with span("message", "inspect"):
            findings = self._run(prospect, history, values, integers, operands) or Findings(unnarrowed)
        history.count += 1
        history.in_vain = history.in_vain + 1 if findings.reaches == unnarrowed else 0
        history.skips = min(2**history.in_vain, _MAX_SKIPS) if history.in_vain > 2 else 0
        findings.key, findings.versions = prospect.key(values, integers, operands, checksums), versions
        # No later launch can name a store that has gone, so each rank may let go of the lists when it sees that.
        findings.watched = [weakref.ref(store, lambda _, own=findings.ghosts: own.clear()) for store in stores]  # type: ignore[misc]
        share = sum(operands[self._numbers[name]].nbytes for name in subjects) // self._communicator.size
        kept, most = history.findings, max(_KEPT_BYTES, share // 8)
        kept.insert(0, findings)
        while len(kept) > _KEPT_FINDINGS or sum(own.weight for own in kept[2:]) > most:
            history.drop(kept[-1])
        return findings

    def _run(
        self, prospect: Prospect, history: History, values: bytes, integers: Integers, operands: Operands
    ) -> Findings | None:
        """None if it gave up."""
        arrangement, findings, subjects = self._arrangement, Findings(), dict(prospect.subjects)
        domain = arrangement.launch_shape(integers).domain
        parts = tuple(None if part is None else intersect(part, domain) for part in prospect.split.parts)
        for name, subject in prospect.subjects.items():
            if self._is_constant_table(history, name, operands):
                findings.reaches[name] = indirect.all_allowed(subjects.pop(name))
            elif not subject.indirection.levels:
                findings.reaches[name] = Reach(subject.indirection.sites, (None,) * len(parts))
        pages, summaries = dict[str, Array](), {name: _no_summary(own) for name, own in subjects.items()}
        weights = {}
        for level in sorted({level for subject in subjects.values() for level in subject.indirection.levels}):
            now = {name: subject for name, subject in subjects.items() if level in subject.indirection.levels}
            if (found := self._level(level, now, findings, history, values, integers, operands, parts)) is None:
                log().info("%s: its inspector gives up on a loop that is too long", arrangement.specialization.title)
                return None
            for name, (new, summary) in found.items():
                pages[name] = lists.merged_pages(new, pages[name]) if name in pages else new
                summaries[name] = np.maximum(summaries[name], summary)
                summaries[name][-1] = lists.count_rows(pages[name])
            shared = self._communicator.share(b"".join(summaries[name].tobytes() for name in now))
            rows = np.frombuffer(b"".join(shared), np.int64).reshape(len(shared), -1)
            for name, subject in now.items():
                own, rows = np.hsplit(rows, [summaries[name].size])
                surveys = [_survey(subject, summary) for summary in own.tolist()]
                findings.ghosts.pop(name, None)
                reach, weights[name] = indirect.boxes_for(subject, surveys, history.count > 0), 0
                if reach is None:
                    store = operands[self._numbers[name]]
                    ghosts = findings.ghosts[name] = self._ghosts(subject, pages[name], store, findings)
                    reach = indirect.listed(subject, ghosts.near, ghosts.table_sizes)
                    weights[name] = max(survey.ghosts for survey in surveys) * size_of(subject.accessor.element)
                findings.reaches[name] = reach
        findings.weight = sum(weights.values())
        return findings

    def _ghosts(self, subject: Subject, pages: Array, store: Store, findings: Findings) -> Ghosts:
        """Kernels that load the same rows of a store on every rank share their ghosts, and so fetch them once."""
        communicator = self._communicator
        if subject.indirection.scatters:
            return Ghosts(communicator, subject, pages)
        slot = self._arrangement.slots[self._numbers[subject.accessor.name]]
        form = store.number, slot.pattern, subject.shape, subject.axes, subject.homes, subject.is_confined
        mine = blake2b(ascii((form, subject.written)).encode() + pages.tobytes()).digest()
        key = blake2b(b"".join(communicator.share(mine))).digest()
        # A rank may have let go of them. Two accessors of one launch may have different stores in the next.
        ghosts: Ghosts | None = communicator.ghosts.get(key)
        is_free = ghosts is not None and ghosts not in findings.ghosts.values()
        if not all(communicator.share(b"1" * is_free)) or ghosts is None:
            ghosts = communicator.ghosts[key] = Ghosts(communicator, subject, pages)
        return ghosts

    def _is_constant_table(self, history: History, name: str, operands: Operands) -> bool:
        store = operands[self._numbers[name]]
        contents, since = history.tables.get(name, (None, 0))
        if contents != (store.number, store.version):
            history.tables[name] = (store.number, store.version), history.count
            return False
        return store.nbytes <= _SMALL_TABLE and history.count - since >= _PATIENCE

    def _level(
        self,
        level: int,
        subjects: Mapping[str, Subject],
        earlier: Findings,
        history: History,
        values: bytes,
        integers: Integers,
        operands: Operands,
        parts: Layout,
    ) -> dict[str, tuple[Array, Array]] | None:
        """Each accessor's pages and summary on this rank."""
        outer, rank = self._arrangement, self._communicator.rank
        site = self._site(level, tuple((name, subject.axes) for name, subject in subjects.items()))
        signature, block = site.arrangement.signature, outer.specialization.value_block
        record = np.frombuffer(values, dtype_of(block))[0] if block.fields else {}
        known = {name: int(record[name]) for name, _ in block.fields if name in signature.shaping} | outer.named(
            integers
        )
        for name, subject in subjects.items():
            home = (subject.homes[rank] or ((0, 0),) * subject.axes)[: subject.axes]
            bounds = (
                number for (begin, _), extent in zip(home, extents(home), strict=True) for number in (begin, extent)
            )
            known.update(zip(formats.home(name, subject.axes), bounds, strict=True))
            items = 0 if (part := parts[rank]) is None else volume(part)
            guess = min(items, volume(whole(subject.shape[: subject.axes])) >> formats.PAGE_SHIFT)
            history.slots.setdefault((level, name), _slots_for(guess // 2))
        while True:
            arrays = {}
            for name, subject in subjects.items():
                known[formats.slots(name)] = slots = history.slots[level, name]
                arrays[formats.pages(name)] = np.zeros(slots + formats.PROBES, np.uint64)
                arrays[formats.summary(name)] = _no_summary(subject)
            staged = {
                own.name: stage(arrays[own.name], [own], outer.setting.device)
                for own in signature.accessors
                if own.name in arrays
            }
            given = [
                staged[own.name].allocation.handle if own.name in staged else operands[self._numbers[own.name]]
                for own in signature.accessors
            ]
            own_integers = tuple(known[name] for name in site.arrangement.names.all)
            site.launch_parts(values, own_integers, given, parts, outer.indirections, earlier)
            for own in staged.values():
                own.write_back()
            outcomes = {name: int(arrays[formats.summary(name)][-1]) for name in subjects}
            worst = max(self._communicator.share(bytes([max(0, *outcomes.values())])))[0]
            if worst == formats.GAVE_UP:
                return None
            if worst != formats.SET_IS_FULL:
                break
            for name in (name for name, outcome in outcomes.items() if outcome == formats.SET_IS_FULL):
                history.slots[level, name] *= 8
        found = {
            name: (lists.merged_pages(arrays[formats.pages(name)]), arrays[formats.summary(name)]) for name in subjects
        }
        for name, (pages, _) in found.items():
            if not (wanted := _slots_for(pages.size)) // 2 <= history.slots[level, name] <= 8 * wanted:
                history.slots[level, name] = wanted
        return found

    def _site(self, level: int, axes: tuple[tuple[str, int], ...]) -> Any:
        if (level, axes) not in self._sites:
            outer, slots, firsts = self._arrangement, [], dict[int, int]()
            inspector = outer.specialization.helper("inspector", level, axes)
            for number, accessor in enumerate(inspector.signature.accessors):
                if accessor.mode == "read":
                    slot = outer.slots[self._numbers[accessor.name]]
                    slots.append(slot._replace(first=firsts.setdefault(slot.first, number)))
                else:
                    slots.append(Slot("pointer", number))
            setting = replace(outer.setting, check="off", finds_unwritten=False)
            self._sites[level, axes] = self._make_site(
                Arrangement(inspector, setting, outer.communicator, tuple(slots))
            )
        return self._sites[level, axes]


def _slots_for(pages: int) -> int:
    return max(_MIN_SLOTS, 4 << pages.bit_length())


def _no_summary(subject: Subject) -> Array:
    return np.full(2 * subject.axes + 1, I64.lowest, np.int64)


def _survey(subject: Subject, summary: Sequence[int]) -> Survey:
    """Of a summary that has the number of ghosts in its last place."""
    *bounds, count = summary
    if bounds[0] == I64.lowest:
        return Survey(None, 0)
    box = tuple((-low, high) for low, high in zip(bounds[::2], bounds[1::2], strict=True))
    return Survey(box + whole(subject.shape[subject.axes :]), count * subject.row)
