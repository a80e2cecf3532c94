"""Runs a stretch of one row: whole vectors in the middle, and masked ones at its ends and on a border."""

from __future__ import annotations

from krn.backends.cpu.schedule.outputs import Output
from krn.backends.cpu.schedule.plan import Lanes, clamp, extent_of, index, let, usual_body
from krn.backends.cpu.schedule.prefetching import with_prefetches
from krn.backends.cpu.schedule.reductions import Totals
from krn.backends.cpu.schedule.widths import Widths
from krn.compiler import build, ir
from krn.compiler.traverse import substitute

_MIN_ALIGNED_VECTORS = 16  # a shorter row loses more by its masked start than it gains


class Stretches:
    """The other axes' variables are defined where these blocks run."""

    def __init__(self, kernel: ir.Kernel, along: ir.Axis, widths: Widths, output: Output | None) -> None:
        self.kernel = kernel
        self.along = along
        self.widths = widths
        self.output = output if widths.whole else None
        self.totals = Totals(kernel.accumulators, index("lane"), widths.widest)

    @property
    def overhang(self) -> int:
        """How much further than asked a stretch may reach."""
        return self.output.per_line - 1 if self.output else 0

    def between(self, first: ir.Expr, last: ir.Expr) -> ir.Block:
        """The offsets are from the row's start. Both move on to a cache line, so that no two stretches share one."""
        along, block = self.along, list[ir.Statement]()
        phase: ir.Expr = build.ZERO
        period: ir.Expr = build.const(self.widths.masked)
        if output := self.output:
            is_long = build.op("ge", extent_of(along), _MIN_ALIGNED_VECTORS * self.widths.widest)
            aligns = let(block, "aligns", build.op("or", output.streams, is_long))
            distance = substitute(output.to_next_line(), {along.var: along.part_begin})
            phase = let(block, "phase", build.select(aligns, distance, 0))
            period = build.select(aligns, output.per_line, period)

        def position(offset: ir.Expr) -> ir.Expr:
            return build.add(along.part_begin, build.op("min", build.add(offset, phase), extent_of(along)))

        begin = let(block, "begin", build.select(build.op("gt", first, 0), position(first), along.part_begin))
        end = let(block, "end", position(last))
        if not self.widths.whole:
            body = with_prefetches(self.kernel, self.kernel.body, along.var)
            return (*block, self.lanes(body, begin, end, self.widths.masked))
        low, high = self.inside(block, begin, end)
        skipped = build.op("and", build.sub(build.add(along.part_begin, phase), low), build.sub(period, 1))
        entry = let(block, "entry", build.add(low, build.op("min", skipped, build.sub(high, low))))
        return (*block, *self.middle_and_ends(begin, entry, high, end, self.widths.whole))

    def inside(self, block: list[ir.Statement], begin: ir.Expr, end: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """The part of a stretch that the interior's body may run."""
        if not self.kernel.interior:
            return begin, end
        bounds = dict(zip((axis.var for axis in self.kernel.axes), self.kernel.interior.bounds, strict=True))
        first, last = bounds.pop(self.along.var)
        row_is_inside = build.all_of(
            build.op("and", build.op("le", low, var), build.op("lt", var, high)) for var, (low, high) in bounds.items()
        )
        low = let(block, "low", build.select(row_is_inside, clamp(first, begin, end), end))
        return low, let(block, "high", clamp(last, low, end))

    def middle_and_ends(self, begin: ir.Expr, entry: ir.Expr, high: ir.Expr, end: ir.Expr, width: int) -> ir.Block:
        interior, block, reached = self.kernel.interior, list[ir.Statement](), entry
        # A border's body is slow, so it gets no vector that the interior's can take.
        for each in dict.fromkeys((width, self.widths.masked) if interior else (width,)):
            tail = let(block, "tail", build.sub(high, build.op("and", build.sub(high, reached), each - 1)))
            body = with_prefetches(self.kernel, usual_body(self.kernel), self.along.var)
            block.append(self.lanes(body, reached, tail, each, whole=True))
            reached = tail
        if not (interior or self.output):
            return (*block, self.lanes(self.kernel.body, reached, end, self.widths.masked))
        side = index("side")
        is_left = build.op("eq", side, 0)
        bounds = build.select(is_left, begin, reached), build.select(is_left, entry, end)
        return (
            *block,
            ir.For(side, build.ZERO, build.const(2), (self.lanes(self.kernel.body, *bounds, self.widths.masked),)),
        )

    def lanes(self, body: ir.Block, begin: ir.Expr, end: ir.Expr, width: int, whole: bool = False) -> Lanes:
        body, lane = self.totals.around(body), self.totals.lane
        return Lanes(self.along.var, begin, end, body, lane=lane, width=width, whole=whole, mask_bits=self.widths.bits)
