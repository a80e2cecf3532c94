"""Writes a function that does again what one launch did, for any arguments that its form cannot tell apart."""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import Any
from zlib import crc32

import numpy as np

from krn.compiler.arguments import FAULTS, counters
from krn.compiler.records import FAULT_OWNER
from krn.dsl.layout import dtype_of, format_code, layout_of, pack, size_of
from krn.dsl.types import F32, Id, Scalar, Type
from krn.runtime import tracing
from krn.runtime.arrays.host import host_empty
from krn.runtime.arrays.values import MismatchError, to_value
from krn.runtime.binding.binder import Call
from krn.runtime.compiled.geometry import GEOMETRY_BITS
from krn.runtime.containers.buffer import Buffer
from krn.runtime.containers.collection import Collection
from krn.runtime.containers.stack import Stack
from krn.runtime.devices import host, is_cuda
from krn.runtime.launching.agreement import comparisons
from krn.runtime.launching.launch import Launched, describe_launch, setting_key
from krn.runtime.launching.outputs import initial_bytes, new_array, new_buffer
from krn.runtime.launching.runs import Run
from krn.runtime.launching.stacks import prepare_to_push
from krn.runtime.launching.staging import is_overwritten
from krn.runtime.launching.streams import WATCHED, arrays_on, keeper
from krn.runtime.memory.store import DATA, Store
from krn.runtime.planning.launches import SharedPlan
from krn.runtime.planning.placement import Placement
from krn.runtime.process import COUNTERS
from krn.runtime.ranks.world import SOLO
from krn.runtime.repeating.forms import MEMORY, Form, peek
from krn.runtime.repeating.script import Script, as_tuple

States = Mapping[Store, Placement]
_EXACT_IN_F64 = 1 << 53


def states_of(call: Call) -> States:
    """Take these before the launch."""
    stores = [own.store for own in call.operands.values() if isinstance(own, Buffer)]
    stores += [own.as_store() for own in call.operands.values() if isinstance(own, Collection)]
    return {store: store.placement for store in stores}


def is_plain(launched: Launched, before: States) -> bool:
    """Whether all that the launch did is in its runs, in the moves of its plan, and in preparing stacks."""
    execution, plan = launched.execution, launched.plan
    if execution.full or execution.call.geometry.signature.prints or tracing.TRACE_FILE is not None:
        return False
    if execution.team.size > 1 and any(use.has_window for use in execution.uses):
        return False
    for (store, _), placement, own in zip(execution.stores, launched.placements, plan.uses, strict=True):
        if store not in before or before[store] != placement:
            return False
        if not isinstance(own, SharedPlan) or own.handover is not None or (placement.tracked and own.is_written):
            return False
        if placement.exported and (execution.arrays or len(own.moves.during.blocks) > 1):
            return False
    for staged, (accessor, *_) in execution.arrays:
        operand = execution.call.operands[accessor.name]
        if isinstance(operand, Collection):
            if accessor.mode != "read" or before[operand.as_store()] is not operand.as_store().placement:
                return False
        elif not (isinstance(operand, Stack) or staged.in_place):
            return False
    return True


def _packed(type_: Type, given: Any) -> bytes:
    return pack(to_value(given, type_), type_)


def make_shortcut(form: Form, launched: Launched, before: States) -> Callable[..., Any] | None:
    operands = launched.execution.call.operands.values()
    if not is_plain(launched, before) or any(isinstance(own, Collection) and not len(own) for own in operands):
        return None
    return _Writer(form, launched).write()


class _Writer:
    def __init__(self, form: Form, launched: Launched) -> None:
        self.form, self.execution, self.script = form, launched.execution, Script()
        self.call, self.geometry = self.execution.call, self.execution.call.geometry
        self.accessors = self.geometry.signature.accessors
        self.numbers = {own.name: number for number, own in enumerate(form.arguments) if own.kind != "omitted"}
        self.outputs = [accessor for accessor in self.accessors if accessor.name not in self.numbers]
        self.numbers |= {own.name: number for number, own in enumerate(self.outputs, start=len(form.arguments))}
        self.stores = [
            (f"s{self.numbers[accessors[0].name]}", accessors, plan)
            for (_, accessors), plan in zip(self.execution.stores, launched.plan.uses, strict=True)
            if isinstance(plan, SharedPlan)
        ]
        self.team, self.device = self.script.name(self.execution.team), self.script.name(self.execution.setting.device)

    def write(self) -> Callable[..., Any]:
        self._pack_values()
        self._compare_operands()
        self._refuse_captures()
        results = [self._allocate(number) for number in range(len(self.outputs))]
        self._note()
        self._note_writes()
        self._order(self.execution.setting.waits_for, is_before=True)
        self._begin()
        self._run()
        self._order(self.execution.setting.holds_up, is_before=False)
        self._keep_arrays()
        self._finish()
        self.script.add(f"return {as_tuple(results) if len(results) > 1 else results[0] if results else None}")
        return self.script.function(*self.form.variables)

    def _pack_values(self) -> None:
        block = self.geometry.specialization.value_block
        codes, items, end = "=", [], 0
        for (name, type_), offset in zip(block.fields, layout_of(block).offsets, strict=True):
            number = self.numbers[name]
            argument, a = self.form.arguments[number], f"a{number}"
            # `struct` takes a number to f32 by way of f64, and so rounds twice what f64 does not hold.
            if isinstance(type_, Scalar | Id) and argument.kind == "number" and argument.type is not np.longdouble:
                codes += f"{offset - end}x{format_code(type_)}"
                if type_ == F32 and issubclass(argument.type, int | np.integer):
                    rounded = f"{self.script.name(to_value)}({a}, {self.script.name(F32)})"
                    a = f"{a} if {-_EXACT_IN_F64} <= {a} <= {_EXACT_IN_F64} else {rounded}"
                items.append(a)
            else:
                codes += f"{offset - end}x{size_of(type_)}s"
                items.append(f"{self.script.name(partial(_packed, type_))}(a{number})")
            end = offset + size_of(type_)
        packer = self.script.name(struct.Struct(f"{codes}{size_of(block) - end}x").pack)
        line = f"values = {packer}({', '.join(items)})" if items else "values = b''"
        self.script.miss_on((struct.error, OverflowError, MismatchError), line)

    def _compare_operands(self) -> None:
        """What was one buffer or array must be so again, and other arrays must lie apart if one is written."""
        script, numbers, aliases = self.script, self.numbers, self.call.aliases
        for store, (_, *others), _ in self.stores:
            script.miss_if(*(f"{store} is not s{numbers[other.name]}" for other in others))
        arrays = [
            (accessor, f"p{numbers[accessor.name]}", staged.allocation.size)
            for staged, accessors in self.execution.arrays
            for accessor in accessors
            if staged.in_place and accessor not in self.outputs
        ]
        for (first, p, size), (second, q, other_size) in combinations(arrays, 2):
            if aliases.get(first.name, first.name) == aliases.get(second.name, second.name):
                script.miss_if(f"{p} != {q}")
            elif not first.mode == second.mode == "read":
                script.miss_if(f"{script.name(-size)} < {p} - {q} < {script.name(other_size)}")

    def _allocate(self, position: int) -> str:
        """Returns what the caller gets."""
        script, accessor = self.script, self.outputs[position]
        number, shape, dtype = (
            self.numbers[accessor.name],
            self.geometry.shapes[accessor.name],
            dtype_of(accessor.element),
        )
        if isinstance(self.call.operands[accessor.name], Buffer):
            buffer = partial(new_buffer, shape, dtype, initial_bytes(accessor), self.execution.team, accessor.name)
            script.add(f"a{number} = {script.name(buffer)}()", f"s{number} = a{number}.store")
            return f"a{number}"
        make = partial(new_array, shape, dtype, initial_bytes(accessor))
        if not dtype.names and is_overwritten(self.geometry, [accessor]):
            make = partial(host_empty, shape, dtype)
        script.add(
            f"a{number} = {script.name(make)}()",
            f"p{number}, _ = {script.name(peek)}({script.name(MEMORY)}, id(a{number}))",
        )
        return f"a{number}" if shape else f"a{number}[()]"

    def _note(self) -> None:
        script = self.script
        script.add(f"{script.name(COUNTERS)}.launches += 1")
        if self.execution.team.size == 1:
            script.add(f"{self.team}.calls = calls = {self.team}.calls + 1")
            return
        buffers = [own.name for own in self.accessors if isinstance(self.call.operands[own.name], Buffer | Stack)]
        key = f"{script.name(crc32)}(values, {script.name(setting_key(self.geometry, self.execution.setting))})"
        detail = f"({script.name(self.geometry)}, values, numbers)"
        compared = comparisons(self.call, self.execution.setting).items()
        checksums = "".join(f", {script.name(of)}(a{self.numbers[name]})" for name, of in compared)
        script.add(
            f"numbers = {as_tuple([f's{self.numbers[name]}.number' for name in buffers])}",
            f"calls = {self.team}.note({script.name(describe_launch)}, ({key}, numbers{checksums}), {detail})",
        )

    def _refuse_captures(self) -> None:
        setting = self.execution.setting
        streams = filter(None, (setting.stream, *setting.waits_for))
        self.script.miss_if(*(f"{self.device}.is_captured({self.script.name(stream)})" for stream in streams))
        if is_cuda(setting.device) and setting.stream is None:
            self.script.miss_if(*self._library_captures(setting.device))

    def _library_captures(self, device: Any) -> Iterator[str]:
        """Quick conditions for `ongoing_capture`. The key has the current stream of each argument's library."""
        name, kinds = self.script.name, {own.kind for own in self.form.arguments}
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        streams = []
        if torch and "tensor" not in kinds and torch.cuda.is_available():
            streams.append(f"{name(torch._C._cuda_getCurrentRawStream)}({device.ordinal})")
        if cupy and "cupy" not in kinds:
            streams.append(f"{name(cupy.cuda.get_current_stream)}({device.ordinal}).ptr")
        yield from (f"(stream := {stream}) and {self.device}.is_captured(stream)" for stream in streams)
        yield from (f"{own!r} in {name(sys.modules)}" for own in ("torch", "cupy") if own not in sys.modules)

    def _note_writes(self) -> None:
        for accessor in self.accessors:
            number = self.numbers[accessor.name]
            if (
                accessor.mode != "read"
                and accessor not in self.outputs
                and self.form.arguments[number].kind == "tensor"
            ):
                self.script.add(f"{self.script.name(sys.modules['torch'].autograd.graph.increment_version)}(a{number})")

    def _order(self, others: Sequence[int], is_before: bool) -> None:
        own = self.execution.setting.stream or 0
        for other in others:
            first, then = map(self.script.name, (other, own) if is_before else (own, other))
            self.script.add(f"{self.device}.order({first}, {then})")

    def _keep_arrays(self) -> None:
        script, setting = self.script, self.execution.setting
        for name, array in arrays_on(setting.device, self.call).items() if is_cuda(setting.device) else ():
            a, keep = f"a{self.numbers[name]}", script.name(keeper(array, setting))
            if self.form.arguments[self.numbers[name]].kind == "cupy":
                watched = f"{script.name(WATCHED.get)}(id({a}), ())"
                script.add(f"if {script.name(setting.stream)} not in {watched}: {keep}({a})")
            else:
                script.add(f"{keep}({a})")

    def _on_stream(self, line: str) -> str:
        """For a statement that may fill or copy."""
        stream = self.execution.setting.stream
        return line if stream is None else f"with {self.device}.using({self.script.name(stream)}): {line}"

    def _begin(self) -> None:
        moved = [
            (store, self.script.name(plan.moves)) for store, _, plan in self.stores if not plan.moves.only_messages
        ]
        self.script.add(*(f"new_{store} = {store}.allocate_for({moves}, {self.device})" for store, moves in moved))
        self.script.add(*(self._on_stream(f"{store}.begin({moves}, new_{store})") for store, moves in moved))

    def _planes(self) -> dict[str, str]:
        """For each accessor of a buffer or a collection that this rank touches."""
        planes = {
            accessor.name: f"{store}.chunks[{plan.moves.target}][{DATA}]"
            for store, accessors, plan in self.stores
            for accessor in accessors
            if plan.moves.target is not None
        }
        for name, operand in self.call.operands.items():
            if isinstance(operand, Collection):
                memories = [block.memory for block in operand.as_store().placement.blocks]
                block = memories.index(self.execution.setting.device.name)
                planes[name] = f"s{self.numbers[name]}.chunks[{block}][{DATA}]"
        return planes

    def _run(self) -> None:
        script, execution = self.script, self.execution
        planes = self._planes()
        arrays = [own.name for staged, accessors in execution.arrays for own in accessors if staged.in_place]
        handles = {name: f"{plane}.handle" for name, plane in planes.items()}
        handles |= {name: f"p{self.numbers[name]}" for name in arrays}
        for name in (own.name for own in self.accessors if own.mode == "push"):
            at, prepare = self.numbers[name], script.name(partial(prepare_to_push, setting=execution.setting))
            script.add(self._on_stream(f"slots{at}, counters{at} = {prepare}(s{at})"))
            handles |= {name: f"slots{at}.handle", counters(name): f"counters{at}.handle"}
        runs = [*execution.early, *execution.late]
        if execution.may_fault:
            handles[FAULTS] = self._expect_fault()
        if runs:
            names = runs[0].arguments.pointers
            pointers = [handles.get(name) or script.name(execution.pointers[name].handle) for name in names]
            number = script.name(self.geometry.number)
            script.add(f"handles = {as_tuple(pointers)}", f"ticket = calls << {GEOMETRY_BITS} | {number}")
        if execution.exchange is not None:
            script.add(f"stores = {as_tuple([store for store, _, _ in self.stores])}")
            script.add(f"{script.name(execution.exchange.start)}(stores)")
            self._call_programs(execution.early)
            script.add(f"{script.name(execution.exchange.finish)}(stores)")
        self._call_programs(execution.late)

    def _expect_fault(self) -> str:
        """Returns the handle of the fault record. Where each thread has its own, that is `record`."""
        script, execution = self.script, self.execution
        if execution.raises_at_once:
            record, handle = script.name(execution.record), script.name(execution.record.allocation.handle)
        else:
            own = execution.watch.by_thread(execution.setting.device, execution.setting.stream)
            script.add(f"record = {script.name(own)}.own")
            record, handle = "record", "record.allocation.handle"
        expect = f"{script.name(execution.watch.expect)}({record}, {script.name(self.geometry)})"
        script.add(f"if {script.name(self.geometry.number)} not in {record}.pending: {expect}")
        return handle

    def _call_programs(self, runs: Sequence[Run]) -> None:
        name, values = self.script.name, size_of(self.geometry.specialization.value_block)
        for run in runs:
            packer = struct.Struct(f"=Q{len(run.fixed)}s{values}s{len(run.padding)}x").pack
            block = f"{name(packer)}(ticket, {name(run.fixed)}, values)"
            self.script.add(f"{name(run.launcher)}({block}, handles, {name(self.execution.setting.stream)})")

    def _finish(self) -> None:
        script, execution = self.script, self.execution
        for store, _, plan in self.stores:
            if plan.moves.only_messages:
                script.add(f"{store}.placement = {script.name(plan.moves.after)}")
            else:
                script.add(f"{store}.finish({script.name(plan.moves)})")
            if plan.is_written:
                script.add(f"{store}.version += 1")
                if execution.may_fault and not execution.raises_at_once:
                    script.add(f"{store}.suspect = record, calls")
        has_host_arrays = any(isinstance(operand, np.ndarray) for operand in self.call.operands.values())
        if execution.team is not SOLO or execution.setting.device is not host():
            script.add(*[f"{self.team}.settle()"] * has_host_arrays)
        elif any(plan.moves.copies for _, _, plan in self.stores):  # from a device that may have a fault pending
            script.add(f"{self.team}.settle()")
        elif execution.may_fault:
            record = script.name(fault_words(execution.record.allocation.host))
            script.add(f"if {record}[{FAULT_OWNER}]: {self.team}.settle()")


def fault_words(record: Any) -> Sequence[int]:
    """A fault record in the host's memory, as words that are quick to read."""
    return memoryview(record).cast("Q")
