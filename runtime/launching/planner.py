"""Finds the plan for a launch whose buffers are not all in place, or that runs on several ranks."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from krn.compiler.boxes import intersect
from krn.compiler.signature import Box, Indirection
from krn.runtime.callers import user_stack_level
from krn.runtime.compiled.launch_shape import LaunchShape, SweptLaunchShape
from krn.runtime.errors import UnsplitWarning
from krn.runtime.launching.addresses import Addresses
from krn.runtime.launching.arrangement import Arrangement, Operands
from krn.runtime.launching.inspection import Findings, Inspector, Prospect
from krn.runtime.launching.partials import partials_of
from krn.runtime.launching.plans import Plan, Private, Shared
from krn.runtime.launching.runs import Dispatcher, Runs
from krn.runtime.launching.slots import Integers
from krn.runtime.launching.steps import Steps, Stretch
from krn.runtime.launching.stepwise import Stepwise
from krn.runtime.memory import access
from krn.runtime.memory.store import DATA, Store
from krn.runtime.planning.excess import excess_of
from krn.runtime.planning.indirect import subjects_of, with_reaches
from krn.runtime.planning.launches import SharedPlan, plan_launch
from krn.runtime.planning.placement import Layout, use_of
from krn.runtime.planning.slicing import Sweep
from krn.runtime.planning.splits import Reach, Split
from krn.runtime.planning.sweeps import choose_sweep
from krn.runtime.planning.uses import Use
from krn.runtime.recent import Recent
from krn.runtime.tracing import log

_KEPT_PLANS = 256
_FILLED_WHOLE = 1 << 20  # bytes: filling these takes less time than planning which to fill
_PARTIAL_STEPS = 4  # then a buffer that a loop goes through comes to the device all at once


def _split_of(launch_shape: LaunchShape, parts: Layout, homes: tuple[Layout | None, ...]) -> Split:
    return Split(parts, tuple(None if part is None else launch_shape.footprints(part) for part in parts), homes)


class Planner:
    def __init__(self, arrangement: Arrangement, inspector: Inspector, merge: Callable[..., None]) -> None:
        """`merge` is that of `companions`."""
        self._arrangement, self.inspector, self._merge = arrangement, inspector, merge
        self._communicator, self._device = arrangement.communicator, arrangement.setting.device
        self._numbers = [number for number, _ in arrangement.stores]
        self.plans: Recent[Hashable, Plan | Prospect | None] = Recent(_KEPT_PLANS)
        self._inspected: Recent[Hashable, Plan] = Recent(_KEPT_PLANS)  # the plans for what inspectors have found
        self._dispatchers: dict[Hashable, Dispatcher] = {}
        self.last_stretch: list[Any] = [-1, (), (), None]  # the epoch, and the integers between which it is known
        self._last: Integers | None = None  # of the last launch that had to be planned
        names, accessors = arrangement.names, arrangement.signature.accessors
        self.may_step = bool(self._communicator.size > 1 and names.free and not arrangement.setting.is_full)
        self._number_of = {accessor.name: number for number, accessor in enumerate(accessors)}
        firsts = [slot.first for slot in arrangement.slots]
        # The accessors that have all of a store to themselves.
        self._unshared = {
            number: accessors[number].name
            for number, slot in enumerate(arrangement.slots)
            if slot.pattern is None and firsts.count(slot.first) == 1
        }
        self._fixed, self._agreed = len(names.fixed), len(names.fixed + names.free)

    @cached_property
    def _inspectable(self) -> set[int]:
        """The accessors that inspectors list or load."""
        indirections = self._arrangement.indirections if self._communicator.size > 1 else {}
        return {self._number_of[own] for name, each in indirections.items() for own in (name, *each.inputs)}

    def make_ready(self, overwritten: frozenset[str], operands: Operands, handles: list[Any]) -> bool:
        """On one rank: gives whole blocks to the stores that need no plan. Puts the handles in, if all have one."""
        arrangement, device, are_ready = self._arrangement, self._device, True
        for number, is_written in arrangement.stores:
            store: Store = operands[number]
            if (
                (use := use_of(device.name, is_written)) not in store.placement.ready
                and not store.placement.tracked
                and store.nbytes
            ):
                if self._unshared.get(number) in overwritten and store.exported is None:
                    store.claim(device, overwritten=True)
                elif store.placement.is_uniform and store.nbytes <= _FILLED_WHOLE and store.exported is None:
                    store.claim(device, overwritten=False)
                elif store.partial_steps >= _PARTIAL_STEPS:
                    store.partial_steps = 0
                    access.bring_whole(store, device, is_written)
            if (block := store.placement.ready.get(use)) is None:
                are_ready = False
            else:
                handles[number] = store.chunks[block][DATA].handle
        return are_ready

    def find(self, integers: Integers, operands: Operands) -> Plan | Prospect:
        if self._arrangement.setting.is_full:
            for number in self._numbers:
                if operands[number].holes():
                    operands[number].track()
                elif number in self._inspectable:
                    access.untrack_if_written(operands[number])
        stretch = None
        if self.may_step:
            key = self._arrangement.digest, integers[: self._fixed]
            steps = self._communicator.steps.get(key) or self._communicator.steps.add(key, Steps())
            stretch = steps.stretch_of(self._arrangement, integers, integers[self._fixed : self._agreed], operands)
        key = (stretch or integers,)  # type: ignore[assignment]
        for number in self._numbers:
            key += (operands[number].placement,)  # type: ignore[assignment]
        return self.plans.get(key) or self._new_plan(integers, operands, stretch)

    def known_steps(self, integers: Integers) -> Stretch | Integers | None:
        """What `find` would look for a plan by, if it need not note anything."""
        steps = self._communicator.steps.get((self._arrangement.digest, integers[: self._fixed]))
        found = steps and steps.known(integers[self._fixed : self._agreed])
        if steps and isinstance(found, Stretch) and len(integers) == self._agreed and not steps.is_covered(found):
            # Tuples compare in order, so only the last integer can be given a range.
            lows, highs = (integers[:-1] + ends[-1:] for ends in (found.lows, found.highs))
            self.last_stretch[:] = self._communicator.epoch, lows, highs, found
        return integers if found is True else found or None

    def _new_plan(self, integers: Integers, operands: Operands, stretch: Stretch | None) -> Plan | Prospect:
        arrangement = self._arrangement
        for number in self._numbers:
            access.adopt_outside_writes(operands[number])
            access.tidy(operands[number], self._device)
        placements = tuple(operands[number].placement for number in self._numbers)
        if stretch is not None and (key := (stretch, *placements)) not in self.plans:
            self.plans.add(key, self._for_stretch(stretch, stretch.first + integers[self._agreed :], operands))
        if stretch is not None and (plan := self.plans[stretch, *placements]):
            return plan
        key = (integers, *placements)
        if plan := self.plans.get(key):
            return plan
        if self._last not in (None, integers):
            for number in self._numbers:
                operands[number].partial_steps += 1
        self._last = integers
        uses = [use for _, use in arrangement.uses(integers, operands)]
        plan = self._awaiting(*arrangement.split(integers, uses, self._communicator.size), uses)
        assert plan is not None
        self.plans.add(key, plan)
        return plan

    def _for_stretch(self, stretch: Stretch, first: Integers, operands: Operands) -> Plan | Prospect | None:
        arrangement = self._arrangement
        numbered = arrangement.uses(first, operands, stretch.ranges)
        uses, at_first = [use for _, use in numbered], [use for _, use in arrangement.uses(first, operands)]
        tables = [number in stretch.tables for number, _ in numbered]
        found = choose_sweep(stretch.launch_shape, uses, at_first, tables, arrangement.setting.axes)
        return found and self._awaiting(stretch.launch_shape, found[0], uses, found[1])

    def _awaiting(
        self, launch_shape: LaunchShape, split: Split, uses: Sequence[Use], stepwise: Sequence[bool] = ()
    ) -> Plan | Prospect | None:
        """None if the steps of a stretch cannot share their lists."""
        if not launch_shape.inspected:
            return self._prepared(launch_shape, uses, split, stepwise)
        setting = self._arrangement.setting
        subjects = subjects_of(launch_shape, uses, split, setting.check != "off", setting.is_full)
        return None if subjects is None else Prospect(self._arrangement, launch_shape, split, subjects, stepwise)

    def inspected(
        self, prospect: Prospect, values: bytes, integers: Integers, operands: Operands, checksums: Integers
    ) -> tuple[Plan, Findings]:
        """For a prospect that `find` has just given. Collective, unless the findings are known."""
        before = [operands[number].placement for number in self._numbers]
        given = prospect, values, integers, operands, checksums
        findings = self.inspector.known(*given) or self.inspector.inspect(*given)
        placements = [operands[number].placement for number in self._numbers]  # the inspector may have moved its inputs
        if placements == before and (plan := findings.plans.get(prospect)):
            return plan, findings
        key = prospect.launch_shape, prospect.split.parts, prospect.split.homes, *findings.reaches.items(), *placements
        if not (plan := self._inspected.get(key) or self._inspected.get((integers, key))):
            plan = self._with_findings(prospect, findings, integers, operands)
            self._inspected.add(key if plan.is_swept else (integers, key), plan)
        if placements == before and plan.is_swept == isinstance(prospect.launch_shape, SweptLaunchShape):
            findings.plans.add(prospect, plan)
        return plan, findings

    def _with_findings(self, prospect: Prospect, findings: Findings, integers: Integers, operands: Operands) -> Plan:
        arrangement, launch_shape, split = self._arrangement, prospect.launch_shape, prospect.split
        uses = [use for _, use in arrangement.uses(integers, operands)]
        exact, find_races = (
            arrangement.launch_shape(integers).without(launch_shape.inspected),
            arrangement.setting.check == "full",
        )
        parts = tuple(None if part is None else intersect(part, exact.domain) for part in split.parts)
        alone = with_reaches(exact, uses, _split_of(exact, parts, split.homes), findings.reaches, find_races)
        if isinstance(launch_shape, SweptLaunchShape) and alone.unsplit is None:
            # One plan serves all steps only if the boxes that were found lie in the same place in each.
            swept = [use for _, use in arrangement.uses(integers, operands, launch_shape.all_ranges)]
            wide = with_reaches(launch_shape, swept, split, findings.reaches, find_races)
            moving = {own.name for use in swept for own in use.accessors if isinstance(use.slicing_of(own), Sweep)}
            if wide.found == alone.found and all(
                own.is_listed or name not in moving for name, own in findings.reaches.items()
            ):
                return self._prepared(launch_shape, swept, wide, prospect.stepwise)
        return self._prepared(exact if alone.unsplit is None else exact.without({}), uses, alone)

    def for_parts(
        self,
        integers: Integers,
        operands: Operands,
        parts: Layout,
        indirections: Mapping[str, Indirection],
        found: Mapping[str, Reach],
    ) -> Plan:
        """Of an inspector, which only loads what the earlier levels have found."""
        arrangement = self._arrangement
        loaded = {name: replace(indirections[name], scatters=False) for name in found if name in self._number_of}
        reaches = {name: found[name]._replace(sites=own.sites) for name, own in loaded.items()}
        key = integers, parts, *reaches.items(), *(operands[number].placement for number in self._numbers)
        if (plan := self._inspected.get(key)) is None:
            launch_shape, uses = (
                arrangement.launch_shape(integers).without(loaded),
                [use for _, use in arrangement.uses(integers, operands)],
            )
            split = with_reaches(
                launch_shape, uses, _split_of(launch_shape, parts, (None,) * len(uses)), reaches, False
            )
            plan = self._inspected.add(key, self._prepared(launch_shape, uses, split))
        return plan

    def _prepared(
        self, launch_shape: LaunchShape, uses: Sequence[Use], split: Split, stepwise: Sequence[bool] = ()
    ) -> Plan:
        arrangement, rank, is_full = self._arrangement, self._communicator.rank, self._arrangement.setting.is_full
        if split.unsplit is not None:
            self._warn_once(split.unsplit)
        if self._communicator.size > 1 and log().isEnabledFor(logging.INFO):
            self._log_excesses(launch_shape, uses, split)
        plan = plan_launch(launch_shape, uses, split, rank, self._device.name, stepwise, is_full)
        shared, private, addresses = [], [], Addresses(arrangement)
        for use, own in zip(uses, plan.uses, strict=True):
            numbers = [self._number_of[accessor.name] for accessor in use.accessors]
            if isinstance(own, SharedPlan):
                shared.append(Shared(numbers, own))
                addresses.add_shared(launch_shape, use, own, split.reaches)
            else:
                merge = partial(self._merge, arrangement, use.accessors[0])
                partials = partials_of(
                    use.accessors[0], merge, launch_shape, arrangement.aliased, split.parts, self._device
                )
                private.append(Private(numbers, own, partials))
                addresses.add_private(use, own, partials.count(rank), partials.is_wide)
        if (key := addresses.kind) not in self._dispatchers:
            self._dispatchers[key] = addresses.dispatcher()
        dispatcher, constants = self._dispatchers[key], addresses.constants

        def runs_of(part: Box) -> Runs:
            return Runs(dispatcher, constants + sum(part, ()))

        early, late = list(map(runs_of, plan.early)), list(map(runs_of, plan.late))
        first_group = tuple(
            (begin, begin + size) for (begin, _), size in zip(launch_shape.domain, launch_shape.group, strict=True)
        )
        idle = None if early or late else runs_of(first_group)
        pairs = zip(uses, plan.uses, strict=True)
        lacking, by_steps = (
            [(use, own) for use, own in pairs if isinstance(own, SharedPlan) and any(own.stepwise)],
            None,
        )
        if lacking and isinstance(launch_shape, SweptLaunchShape):
            by_steps = Stepwise(arrangement, launch_shape, split.parts, lacking)
        prepared = Plan(arrangement, shared, private, (early, late, idle), addresses, by_steps)
        prepared.is_swept = isinstance(launch_shape, SweptLaunchShape)
        return prepared

    def _log_excesses(self, launch_shape: LaunchShape, uses: Sequence[Use], split: Split) -> None:
        arrangement, specialization = self._arrangement, self._arrangement.specialization
        for use in (use for use in uses if use.name not in specialization.excesses):
            rank, is_full = self._communicator.rank, arrangement.setting.is_full
            if excess := excess_of(launch_shape, use, split, rank, arrangement.obstacles, is_full):
                specialization.excesses.add(use.name)
                log().info("%s: %s", specialization.title, excess)

    def _warn_once(self, reason: str) -> None:
        """Every rank warns, so that filters act alike on all, but only the first one's text is shown."""
        specialization = self._arrangement.specialization
        if specialization.has_warned:
            return
        text = (
            f"kernel {specialization.signature.name} runs on one of {self._communicator.size} ranks, because {reason}"
        )
        formatter = warnings.formatwarning
        if self._communicator.rank != 0:
            warnings.formatwarning = lambda *_, **__: ""
        try:
            warnings.warn(text, UnsplitWarning, stacklevel=user_stack_level())
        finally:
            warnings.formatwarning = formatter
        specialization.has_warned = True
