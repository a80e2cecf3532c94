"""Variables, and the statements that have no blocks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from krn.backends.cpu.llvm.accesses import Accesses, Address
from krn.backends.cpu.llvm.blending import Overwrite
from krn.backends.cpu.llvm.locks import PageLock
from krn.backends.cpu.llvm.operations import operate
from krn.backends.cpu.llvm.storage import Storage
from krn.backends.cpu.llvm.updates import Updates
from krn.backends.cpu.llvm.vectors import Mask, Value, Vectors, constant, scalar_type
from krn.backends.cpu.lowering.prefetching import Prefetch
from krn.backends.cpu.lowering.scatters import LockedReduce, OwnReduce, Unlock
from krn.compiler import build, ir
from krn.compiler.interval_arithmetic import Interval
from krn.compiler.traverse import MemoryAccess
from krn.compiler.uniformity import Variation
from krn.dsl.types import BOOL

if TYPE_CHECKING:
    from krn.backends.cpu.llvm.sums import ThreadSum

UNIFORM = Variation(frozenset(), frozenset(), ())


@dataclass(frozen=True)
class _Cell:
    """A mutable variable. A bool that varies is kept as a mask."""

    slot: str
    varies: bool
    mask: Mask | None  # the lanes that were active at its definition


class State:
    """Where code is being written, some lane is active."""

    def __init__(self, lanes: Vectors, storage: Storage, limits: Mapping[ir.Var, Interval]) -> None:
        self.out = lanes.out
        self.storage = storage
        self.lanes = lanes
        self.mask: Mask | None = None
        self.variation = UNIFORM
        self.sums: dict[ir.Memory, ThreadSum] = {}
        self.lock: PageLock | None = None
        self._limits = limits
        self._variables: dict[ir.Var, Value | _Cell] = {}

    def evaluate(self, expr: ir.Expr) -> Value:
        if isinstance(expr, ir.Const):
            return constant(expr.value, expr.type)
        if isinstance(expr, ir.Op):
            return operate(self.lanes, expr.name, *map(self.evaluate, expr.args), type_=expr.type)
        held = self._variables[expr]
        if isinstance(held, Value):
            return held
        text = self.out.value(f"load {self._cell_type(expr, held)}, ptr {held.slot}")
        if not held.varies:
            return Value(expr.type, text)
        return Value(expr.type, self.lanes.active(Mask(text)) if expr.type == BOOL else text, None)

    def _cell_type(self, var: ir.Var, cell: _Cell) -> str:
        if not cell.varies:
            return scalar_type(var.type)
        return self.lanes.mask_type if var.type == BOOL else self.lanes.type_of(var.type)

    def define(self, var: ir.Var, value: Value) -> None:
        if var.mutable:
            cell = _Cell("", var in self.variation.varying, self.mask)
            self._variables[var] = replace(cell, slot=self.out.slot(self._cell_type(var, cell)))
            self.assign(var, value)
        elif var in self._limits:
            (low, high), (own_low, own_high) = self._limits[var], value.bounds
            self._variables[var] = replace(value, known=(max(low, own_low), max(low, own_low, min(high, own_high))))
        else:
            self._variables[var] = value

    def assign(self, var: ir.Var, value: Value, blended: bool = True) -> None:
        cell = self._variables[var]
        assert isinstance(cell, _Cell), var.name
        type_ = self._cell_type(var, cell)
        if not cell.varies:
            assert value.is_uniform, var.name
            self.out.do(f"store {type_} {value.text}, ptr {cell.slot}")
            return
        if blended and self.mask and self.mask is not cell.mask:
            active = Value(BOOL, self.lanes.active(self.mask), None)
            value = operate(self.lanes, "select", active, value, self.evaluate(var))
        text = self.lanes.vector(value)
        if var.type == BOOL and text.startswith("%"):
            text = self.lanes.kept(self.lanes.mask(text)).text
        elif var.type == BOOL:
            text = self.lanes.mask(text).text
        self.out.do(f"store {type_} {text}, ptr {cell.slot}")

    def simple(self, statement: ir.Let | ir.Assign | ir.Allocate | MemoryAccess) -> None:
        match statement:
            case ir.Let(var, value):
                self.define(var, self.evaluate(value))
            case ir.Assign(var, value):
                self.assign(var, self.evaluate(value), not isinstance(statement, Overwrite))
            case Unlock():
                assert self.lock
                self.lock.release()
            case ir.Allocate(memory):
                self.storage.allocate(memory, self.lanes.width if memory in self.variation.varying else 1)
            case Prefetch(_, place, distance):
                Accesses(self.lanes).prefetch(self.storage.address(place, self.lanes, self.evaluate), distance)
            case ir.Load(var, place):
                self.define(var, self._result(place, Accesses(self.lanes).load, is_load=True))
            case ir.Store(place, value):
                stored = self.evaluate(value)
                self._effect(place, lambda address, mask: Accesses(self.lanes).store(address, stored, mask))
            case ir.Atomic(var, op, place, operands):
                values, shared = list(map(self.evaluate, operands)), place.memory.space == ir.Space.BUFFER
                updates = Updates(self.lanes)
                self.define(var, self._result(place, lambda at, mask: updates.atomic(op, at, values, mask, shared)))
            case ir.Reduce(_, place, value) if place.memory in self.sums:
                self.sums[place.memory].add(self.lanes, self.evaluate(build.select(place.when, value, 0.0)), self.mask)
            case LockedReduce(op, place, value):
                assert self.lock
                term, hold = self.evaluate(value), self.lock.hold
                self._effect(place, lambda at, mask: Updates(self.lanes, hold).reduce(op, at, term, mask, False))
            case ir.Reduce(op, place, value):
                term = self.evaluate(value)
                shared = place.memory.space == ir.Space.BUFFER and not isinstance(statement, OwnReduce)
                self._effect(place, lambda at, mask: Updates(self.lanes).reduce(op, at, term, mask, shared))

    def _taking_part(self, when: Value) -> tuple[Mask | None, str]:
        """The lanes that make an access, and whether there is any."""
        if when.is_uniform:
            return self.mask, when.text
        mask = self.lanes.restrict(self.mask, self.lanes.vector(when))
        return mask, self.lanes.any(mask)

    def _effect(self, place: ir.Place, access: Callable[[Address, Mask | None], None]) -> None:
        address = self.storage.address(place, self.lanes, self.evaluate)
        if place.when == ir.TRUE:
            access(address, self.mask)
            return
        mask, happens = self._taking_part(self.evaluate(place.when))
        with self.out.only_if(happens):
            access(address, mask)

    def _result(self, place: ir.Place, access: Callable[[Address, Mask | None], Value], is_load: bool = False) -> Value:
        address = self.storage.address(place, self.lanes, self.evaluate)
        if place.when == ir.TRUE:
            return access(address, self.mask)
        when = self.evaluate(place.when)
        if is_load and address.stride != 0 and not when.is_uniform:
            return access(address, self.lanes.restrict(self.mask, self.lanes.vector(when)))
        mask, happens = self._taking_part(when)
        skipped_from = self.out.block
        with self.out.only_if(happens):
            value = access(address, mask)
            done_in = self.out.block
        type_ = scalar_type(value.type) if value.is_uniform else self.lanes.type_of(value.type)
        text = self.out.value(f"phi {type_} [ {value.text}, %{done_in} ], [ zeroinitializer, %{skipped_from} ]")
        value = replace(value, text=text, known=None)
        return value if when.is_uniform else operate(self.lanes, "select", when, value, constant(0, value.type))
