"""Runs this rank's part of one launch: plans it, brings the data, and calls the program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from krn.backends.device import Allocation, whole_region
from krn.compiler import arguments
from krn.compiler.signature import AccessorParameter, Box, Variant
from krn.runtime.binding.binder import Call
from krn.runtime.compiled.geometry import GEOMETRY_BITS
from krn.runtime.devices import host
from krn.runtime.faults.watch import Record, Watch
from krn.runtime.launching.partials import Partials
from krn.runtime.launching.runs import Address, Run, block_address, empty_address, pack_ticket, prepare
from krn.runtime.launching.setting import Setting
from krn.runtime.launching.staging import Staged
from krn.runtime.memory import access
from krn.runtime.memory.exchange import Exchange, carry_out
from krn.runtime.memory.plane import Plane, mark_written
from krn.runtime.memory.store import MARKS, Store
from krn.runtime.planning.launches import LaunchPlan, PrivatePlan, SharedPlan
from krn.runtime.planning.uses import Use
from krn.runtime.ranks.team import Team
from krn.runtime.tracing import span

Accessors = tuple[AccessorParameter, ...]


@dataclass
class Execution:
    call: Call
    setting: Setting
    team: Team
    watch: Watch
    full: bool
    stores: list[tuple[Store, Accessors]] = field(default_factory=list)  # as the plan's uses
    arrays: list[tuple[Staged, Accessors]] = field(default_factory=list)  # all that this rank holds whole
    pointers: dict[str, Allocation] = field(default_factory=dict)
    partials: dict[str, Partials] = field(default_factory=dict)  # for each private reduction
    # Known once it has run:
    early: Sequence[Run] = ()
    late: Sequence[Run] = ()
    exchange: Exchange | None = None
    copies: dict[str, Plane] = field(default_factory=dict)  # for each private reduction

    @property
    def uses(self) -> list[Use]:
        return [Use(accessors, store.placement) for store, accessors in self.stores]

    @property
    def may_fault(self) -> bool:
        return self.full or (self.setting.check != "off" and self.call.geometry.may_fault)

    @property
    def raises_at_once(self) -> bool:
        return self.team.size == 1 and self.setting.device is host()

    @cached_property
    def record(self) -> Record:
        if self.setting.is_captured:
            return self.watch.for_graphs(self.setting.device)
        if self.raises_at_once:
            return self.watch.for_all(self.setting.device)
        return self.watch.by_thread(self.setting.device, self.setting.stream).own

    @property
    def ticket(self) -> int:
        return self.team.calls << GEOMETRY_BITS | self.call.geometry.number

    def run(self, plan: LaunchPlan) -> None:
        """All that can be refused is prepared before any buffer changes."""
        device = self.setting.device
        addresses = self._addresses(plan)
        checks = self._checks(plan)
        self.early, self.late = (
            [prepare(self.call.geometry, device, checks, addresses, part) for part in parts]
            for parts in (plan.early, plan.late)
        )
        runs = [*self.early, *self.late]
        if not runs:  # a rank without work must meet the device's limits as the others do
            prepare(self.call.geometry, device, checks, addresses, self._first_group())

        shared = [
            (store, own) for (store, _), own in zip(self.stores, plan.uses, strict=True) if isinstance(own, SharedPlan)
        ]
        for store, own in shared:
            store.placement = own.before
            if own.handover is not None:
                carry_out(store, own.handover, device)
                store.finish(own.handover)
        new = [store.allocate_for(own.moves, device) for store, own in shared]
        for store, own in shared:
            store.begin(own.moves, new.pop(0))
        if runs:
            self._gather_pointers(plan, addresses, runs[0].arguments)

        self._run_with_exchange(plan, shared, partial(self._call_programs, self.call.packed_values()))
        for store, own in shared:
            self._finish(store, own)
        if self.call.geometry.signature.prints and runs:
            self.watch.show_prints(device, self.call.geometry)
        for staged, _ in self.arrays:
            if staged.write_back is not None:
                staged.write_back()

    def _first_group(self) -> Box:
        geometry = self.call.geometry
        return tuple((begin, begin + size) for (begin, _), size in zip(geometry.domain, geometry.group, strict=True))

    def _checks(self, plan: LaunchPlan) -> Variant:
        tracked = (
            accessor.name
            for (store, accessors), own in zip(self.stores, plan.uses, strict=True)
            if self.full and store.placement.tracked and isinstance(own, SharedPlan)
            for accessor in accessors
        )
        return Variant(
            checked=frozenset() if self.setting.check == "off" else self.call.geometry.checked,
            full=self.full,
            tracked=frozenset(tracked),
            partial=frozenset(name for name, partials in self.partials.items() if partials.is_wide),
            aliased=bool(self.call.aliases),
            fast_math=self.setting.fast_math,
        )

    def _addresses(self, plan: LaunchPlan) -> dict[str, Address]:
        addresses = {accessor.name: staged.address for staged, accessors in self.arrays for accessor in accessors}
        for (store, accessors), own in zip(self.stores, plan.uses, strict=True):
            for accessor in accessors:
                address = empty_address(store.shape)
                if isinstance(own, PrivatePlan):
                    if (box := own.boxes[self.team.rank]) is not None:
                        address = block_address(store.shape, box, tuple(begin for begin, _ in box))
                        count = self.partials[accessor.name].count(self.team.rank)
                        address = address._replace(elements=address.elements * count)
                elif own.moves.target is not None:
                    box = own.moves.during.blocks[own.moves.target].box
                    address = block_address(store.shape, box, own.origins[accessor.name])
                addresses[accessor.name] = address
        return addresses

    def _gather_pointers(self, plan: LaunchPlan, addresses: dict[str, Address], layout: arguments.Arguments) -> None:
        device, pointers = self.setting.device, self.pointers
        for staged, accessors in self.arrays:
            pointers.update((accessor.name, staged.allocation) for accessor in accessors)
        for (store, accessors), own in zip(self.stores, plan.uses, strict=True):
            planes = self._planes(store, accessors[0], own)
            for accessor in accessors:
                for name, plane in zip((accessor.name, arguments.marks(accessor.name)), planes, strict=False):
                    pointers[name] = plane.allocation
        history_bytes = dict(layout.history_bytes)
        for _, accessors in (*self.arrays, *self.stores) if history_bytes else ():
            size = max(history_bytes.get(own.name, 0) * addresses[own.name].elements for own in accessors)
            if size:
                history = device.allocate(size)
                device.fill(whole_region(history, size), b"\0")
                pointers.update((arguments.history(own.name), history) for own in accessors)
        if self.may_fault:
            pointers[arguments.FAULTS] = self.record.allocation
        if arguments.PRINTS in layout.pointers:
            pointers[arguments.PRINTS] = self.watch.log(device)
        for name in layout.pointers:
            if name not in pointers:  # this part touches nothing of it
                pointers[name] = self.watch.nowhere(device)

    def _planes(self, store: Store, accessor: AccessorParameter, plan: SharedPlan | PrivatePlan) -> list[Plane]:
        if isinstance(plan, SharedPlan):
            return [] if plan.moves.target is None else store.chunks[plan.moves.target]
        if (box := plan.boxes[self.team.rank]) is None:
            return []
        partials = self.partials[accessor.name]
        identity = partials.neutral * partials.count(self.team.rank)
        copy = self.copies[accessor.name] = Plane.allocate(self.setting.device, store.shape, box, len(identity))
        copy.fill(box, identity)
        return [copy]

    def _run_with_exchange(
        self, plan: LaunchPlan, shared: Sequence[tuple[Store, SharedPlan]], call: Callable[[Sequence[Run]], None]
    ) -> None:
        if not any(own.moves.sends or own.moves.receives for _, own in shared):
            call(self.late)
            return
        stores = [store for store, _ in shared]
        known = self.team.exchanges
        if plan not in known:
            known[plan] = Exchange(self.team, self.setting.device, stores, [own.moves for _, own in shared])
        self.exchange = exchange = known[plan]
        with span("message", "send halos"):
            exchange.start(stores)
        call(self.early)
        with span("message", "receive halos"):
            exchange.finish(stores)
        call(self.late)

    def _call_programs(self, values: bytes, runs: Sequence[Run]) -> None:
        geometry, device, stream = self.call.geometry, self.setting.device, self.setting.stream
        if not runs:
            return
        if self.may_fault:
            self.watch.expect(self.record, geometry)
        ticket = pack_ticket(self.ticket)
        handles = [self.pointers[name].handle for name in runs[0].arguments.pointers]
        for run in runs:
            with span("kernel", geometry.signature.name, device=device.name) as traced:
                run.launcher(ticket + run.fixed + values + run.padding, handles, stream)
                if traced and not self.setting.is_captured:
                    device.wait()  # so that the timeline shows the kernel, and not just its launch

    def _finish(self, store: Store, plan: SharedPlan) -> None:
        if store.placement.tracked and not self.full and plan.moves.target is not None:
            for box in plan.writes:
                mark_written(store.chunks[plan.moves.target][MARKS], box)
        store.finish(plan.moves)
        if plan.writes_all and not self.full:
            store.untrack()
        if plan.is_written:
            access.note_change(store)
            if self.may_fault:
                store.suspect = self.record, self.team.calls
