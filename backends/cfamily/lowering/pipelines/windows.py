"""The values of fields that a thread has at hand: its own points in the last few rows, and its neighbours'."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import TypeAlias

from krn.backends.cfamily.entry import THREAD, WARP, Shuffle
from krn.backends.cfamily.lowering.pipelines.dataflow import Version
from krn.backends.cfamily.lowering.tiles import PhaseWriter
from krn.backends.cfamily.lowering.vectors import VECTOR_BYTES, adjacent_loads, adjacent_places
from krn.compiler import build, ir
from krn.compiler.writer import Draft
from krn.dsl.layout import size_of
from krn.dsl.types import I64, Scalar

Point: TypeAlias = tuple[int, ...]  # from a thread's first, on each axis that it does not march along
_Key: TypeAlias = tuple[Version, int, Point]  # with how many steps ago it was computed
_Kind: TypeAlias = tuple[Scalar, int]  # of a slot: its type, and how many elements a thread has
_SPARE_BYTES = VECTOR_BYTES + 8  # for each thread and type, so that there is a slot of each kind


class Slots:
    """Local arrays with a few adjacent elements for each thread. A block's marches share them."""

    def __init__(self, writer: PhaseWriter, types: int) -> None:
        self._threads, self._room = writer.threads, writer.local_bytes - types * _SPARE_BYTES * writer.threads
        self._arrays: dict[tuple[_Kind, int], ir.Memory] = {}

    def get(self, kind: _Kind, number: int) -> ir.Memory | None:
        """None if there is no room for so many."""
        if (kind, number) not in self._arrays:
            type_, count = kind[0], kind[1] * self._threads
            if number and self._room < size_of(type_) * count:
                return None
            self._room -= size_of(type_) * count
            self._arrays[kind, number] = ir.Memory("edge", ir.Space.LOCAL, type_, (build.const(count),), (build.ONE,))
        return self._arrays[kind, number]


class Windows:
    """Serves one step. A thread at the block's edge gets a wrong value for its neighbour's; only the halo uses it."""

    def __init__(self, writer: PhaseWriter, slots: Slots, threads: Sequence[int], points: Sequence[int]) -> None:
        self._out, self._slots, self._threads, self._points = writer, slots, threads, points
        self._values: dict[_Key, ir.Expr] = {}
        self._carried: dict[_Key, ir.Var] = {}
        self._start = writer.gap()
        # An exchange is stores to slots between two barriers. It takes in all that was computed before it.
        self._exchange: Draft | None = None
        self._posted: dict[tuple[_Key, _Kind], ir.Memory] = {}
        self._taken = Counter[_Kind]()
        self._newer: set[_Key] = set()

    def define(self, version: Version, point: Point, value: ir.Expr) -> None:
        self._values[version, 0, point] = value
        self._newer.add((version, 0, point))

    def value(self, version: Version, age: int, point: Point) -> ir.Expr:
        key = version, age, point
        if key not in self._values:
            away, own = zip(*map(divmod, point, self._points), strict=True)
            self._values[key] = self._neighbour((version, age, own), away) if any(away) else self._older(key)
        return self._values[key]

    def _older(self, key: _Key) -> ir.Expr:
        version, age, point = key
        type_ = self.value(version, age - 1, point).type
        self._carried[key] = ir.Var(version.field.name, type_, mutable=True)
        with self._out.into(self._start):
            return self._out.let(version.field.name, self._carried[key])

    def _neighbour(self, key: _Key, away: Sequence[int]) -> ir.Expr:
        out, value = self._out, self.value(*key)
        distance = sum(count * prod(self._threads[axis + 1 :]) for axis, count in enumerate(away))
        is_in_warp = out.threads == WARP or (WARP % self._threads[-1] == 0 and not any(away[:-1]))
        if out.machine.shuffles and out.threads % WARP == 0 and is_in_warp:
            bits = build.op("and", build.op("xor", build.add(THREAD, distance % WARP), THREAD), WARP - 1)
            out.emit(Shuffle.of(var := ir.Var("beside", value.type), value, bits, WARP))
            return var
        # All of a row goes to the threads above and below, so it goes in vectors.
        is_wide = any(away[:-1]) and value.type.bits >= 32
        lanes = min(self._points[-1], VECTOR_BYTES // size_of(value.type)) if is_wide else 1
        version, age, (*row, column) = key
        keys = [(version, age, (*row, column - column % lanes + lane)) for lane in range(lanes)]
        slot = self._post(keys)
        first = build.mul(
            build.cast(build.op("mod", build.add(THREAD, distance % out.threads), out.threads), I64), lanes
        )
        if away[-1] or lanes == 1:
            return out.load("beside", value.type, ir.Place(slot, (build.add(first, column % lanes),)))
        loaded = [ir.Var("beside", value.type) for _ in keys]
        out.emit(*adjacent_loads(ir.Place(slot, (first,)), loaded))
        for (*_, own), var in zip(keys, loaded, strict=True):
            point = tuple(at + count * size for at, count, size in zip(own, away, self._points, strict=True))
            self._values[version, age, point] = var
        return loaded[column % lanes]

    def _post(self, keys: Sequence[_Key]) -> ir.Memory:
        """The slot that has each thread's values for these."""
        values = [self.value(*key) for key in keys]
        kind = values[0].type, len(keys)
        if (keys[0], kind) not in self._posted:
            is_open = self._exchange and self._newer.isdisjoint(keys)
            slot = self._slots.get(kind, self._taken[kind]) if is_open else None
            if not slot:
                self._out.barrier()
                self._exchange, self._posted, self._taken, self._newer = self._out.gap(), {}, Counter(), set()
                self._out.barrier()
                slot = self._slots.get(kind, 0)
            assert slot and self._exchange
            first = ir.Place(slot, (build.mul(build.cast(THREAD, I64), len(keys)),))
            self._exchange.items += map(ir.Store, adjacent_places(first, kind[0], len(keys)), values)
            self._posted[keys[0], kind] = slot
            self._taken[kind] += 1
        return self._posted[keys[0], kind]

    def advance(self) -> ir.Block:
        """Ends the step. Gives the definitions that must come before the first."""
        for (version, age, point), var in self._carried.items():
            self._out.emit(ir.Assign(var, self._values[version, age - 1, point]))
        return tuple(ir.Let(var, build.const(0, var.type)) for var in self._carried.values())
