"""Runs a program on the CPU as native code, which comes back to Python only for what it cannot do itself."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from krn.backends.cpu.host_code import COUNT, ENTRY_WORDS, LAST, Call, HostCode, Layout, Stop
from krn.backends.errors import BackendError
from krn.compiler.formula import Formula, evaluate
from krn.compiler.program import host
from krn.compiler.program.calls import Calls, extent
from krn.dsl.arithmetic import wrap
from krn.dsl.layout import size_of
from krn.dsl.types import I64, U64
from krn.runtime.compiled import cache
from krn.runtime.launching.arrangement import Arrangement
from krn.runtime.launching.runs import Code, choose_code
from krn.runtime.process import COUNTERS
from krn.runtime.programs.frames import PROGRESS
from krn.runtime.programs.linking import Link, Variables, is_integral
from krn.runtime.programs.memories import KEPT_BYTES, Blocks
from krn.runtime.tracing import span

_ENTRIES = 128  # in a launch's table of code


@dataclass
class _Table:
    words: Any
    pins: bool
    codes: list[Code] = field(default_factory=list)  # which keep their libraries loaded


class Native:
    def __init__(
        self,
        arrangement: Arrangement,
        calls: Calls,
        links: Mapping[int, Link],
        memory: Blocks,
        fail: Callable[[host.Guard, Variables], NoReturn],
    ) -> None:
        self._calls, self._links, self._memory, self._fail = calls, links, memory, fail
        self._communicator, self._device = arrangement.communicator, arrangement.setting.device
        self._tables: dict[int, _Table] = {}
        described = {key: self._described(key, link) for key, link in links.items()}
        block = arrangement.specialization.value_block
        values = dict(block.fields) | {own.name: own.type for own in calls.program.constants}
        code = HostCode(
            calls, described, {name: size_of(own) for name, own in values.items() if not is_integral(own)}, KEPT_BYTES
        )
        self._layout: Layout = code.layout
        self._run = self._loaded(code.text, arrangement.signature.name)
        self._array = (ctypes.c_int64 * self._layout.words)()
        self._state, self._bytes = memoryview(self._array).cast("B").cast("q"), memoryview(self._array).cast("B")
        self._record = self._communicator.watch.for_all(self._device)
        self._state[Layout.FAULTS] = self._record.allocation.handle
        for key, table in self._tables.items():
            self._state[self._layout.tables[key]] = table.words.ctypes.data

    def _described(self, key: int, link: Link) -> Call:
        form = link.site.runs.dispatcher.form
        conditions, facts = form.conditions, list[Formula](form.facts)
        pins = bool(conditions.pinned) and link.stepping.isdisjoint(conditions.pinned)
        if pins:
            facts += [conditions.complete, *(("select", conditions.complete, 0, name) for name in conditions.pinned)]
        self._tables[key] = _Table(np.zeros(2 + _ENTRIES * (len(facts) + ENTRY_WORDS), np.int64), pins)
        unsigned = [
            ("ge", name, 0) for name, own in link.kernel.value_block.fields if own == U64 and name in form.scalars
        ]
        return Call(
            integers=dict(zip(link.arrangement.names.all, link.integers, strict=True)),
            in_range=("and", form.in_range, *unsigned),
            is_empty=form.is_empty,
            facts=tuple(facts),
            fields=form.fields,
            values=tuple((offset, size_of(type_), formula) for type_, offset, formula in link.values),
            value_bytes=size_of(link.kernel.value_block),
        )

    def _loaded(self, text: str, name: str) -> Callable[[int], int]:
        device: Any = self._device
        key = cache.key_of(hashlib.sha256(text.encode()).hexdigest(), device.fingerprint)
        if (entry := cache.load(key)) is None:
            with span("compile", name, device=device.name):
                artifact = device.compile_host_code(text)
            COUNTERS.compiles += 1
            cache.save(key, *(entry := (artifact.info, artifact.code)))
        run: Callable[[int], int] = device.load_host_code(entry[1], entry[0])
        return run

    def run(self, variables: Variables) -> None:
        state, layout, communicator = self._state, self._layout, self._communicator
        for name, value in variables.items():
            if (at := layout.variables.get(name)) is not None:
                state[at] = value if value <= I64.highest else wrap(value, I64)
            elif (at := layout.values.get(name)) is not None:
                self._bytes[8 * at : 8 * at + len(value)] = value
        state[Layout.RESUME] = 0
        address = ctypes.addressof(self._array)
        while True:
            self._give_buffers()
            state[Layout.LAUNCH_ID] = communicator.calls
            try:
                stop = self._run(address)
            finally:
                COUNTERS.launches += state[Layout.LAUNCH_ID] - communicator.calls
                communicator.calls = state[Layout.LAUNCH_ID]
                self._take_buffers()
                self._expect_fault()
            if stop == Stop.DONE:
                return
            self._serve(Stop(stop), self._calls.statements[state[Layout.STATEMENT]])

    def _give_buffers(self) -> None:
        """Each has its pointer, its capacity, and which one's memory it holds."""
        state, memory = self._state, self._memory
        for name, at in self._layout.buffers.items():
            held = memory.held.get(name)
            state[at], state[at + 1], state[at + 2] = (
                memory.operands.get(name, 0),
                -1 if held is None else held.size,
                at,
            )

    def _take_buffers(self) -> None:
        if swapped := self._calls.swapped:
            memory, places = self._memory, self._layout.buffers
            before = {places[name]: memory.held.get(name) for name in swapped}
            for name in swapped:
                if (held := before[self._state[places[name] + 2]]) is not None:
                    memory.held[name], memory.operands[name] = held, held.handle

    def _expect_fault(self) -> None:
        """Also where an interrupt came with it."""
        launch = self._calls.statements[self._state[Layout.STATEMENT]]
        if isinstance(launch, host.Launch) and (link := self._links[id(launch)]).site.has_faulted():
            pending = link.site.launch_shape, self._integers(link), link.where(self._variables())
            self._communicator.watch.expect(self._record, self._communicator.calls, pending)

    def _variables(self) -> Variables:
        return {name: self._state[at] for name, at in self._layout.variables.items()}

    def _integers(self, link: Link) -> tuple[int, ...]:
        """Of the launch at which the code has stopped."""
        names, unsigned = (
            link.arrangement.names.all,
            {name for name, own in link.kernel.value_block.fields if own == U64},
        )
        found = self._state[self._layout.integers : self._layout.integers + len(names)]
        return tuple(wrap(value, U64) if name in unsigned else value for name, value in zip(names, found, strict=True))

    def _serve(self, stop: Stop, statement: host.Statement) -> None:
        state, memory = self._state, self._memory
        match statement:
            case host.Launch():
                self._serve_launch(stop, self._links[id(statement)])
            case host.Guard():
                self._fail(statement, self._variables())
            case host.Free(name):
                memory.free(name)
            case host.Allocate(name, dims):
                places = (self._layout.variables[extent(name, axis)] for axis in range(len(dims)))
                memory.allocate(name, tuple(state[place] for place in places))
            case _ if report := PROGRESS.get():  # a loop has let Python run its signal handlers
                report(state[Layout.TURNS_MADE], None if state[Layout.TURNS] < 0 else state[Layout.TURNS])

    def _serve_launch(self, stop: Stop, link: Link) -> None:
        integers, layout = self._integers(link), self._layout
        if stop == Stop.NO_CODE:
            self._add_code(link, integers)
        elif stop == Stop.OUT_OF_RANGE:
            values = bytes(
                self._bytes[8 * layout.block_values : 8 * layout.block_values + size_of(link.kernel.value_block)]
            )
            operands = [self._memory.operands[operand.buffer] for operand in link.launch.operands]
            link.site.launch(values, integers, operands, (), link.where(self._variables()))
        elif stop == Stop.FAULT:
            self._communicator.settle()
        else:
            raise BackendError(f"cpu: out of memory for the local and private arrays of {link.kernel.title}")

    def _add_code(self, link: Link, integers: tuple[int, ...]) -> None:
        table, form = self._tables[id(link.launch)], link.site.runs.dispatcher.form
        values = link.arrangement.named(integers)
        pins = table.pins and not evaluate(form.conditions.complete, values)
        code = choose_code(link.kernel, self._device, form, values, link.kernel.stepping, pins)
        width = (len(table.words) - 2) // _ENTRIES
        if table.words[COUNT] == _ENTRIES:
            table.words[COUNT], table.codes = 0, []
        number, key = table.words[COUNT], self._state[self._layout.key : self._layout.key + width - ENTRY_WORDS]
        table.words[2 + number * width : 2 + (number + 1) * width] = [*code.executable.entry, *key]  # type: ignore[attr-defined]
        table.words[COUNT], table.words[LAST] = number + 1, number
        table.codes.append(code)
