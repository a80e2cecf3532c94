"""Merges the threads' accumulators: within each block, and then in a second launch of one block. No atomics.

The loops stay rolled: they run once in a block, and a binned sum's merge is slow to compile.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import isqrt

from krn.backends.cfamily.entry import BLOCK, BLOCKS, SCRATCH, THREAD, WARP, Entry, Rolled, Shuffle, grid_fields
from krn.backends.cfamily.grid import Grid
from krn.backends.cfamily.lowering.sums import RunningSum, with_running_sums
from krn.backends.cfamily.unit import unsigned
from krn.compiler import build, ir
from krn.compiler.intervals import launch_limits
from krn.compiler.nest.order import fresh
from krn.compiler.reductions import accumulators
from krn.compiler.traverse import usual_statements
from krn.compiler.writer import Writer
from krn.dsl.types import I64, U32, U64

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

    def __init__(self, kernel: ir.Kernel, threads: int, max_blocks: int, *, shuffles: bool) -> None:
        """`threads` is the most that any entry has."""
        self.shuffles = shuffles
        self.kernel, self.totals = kernel, [total for each in kernel.accumulators for total in each.totals]
        row = len(self.totals)
        self.max_blocks = max(1, min(max_blocks, _SCRATCH_WORDS // (row * (threads + 1))))
        self.scratch_bytes = 8 * row * (threads + 1) * self.max_blocks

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
        limits = {THREAD: (0, threads - 1), BLOCK: (0, 0), partials: (0, self.max_blocks)}
        return Entry("finish", Grid(threads), body, launch_limits(self.kernel) | limits)

    def _word(self, row: ir.Expr, number: int) -> ir.Place:
        return ir.Place(SCRATCH, (build.add(build.mul(row, len(self.totals)), number),))

    def _store(self, row: ir.Expr) -> ir.Block:
        bits = (build.bitcast(total, unsigned(total.type)) if total.type.is_float else total for total in self.totals)
        return tuple(ir.Store(self._word(row, number), build.cast(each, U64)) for number, each in enumerate(bits))

    def _load(self, out: Writer, row: ir.Expr, when: ir.Expr = ir.TRUE) -> Iterator[ir.Expr]:
        for number, total in enumerate(self.totals):
            word = out.load("word", U64, replace(self._word(row, number), when=when))
            is_float = total.type.is_float
            yield (
                build.bitcast(build.cast(word, unsigned(total.type)), total.type)
                if is_float
                else build.cast(word, total.type)
            )

    def _merge_rows(self, begin: ir.Expr, end: ir.Expr, step: int) -> ir.For:
        out, turn = Writer(), ir.Var("turn", I64)
        values = list(self._load(out, build.add(begin, build.mul(turn, step))))
        turns = build.op("div", build.add(build.sub(end, begin), step - 1), step)
        return Rolled(turn, build.ZERO, turns, (*out.draft.block, *_merged(self.kernel.accumulators, values)))

    def _within_block(self, threads: int, then: ir.Block) -> ir.Block:
        """Merges all of the block's totals in thread 0, which goes on with `then`."""
        if threads == 1:
            return then
        first = build.add(build.mul(build.cast(BLOCK, I64), threads), self.max_blocks)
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
        """Each warp merges its threads' totals. Then the first one runs the same code on the warps' results."""
        steps = build.const(WARP.bit_length() - 1, U32)
        if warps == 1:
            return (self._butterfly(steps),)
        out, thread, level = Writer(), build.cast(THREAD, I64), ir.Var("level", U32)
        with out.when(build.op("eq", level, 1)):
            stored = self._store(build.add(first, build.op("div", thread, WARP)))
            out.emit(ir.If(build.op("eq", build.op("mod", THREAD, WARP), 0), stored), ir.Barrier())
            has_row = build.op("lt", THREAD, warps)
            starts = (start for each in self.kernel.accumulators for start in each.identity)
            for total, value, start in zip(
                self.totals, self._load(out, build.add(first, thread), has_row), starts, strict=True
            ):
                out.emit(ir.Assign(total, build.select(has_row, value, start)))
        later_steps = build.select(build.op("lt", THREAD, WARP), build.const((warps - 1).bit_length(), U32), 0)
        out.emit(self._butterfly(out.let("steps", build.select(build.op("eq", level, 0), steps, later_steps))))
        return (Rolled(level, build.const(0, U32), build.const(2, U32), out.draft.block),)

    def _butterfly(self, steps: ir.Expr) -> ir.For:
        step, others = ir.Var("step", U32), fresh(self.totals, mutable=False)
        distance = build.op("shl", build.const(1, U32), step)
        shuffles = (Shuffle.of(other, total, distance, WARP) for other, total in zip(others, self.totals, strict=True))
        return Rolled(step, build.const(0, U32), steps, (*shuffles, *_merged(self.kernel.accumulators, others)))

    def _results(self) -> ir.Block:
        return tuple(step for each in self.kernel.accumulators for step in accumulators.committed(each, each.totals))
