"""Writes a function that does again what one launch did, for any arguments that its form cannot tell apart."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import Any
from zlib import crc32

import numpy as np

from krn.compiler.arguments import FAULTS, counters
from krn.compiler.records import FAULT_OWNER
from krn.dsl.layout import dtype_of, layout_of, size_of
from krn.dsl.types import Id, Scalar, Type
from krn.runtime import tracing
from krn.runtime.binding.binder import Call
from krn.runtime.binding.values import MismatchError, format_code, pack, to_value
from krn.runtime.containers.buffer import Buffer
from krn.runtime.containers.collection import Collection
from krn.runtime.containers.stack import Stack
from krn.runtime.devices import host
from krn.runtime.faults.watch import GEOMETRY_BITS
from krn.runtime.launching.agreement import comparisons
from krn.runtime.launching.launch import Launched, describe_launch, setting_key
from krn.runtime.launching.outputs import initial_bytes, new_array, new_buffer
from krn.runtime.launching.runs import Run
from krn.runtime.launching.stacks import prepare_to_push
from krn.runtime.launching.staging import is_overwritten
from krn.runtime.memory.plane import host_empty
from krn.runtime.memory.store import DATA, Store
from krn.runtime.planning.launches import SharedPlan
from krn.runtime.planning.placement import Placement
from krn.runtime.process import COUNTERS
from krn.runtime.ranks.world import SOLO
from krn.runtime.repeating.forms import MEMORY, Form, peek
from krn.runtime.repeating.script import Script, as_tuple

States = Mapping[Store, tuple[Placement, object]]


def states_of(call: Call) -> States:
    """Take these before the launch."""
    stores = [own.store for own in call.operands.values() if isinstance(own, Buffer)]
    stores += [own.as_store() for own in call.operands.values() if isinstance(own, Collection)]
    return {store: (store.placement, store.stream) for store in stores}


def is_plain(launched: Launched, before: States) -> bool:
    """Whether all that the launch did is in its runs, in the moves of its plan, and in preparing stacks."""
    execution, plan = launched.execution, launched.plan
    signature, setting = execution.call.geometry.signature, execution.setting
    if execution.full or signature.prints or tracing.TRACE_FILE is not None:
        return False
    if execution.team.size > 1 and any(use.has_window for use in execution.uses):
        return False
    for (store, _), placement, own in zip(execution.stores, launched.placements, plan.uses, strict=True):
        if store not in before or before[store] != (placement, setting.stream):
            return False
        if not isinstance(own, SharedPlan) or own.handover is not None or (placement.tracked and own.is_written):
            return False
        if placement.exported and (execution.arrays or len(own.moves.during.blocks) > 1):
            return False
        if setting.stream is not None and not (own.moves.only_messages and execution.exchange is None):
            return False
    for staged, (accessor, *_) in execution.arrays:
        operand = execution.call.operands[accessor.name]
        if isinstance(operand, Collection):
            if accessor.mode != "read" or before[operand.as_store()][0] is not operand.as_store().placement:
                return False
        elif not (setting.stream is None if isinstance(operand, Stack) else staged.in_place):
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
        results = [self._allocate(number) for number in range(len(self.outputs))]
        self._note()
        self._begin()
        self._run()
        self._finish()
        self.script.add(f"return {as_tuple(results) if len(results) > 1 else results[0] if results else None}")
        return self.script.function(*self.form.variables)

    def _pack_values(self) -> None:
        block = self.geometry.specialization.value_block
        codes, items, end = "=", [], 0
        for (name, type_), offset in zip(block.fields, layout_of(block).offsets, strict=True):
            number = self.numbers[name]
            if isinstance(type_, Scalar | Id) and self.form.arguments[number].kind == "number":
                codes += f"{offset - end}x{format_code(type_)}"
                items.append(f"a{number}")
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

    def _begin(self) -> None:
        moved = [
            (store, self.script.name(plan.moves)) for store, _, plan in self.stores if not plan.moves.only_messages
        ]
        self.script.add(*(f"new_{store} = {store}.allocate_for({moves}, {self.device})" for store, moves in moved))
        self.script.add(*(f"{store}.begin({moves}, new_{store})" for store, moves in moved))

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
            script.add(f"slots{at}, counters{at} = {prepare}(s{at})")
            handles |= {name: f"slots{at}.handle", counters(name): f"counters{at}.handle"}
        runs = [*execution.early, *execution.late]
        if runs:
            names = runs[0].arguments.pointers
            pointers = [handles.get(name) or script.name(execution.pointers[name].handle) for name in names]
            number = script.name(self.geometry.number)
            script.add(f"handles = {as_tuple(pointers)}", f"ticket = calls << {GEOMETRY_BITS} | {number}")
            if execution.may_fault:
                watch = script.name(execution.watch)
                script.add(f"if {number} not in {watch}.pending: {watch}.expect({script.name(self.geometry)})")
        if execution.exchange is not None:
            script.add(f"stores = {as_tuple([store for store, _, _ in self.stores])}")
            script.add(f"{script.name(execution.exchange.start)}(stores)")
            self._call_programs(execution.early)
            script.add(f"{script.name(execution.exchange.finish)}(stores)")
        self._call_programs(execution.late)
        if execution.setting.stream is not None:
            held = as_tuple([*planes.values(), *(f"a{self.numbers[name]}" for name in arrays)])
            script.add(f"{self.device}.keep_alive({held}, {script.name(execution.setting.stream)})")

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
        has_host_arrays = any(isinstance(operand, np.ndarray) for operand in self.call.operands.values())
        if execution.team is not SOLO or execution.setting.device is not host():
            script.add(*[f"{self.team}.settle()"] * has_host_arrays)
        elif any(plan.moves.copies for _, _, plan in self.stores):  # from a device that may have a fault pending
            script.add(f"{self.team}.settle()")
        elif execution.may_fault:
            record = script.name(fault_words(execution.pointers[FAULTS].host))
            script.add(f"if {record}[{FAULT_OWNER}]: {self.team}.settle()")


def fault_words(record: Any) -> Sequence[int]:
    """A fault record in the host's memory, as words that are quick to read."""
    return memoryview(record).cast("Q")
