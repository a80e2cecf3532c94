"""The one way in which a kernel is launched: from Python, from a program or from a recording.

A site has all that stays the same from launch to launch. A launch gives it the packed values, the integers that `Names`
lists, and an operand for each accessor. `runs` turns those integers into code and an argument block, and `plans` finds
what must move first.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from zlib import crc32

from krn.compiler.records import FAULT_OWNER
from krn.compiler.signature import Indirection
from krn.runtime.devices import host
from krn.runtime.faults.reports import Where
from krn.runtime.faults.watch import Record, ThreadRecord
from krn.runtime.launching import companions
from krn.runtime.launching.agreement import describe_launch
from krn.runtime.launching.arrangement import Arrangement, Operands
from krn.runtime.launching.holes import Holes
from krn.runtime.launching.inspection import Findings, Inspector, Prospect
from krn.runtime.launching.planner import Planner
from krn.runtime.launching.plans import Plan
from krn.runtime.launching.runs import Dispatcher, Run, Runs
from krn.runtime.launching.scratch import with_scratch
from krn.runtime.launching.script import MISS, Script, as_tuple
from krn.runtime.launching.slots import Integers, address_in
from krn.runtime.launching.steady import POSTPONED, steady_finder, steady_form, steady_lookup
from krn.runtime.memory.ghosts import Ghosts
from krn.runtime.memory.store import DATA
from krn.runtime.planning.placement import Layout, use_of
from krn.runtime.process import COUNTERS

_STEADY_FROM = 3  # launches with one plan


def site_for(arrangement: Arrangement) -> Site:
    sites = arrangement.specialization.sites
    site: Site = sites.get(arrangement) or sites.add(arrangement, Site(arrangement))
    return site


class Site:
    def __init__(self, arrangement: Arrangement) -> None:
        self.arrangement, setting, communicator = arrangement, arrangement.setting, arrangement.communicator
        self._communicator, self._stream, self._watch = communicator, setting.stream, communicator.watch
        self._has_scratch = bool(setting.is_full or arrangement.signature.prints or arrangement.stacks)
        self.is_direct = communicator.size == 1 and not self._has_scratch  # on whole buffers it only calls its code
        self._stores = [(number, use_of(setting.device.name, is_written)) for number, is_written in arrangement.stores]
        self._nowhere = self._watch.nowhere(setting.device).handle
        self._agreed = len(arrangement.names.fixed + arrangement.names.free)
        self.launch_shape = arrangement.launch_shape
        self._digest = arrangement.digest
        self._holes = Holes(arrangement)
        self._planner = Planner(arrangement, Inspector(arrangement, site_for), partial(companions.merge, site_for))
        may_be_steady = communicator.size > 1 and not self._has_scratch and self._stream is None
        self._steady = steady_finder(arrangement, self._planner) if may_be_steady else None
        self._raises_at_once = communicator.size == 1 and setting.device is host()
        self._fault_words: Sequence[int] = (0,)
        if self._raises_at_once:
            self._fault_words = memoryview(self.record.allocation.host).cast("Q")  # type: ignore[arg-type]

    @cached_property
    def runs(self) -> Runs:
        """Of the whole domain, on whole buffers."""
        own = self.arrangement
        pairs = zip(own.signature.accessors, own.slots, strict=True)
        form = own.form({accessor.name: address_in(accessor, slot) for accessor, slot in pairs})
        return Runs(Dispatcher(own.specialization, own.setting.device, form, own.names.all))

    @property
    def record(self) -> Record:
        """For this thread's faults."""
        device = self.arrangement.setting.device
        if self._raises_at_once:
            return self._watch.for_all(device)
        if self.arrangement.setting.is_captured:
            return self._watch.for_graphs(device)
        return self._watch.by_thread(device, self._stream).own

    @cached_property
    def _postponed_record(self) -> ThreadRecord:
        return self._watch.by_thread(self.arrangement.setting.device, None, is_postponed=True)

    def launch(
        self, values: bytes, integers: Integers, operands: Operands, checksums: Integers = (), where: Where = None
    ) -> None:
        """On ranks, `checksums` has one for each accessor. A `LaunchError` means that nothing has changed."""
        if self.is_direct:
            self._direct(values, integers, operands, where)
        elif self._steady is None or (outcome := self._steady(values, integers, operands, checksums, where)) is MISS:
            self._launch_with_moves(values, integers, operands, checksums, where)
        elif outcome is POSTPONED:
            self._communicator.postponed.finish()

    @cached_property
    def _direct(self) -> Callable[[bytes, Integers, Operands, Where], None]:
        script, own = Script(), self.arrangement
        operands = [f"x{number}" for number in range(len(own.slots) + own.gated)]
        script.add(f"{as_tuple(operands)} = operands")
        self.write_direct(script, operands, "where")
        return script.function("values", "integers", "operands", "where")

    def write_direct(self, script: Script, operands: Sequence[str], where: str) -> None:
        """A direct site's launch as straight-line code, which finds `values` and `integers` under those names."""
        name, given, handles, waits = script.name, as_tuple(operands), list(operands), []
        for number, use in self._stores:
            store, block = operands[number], f"block{number}"
            waits.append(f"({block} := {store}.placement.ready.get({name(use)})) is None or {store}.may_have_holes")
            handles[number] = f"{store}.chunks[{block}][{DATA}].handle"
        communicator, start, stream = name(self._communicator), name(self._start), name(self._stream)
        script.add(
            f"if {' or '.join(waits) or False}:",
            f"    {name(self._launch_with_moves)}(values, integers, {given}, (), {where})",
            "else:",
            f"    run = {name(self.runs)}[integers]",
            f"    {communicator}.calls += 1",
            f"    {name(COUNTERS)}.launches += 1",
            "    if run is not None:",
            "        code, fields = run",
            f"        handles = [{', '.join([*handles, name(self._nowhere)])}]",
            f"        if not code.may_fault: code.launcher(code.pack(0, fields, values), handles, {stream})",
            f"        elif {start}(run, values, handles, integers, {given}, {where}): {communicator}.settle()",
        )

    def launch_or_postpone(
        self, values: bytes, integers: Integers, operands: Operands, checksums: Integers, where: Where
    ) -> None:
        """The caller finishes the communicator's postponed launches before it does anything else with its stores."""
        postponed = self._communicator.postponed
        if uses := postponed.uses:
            for number, is_written in self.arrangement.stores:
                if (store := operands[number]) in uses and (is_written or uses[store]):
                    postponed.finish()
                    break
        if self._steady is None or self._steady(values, integers, operands, checksums, where) is MISS:
            postponed.finish()  # any plan may move the blocks that they point to
            self.launch(values, integers, operands, checksums, where)

    def _launch_with_moves(
        self, values: bytes, integers: Integers, operands: Operands, checksums: Integers, where: Where
    ) -> None:
        communicator, arrangement = self._communicator, self.arrangement
        has_work = self.runs[integers] is not None if self.is_direct else arrangement.has_work(integers)
        has_holes, agreed = False, integers[: self._agreed]
        for number, _ in self._stores:
            has_holes |= operands[number].may_have_holes
            agreed += (operands[number].number,)
        if has_holes and has_work and self._holes.are_read(integers, operands):
            return self._finding_unwritten.launch(values, integers, operands, checksums, where)
        for number in arrangement.stacks:
            agreed += (operands[number].number,)
        communicator.note(
            describe_launch, (crc32(values, self._digest), agreed, checksums), (arrangement, values, agreed)
        )
        COUNTERS.launches += 1
        if not has_work:
            return None
        if self._stream is None:
            must_settle = self._move_and_run(values, integers, operands, checksums, where)
        else:
            with arrangement.setting.device.using(self._stream):  # type: ignore[attr-defined]
                must_settle = self._move_and_run(values, integers, operands, checksums, where)
        if has_holes:
            self._holes.note_writes(integers, operands)
        if must_settle:
            communicator.settle()
        return None

    def _move_and_run(
        self, values: bytes, integers: Integers, operands: Operands, checksums: Integers, where: Where
    ) -> bool:
        if self.is_direct and (run := self.runs[integers]):
            handles = [*operands, self._nowhere]
            if self._planner.make_ready(run[0].overwritten, operands, handles):
                return self._start(run, values, handles, integers, operands, where)
        plan, ghosts = self._planner.find(integers, operands), {}
        if isinstance(plan, Prospect):
            if self._steady is not None and plan.steady is None:
                plan.steady = steady_lookup(self.arrangement, self._planner.inspector, plan)
            plan, findings = self._planner.inspected(plan, values, integers, operands, checksums)
            ghosts = findings.ghosts
        has_faulted = self._follow(plan, ghosts, values, integers, operands, where)
        plan.times_followed += 1
        if plan.times_followed == _STEADY_FROM and plan.may_be_steady and self._steady is not None:
            plan.steady = steady_form(self.arrangement, plan, self._nowhere, self._start)
        # What came from another device may be spoilt by a fault there.
        return has_faulted or (self._raises_at_once and plan.copies)

    def has_faulted(self) -> bool:
        """On the CPU of one rank: whether the last launch has."""
        return self._fault_words[FAULT_OWNER] == self._communicator.calls

    def overwritten(self, integers: Integers) -> frozenset[str]:
        return run[0].overwritten if (run := self.runs[integers]) else frozenset()

    def launch_parts(
        self,
        values: bytes,
        integers: Integers,
        operands: Operands,
        parts: Layout,
        indirections: Mapping[str, Indirection],
        findings: Findings,
    ) -> None:
        """An inspector, as a piece of another launch's call, with that one's split and what is found so far."""
        plan = self._planner.for_parts(integers, operands, parts, indirections, findings.reaches)
        self._follow(plan, findings.ghosts, values, integers, operands, None)

    def _follow(
        self,
        plan: Plan,
        ghosts: Mapping[str, Ghosts],
        values: bytes,
        integers: Integers,
        operands: Operands,
        where: Where,
    ) -> bool:
        early, late = plan.runs(integers)  # all that can be refused is prepared before any buffer changes
        handles = [*operands, *[self._nowhere] * (1 + len(plan.more_pointers))]
        plan.point_to_ghosts(ghosts, handles)
        stores = plan.begin(integers, operands, handles)
        has_faulted, scratch = False, None
        if self._has_scratch and (early or late):
            layout = (*early, *late)[0][0].arguments
            handles, scratch = with_scratch(self.arrangement, self._watch, plan, layout, integers, operands, handles)
        elif self._has_scratch:
            for number in self.arrangement.stacks:  # other ranks push, so an idle one must also count again
                operands[number].note_push()
        if plan.start_exchange is not None:
            plan.start_exchange(stores)
            for run in early:
                self._start(run, values, handles, integers, operands, where)
            plan.finish_exchange(stores)
        for own in plan.ghostings:
            if own.bring(ghosts[own.name], integers, operands):
                ghosts[own.name].receive()
        for run in late:
            has_faulted = self._start(run, values, handles, integers, operands, where)
        for own in plan.scatters:
            own.send_back(ghosts[own.name], integers, operands)
        plan.finish(stores, operands)
        if scratch is not None and self.arrangement.signature.prints:
            self._watch.show_prints(self.arrangement.setting.device, self.arrangement.signature)
        return has_faulted

    def _start(
        self,
        run: Run,
        values: bytes,
        handles: list[Any],
        integers: Integers,
        operands: Operands,
        where: Where,
        postponed_id: int = 0,
    ) -> bool:
        """Returns whether it has made a fault that is to be raised now. The last handle is for the fault record."""
        code, fields = run
        launch_id = postponed_id or self._communicator.calls
        if not code.may_fault:
            code.launcher(code.pack(launch_id, fields, values), handles, self._stream)
            return False
        record = self._postponed_record.own if postponed_id else self.record
        handles[-1] = record.allocation.handle
        if not self._raises_at_once:
            self._watch.expect(record, launch_id, (self.launch_shape, integers, where))
            for number, is_written in self.arrangement.stores:
                if is_written:
                    operands[number].suspect = record, launch_id
        try:
            code.launcher(code.pack(launch_id, fields, values), handles, self._stream)
        finally:
            if has_faulted := self._fault_words[FAULT_OWNER] == launch_id:
                self._watch.expect(record, launch_id, (self.launch_shape, integers, where))
        return has_faulted

    @cached_property
    def _finding_unwritten(self) -> Site:
        own = self.arrangement
        return site_for(replace(own, setting=replace(own.setting, finds_unwritten=True)))
