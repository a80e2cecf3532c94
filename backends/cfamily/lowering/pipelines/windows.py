"""The values of fields that a thread has at hand: its own points in the last few rows, and its neighbours'."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import TypeAlias

from krn.backends.cfamily.entry import THREAD, WARP, Shuffle
from krn.backends.cfamily.lowering.pipelines.dataflow import Version
from krn.backends.cfamily.lowering.tiles import Tiling
from krn.compiler import build, ir
from krn.compiler.writer import Draft
from krn.dsl.layout import size_of
from krn.dsl.types import I64, Scalar

Point: TypeAlias = tuple[int, ...]  # from a thread's first, on each axis that it does not march along
_Key: TypeAlias = tuple[Version, int, Point]  # with how many steps ago it was computed
_SPARE_SLOTS = 6  # of 8 bytes for each thread, so that each type can have one


class Slots:
    """Local arrays with an element for each thread. A block's marches share them."""

    def __init__(self, tiling: Tiling) -> None:
        self._threads, self._room = tiling.threads, tiling.local_bytes - _SPARE_SLOTS * 8 * tiling.threads
        self._arrays: dict[tuple[Scalar, int], ir.Memory] = {}

    def get(self, type_: Scalar, number: int) -> ir.Memory | None:
        """None if there is no room for so many."""
        if (type_, number) not in self._arrays:
            if number and self._room < size_of(type_) * self._threads:
                return None
            self._room -= size_of(type_) * self._threads
            extents = (build.const(self._threads),)
            self._arrays[type_, number] = ir.Memory("edge", ir.Space.LOCAL, type_, extents, (build.ONE,))
        return self._arrays[type_, number]


class Windows:
    """Serves one step. A thread at the block's edge gets a wrong value for its neighbour's; only the halo uses it."""

    def __init__(self, tiling: Tiling, slots: Slots, threads: Sequence[int], points: Sequence[int]) -> None:
        self._out, self._slots, self._threads, self._points = tiling, slots, threads, points
        self._values: dict[_Key, ir.Expr] = {}
        self._carried: dict[_Key, ir.Var] = {}
        self._start = tiling.gap()
        # An exchange is stores to slots between two barriers. It takes in all that was computed before it.
        self._exchange: Draft | None = None
        self._posted: dict[_Key, ir.Memory] = {}
        self._taken = Counter[Scalar]()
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
            lanes = build.op("and", build.op("xor", build.add(THREAD, distance % WARP), THREAD), WARP - 1)
            out.emit(Shuffle.of(var := ir.Var("beside", value.type), value, lanes, WARP))
            return var
        other = build.op("mod", build.add(THREAD, distance % out.threads), out.threads)
        return out.load("beside", value.type, ir.Place(self._post(key, value), (build.cast(other, I64),)))

    def _post(self, key: _Key, value: ir.Expr) -> ir.Memory:
        if key not in self._posted:
            is_open = self._exchange and key not in self._newer
            slot = self._slots.get(value.type, self._taken[value.type]) if is_open else None
            if not slot:
                self._out.barrier()
                self._exchange, self._posted, self._taken, self._newer = self._out.gap(), {}, Counter(), set()
                self._out.barrier()
                slot = self._slots.get(value.type, 0)
            assert slot and self._exchange
            self._exchange.items.append(ir.Store(ir.Place(slot, (build.cast(THREAD, I64),)), value))
            self._posted[key] = slot
            self._taken[value.type] += 1
        return self._posted[key]

    def advance(self) -> ir.Block:
        """Ends the step. Gives the definitions that must come before the first."""
        for (version, age, point), var in self._carried.items():
            self._out.emit(ir.Assign(var, self._values[version, age - 1, point]))
        return tuple(ir.Let(var, build.const(0, var.type)) for var in self._carried.values())
