"""Brings one side's batches into local memory. Each warp fills lines of its own, in the first way that applies.

1. An operand that is just a load, contiguous along the lines, is copied asynchronously in chunks of 16 bytes. The warp
   tests its addresses as it runs, so any strides, borders and gathered rows will do where they happen to be aligned.
2. An f64 that is just a load is copied asynchronously from anywhere.
3. Anything else is computed in registers, and stored by words.

Past the last step, and where a mask fails, halves and integers are zero.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from krn.backends.cfamily.entry import WARP, Instruction, Rolled
from krn.backends.cfamily.lowering.accumulation import Accumulation
from krn.backends.cfamily.lowering.matrices.copies import Copy
from krn.backends.cfamily.lowering.matrices.operands import CHUNK, LINE, Operand
from krn.backends.cfamily.lowering.odometer import Odometer
from krn.compiler import build, ir
from krn.compiler.nest.collapsing import joined_ranges
from krn.compiler.nest.order import without_folds
from krn.compiler.traverse import clone, substitute, walk
from krn.dsl.types import BOOL, I64, U32, U64

_IN_FLIGHT = 32  # loads of a thread
Values = Mapping[ir.Var, ir.Expr]
Walk = Callable[[ir.Expr], Values]  # from the numbers of a thread's steps in a batch, in order, to their counters


@dataclass(frozen=True)
class _Chunk:
    line: int  # from the thread's first
    position: int
    address: ir.Expr
    exists: ir.Expr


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


def _divides(divisor: int, number: ir.Expr) -> ir.Expr:
    return build.op("eq", build.op("mod", number, divisor), 0)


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
        has_chunks = not side.is_turned or side.sizes[self.last] >= count
        counter = self.ranges[0].var if len(self.ranges) == 1 else None
        self.chunks = Copy.of(writer.kernel, self.own, along, count, counter) if has_chunks else None
        self.singles = Copy.of(writer.kernel, self.own, along, 1, None) if side.size == 8 else None
        threads = side.lines // _lines_of_warp(side) * WARP
        self.takes_part = ir.TRUE if threads == writer.threads else build.op("lt", writer.thread, threads)
        self.wide, self.narrow = (_Share(side, writer.thread, size) for size in (CHUNK, max(4, side.size)))
        self.branches = {
            own: odometer and odometer.branching(own.step, own.spacing) for own in (self.wide, self.narrow)
        }
        self.first_chunks = self._first_chunks(self.chunks) if self.chunks else None

    def fetch(self, batch: ir.Expr, buffer: ir.Expr) -> None:
        writer, start = self.writer, self.writer.named("start", self.side.start_of(buffer))
        with writer.when(build.op("and", self.takes_part, self.steps.may_count(batch))):
            is_copied, copies = self._in_chunks(self.chunks, batch, start) if self.chunks else (ir.FALSE, ())
            with writer.into() as otherwise:
                share = self.narrow
                if self.chunks:  # or a compiler would keep this rare way's addresses in registers, and not the other's
                    writer.emit(
                        Instruction.of("anew", writer.thread, result=(thread := ir.Var("thread", U32)), type=U32)
                    )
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

    def _found(self, copy: Copy, counters: Callable[[int], Values]) -> tuple[list[_Chunk], list[ir.Expr]]:
        """The thread's chunks, and what must hold for them to be copied. `counters` are those of one of its lines.

        A place that does not exist takes the address of one that does, which is as well aligned as any.
        """
        writer, side, share, chunks, tests = self.writer, self.side, self.wide, [], []
        if side.is_turned:
            tests.append(_divides(share.elements, writer.spans[self.last].count))
            places = {at: self._places_from(build.add(share.position, at)) for at in range(0, side.length, side.depth)}
        for line in range(0, share.turns * share.stride, share.stride):
            if not side.is_turned:
                places = {0: writer.nearest(side.offsets_of(build.add(share.line, line)))}
            own = counters(line)
            for position, values in places.items():
                writer.emit(*(found := copy.at({**values, **own})).body)
                chunks.append(_Chunk(line, position, found.address, found.exists))
                tests.append(found.is_whole)
        return chunks, tests

    def _everywhere(self, tests: Sequence[ir.Expr], addresses: Iterable[ir.Expr]) -> ir.Expr:
        """Whether the tests hold and the addresses are aligned, in all of the warp."""
        low_bits = reduce(partial(build.op, "or"), (build.cast(address, U32) for address in addresses))
        holds = build.all_of([*tests, _divides(CHUNK, low_bits)])
        self.writer.emit(Instruction.of("everywhere", holds, result=(result := ir.Var("in_chunks", BOOL))))
        return result

    def _first_chunks(self, copy: Copy) -> tuple[list[_Chunk], ir.Expr] | None:
        """Those of batch 0, if the others' lie at equal distances; and whether all are aligned."""
        writer, share, (only, *_) = self.writer, self.wide, self.ranges
        if copy.step_bytes is None:
            return None
        chunks, tests = self._found(copy, lambda _: {only.var: only.begin})
        for number, chunk in enumerate(chunks):
            step = build.sub(share.number(build.ZERO, chunk.line * self.side.is_turned), self.steps.skipped)
            address = build.add(chunk.address, self._bytes(copy.step_bytes, step))
            writer.emit(kept := Instruction.of("anew", address, result=ir.Var("address", U64), type=U64))
            chunks[number] = replace(chunk, address=kept.var)
        distance = self._bytes(copy.step_bytes, build.const(self.side.depth))
        return chunks, self._everywhere(tests, [distance, *(chunk.address for chunk in chunks)])

    @staticmethod
    def _bytes(step_bytes: ir.Expr, steps: ir.Expr) -> ir.Expr:
        return build.mul(build.cast(step_bytes, U64), build.cast(steps, U64))

    def _in_chunks(self, copy: Copy, batch: ir.Expr, start: ir.Expr) -> tuple[ir.Expr, ir.Block]:
        """Gives whether the warp can take them so, and the statements that do. A chunk exists wholly, or not at all."""
        writer, steps, side, share = self.writer, self.steps, self.side, self.wide
        plain = [steps.is_begun(batch), ir.TRUE if side.factor.mask == ir.TRUE else steps.all_count(batch)]
        if len(self.ranges) > 1 and not side.is_turned:
            plain.append(_divides(share.elements, steps.lengths[-1]))
        elif not side.is_turned:
            is_full = build.op("le", build.mul(build.add(batch, 1), side.depth), steps.end)
            plain.append(build.op("or", is_full, _divides(share.elements, steps.end)))

        def exists(line: int) -> ir.Expr:
            return build.op("lt", share.number(batch, line * side.is_turned), steps.end)

        if self.first_chunks and copy.step_bytes is not None:
            further = writer.let("further", self._bytes(copy.step_bytes, build.mul(batch, side.depth)))
            chunks = [replace(chunk, address=build.add(chunk.address, further)) for chunk in self.first_chunks[0]]
            holds = self.first_chunks[1]
        else:
            walk_, first = self._walk(share), build.mul(batch, side.depth)
            own = {} if side.is_turned else walk_(build.select(exists(0), share.number(batch), first))
            chunks, tests = self._found(copy, lambda line: own or walk_(share.number(batch, line)))
            holds = self._everywhere(tests, (chunk.address for chunk in chunks))
        offset, copies = writer.let("own", side.offset(share.line, share.position)), list[ir.Statement]()
        for chunk in chunks:
            moved = side.moved(offset, side.offset(build.const(chunk.line), build.const(chunk.position)))
            is_there = build.op("and", chunk.exists, exists(chunk.line))
            copies.append(self._copied(build.add(start, moved), chunk.address, is_there, CHUNK))
        return build.all_of([holds, *plain]), tuple(copies)

    def _copied(self, offset: ir.Expr, address: ir.Expr, exists: ir.Expr, size: int) -> ir.Statement:
        return Instruction.of("copy", self.side.room.buffers.address(offset), address, exists, size=size)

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
            return self._copied(offset, found.address, found.exists, side.size)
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
