"""A program as a site: it is called as a kernel's is, and chooses how to run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from math import prod
from time import monotonic
from typing import Any, NamedTuple, NoReturn
from zlib import crc32

from krn.compiler.arguments import GATE
from krn.compiler.formula import closure
from krn.compiler.program import host
from krn.compiler.program.calls import Calls
from krn.dsl.layout import size_of
from krn.runtime import tracing
from krn.runtime.devices import host as host_device
from krn.runtime.devices import is_cuda
from krn.runtime.faults.reports import failed_guard
from krn.runtime.launcher import launched
from krn.runtime.launching.agreement import describe_launch
from krn.runtime.launching.arrangement import Arrangement, Operands
from krn.runtime.launching.slots import Integers
from krn.runtime.memory import access
from krn.runtime.memory.store import DATA, Store
from krn.runtime.programs.frames import Frame, Queue, Step
from krn.runtime.programs.graphs import Batches
from krn.runtime.programs.interpreter import Interpreter
from krn.runtime.programs.linking import Link, Variables, packing_of
from krn.runtime.programs.memories import Blocks, Memory, Stores
from krn.runtime.programs.speculation import Gate
from krn.runtime.programs.starting import Start
from krn.runtime.ranks.postponed import Postponed
from krn.runtime.recent import Recent

_FREE_LASTS, _PLENTY = 0.5, 16  # in seconds, and as a factor
_KEPT_STARTS = 16


def program_site_for(arrangement: Arrangement) -> ProgramSite:
    sites = arrangement.specialization.sites
    site: ProgramSite = sites.get(arrangement) or sites.add(arrangement, ProgramSite(arrangement))
    return site


class _Started(NamedTuple):
    """What follows from a call's integers and values alone."""

    variables: Variables
    shapes: Mapping[str, Any]
    sizes: list[int]  # each accessor's bytes
    longest: int  # of the shape symbols


class _OnStores(Queue):
    """On ranks the program's call has compared its arrays, and their checksums tell inspectors when they change."""

    def __init__(self, checksums: dict[str, int], settle: Callable[[], None], postponed: Postponed) -> None:
        super().__init__(settle)
        self._checksums, self._postponed = checksums, postponed
        self._by_link: dict[Link, Integers] = {}

    def launch(self, link: Link | None, arguments: tuple[Any, ...], where: Any) -> None:
        assert link is not None
        site, values, integers, operands = arguments
        if (checksums := self._by_link.get(link)) is None:
            checksums = self._by_link[link] = tuple(self._checksums.get(own.buffer, 0) for own in link.launch.operands)
        site.launch_or_postpone(values, integers, operands, checksums, where)

    def fill(self, memory: Memory[Any], name: str, shape: tuple[int, ...], pattern: bytes) -> None:
        if memory.held[name] in self._postponed.uses:
            self._postponed.finish()
        memory.fill(name, shape, pattern)

    def flush(self) -> None:
        self._postponed.finish()


class ProgramSite:
    def __init__(self, arrangement: Arrangement) -> None:
        program = arrangement.specialization.program
        assert program is not None
        self.arrangement, self._program, self._calls = arrangement, program, Calls(program)
        self._communicator, self._setting = arrangement.communicator, arrangement.setting
        self._accessors = program.signature.accessors
        self._start = Start(self._calls, arrangement.specialization.title)
        self._started: Recent[tuple[bytes, Integers], _Started] = Recent(_KEPT_STARTS)
        self._applies: Callable[[Variables], bool] = closure(program.applies)
        self._room: Callable[[Variables], int] = closure(program.room)
        self._free = 0.0, 0  # when the device was last asked for its free bytes, and its answer
        self._idle: list[Callable[[Variables, Operands, Any], None]] = []  # runners with the memory that they kept
        block = arrangement.specialization.value_block
        self._value_names, self._unpack = [name for name, _ in block.fields], packing_of(block).unpack_from

    def overwritten(self, integers: Integers) -> frozenset[str]:
        return self._program.overwritten

    def launch(self, values: bytes, integers: Integers, operands: Operands, checksums: Integers = ()) -> None:
        arrangement, stream, is_split = self.arrangement, self._setting.stream, self._communicator.size > 1
        start = self._started.get((values, integers)) or self._checked(values, integers)
        if is_split:
            held = *(number for number, _ in arrangement.stores), *arrangement.stacks
            agreed = *integers, *(operands[number].number for number in held)
            key = crc32(values, arrangement.digest), agreed, checksums
            self._communicator.note(describe_launch, key, (arrangement, values, agreed))
        else:
            self._communicator.calls += 1
        must_track = self._must_track(operands)
        fused = None if must_track else self._fused
        site = fused if fused and fused._serves(start, operands) else self
        for kernel, names in site._stepping:
            kernel.stepping.update(dict.fromkeys(names, start.longest))
        run = site._run_on_stores if is_split or must_track else site._run_on_blocks
        if stream is None:
            return run(start, operands, checksums)
        with self._setting.device.using(stream):  # type: ignore[attr-defined]
            return run(start, operands, checksums)

    def _checked(self, values: bytes, integers: Integers) -> _Started:
        shapes = self.arrangement.launch_shape(integers).shapes
        given = self.arrangement.named(integers) | dict(zip(self._value_names, self._unpack(values), strict=True))
        self._start.check(variables := self._start.variables(given, shapes))
        sizes = [prod(shapes.get(own.name, ())) * size_of(own.element) for own in self._accessors]
        longest = max((variables[symbol] for symbol in self._program.signature.symbols), default=0)
        return self._started.add((values, integers), _Started(variables, shapes, sizes, longest))

    def _serves(self, start: _Started, operands: Operands) -> bool:
        """Of a fused program. All ranks give one answer."""
        if not self._applies(start.variables) or (self._setting.is_captured and self.arrangement.specialization.waits):
            return False
        if not (room := self._room(start.variables)):
            return True
        fits = not self._setting.is_captured and self._has_room(room, start.sizes, operands)
        if self._communicator.size > 1:
            self._communicator.note("a program asks for free memory")
        return all(self._communicator.share(b"1" * fits))

    def _has_room(self, room: int, sizes: list[int], operands: Operands) -> bool:
        """For that many bytes, and for what the arguments still lack: their pages, or their place on the device."""
        device, ranks = self._setting.device, self._communicator.size
        # Parts may be uneven and have halos, and the ranks of a node may share its memory.
        sharing = min(ranks, 2 * launched().local_size) if ranks > 1 else 1
        (asked_at, free), most = self._free, (room + sum(sizes)) * sharing // ranks
        # Asking can take a millisecond, so a recent answer with plenty to spare is taken again.
        if monotonic() - asked_at > _FREE_LASTS or _PLENTY * most > free:
            self._free = _, free = monotonic(), device.free_bytes()
        if most <= free:
            return True
        spans = list[tuple[Any, int]]()
        for slot, operand, size in zip(self.arrangement.slots, operands, sizes, strict=True):
            if isinstance(operand, Store):
                blocks = (chunk[DATA].allocation for chunk in operand.chunks if chunk[DATA].device is device)
                spans += ((block.handle, block.size) for block in blocks)
            elif slot.kind == "pointer" and ranks == 1:
                spans.append((operand, size))
        absent = max(0, sum(sizes) - ranks * device.resident_bytes(spans))
        return (room + absent) * sharing // ranks <= free

    @cached_property
    def _fused(self) -> ProgramSite | None:
        if (target := self._setting.fusion_target(self._communicator.size)) is None:
            return None
        fused = self.arrangement.specialization.fused(target)
        assert fused.program is not None
        is_same = fused.program.body == self._program.body
        return None if is_same else ProgramSite(replace(self.arrangement, specialization=fused))

    @cached_property
    def _stepping(self) -> list[tuple[Any, frozenset[str]]]:
        kernels = self.arrangement.specialization.kernels
        return [(kernels[own.kernel], names) for own in self._calls.launches if (names := self._calls.stepping(own))]

    def _must_track(self, operands: Operands) -> bool:
        """Whether a launch could find that it reads what was never written, now or later."""
        for number, _ in self.arrangement.stores:
            store, accessor = operands[number], self._accessors[number]
            if store.placement.tracked:
                return True
            if not store.may_have_holes:
                continue
            is_checked = self._setting.check == "full" or (self._setting.check != "off" and accessor.mode != "write")
            if is_checked and accessor.name not in self._program.overwritten and store.holes():
                return True
        return False

    def _settle(self) -> None:
        if not self._setting.is_captured:
            self._communicator.postponed.finish()
            self._communicator.note("a program waits")
            self._communicator.settle()

    def _fail(self, guard: host.Guard, variables: Variables) -> NoReturn:
        self._settle()
        raise failed_guard(self._program.signature.name, guard, variables, 0, self._setting.device.name)

    def _links(self, kinds: dict[str, str], speculates: bool = False) -> dict[int, Link]:
        loops = self._calls.predictable if speculates else ()
        gated = {id(statement) for loop in loops for statement in host.walk(loop.body)}
        return {
            id(own): Link(self.arrangement, self._calls, own, kinds, id(own) in gated) for own in self._calls.launches
        }

    # On stores

    @cached_property
    def _store_kinds(self) -> dict[str, str]:
        kinds = dict.fromkeys(self._calls.elements, "store")
        for accessor, slot in zip(self._accessors, self.arrangement.slots, strict=True):
            if accessor.name not in self._calls.swapped | self._calls.filled:
                kinds[accessor.name] = slot.kind
        return kinds

    @cached_property
    def _on_stores(self) -> Step:
        return Interpreter(self._calls, self._links(self._store_kinds)).block(self._program.body)

    def _run_on_stores(self, start: _Started, operands: Operands, checksums: Integers) -> None:
        memory, kinds = Stores(self.arrangement, self._calls), self._store_kinds
        for accessor, operand in zip(self._accessors, operands, strict=True):
            memory.enter(accessor.name, operand, start.shapes.get(accessor.name, ()), kinds)
        pairs = zip(self._accessors, checksums, strict=False)
        compared = {own.name: checksum for own, checksum in pairs if kinds[own.name] == "pointer"}
        queue = _OnStores(compared, self._settle, self._communicator.postponed)
        with ExitStack() as afterwards:
            afterwards.callback(memory.leave)
            afterwards.callback(queue.flush)
            self._on_stores(Frame(dict(start.variables), memory, queue, self._fail))

    # On blocks

    @cached_property
    def _block_links(self) -> dict[int, Link]:
        stacks = {self._accessors[number].name: "stack" for number in self.arrangement.stacks}
        return self._links(dict.fromkeys(self._calls.elements, "pointer") | stacks, self._speculates)

    @cached_property
    def _is_direct(self) -> bool:
        """Whether each launch only calls its code."""
        setting, has_stacks = self._setting, bool(self.arrangement.stacks)
        return not (setting.is_full or has_stacks or self.arrangement.specialization.prints or tracing.TRACE_FILE)

    @cached_property
    def _speculates(self) -> bool:
        return self._is_direct and self._setting.device is not host_device() and bool(self._calls.predictable)

    def _new_runner(self) -> tuple[Blocks, Callable[[Variables], None]]:
        memory, device = Blocks(self.arrangement, self._calls), self._setting.device
        if self._is_direct and device is host_device() and self._calls.loops:
            from krn.runtime.programs.native import Native

            return memory, Native(self.arrangement, self._calls, self._block_links, memory, self._fail).run
        has_graphs = self._is_direct and is_cuda(device) and self._setting.stream is None
        queue = Batches(device, self._settle) if has_graphs else Queue(self._settle)
        gate = Gate(device, self._communicator) if self._speculates else None
        body = Interpreter(self._calls, self._block_links, gate).block(self._program.body)

        def fail(guard: host.Guard, variables: Variables) -> None:
            queue.flush()
            self._fail(guard, variables)

        def run(variables: Variables) -> None:
            if gate is not None:
                memory.operands[GATE] = gate.opened()
            try:
                body(Frame(variables, memory, queue, fail))
            finally:
                queue.flush()

        return memory, run

    @cached_property
    def _entries(self) -> list[tuple[str, bool, bool]]:
        """Each accessor's name, and whether it is written and overwritten."""
        return [(own.name, own.mode != "read", own.name in self._program.overwritten) for own in self._accessors]

    def _run_on_blocks(self, start: _Started, operands: Operands, _: Integers) -> None:
        communicator, setting, stores = self._communicator, self._setting, self.arrangement.stores
        # A graph of another library's needs memory of its own, and so does a call from a signal's handler.
        runner: Any = self._idle.pop() if self._idle and not setting.is_captured else self._new_runner()
        (memory, run), is_host = runner, setting.device is host_device()
        try:
            for (name, written, overwritten), operand, size in zip(self._entries, operands, start.sizes, strict=True):
                memory.enter(name, operand, size, written, overwritten)
            if is_host and stores:
                communicator.settle()  # what came from another device may be spoilt by a fault there
            run(dict(start.variables))
        finally:
            memory.leave()
            record = None
            if not setting.is_captured:
                self._idle.append(runner)
                record = None if is_host else communicator.watch.by_thread(setting.device, setting.stream).own
            for number, is_written in stores:
                if is_written:
                    access.note_change(store := operands[number])
                    if record is not None and record.pending:
                        store.suspect = record, communicator.calls
