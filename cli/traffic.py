"""The bytes that a launch touches. Each element counts once if it is read, and once if it is written.

A footprint is only a bound where indices or conditions come from data. There the kernel runs once more, and marks each
element that it touches.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

import krn
from krn.backends.device import Device
from krn.compiler import arguments, ir, records
from krn.compiler.boxes import Boxes, disjoint, total_volume, whole, without
from krn.compiler.formula import evaluate
from krn.compiler.traverse import map_bodies, rewrite
from krn.dsl.layout import pack, size_of
from krn.dsl.types import U8
from krn.runtime.arrays.values import to_value
from krn.runtime.compiled.launch_shape import LaunchShape
from krn.runtime.launching.preview import on_own_buffers, preview
from krn.runtime.launching.setting import Setting
from krn.runtime.launching.slots import Integers
from krn.runtime.memory import access
from krn.runtime.memory.store import Store
from krn.runtime.programs.linking import Link
from krn.runtime.programs.rehearsal import Rehearsal, Stage
from krn.runtime.ranks.world import SOLO, communicator_of

_STATEMENTS = {"reads": (ir.Load, ir.Atomic), "writes": (ir.Store, ir.Atomic, ir.Reduce)}
_FOOTPRINT_WORK = 30  # see `Stage.work`
_MOST_GATHERED = 1 << 30  # bytes, on the one rank that runs the marking launch


class Traffic(NamedTuple):
    bytes: int
    is_exact: bool  # else an upper bound, or an estimate
    is_sampled: bool = False


def traffic(launch_shape: LaunchShape, device: Device, given: Mapping[str, Any]) -> Traffic:
    """Collective. It may change the buffers as a launch does."""
    counts, doubtful = _bounds(launch_shape)
    held = sum(own.nbytes for own in given.values() if isinstance(own, krn.Buffer))
    is_measured = bool(doubtful) and (krn.size() == 1 or held <= _MOST_GATHERED)
    if is_measured:
        stores = _on_first_rank(launch_shape, given)
        found = _count(launch_shape, device, given, stores, doubtful) if krn.rank() == 0 else []
        counts.update(
            zip(
                doubtful,
                np.frombuffer(communicator_of().share(np.array(found, np.int64).tobytes())[0], np.int64),
                strict=True,
            )
        )
    return Traffic(_bytes(launch_shape, counts), is_measured or not doubtful)


def program_traffic(launch_shape: LaunchShape, setting: Setting, given: Mapping[str, Any]) -> Traffic | None:
    """The sum over its launches. None if data decides what runs."""
    outcome = Rehearsal(launch_shape, setting, given, on_ranks=False).run(_Touching())
    if not outcome.is_decided:
        return None
    launches = [(own, times) for own, times in outcome.total.items() if isinstance(own, Traffic)]
    is_exact = all(own.is_exact for own, _ in launches) and not outcome.is_sampled
    return Traffic(round(sum(own.bytes * times for own, times in launches)), is_exact, outcome.is_sampled)


class _Touching(Stage):
    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Hashable, Traffic] = {}

    def launch(self, link: Link, integers: Integers) -> Iterable[Hashable]:
        launch_shape = link.arrangement.launch_shape(integers)
        if (key := (link.kernel, *launch_shape.values.values())) not in self._known:
            self.work += _FOOTPRINT_WORK
            counts, doubtful = _bounds(launch_shape)
            self._known[key] = Traffic(_bytes(launch_shape, counts), not doubtful)
        return (self._known[key],)


def _bounds(launch_shape: LaunchShape) -> tuple[dict[tuple[str, str], int], list[tuple[str, str]]]:
    """The most elements that each buffer's reads and writes touch, and where those may be fewer."""
    counts, doubtful = {}, []
    for key, touched, certain in _footprints(launch_shape):
        counts[key] = total_volume(disjoint(touched))
        if launch_shape.shapes[key[0]] and without(touched, certain):
            doubtful.append(key)
    return counts, doubtful


def _bytes(launch_shape: LaunchShape, counts: Mapping[tuple[str, str], int]) -> int:
    sizes = {own.name: size_of(own.element) for own in launch_shape.signature.accessors}
    return sum(sizes[name] * int(count) for (name, _), count in counts.items())


def _footprints(launch_shape: LaunchShape) -> Iterator[tuple[tuple[str, str], Boxes, Boxes]]:
    """For each buffer's reads and writes: at most these boxes, and at least these."""
    for name in () if launch_shape.is_empty else launch_shape.shapes:
        own = launch_shape.whole_footprints[name]
        yield (name, "reads"), own.reads, tuple(box for _, box in own.certain_reads)
        yield (name, "writes"), own.writes, own.covered


def _on_first_rank(launch_shape: LaunchShape, given: Mapping[str, Any]) -> dict[str, Store]:
    """What the kernel's pointers point to."""
    stores: dict[str, Store] = {}
    for own in launch_shape.signature.accessors:
        operand = given[own.name]
        if own.mode == "push":
            stack = krn.Stack(operand.dtype, operand.capacity, comm=SOLO)
            stores |= {own.name: stack.slots, arguments.counters(own.name): stack.counters}
        elif krn.size() == 1:
            stores[own.name] = operand.store
        elif (data := operand.numpy(root=0)) is not None:
            stores[own.name] = krn.buffer(data, comm=SOLO).store
    for name, words in ((arguments.FAULTS, records.FAULT_WORDS), (arguments.PRINTS, records.PRINT_WORDS)):
        stores[name] = krn.zeros(words, "u64", comm=SOLO).store
    return stores


def _count(
    launch_shape: LaunchShape,
    device: Device,
    given: Mapping[str, Any],
    stores: dict[str, Store],
    keys: list[tuple[str, str]],
) -> list[int]:
    capacities = {arguments.capacity(name): own.capacity for name, own in given.items() if isinstance(own, krn.Stack)}
    variant, sizes = preview(on_own_buffers(launch_shape, Setting(device, "bounds")), launch_shape.values | capacities)
    kernel, layout = launch_shape.instance.build(variant)
    kernel = _marking(kernel, keys)
    marks = {f"{name}.{kind}": krn.zeros(prod(launch_shape.shapes[name]), "u8", comm=SOLO).store for name, kind in keys}
    planes = [access.resident((stores | marks)[own.name], device, written=own.writable) for own in kernel.buffers]
    values = {**given, **launch_shape.values, **capacities, arguments.LAUNCH_ID: 1}
    for axis, (begin, end) in enumerate(launch_shape.domain):
        values |= {arguments.part_begin(axis): begin, arguments.part_end(axis): end}
    block = pack([to_value(values[name], type_) for name, type_ in layout.block.fields], layout.block)
    local_bytes = evaluate(layout.dynamic_local_bytes, launch_shape.values)
    program = device.load(device.compile(kernel, device.schedule(kernel, sizes).steps))
    program.launcher(local_bytes)(block, [plane.handle for plane in planes], None)
    device.wait()
    return [int(np.count_nonzero(access.read_local(own, whole(own.shape)))) for own in marks.values()]


def _marking(kernel: ir.Kernel, keys: list[tuple[str, str]]) -> ir.Kernel:
    """With one more buffer for each key, which has a byte for each element."""
    marks = {
        (own, kind): replace(own, name=f"{name}.{kind}", element=U8, writable=True)
        for own in kernel.buffers
        for name, kind in keys
        if own.name == name
    }

    def mark(statement: ir.Statement) -> Iterator[ir.Statement]:
        for (memory, kind), own in marks.items():
            place = getattr(statement, "place", None)
            if isinstance(statement, _STATEMENTS[kind]) and place is not None and place.memory is memory:
                yield ir.Store(ir.Place(own, place.indices, when=place.when), ir.Const(1, U8))
        yield replace(statement, fold=None) if isinstance(statement, ir.For) else statement  # a fold only reads

    kernel = replace(kernel, buffers=(*kernel.buffers, *marks.values()))
    return map_bodies(kernel, lambda block: rewrite(block, mark))
