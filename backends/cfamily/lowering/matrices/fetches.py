"""Brings one side's batches into local memory. Each warp fills lines of its own, in the first way that applies.

1. An operand that is just a load, contiguous along the lines, is copied asynchronously in chunks of 16 bytes. The warp
   tests its addresses for each batch, so any strides, borders and gathered rows will do where they happen to be aligned.
2. An f64 that is just a load is copied asynchronously from anywhere.
3. Anything else is computed in registers, and stored by words.

Past the last step, and where a mask fails, halves and integers are zero.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce

from krn.backends.cfamily.entry import WARP, AddressOf, Instruction, Rolled
from krn.backends.cfamily.lowering.accumulation import Accumulation
from krn.backends.cfamily.lowering.matrices.operands import CHUNK, LINE, Operand
from krn.backends.cfamily.lowering.odometer import Odometer
from krn.compiler import build, ir
from krn.compiler.linear import Definitions
from krn.compiler.nest.collapsing import joined_ranges
from krn.compiler.nest.effects import definition
from krn.compiler.nest.model import Temporary
from krn.compiler.nest.operands import Side
from krn.compiler.nest.order import without_folds
from krn.compiler.nest.strides import Strides
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import clone, substitute, used_in, variables_in, walk
from krn.dsl.types import BOOL, I64, U32, U64

_IN_FLIGHT = 32  # loads of a thread
_WIDE_F64 = True
Values = Mapping[ir.Var, ir.Expr]
Walk = Callable[[ir.Expr], Values]  # from the numbers of a thread's steps in a batch, in order, to their counters


@dataclass(frozen=True)
class _Copy:
    """Statements that find where some adjacent elements of an operand lie."""

    body: ir.Block
    address: ir.Var
    exists: ir.Var  # else all are zero
    is_whole: ir.Var  # else some are zero, and they cannot be copied at once

    def at(self, values: Values) -> _Copy:
        copies = [replace(var) for var in (self.address, self.exists, self.is_whole)]
        keep = map(ir.Assign, copies, (self.address, self.exists, self.is_whole))
        block = clone((*self.body, *keep), values)
        lets = (ir.Let(each.var, each.value) for each in block[-len(copies) :] if isinstance(each, ir.Assign))
        return _Copy((*block[: -len(copies)], *lets), *copies)


def _copy_of(kernel: ir.Kernel, side: Side, along: ir.Var, count: int) -> _Copy | None:
    value = definition(side.values[0], side.body)
    load = next((each for each in side.body if isinstance(each, ir.Load) and each.var is value), None)
    if not load or load.place.memory.space != ir.Space.BUFFER or isinstance(load.place.memory, Temporary):
        return None
    place, strides = load.place, Strides(side.body, along)
    tests = [strides.inlined(test) for test in build.conjuncts(definition(place.when, side.body))]
    moving = [test for test in tests if count > 1 and strides.variation.varies(test)]
    at_ends = [*moving, *(substitute(test, {along: build.add(along, count - 1)}) for test in moving)]
    address, exists, is_whole = ir.Var("address", U64), ir.Var("exists", BOOL), ir.Var("is_whole", BOOL)
    found = (
        AddressOf(address, replace(place, when=ir.TRUE)),
        ir.Let(exists, build.all_of(test for test in tests if test not in moving)),
        ir.Let(is_whole, build.all_of(at_ends)),
    )
    body = simplify_block((*side.body, *found), [address, exists, is_whole])
    if count == 1:
        return _Copy(body, address, exists, is_whole)
    definitions = Definitions(side.body, kernel.scalars)

    def slope(index: ir.Expr) -> int | None:
        form = definitions.form(index)
        return None if any(map(strides.variation.varies, form.without(along).terms)) else form.coefficient(along)

    slopes = [(slope(index), stride) for index, stride in zip(place.indices, place.memory.strides, strict=True)]
    is_contiguous = not place.path and [pair for pair in slopes if pair[0] != 0] == [(1, build.ONE)]
    are_intervals = all(isinstance(own, ir.Op) and own.name == "inside" and slope(own.args[0]) == 1 for own in moving)
    # All else, as a check is, runs just for the first element.
    rest = simplify_block(side.body)
    is_alone = not any(map(strides.variation.varies, used_in(rest))) and not any(
        var.mutable for var in variables_in(*place.indices) if strides.variation.varies(var)
    )
    return _Copy(body, address, exists, is_whole) if is_contiguous and are_intervals and is_alone else None


class _Share:
    """What a thread takes of its warp's lines, in pieces of some bytes."""

    def __init__(self, side: Operand, thread: ir.Expr, size: int) -> None:
        writer, pieces = side.writer, LINE // size
        self.elements, self.stride = size // side.size, WARP // pieces  # of a piece; from one of its lines to the next
        self.turns, self.depth = _lines_of_warp(side) // self.stride, side.depth
        warp, lane = (build.cast(build.op(name, thread, WARP), I64) for name in ("div", "mod"))
        self.line = writer.let("line", build.add(build.mul(warp, _lines_of_warp(side)), build.op("div", lane, pieces)))
        self.position = writer.let("position", build.mul(build.op("mod", lane, pieces), self.elements))
        self.step, self.spacing = (self.line, self.stride) if side.is_turned else (self.position, 1)

    def number(self, batch: ir.Expr, further: ir.Expr | int = 0) -> ir.Expr:
        """Of the thread's first step in a batch, or of a further one."""
        return build.add(build.add(build.mul(batch, self.depth), self.step), further)


def _lines_of_warp(side: Operand) -> int:
    return max(side.lines * WARP // side.writer.threads, WARP * CHUNK // LINE)


class Fetcher:
    def __init__(self, steps: Accumulation, side: Operand, odometer: Odometer | None) -> None:
        """Where there are several ranges, `odometer` stands at the first step of the batch that is being fetched."""
        self.steps, self.side, self.writer = steps, side, (writer := side.writer)
        self.own, self.ranges, self.last = side.factor.side, steps.ranges, side.factor.side.axes[-1]
        ranges, body = joined_ranges(writer.kernel, steps.ranges, self.own.body, self.own.values)
        if len(ranges) == 1 < len(steps.ranges) and side.factor.mask == ir.TRUE:
            self.own, self.ranges, odometer = replace(self.own, body=body), ranges, None
        along, count = self.last.var if side.is_turned else self.ranges[-1].var, CHUNK // side.size
        has_chunks = (not side.is_turned or side.sizes[self.last] >= count) and (side.size < 8 or _WIDE_F64)
        self.chunks = _copy_of(writer.kernel, self.own, along, count) if has_chunks else None
        self.singles = _copy_of(writer.kernel, self.own, along, 1) if side.size == 8 else None
        threads = side.lines // _lines_of_warp(side) * WARP
        self.takes_part = ir.TRUE if threads == writer.threads else build.op("lt", writer.thread, threads)
        self.wide, self.narrow = (_Share(side, writer.thread, size) for size in (CHUNK, max(4, side.size)))
        self.branches = {
            own: odometer and odometer.branching(own.step, own.spacing) for own in (self.wide, self.narrow)
        }

    def fetch(self, batch: ir.Expr, buffer: ir.Expr) -> None:
        writer, start = self.writer, self.writer.named("start", self.side.start_of(buffer))
        with writer.when(build.op("and", self.takes_part, self.steps.may_count(batch))):
            is_copied, copies = self._in_chunks(self.chunks, batch, start) if self.chunks else (ir.FALSE, ())
            with writer.into() as otherwise:
                share = self.narrow
                if self.chunks:  # or a compiler would keep this rare way's addresses in registers, and not the other's
                    writer.emit(Instruction.of("anew", writer.thread, result=(thread := ir.Var("thread", U32))))
                    writer.limits[thread] = 0, writer.threads - 1
                    share = _Share(self.side, thread, max(4, self.side.size))
                self._in_words(share, self._walk(self.narrow), batch, start)
            writer.emit(ir.If(is_copied, copies, otherwise.block))

    def _walk(self, share: _Share) -> Walk:
        if branch := self.branches[share]:
            odometer = branch()
            return lambda _: odometer.next()
        if len(self.steps.ranges) == 1:
            return self.steps.nearest
        (only,), last = self.ranges, build.sub(self.steps.end, 1)
        return lambda number: {only.var: self.writer.let("step", build.add(only.begin, build.op("min", number, last)))}

    def _in_chunks(self, copy: _Copy, batch: ir.Expr, start: ir.Expr) -> tuple[ir.Expr, ir.Block]:
        """Gives whether the warp can take them so, and the statements that do. A chunk exists wholly, or not at all."""
        writer, steps, side, share = self.writer, self.steps, self.side, self.wide
        tests = [steps.is_begun(batch), ir.TRUE if side.factor.mask == ir.TRUE else steps.all_count(batch)]
        own, walk_ = writer.let("own", side.offset(share.line, share.position)), self._walk(share)
        lines, chunks = range(0, share.turns * share.stride, share.stride), list[tuple[int, int, Values, ir.Expr]]()

        def is_whole(length: ir.Expr) -> ir.Expr:
            return build.op("eq", build.op("mod", length, share.elements), 0)

        # A chunk that does not exist takes the address of one that does, which is as well aligned as any.
        if side.is_turned:
            tests.append(is_whole(writer.spans[self.last].count))
            places = {at: self._places_from(build.add(share.position, at)) for at in range(0, side.length, side.depth)}
            for line in lines:
                counters = walk_(number := share.number(batch, line))
                exists = writer.let("exists", build.op("lt", number, steps.end))
                chunks += ((line, at, {**values, **counters}, exists) for at, values in places.items())
        else:
            exists = writer.let("exists", build.op("lt", share.number(batch), steps.end))
            counters = walk_(build.select(exists, share.number(batch), build.mul(batch, side.depth)))
            if len(self.ranges) > 1:
                tests.append(is_whole(steps.lengths[-1]))
            else:
                is_cut = build.op("gt", build.add(share.number(batch), share.elements), steps.end)
                tests.append(build.negate(build.op("and", exists, is_cut)))
            for line in lines:
                values = writer.nearest(side.offsets_of(build.add(share.line, line)))
                chunks.append((line, 0, {**values, **counters}, exists))
        block, addresses = list[ir.Statement](), list[ir.Expr]()
        for line, position, at, is_there in chunks:
            writer.emit(*(found := copy.at(at)).body)
            tests.append(found.is_whole)
            addresses.append(build.cast(found.address, U32))
            offset = build.add(start, side.moved(own, side.offset(build.const(line), build.const(position))))
            block.append(self._copied(found, offset, is_there, CHUNK))
        tests.append(build.op("eq", build.op("mod", reduce(partial(build.op, "or"), addresses), CHUNK), 0))
        writer.emit(Instruction.of("everywhere", build.all_of(tests), result=(holds := ir.Var("in_chunks", BOOL))))
        return holds, tuple(block)

    def _copied(self, found: _Copy, offset: ir.Expr, exists: ir.Expr, size: int) -> ir.Statement:
        exists = build.op("and", found.exists, exists if self.side.size < 8 else ir.TRUE)
        return Instruction.of("copy", self.side.room.buffers.address(offset), found.address, exists, size=size)

    def _places_from(self, first: ir.Expr) -> Values:
        """The axes' values where a chunk begins."""
        writer, offsets = self.writer, dict(self.side.offsets_of(first))
        exists = build.op("lt", offsets[self.last], writer.spans[self.last].count)
        offsets[self.last] = writer.let("place", build.select(exists, offsets[self.last], 0))
        return writer.nearest(offsets)

    def _in_words(self, share: _Share, walk_: Walk, batch: ir.Expr, start: ir.Expr) -> None:
        """A few lines at a time: first all their loads, and then their stores."""
        writer, side, body = self.writer, self.side, without_folds(self.own.body)
        loads = max(1, sum(isinstance(each, ir.Load) for each in walk(body))) * share.elements * side.panels
        together = min(share.turns, 1 << max(1, _IN_FLIGHT // loads).bit_length() - 1)
        positions = range(0, side.panels * side.depth, side.depth)

        def at_step(further: ir.Expr | int) -> tuple[Values, ir.Expr]:
            number = writer.named("step", share.number(batch, further))
            is_begun = ir.TRUE if self.steps.skipped == build.ZERO else build.op("ge", number, self.steps.skipped)
            return walk_(number), writer.named(
                "exists", build.op("and", is_begun, build.op("lt", number, self.steps.end))
            )

        def at_place(place: ir.Expr) -> Values:
            values = writer.nearest(side.offsets_of(place))
            return values | {axis.var: writer.named(axis.name, values[axis.var]) for axis in side.sizes}

        if side.is_turned:
            places = {
                at: [at_place(build.add(share.position, at + n)) for n in range(share.elements)] for at in positions
            }
        else:
            own_steps = list(map(at_step, range(share.elements)))
        turn, stores = ir.Var("turn", I64), list[ir.Statement]()
        with writer.into() as each:
            first = writer.let("line", build.mul(turn, together * share.stride))
            own = writer.let("own", side.offset(build.add(share.line, first), share.position))
            for line in range(0, together * share.stride, share.stride):
                if side.is_turned:
                    step = at_step(build.add(first, line))
                    words = {at: [(place, *step) for place in places[at]] for at in positions}
                else:
                    place = at_place(build.add(build.add(share.line, first), line))
                    words = {0: [(place, *step) for step in own_steps]}
                for at, word in words.items():
                    offset = build.add(start, side.moved(own, side.offset(build.const(line), build.const(at))))
                    stores.append(self._stored(body, offset, [({**a, **b}, exists) for a, b, exists in word]))
            writer.emit(*stores)
        if together == share.turns:
            writer.emit(*clone(each.block, {turn: build.ZERO}))
        else:
            writer.emit(Rolled(turn, build.ZERO, build.const(share.turns // together), each.block))

    def _stored(self, body: ir.Block, offset: ir.Expr, elements: list[tuple[Values, ir.Expr]]) -> ir.Statement:
        """Computes the elements of a word, and gives the statement that stores it."""
        writer, side, (value,) = self.writer, self.side, self.side.values
        if self.singles:
            writer.emit(*(found := self.singles.at(elements[0][0])).body)
            return self._copied(found, offset, ir.TRUE, side.size)
        word: ir.Expr = build.const(0, U32)
        for number, (values, exists) in enumerate(elements):
            *block, result = clone((*body, ir.Let(replace(value), value)), values)
            assert isinstance(result, ir.Let)
            writer.emit(*block)
            if side.size == 8:
                return ir.Store(side.element(offset), result.value)
            bits = build.cast(build.bitcast(result.value, value.type.word), U32)
            counts = build.op("and", exists, substitute(side.factor.mask, values))
            word = build.op("or", word, build.op("shl", build.select(counts, bits, 0), number * value.type.bits))
        return ir.Store(side.element(offset), build.bitcast(word, side.room.buffers.element))
