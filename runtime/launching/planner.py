"""Finds the plan for a launch whose buffers are not all in place, or that runs on several ranks."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from krn.compiler.boxes import extents, whole
from krn.compiler.program.launches import Address, clip_names
from krn.compiler.signature import Box
from krn.runtime.callers import user_stack_level
from krn.runtime.compiled.launch_shape import LaunchShape
from krn.runtime.errors import UnsplitWarning
from krn.runtime.launching.arrangement import Arrangement, Operands
from krn.runtime.launching.partials import partials_of
from krn.runtime.launching.plans import Plan, Private, Shared
from krn.runtime.launching.runs import Dispatcher, Runs
from krn.runtime.launching.slots import Integers, address_in
from krn.runtime.launching.steps import Steps, Stretch
from krn.runtime.memory import access
from krn.runtime.memory.store import DATA, Store
from krn.runtime.planning.launches import LaunchPlan, SharedPlan, plan_launch, with_windows
from krn.runtime.planning.placement import Layout, use_of
from krn.runtime.planning.splits import Split, choose_split
from krn.runtime.planning.sweeps import plan_sweep
from krn.runtime.planning.uses import Use
from krn.runtime.recent import Recent

_KEPT_PLANS = 256
_FILLED_WHOLE = 1 << 20  # bytes: filling these takes less time than planning which to fill
_PARTIAL_STEPS = 4  # then a buffer that a loop goes through comes to the device all at once
# The accessors' blocks on this rank, where those are not all of their buffers: each one's origin and extents.
_Blocks = dict[int, tuple[tuple[int, ...], tuple[int, ...]]]


class Planner:
    def __init__(self, arrangement: Arrangement, inspect: Callable[..., Any], merge: Callable[..., None]) -> None:
        """The last two are those of `companions`."""
        self._arrangement, self._inspect, self._merge = arrangement, inspect, merge
        self._communicator, self._device = arrangement.communicator, arrangement.setting.device
        self._numbers = [number for number, _ in arrangement.stores]
        self.plans: Recent[Hashable, Plan | None] = Recent(_KEPT_PLANS)
        self._splits: Recent[Hashable, Split] = Recent(_KEPT_PLANS)
        self._dispatchers: dict[Hashable, Dispatcher] = {}
        self._last: Integers | None = None  # of the last launch that had to be planned
        names, accessors = arrangement.names, arrangement.signature.accessors
        self._has_windows = self._communicator.size > 1 and any(accessors[own].window_inputs for own in self._numbers)
        self.may_step = bool(self._communicator.size > 1 and names.free and not self._has_windows)
        self.may_step &= not arrangement.setting.is_full
        firsts = [slot.first for slot in arrangement.slots]
        # The accessors that have all of a store to themselves.
        self._unshared = {
            number: accessors[number].name
            for number, slot in enumerate(arrangement.slots)
            if slot.pattern is None and firsts.count(slot.first) == 1
        }
        self._fixed, self._agreed = len(names.fixed), len(names.fixed + names.free)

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

    def find(self, values: bytes, integers: Integers, operands: Operands, checksums: Integers) -> Plan:
        if self._arrangement.setting.is_full:
            for number in self._numbers:
                if operands[number].holes():
                    operands[number].track()
        stretch = None
        if self.may_step:
            key = self._arrangement.digest, integers[: self._fixed]
            steps = self._communicator.steps.get(key) or self._communicator.steps.add(key, Steps())
            stretch = steps.stretch_of(self._arrangement, integers, integers[self._fixed : self._agreed], operands)
        key = (stretch or integers,)  # type: ignore[assignment]
        for number in self._numbers:
            key += (operands[number].placement,)  # type: ignore[assignment]
        return self.plans.get(key) or self._new_plan(values, integers, operands, checksums, stretch)

    def known_steps(self, integers: Integers) -> Stretch | Integers | None:
        """What `find` would look for a plan by, if it need not note anything."""
        steps = self._communicator.steps.get((self._arrangement.digest, integers[: self._fixed]))
        found = steps and steps.known(integers[self._fixed : self._agreed])
        return integers if found is True else found or None

    def _new_plan(
        self, values: bytes, integers: Integers, operands: Operands, checksums: Integers, stretch: Stretch | None
    ) -> Plan:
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
        launch_shape, numbered = arrangement.launch_shape(integers), arrangement.uses(integers, operands)
        uses, setting = [use for _, use in numbered], arrangement.setting
        find_races = setting.check == "full"
        if (split := self._splits.get(key)) is None:
            split = self._splits.add(
                key, choose_split(launch_shape, uses, self._communicator.size, setting.axes, find_races)
            )
        if self._has_windows and split.unsplit is None:
            inspection = self._inspect(arrangement, split, values, integers, operands, checksums)
            uses = [use for _, use in arrangement.uses(integers, operands)]  # the inspector may have moved its inputs
            key = (integers, *(operands[number].placement for number in self._numbers), split, inspection)
            if plan := self.plans.get(key):
                return plan
            split = with_windows(launch_shape, uses, split, inspection.windows, find_races)
        if split.unsplit is not None:
            self._warn_once(split.unsplit)
        plan = self._prepared(
            launch_shape, uses, plan_launch(launch_shape, uses, split, self._communicator.rank, self._device.name)
        )
        self.plans.add(key, plan)
        return plan

    def _for_stretch(self, stretch: Stretch, first: Integers, operands: Operands) -> Plan | None:
        arrangement = self._arrangement
        numbered = arrangement.uses(first, operands, stretch.ranges)
        uses, at_first = [use for _, use in numbered], [use for _, use in arrangement.uses(first, operands)]
        tables = [number in stretch.tables for number, _ in numbered]
        plan = plan_sweep(stretch.launch_shape, uses, at_first, tables, arrangement.setting.axes, self._device.name)
        if plan is None:
            return None
        prepared = self._prepared(stretch.launch_shape, uses, plan)
        prepared.is_swept = True
        return prepared

    def for_parts(self, integers: Integers, operands: Operands, parts: Layout) -> Plan:
        launch_shape, uses = (
            self._arrangement.launch_shape(integers),
            [use for _, use in self._arrangement.uses(integers, operands)],
        )
        footprints = tuple(None if part is None else launch_shape.footprints(part) for part in parts)
        split = Split(parts, footprints, (None,) * len(uses))
        return self._prepared(
            launch_shape, uses, plan_launch(launch_shape, uses, split, self._communicator.rank, self._device.name)
        )

    def _prepared(self, launch_shape: LaunchShape, uses: Sequence[Use], plan: LaunchPlan) -> Plan:
        arrangement, rank = self._arrangement, self._communicator.rank
        number_of = {accessor.name: number for number, accessor in enumerate(arrangement.signature.accessors)}
        shared, private, blocks, tracked = [], [], _Blocks(), set[str]()
        for use, own in zip(uses, plan.uses, strict=True):
            numbers, shape = [number_of[accessor.name] for accessor in use.accessors], use.placement.shape
            if isinstance(own, SharedPlan):
                shared.append(Shared(numbers, own))
                box = None if own.moves.target is None else own.moves.during.blocks[own.moves.target].box
                tracked |= {
                    each.name for each in use.accessors if use.placement.tracked and arrangement.setting.is_full
                }
            else:
                merge = partial(self._merge, arrangement, use.accessors[0])
                partials = partials_of(
                    use.accessors[0], merge, launch_shape, arrangement.aliased, plan.split.parts, self._device
                )
                private.append(Private(numbers, own, partials))
                box = own.boxes[rank]
            box = ((0, 0),) * len(shape) if box is None else box
            for number, accessor in zip(numbers, use.accessors, strict=True) if box != whole(shape) else ():
                origin = own.origins.get(accessor.name) if isinstance(own, SharedPlan) else None
                blocks[number] = origin or tuple(begin for begin, _ in box), extents(box)
        runs_of = self._runs_in(blocks, private, frozenset(tracked))
        early, late = list(map(runs_of, plan.early)), list(map(runs_of, plan.late))
        first_group = tuple(
            (begin, begin + size) for (begin, _), size in zip(launch_shape.domain, launch_shape.group, strict=True)
        )
        idle = None if early or late else runs_of(first_group)
        return Plan(arrangement, plan.split.parts, shared, private, (early, late, idle))

    def _runs_in(self, blocks: _Blocks, private: Sequence[Private], tracked: frozenset[str]) -> Callable[[Box], Runs]:
        """Plans that differ only in numbers share a dispatcher."""
        arrangement, accessors = self._arrangement, self._arrangement.signature.accessors
        counts = {number: own.partials.count(self._communicator.rank) for own in private for number in own.numbers}
        wide = frozenset(accessors[own.numbers[0]].name for own in private if own.partials.is_wide)
        key = tuple(blocks), tuple(counts), wide, tracked
        if key not in self._dispatchers:
            names = list(arrangement.names.all)
            addresses: dict[str, Address] = {}
            block_names = {}
            for number, (origin, _) in blocks.items():
                own = (
                    tuple(f"block{number}.{kind}{axis}" for axis in range(len(origin))) for kind in ("origin", "extent")
                )
                block_names[number] = next(own), next(own)
                names += sum(block_names[number], ())
            for number, (accessor, slot) in enumerate(zip(accessors, arrangement.slots, strict=True)):
                address = address_in(accessor, slot, block_names.get(number))
                if number in counts:
                    address = address._replace(elements=("mul", address.elements, f"copy{number}.count"))
                addresses[accessor.name] = address
            names += [f"copy{number}.count" for number in counts]
            names += [name for axis in range(len(arrangement.signature.domain)) for name in clip_names(axis)]
            form = arrangement.form(addresses, is_clipped=True, tracked=tracked, partial=wide)
            self._dispatchers[key] = Dispatcher(arrangement.specialization, self._device, form, names)
        constants = (*(number for origin, shape in blocks.values() for number in origin + shape), *counts.values())
        return lambda part: Runs(self._dispatchers[key], constants + sum(part, ()))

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
