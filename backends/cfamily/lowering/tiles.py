"""Which tile a block works on, and where in it each thread stands. This is the kernel's side of `grid`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from math import prod

from krn.backends.cfamily.entry import BLOCK, BLOCKS, THREAD, Entry, grid_fields
from krn.backends.cfamily.grid import MAX_TILES, Grid, Machine
from krn.compiler import build, ir
from krn.compiler.interval_arithmetic import Interval, whole, within
from krn.compiler.intervals import interval
from krn.compiler.nest.model import WHOLE, Axis, Loop, Nest
from krn.compiler.writer import Writer
from krn.dsl.types import I32, I64, U32

Offsets = Mapping[Axis, ir.Expr]  # from a tile's origin; 0 for an axis that is left out


@dataclass(frozen=True)
class Span:
    """One axis of a tile: the offsets from `skipped` up to `count`, of which there is at least one."""

    origin: ir.Expr
    count: ir.Expr
    size: int  # `count` is at most this
    skipped: ir.Expr = build.ZERO
    multiple: int = 1  # that `origin` is one of
    is_multiple: ir.Expr = ir.TRUE  # or only where this holds, and then `count` is one too


class PhaseWriter(Writer):
    """Collects the statements of one phase, and knows the current tile."""

    def __init__(self, nest: Nest, machine: Machine, grid: Grid, phase: Loop, local_bytes: int) -> None:
        super().__init__()
        axes = phase.axes
        self.local_bytes = local_bytes  # that stages may still take
        self.matrix_bytes = (
            machine.matrices.local_bytes - machine.local_bytes if machine.matrices else 0
        )  # beyond those
        self.kernel, self.machine, self.grid, self._axes = nest.kernel, machine, grid, axes
        self.threads = grid.threads // grid.tiles_in_block  # that share a tile
        self.thread: ir.Expr = THREAD if self.threads > 1 else build.const(0, U32)
        self.min_blocks, self.shares_writes = 1, False
        self.prefetched = frozenset[ir.Memory]()
        self.repeats = bool(grid.max_blocks)  # whether a block may run what is being written more than once
        self.tile = ir.Var("tile", U32)
        self.limits = nest.limits | {
            THREAD: (0, grid.threads - 1),
            BLOCK: (0, (grid.max_blocks or MAX_TILES // grid.tiles_in_block) - 1),
            BLOCKS: (1, grid.max_blocks or MAX_TILES),
            self.tile: (0, MAX_TILES + grid.threads),
        }
        fields = self._fields = grid_fields(len(axes))
        self.limits |= {fields[f"shift{number}"]: (0, 31) for number in range(len(axes))}
        numbers = self._numbers()
        self.spans: dict[Axis, Span] = {}
        for number, (axis, size, multiple) in enumerate(zip(axes, grid.tile, grid.alignment, strict=True)):
            origin = build.add(fields[f"first{number}"], build.mul(numbers[number], size))
            self.spans[axis] = self._span(axis, origin, axis.end, size or self.max_length(axis), multiple)

    def _numbers(self) -> list[ir.Expr]:
        """The tile's number along each axis."""
        numbers: list[ir.Expr] = []
        rest: ir.Expr = self.tile
        for axis in range(len(self._axes) - 1, 0, -1):
            tiles, magic, shift = (self._fields[f"{name}{axis}"] for name in ("tiles", "magic", "shift"))
            quotient = self.let("tile", build.op("shr", build.add(build.op("mulhi", rest, magic), rest), shift))
            numbers.insert(0, build.sub(rest, build.mul(quotient, tiles)))
            rest = quotient
        return [build.cast(number, I64) for number in (rest, *numbers)]

    def max_length(self, axis: Axis) -> int:
        return max(1, interval(axis.length, self.limits)[1])

    def within(self, name: str, value: ir.Expr, limits: Interval) -> ir.Expr:
        """Names a value whose bounds are known, which lets it take 32 bits."""
        if limits[0] == limits[1]:
            return build.const(limits[0])
        named = self.named(name, value)
        if isinstance(value, ir.Op) and isinstance(named, ir.Var):
            self.limits[named] = limits
        return named

    def _span(self, axis: Axis, origin: ir.Expr, end: ir.Expr, size: int, multiple: int = 1) -> Span:
        low, high = self.limits[axis.var]
        origin = self.within(axis.name, origin, (max(low - multiple + 1, I64.lowest), high))
        count = self.within("count", build.op("min", build.sub(end, origin), size), (1, size))
        skipped = self.within("skipped", build.op("max", build.sub(axis.begin, origin), 0), (0, multiple - 1))
        return Span(origin, count, size, skipped, multiple)

    @contextmanager
    def _current(self, axis: Axis, span: Span) -> Iterator[None]:
        outer = self.spans
        self.spans = outer | {axis: span}
        yield
        self.spans = outer

    @contextmanager
    def often_aligned(self, axis: Axis, multiple: int) -> Iterator[None]:
        """Inside, a stage may take vectors along an axis where the tile happens to begin and end at such a multiple."""
        span = self.spans[axis]
        holds = build.op("eq", build.op("mod", build.op("or", span.origin, span.count), multiple), 0)
        with self._current(axis, replace(span, multiple=multiple, is_multiple=holds)):
            yield

    @contextmanager
    def _pieces(self, axis: Axis, origin: ir.Expr, count: ir.Expr, size: int, max_count: int) -> Iterator[None]:
        turns = self.within("turns", count if size == 1 else build.pieces(count, size), (0, -(-max_count // size)))
        self.repeats = True
        with self.counting(turns) as turn:
            offset = build.mul(turn, size)
            begin = self.within(axis.name, build.add(origin, offset), self.limits[axis.var])
            own = self.within("count", build.op("min", build.sub(count, offset), size), (1, size))
            with self._current(axis, Span(begin, own, size)):
                yield

    @contextmanager
    def loop(self, axis: Axis, size: int) -> Iterator[None]:
        """Runs what is written inside on each tile of a further axis."""
        longest = self.max_length(axis)
        if size != WHOLE and size < longest:
            with self._pieces(axis, axis.begin, axis.length, size, longest):
                yield
            return
        with (
            self.when(build.op("gt", axis.length, 0)),
            self._current(axis, self._span(axis, axis.begin, axis.end, longest)),
        ):
            yield

    @contextmanager
    def cut(self, sizes: Mapping[Axis, int]) -> Iterator[None]:
        """Runs what is written inside on each piece of the tile. No piece is longer than these sizes."""
        with ExitStack() as stack:
            for axis, size in sizes.items():
                span = self.spans[axis]
                if span.size > size:
                    begin, count = build.add(span.origin, span.skipped), build.sub(span.count, span.skipped)
                    stack.enter_context(self._pieces(axis, begin, count, size, span.size))
            yield

    @contextmanager
    def apart(self) -> Iterator[None]:
        """For rare code of the whole block that is short of registers: it gets its own copy of the tile's bounds.

        A compiler spills a value for all of its life, but cannot see that a collective gives the same one.
        """

        def copied(name: str, value: ir.Expr) -> ir.Expr:
            if isinstance(value, ir.Const) or not within(limits := interval(value, self.limits), whole(I32)):
                return value
            self.emit(ir.Collective(copy := ir.Var(name, I32), "max", build.cast(value, I32)))
            return self.within(name, build.cast(copy, I64), limits)

        outer = self.spans
        self.spans = {
            axis: replace(span, origin=copied(axis.name, span.origin), count=copied("count", span.count))
            for axis, span in outer.items()
        }
        yield
        self.spans = outer

    def positions(self, number: ir.Expr, counts: Mapping[Axis, int], numbers: int) -> tuple[Offsets, ir.Expr]:
        """Lays `numbers` threads out in row-major order. With whether this one has a place."""
        found, stride = {}, prod(counts.values())
        has_place = ir.TRUE if stride >= numbers else build.op("lt", number, stride)
        for axis, count in counts.items():
            wraps, stride = stride < numbers, stride // count
            place = build.op("div", number, stride)
            place = build.cast(build.op("mod", place, count) if wraps else place, I64)
            found[axis] = self.within("place", place, (0, count - 1))
        return found, has_place

    def offsets_in(self, place: ir.Expr, sizes: Mapping[Axis, int]) -> Offsets:
        """Of a place in a block, in row-major order."""
        if len(sizes) == 1:
            return dict.fromkeys(sizes, place)
        return self.positions(place, sizes, prod(sizes.values()))[0]

    def at(self, offsets: Offsets) -> dict[ir.Var, ir.Expr]:
        """The values of a stage's outer variables at one point, which may lie outside the tile."""
        values = {}
        for axis, span in self.spans.items():
            values[axis.var] = build.add(span.origin, offsets.get(axis, 0))
            values[axis.tile[0]] = build.add(span.origin, span.skipped)
            values[axis.tile[1]] = build.add(span.origin, span.count)
        return values

    def nearest(self, offsets: Offsets) -> dict[ir.Var, ir.Expr]:
        """As `at`, but never past the tile. What that point loads can be loaded without a test."""
        last = {axis: build.sub(self.spans[axis].count, 1) for axis in offsets}
        return self.at({axis: build.op("min", offset, last[axis]) for axis, offset in offsets.items()})

    def holds(self, offsets: Offsets) -> ir.Expr:
        """Whether the tile has a point at offsets that are not negative."""
        tests = []
        for axis, offset in offsets.items():
            span = self.spans[axis]
            if offset != build.ZERO or span.skipped != build.ZERO:
                tests.append(build.op("lt", offset, span.count))
            if span.skipped != build.ZERO:
                tests.append(build.op("ge", offset, span.skipped))
        return build.all_of(tests)

    def barrier(self) -> None:
        if self.threads > 1:
            self.emit(ir.Barrier())

    def entry(self, suffix: str) -> Entry:
        each, tiles = self.grid.tiles_in_block, self._fields["tiles"]
        first = build.add(build.mul(BLOCK, each), THREAD) if each > 1 else BLOCK
        work = (ir.If(build.op("lt", self.tile, tiles), self.draft.block),) if each > 1 else self.draft.block
        body: ir.Block = (ir.Let(self.tile, first), *work)
        if self.grid.max_blocks:
            turn, step = ir.Var("turn", U32), build.mul(BLOCKS, each)
            turns = build.add(build.op("div", build.sub(build.sub(tiles, 1), build.mul(BLOCK, each)), step), 1)
            tile = ir.Let(self.tile, build.add(first, build.mul(turn, step)))
            body = (ir.For(turn, build.const(0, U32), turns, (tile, *work)),)
        bounds = tuple((axis.begin, axis.end) for axis in self._axes)
        entry = Entry(suffix, self.grid, body, self.limits, self.min_blocks, bounds)
        return replace(entry, prefetched=self.prefetched, shares_writes=self.shares_writes)
