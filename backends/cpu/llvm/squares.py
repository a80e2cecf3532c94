"""Transposes a square of elements in registers.

Shuffles are cheap only within a vector's blocks of 16 bytes, so the loads already put each block in its place.
"""

from __future__ import annotations

from krn.backends.cpu.llvm.accesses import Accesses, Address
from krn.backends.cpu.llvm.state import State
from krn.backends.cpu.llvm.vectors import Vectors, stored_type
from krn.backends.cpu.lowering.transposes import Square
from krn.compiler import build, ir
from krn.dsl.layout import scalars_in, size_of

_AHEAD, _BLOCK = 1024, 16  # bytes


def transpose(state: State, square: Square) -> None:
    """Where there is one lane."""
    (inner,), side = square.body, square.side
    assert isinstance(inner, ir.For)
    load, store = inner.body
    assert isinstance(load, ir.Load) and isinstance(store, ir.Store)
    size, target = size_of(load.var.type), state.lanes.target
    short = min(side, _BLOCK // size)
    lanes, piece = (Vectors(state.out, target, width, 32) for width in (side, short))
    element = stored_type(load.var.type)

    def line(place: ir.Place, row: int, column: int) -> Address:
        state.define(square.var, state.evaluate(build.add(square.begin, row)))
        state.define(inner.var, state.evaluate(build.add(inner.begin, column)))
        base = state.storage.address(place, state.lanes, state.evaluate).base
        return Address(load.var.type, base, scalars_in(place.memory.element))

    for row in range(side) if load.place.memory.space == ir.Space.BUFFER else ():
        Accesses(lanes).prefetch(line(load.place, row, 0), _AHEAD)
    # Each round interleaves within the blocks, and so rotates the bits of an element's number by one.
    half = short // 2
    picks = [
        [lane // short * short + start + lane % short // 2 + lane % 2 * side for lane in range(side)]
        for start in (0, half)
    ]
    for first in range(0, side, short):
        rows = []
        for row in range(short):
            blocks = [Accesses(piece).load_whole(line(load.place, at, first)) for at in range(row, side, short)]
            rows.append(lanes.joined(element, short, blocks, side))
        for _ in range(half.bit_length()):
            rows = [
                lanes.shuffle(lanes.of(element), rows[at], rows[at + half], own) for at in range(half) for own in picks
            ]
        for column, text in enumerate(rows, first):
            Accesses(lanes).store_whole(line(store.place, 0, column), text)
