"""Transposes a square of elements in registers."""

from __future__ import annotations

from krn.backends.cpu.llvm.accesses import Accesses, Address
from krn.backends.cpu.llvm.state import State
from krn.backends.cpu.llvm.vectors import Vectors, stored_type
from krn.backends.cpu.lowering.transposes import Square
from krn.compiler import build, ir

_AHEAD = 1024  # bytes


def transpose(state: State, square: Square) -> None:
    """Where there is one lane."""
    (inner,), side = square.body, square.side
    assert isinstance(inner, ir.For)
    load, store = inner.body
    assert isinstance(load, ir.Load) and isinstance(store, ir.Store)
    lanes = Vectors(state.out, state.lanes.target, side, 32)
    accesses, type_ = Accesses(lanes), lanes.of(stored_type(load.var.type))

    def line(place: ir.Place, row: int, column: int) -> Address:
        state.define(square.var, state.evaluate(build.add(square.begin, row)))
        state.define(inner.var, state.evaluate(build.add(inner.begin, column)))
        return Address(load.var.type, state.storage.address(place, state.lanes, state.evaluate).base, 1)

    rows = []
    for row in range(side):
        accesses.prefetch(address := line(load.place, row, 0), _AHEAD)
        rows.append(accesses.load_whole(address))
    for column, text in enumerate(lanes.interleaved(type_, rows)):
        accesses.store_whole(line(store.place, 0, column), text)
