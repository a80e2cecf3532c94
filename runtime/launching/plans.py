"""Carries out one rank's plan for a launch, as often as its buffers lie as they did when it was made."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from krn.compiler.formula import evaluate
from krn.runtime.launching.addresses import Addresses
from krn.runtime.launching.arrangement import Arrangement, Operands
from krn.runtime.launching.partials import Partials
from krn.runtime.launching.reductions import combine, marks_of_copy
from krn.runtime.launching.runs import Run, Runs
from krn.runtime.launching.slots import Integers
from krn.runtime.launching.stepwise import Stepwise
from krn.runtime.memory import access
from krn.runtime.memory.exchange import Exchange, carry_out
from krn.runtime.memory.ghosts import Ghosts
from krn.runtime.memory.plane import Plane, mark_written
from krn.runtime.memory.store import DATA, MARKS, Store
from krn.runtime.planning.launches import PrivatePlan, SharedPlan
from krn.runtime.tracing import traced

_KEPT_COPY_BYTES = 1 << 12


class Shared(NamedTuple):
    numbers: Sequence[int]  # of the accessors
    plan: SharedPlan


class Private(NamedTuple):
    numbers: Sequence[int]
    plan: PrivatePlan
    partials: Partials


class Plan:
    def __init__(
        self,
        arrangement: Arrangement,
        shared: Sequence[Shared],
        private: Sequence[Private],
        runs: tuple[Sequence[Runs], Sequence[Runs], Runs | None],
        addresses: Addresses,
        stepwise: Stepwise | None,
    ) -> None:
        """`runs` has those that can overlap the exchange, the rest, and on an idle rank one that never starts."""
        self._arrangement, self._device, self._communicator = (
            arrangement,
            arrangement.setting.device,
            arrangement.communicator,
        )
        self._shared, self._private = shared, private
        self.early, self.late, self.idle = runs
        moves = [own.plan.moves for own in shared]
        self.copies = any(own.copies for own in moves)
        self._is_steady = all(own.plan.moves.only_messages and own.plan.handover is None for own in shared)
        self._is_plain = not any(own.during.tracked or own.during.exported for own in moves)
        self.stepwise = stepwise
        self.stores = [own.numbers[0] for own in shared]
        self.targets, self.more_pointers = addresses.targets, addresses.more_pointers
        self.ghostings, self.tables = addresses.ghostings, addresses.tables
        self.scatters = [own for own in self.ghostings if own.scatters]
        self.afters = [(own.plan.moves.after, own.plan.is_written) for own in shared]
        self._copies: list[Plane | None] = [None] * len(private)  # small ones stay for the next launch
        self._marks: dict[int, Plane] = {}  # of the copies, by their accessors' numbers
        self.start_exchange: Callable[[Sequence[Store]], None] | None = None
        self.finish_exchange: Callable[[Sequence[Store]], None]
        if any(own.sends or own.receives for own in moves):
            self.start_exchange = self._start_first_exchange
        self.is_swept = False  # it serves a stretch of steps
        self.may_be_steady = self._is_steady and self._is_plain
        self.has_copies = bool(private)
        self.times_followed = 0
        self.steady: Callable[..., Any] | None = None  # see `steady`

    def runs(self, integers: Integers) -> tuple[list[Run], list[Run]]:
        """Those that can overlap the exchange, and the rest."""
        early: list[Run] = []
        late: list[Run] = []
        for runs in self.late:
            if run := runs[integers]:
                late.append(run)
        for runs in self.early:
            if run := runs[integers]:
                early.append(run)
        if self.idle is not None:
            self.idle[integers]  # so that all ranks meet the device's limits
        return early, late

    def begin(self, integers: Integers, operands: Operands, handles: list[Any]) -> list[Store]:
        """Does all but the exchange, and puts the stores' handles in. Returns the stores that kernels work on."""
        stores = list(map(operands.__getitem__, self.stores))
        for own in self._private if self._arrangement.setting.is_full else ():
            if operands[own.numbers[0]].placement.tracked and (marks := self._marks_of(own, operands)):
                self._marks |= dict.fromkeys(own.numbers, marks)
        if not self._is_steady:
            self._make_room(stores)
        for place, number, target in self.targets:
            handles[place] = handles[-1] if target is None else operands[number].chunks[target][DATA].handle
        if self.stepwise is not None:
            self.stepwise.exchange(integers, operands)
        if self._private:
            self.make_copies(operands, handles)
        return stores

    def point_to_ghosts(self, ghosts: Mapping[str, Ghosts], handles: list[Any]) -> None:
        for name, place in self.tables:
            handles[place : place + 2] = ghosts[name].handles_on(self._device)

    def _make_room(self, stores: Sequence[Store]) -> None:
        plans = [own.plan for own in self._shared]
        for store, plan in zip(stores, plans, strict=True):
            store.placement = plan.before
            if plan.handover is not None:
                carry_out(store, plan.handover, self._device)
                store.finish(plan.handover, is_write=False)
        new = [store.allocate_for(plan.moves, self._device) for store, plan in zip(stores, plans, strict=True)]
        for store, plan in zip(stores, plans, strict=True):
            store.begin(plan.moves, new.pop(0))

    def make_copies(self, operands: Operands, handles: list[Any]) -> None:
        """The private ones."""
        rank = self._communicator.rank
        for at, (numbers, plan, partials) in enumerate(self._private):
            copy = self._copies[at]
            if (box := plan.boxes[rank]) is not None:
                identity = partials.neutral * partials.count(rank)
                if copy is None:
                    copy = Plane.allocate(self._device, operands[numbers[0]].shape, box, len(identity))
                if box or copy.bytes is None:
                    copy.fill(box, identity)
                else:
                    copy.bytes[:] = identity
            self._copies[at] = copy
            for number in numbers:
                handles[number] = handles[-1] if copy is None else copy.handle

    def _marks_of(self, own: Private, operands: Operands) -> Plane | None:
        return marks_of_copy(operands[own.numbers[0]], own.plan.boxes, self._device)

    def combine_copies(self, operands: Operands) -> None:
        for at, (numbers, plan, partials) in enumerate(self._private):
            copy, store = self._copies[at], operands[numbers[0]]
            if copy is not None and copy.allocation.size > _KEPT_COPY_BYTES:
                self._copies[at] = None
            if plan.home is not None:
                store.placement = store.placement.but(home=plan.home, settled=True)
            combine(store, plan.boxes, copy, partials, self._device)
            if store.placement.tracked and not self._arrangement.setting.is_full:
                store.mark(plan.writes)

    def _start_first_exchange(self, stores: Sequence[Store]) -> None:
        exchange = Exchange(self._communicator, self._device, stores, [own.plan.moves for own in self._shared])
        self.start_exchange = traced("message", "send halos", exchange.start)
        self.finish_exchange = traced("message", "receive halos", exchange.finish)
        self.start_exchange(stores)

    def marks(self, operands: Operands) -> dict[str, Any]:
        """The handles of the accessors that have some."""
        accessors = self._arrangement.signature.accessors
        chunks = ((number, operands[number].chunks[at]) for _, number, at in self.targets if at is not None)
        planes = {number: chunk[MARKS] for number, chunk in chunks if len(chunk) > MARKS} | self._marks
        return {accessors[number].name: plane.handle for number, plane in planes.items()}

    def elements(self, accessor: str, integers: Integers) -> int:
        """How many the accessor's pointer reaches."""
        runs = (*self.early, *self.late)[0]
        return evaluate(runs.dispatcher.form.addresses[accessor].elements, runs.named(integers))

    def finish(self, stores: Sequence[Store], operands: Operands) -> None:
        if self._is_steady and self._is_plain:
            for store, (after, is_written) in zip(stores, self.afters):  # noqa: B905  (`strict` takes time)
                store.placement = after
                store.version += is_written
        else:
            for store, own in zip(stores, self._shared, strict=True):
                self._finish(store, own.plan)
        self._marks.clear()
        self.combine_copies(operands)

    def _finish(self, store: Store, plan: SharedPlan) -> None:
        is_full = self._arrangement.setting.is_full
        if store.placement.tracked and not is_full and plan.moves.target is not None:
            for box in plan.writes:
                mark_written(store.chunks[plan.moves.target][MARKS], box)
        store.finish(plan.moves, is_write=False)
        if plan.writes_all and not is_full and store.placement.tracked:
            store.untrack()
        if plan.is_written:
            access.note_change(store)
