"""Merges the threads' accumulators: within each block, and then in a second launch of one block. No atomics."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import isqrt

from krn.backends.cfamily.entry import BLOCK, BLOCKS, SCRATCH, THREAD, WARP, Entry, Shuffle, grid_fields
from krn.backends.cfamily.grid import Grid
from krn.backends.cfamily.lowering.sums import RunningSum, with_running_sums
from krn.backends.cfamily.unit import unsigned
from krn.compiler import build, ir
from krn.compiler.intervals import launch_limits
from krn.compiler.nest.order import distances, fresh
from krn.compiler.reductions import accumulators
from krn.compiler.traverse import usual_statements
from krn.compiler.writer import Writer
from krn.dsl.types import I64, U64

_SCRATCH_WORDS = 1 << 22  # fewer blocks run if they would need more


def _assigned(kernel: ir.Kernel) -> list[ir.Accumulator]:
    return [each for each in kernel.accumulators if not isinstance(each, ir.BinnedSum)]


def totals_of(kernel: ir.Kernel) -> list[ir.Var]:
    """Those that a work-item assigns."""
    return [total for accumulator in _assigned(kernel) for total in accumulator.totals]


def started(kernel: ir.Kernel, totals: Sequence[ir.Var]) -> ir.Block:
    """Defines another set of `totals_of(kernel)`."""
    identities = (value for accumulator in _assigned(kernel) for value in accumulator.identity)
    return tuple(ir.Let(total, value) for total, value in zip(totals, identities, strict=True))


def has_effect(kernel: ir.Kernel, block: ir.Block) -> bool:
    """Whether it would show if several threads ran this part of one work-item."""
    totals = totals_of(kernel)
    return any(
        (isinstance(each, ir.Store | ir.Atomic | ir.Reduce) and each.place.memory.space != ir.Space.PRIVATE)
        or (isinstance(each, ir.Assign) and each.var in totals)
        for each in usual_statements(block)
    )


def merged(kernel: ir.Kernel, values: Sequence[ir.Expr]) -> ir.Block:
    """Merges such a set into the kernel's own."""
    return _merged(_assigned(kernel), values)


def _merged(each: Sequence[ir.Accumulator], values: Sequence[ir.Expr]) -> ir.Block:
    rest = iter(values)
    blocks = (accumulators.merged(own, own.totals, [next(rest) for _ in own.totals]) for own in each)
    return tuple(statement for block in blocks for statement in block)


class Merging:
    """Scratch memory has a row of words for each block's result, and then one for each thread."""

    def __init__(self, kernel: ir.Kernel, threads: int, most_blocks: int, *, shuffles: bool) -> None:
        """`threads` is the most that any entry has."""
        self.shuffles = shuffles
        self.kernel, self.totals = kernel, [total for each in kernel.accumulators for total in each.totals]
        row = len(self.totals)
        self.most_blocks = max(1, min(most_blocks, _SCRATCH_WORDS // (row * (threads + 1))))
        self.scratch_bytes = 8 * row * (threads + 1) * self.most_blocks

    def around(self, entry: Entry) -> Entry:
        last = ir.If(build.op("eq", BLOCKS, 1), self._results(), self._store(build.cast(BLOCK, I64)))
        binned = [each for each in self.kernel.accumulators if isinstance(each, ir.BinnedSum)]
        out, sums = Writer(), {each.terms: RunningSum.of(each.form, each.terms.name) for each in binned}
        out.emit(*started(self.kernel, totals_of(self.kernel)), *(let for own in sums.values() for let in own.start))
        out.emit(*with_running_sums(entry.body, sums))
        for each in binned:
            out.emit(*map(ir.Let, each.totals, sums[each.terms].words(out)))
        return replace(entry, body=(*out.draft.block, *self._within_block(entry.grid.threads, (last,))))

    def finish(self, threads: int) -> Entry:
        partials = grid_fields(0)["partials"]
        rows = self._merge_rows(build.cast(THREAD, I64), build.cast(partials, I64), threads)
        start = (let for each in self.kernel.accumulators for let in map(ir.Let, each.totals, each.identity))
        body = (*start, rows, *self._within_block(threads, self._results()))
        limits = {THREAD: (0, threads - 1), BLOCK: (0, 0), partials: (0, self.most_blocks)}
        return Entry("finish", Grid(threads), body, launch_limits(self.kernel) | limits)

    def _word(self, row: ir.Expr, number: int) -> ir.Place:
        return ir.Place(SCRATCH, (build.add(build.mul(row, len(self.totals)), number),))

    def _store(self, row: ir.Expr) -> ir.Block:
        bits = (build.bitcast(total, unsigned(total.type)) if total.type.is_float else total for total in self.totals)
        return tuple(ir.Store(self._word(row, number), build.cast(each, U64)) for number, each in enumerate(bits))

    def _merge_rows(self, begin: ir.Expr, end: ir.Expr, step: int) -> ir.For:
        turn = ir.Var("turn", I64)
        row = build.add(begin, build.mul(turn, step))
        loads = [ir.Load(ir.Var("word", U64), self._word(row, number)) for number in range(len(self.totals))]
        values = [
            build.bitcast(build.cast(load.var, unsigned(total.type)), total.type)
            if total.type.is_float
            else build.cast(load.var, total.type)
            for load, total in zip(loads, self.totals, strict=True)
        ]
        turns = build.op("div", build.add(build.sub(end, begin), step - 1), step)
        return ir.For(turn, build.ZERO, turns, (*loads, *_merged(self.kernel.accumulators, values)))

    def _within_block(self, threads: int, then: ir.Block) -> ir.Block:
        """Merges all of the block's totals in thread 0, which goes on with `then`."""
        if threads == 1:
            return then
        first = build.add(build.mul(build.cast(BLOCK, I64), threads), self.most_blocks)
        if self.shuffles and threads % WARP == 0:
            return (*self._by_warps(first, threads // WARP), ir.If(build.op("eq", THREAD, 0), then))
        own, run = build.add(first, build.cast(THREAD, I64)), isqrt(threads)
        columns = (self._merge_rows(build.add(own, run), build.add(first, threads), run), *self._store(own))
        return (
            *self._store(own),
            ir.Barrier(),
            ir.If(build.op("lt", THREAD, run), columns),
            ir.Barrier(),
            ir.If(build.op("eq", THREAD, 0), (self._merge_rows(build.add(first, 1), build.add(first, run), 1), *then)),
        )

    def _by_warps(self, first: ir.Expr, warps: int) -> ir.Block:
        """Only each warp's result passes through a row."""

        def butterfly(lanes: int) -> Iterator[ir.Statement]:
            for distance in distances(1 << (lanes - 1).bit_length()):
                others = fresh(self.totals, mutable=False)
                for other, total in zip(others, self.totals, strict=True):
                    yield Shuffle(other, "add", total, lanes=WARP, distance=distance)
                yield from _merged(self.kernel.accumulators, others)

        if warps == 1:
            return tuple(butterfly(WARP))
        thread = build.cast(THREAD, I64)
        stored = self._store(build.add(first, build.op("div", thread, WARP)))
        starts = (start for each in self.kernel.accumulators for start in each.identity)
        row = self._merge_rows(build.add(first, thread), build.add(first, warps), WARP)
        return (
            *butterfly(WARP),
            ir.If(build.op("eq", build.op("mod", THREAD, WARP), 0), stored),
            ir.Barrier(),
            ir.If(build.op("lt", THREAD, WARP), (*map(ir.Assign, self.totals, starts), row, *butterfly(warps))),
        )

    def _results(self) -> ir.Block:
        return tuple(step for each in self.kernel.accumulators for step in accumulators.committed(each, each.totals))
