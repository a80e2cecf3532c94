"""Gives a work-item that sums a row several adjacent threads, which take the row's elements in turn."""

from __future__ import annotations

from dataclasses import replace

from krn.backends.cfamily.entry import THREAD, WARP, Entry, Shuffle
from krn.backends.cfamily.grid import Grid
from krn.backends.cfamily.passes.accumulators import totals_of
from krn.backends.cfamily.passes.tiles import Tiling
from krn.compiler import build, ir
from krn.compiler.passes.dealing import dealt, dealt_in_order, distances, is_across
from krn.compiler.traverse import (
    MemoryAccess,
    accesses_in,
    blocks_of,
    clone,
    map_blocks,
    rewrite,
    usual_statements,
    walk,
)
from krn.dsl.types import I64, U64

_THREADS = 256
_RAGGED_LANES = 4  # rows whose lengths differ are mostly short


def lanes_for(kernel: ir.Kernel) -> int:
    """It fixes the order of a float sum, so it depends on the source alone. 1 if no row is worth more threads."""
    lengths = [loop.fold.length for loop in walk(kernel.body) if is_across(loop) and loop.fold]
    known = [build.integer_value(length) for length in lengths if length is not None]
    if not kernel.axes:
        return 1
    if any(length is None or length >= WARP for length in known):
        return WARP
    return _RAGGED_LANES if lengths else 1


def in_one_thread(kernel: ir.Kernel, lanes: int) -> ir.Kernel:
    """With the same bits, for a kernel whose threads cannot share a work-item."""
    body = rewrite(kernel.body, lambda each: dealt_in_order(each, lanes) if is_across(each) else (each,))
    return replace(kernel, body=body, interior=None)


def threads_for_each_row(kernel: ir.Kernel, lanes: int, most_blocks: int) -> Entry | None:
    bits = [*[0] * (len(kernel.axes) - 1), (_THREADS // lanes).bit_length() - 1]
    tiling = Tiling(kernel, Grid(_THREADS, [1] * len(bits), bits, most_blocks=most_blocks))
    sharing = _Sharing(kernel, lanes, tiling.let("lane", build.cast(build.op("mod", THREAD, lanes), I64)))
    has_atomics = any(isinstance(each, ir.Atomic) and each.place.site is not None for each in accesses_in(kernel.body))
    if has_atomics or (body := sharing.block(kernel.body)) is None:
        return None
    team = build.op("div", THREAD, lanes)
    values = tiling.at([tiling.coordinate(axis, tiling.position(axis, team)) for axis in range(len(bits))])
    tiling.statements.append(ir.If(tiling.in_part(values), clone(body, values)))
    return tiling.entry("rows")


class _Sharing:
    """All of a work-item's threads run it up to its last sum, which must have no effect. The first runs the rest."""

    def __init__(self, kernel: ir.Kernel, lanes: int, lane: ir.Var) -> None:
        self.lanes, self.lane, self.totals = lanes, lane, set(totals_of(kernel))

    def block(self, block: ir.Block) -> ir.Block | None:
        count = max((at + 1 for at, each in enumerate(block) if any(map(is_across, walk((each,))))), default=0)
        head = block[:count]
        rest: ir.Block = (ir.If(build.op("eq", self.lane, 0), block[count:]),)
        if head and isinstance(last := head[-1], ir.If | ir.Scope):
            inner = {id(each): self.block(each) for each in blocks_of(last)}
            if None in inner.values():
                return None
            head, rest = head[:-1], (map_blocks(last, lambda each: inner[id(each)] or ()), *rest)
        if any(map(self.has_effect, usual_statements(head))):
            return None
        return (*rewrite(head, lambda each: self.shared(each) if is_across(each) else (each,)), *rest)

    def has_effect(self, statement: ir.Statement) -> bool:
        if isinstance(statement, MemoryAccess):
            return not isinstance(statement, ir.Load) and statement.place.memory.space != ir.Space.PRIVATE
        if is_across(statement):
            return dealt(statement) is None
        return isinstance(statement, ir.Assign) and statement.var in self.totals

    def shared(self, loop: ir.For) -> ir.Block:
        parts, turn = dealt(loop), ir.Var("turn", I64)
        assert parts
        length = build.cast(build.sub(build.op("max", loop.end, loop.begin), loop.begin), U64)
        mine = build.add(length, build.cast(build.sub(build.const(self.lanes - 1), self.lane), U64))
        counter = ir.Let(loop.var, build.total([loop.begin, self.lane, build.mul(turn, self.lanes)]))
        turns = build.cast(build.op("div", mine, self.lanes), I64)
        block: list[ir.Statement] = [ir.Let(total.own, total.start) for total in parts.totals]
        block.append(ir.For(turn, build.ZERO, turns, (counter, *parts.body)))
        for total in parts.totals:
            for distance in distances(self.lanes):
                other = ir.Var("other", total.own.type)
                block.append(Shuffle(other, "add", total.own, lanes=self.lanes, distance=distance))
                block.append(ir.Assign(total.own, build.op(total.op, total.own, other)))
            block.append(ir.Let(total.combined, total.own))
        return (*block, *parts.after)
