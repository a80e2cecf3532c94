"""Runs a segment of one row of a stage: whole vectors in the middle, and masked ones at its ends and on a border."""

from __future__ import annotations

from functools import partial

from krn.backends.cpu.lowering.guards import RowLimit
from krn.backends.cpu.lowering.in_place import without_invariant_loads
from krn.backends.cpu.lowering.outputs import Output
from krn.backends.cpu.lowering.plan import Lanes, index, let
from krn.backends.cpu.lowering.prefetching import Prefetch, with_gathered_rows, with_prefetches
from krn.backends.cpu.lowering.reductions import Totals
from krn.backends.cpu.lowering.widths import Widths
from krn.backends.cpu.target import Target
from krn.compiler import build, ir
from krn.compiler.linear import linear
from krn.compiler.nest.model import Axis, Bounds, Stage
from krn.compiler.nest.strides import Stride, Strides, buffer_accesses
from krn.compiler.traverse import map_place, substitute
from krn.dsl.layout import size_of

_MIN_ALIGNED_VECTORS = 16  # a shorter row loses more by its masked start than it gains
_BORDER_WIDTH = 4  # a border is thin, and each lane may gather


class Segments:
    """The other axes' variables are defined where these blocks run."""

    def __init__(
        self,
        kernel: ir.Kernel,
        stage: Stage,
        along: Axis,
        *,
        limits: list[RowLimit],
        widths: Widths,
        output: Output | None,
        totals: Totals,
        target: Target,
    ) -> None:
        self.target = target
        self.kernel = kernel
        self.stage = stage
        self.along = along
        self.limits = limits
        self.widths = widths
        self.output = output if widths.whole else None
        self.totals = totals
        self.known = {*kernel.scalars, *(axis.var for axis in stage.axes)}

    @property
    def overhang(self) -> int:
        """How much further than asked a segment may reach."""
        return self.output.per_line - 1 if self.output else 0

    def between(self, first: ir.Expr, last: ir.Expr) -> ir.Block:
        """The offsets are from the row's start. With an output, both move on to a cache line, so none is shared."""
        along, block = self.along, list[ir.Statement]()
        phase: ir.Expr = build.ZERO
        period: ir.Expr = build.ONE
        if output := self.output:
            is_long = build.op("ge", along.length, _MIN_ALIGNED_VECTORS * self.widths.widest)
            aligns = let(block, "aligns", build.op("or", output.streams, is_long))
            distance = substitute(output.to_next_line(), {along.var: along.begin})
            phase = let(block, "phase", build.select(aligns, distance, 0))
            # Only a streamed store needs its whole line, and a border that reaches the next is costly.
            vector = min(output.per_line, self.widths.masked) if self.stage.interior else output.per_line
            period = build.select(aligns, build.select(output.streams, output.per_line, vector), period)

        def position(offset: ir.Expr) -> ir.Expr:
            return build.add(along.begin, build.op("min", build.add(offset, phase), along.length))

        begin = let(block, "begin", build.select(build.op("gt", first, 0), position(first), along.begin))
        end = let(block, "end", position(last))
        for limit in self.limits:
            bound = let(block, "bound", build.clamp(limit.bound, begin, end))
            begin, end = (begin, bound) if limit.is_end else (bound, end)
        if not self.widths.whole:
            return (*block, self.lanes(self.fetching(self.stage.body), begin, end, self.widths.masked))
        low, high = self.inside(block, begin, end)
        if border_width := self.border_width():
            # The ends of the interior then fill up the border's vectors, and need no code of their own.
            filled = build.add(begin, build.mul(build.pieces(build.sub(low, begin), border_width), border_width))
            low = let(block, "low", build.select(build.op("eq", period, 1), build.op("min", filled, high), low))
        skipped = build.op("and", build.sub(build.add(along.begin, phase), low), build.sub(period, 1))
        entry = let(block, "entry", build.add(low, build.op("min", skipped, build.sub(high, low))))
        block += self.next_ends(begin, end)
        body, whole = self.stage.usual_body, self.widths.whole
        tail = let(block, "tail", build.sub(high, build.op("and", build.sub(high, entry), whole - 1)))
        invariant, rest = without_invariant_loads(body, along.var, self.known)
        vectors = self.lanes(self.fetching(rest), entry, tail, whole, whole=True)
        block.append(ir.If(build.op("lt", entry, tail), (*invariant, vectors)) if invariant else vectors)
        if border_width:
            return (*block, self.both_sides(self.stage.body, (begin, entry), (tail, end), border_width))
        block.append(self.both_sides(body, (low, entry), (tail, high), self.widths.masked))
        if self.stage.interior:
            width = min(self.widths.masked, _BORDER_WIDTH)
            block.append(self.both_sides(self.stage.body, (begin, low), (high, end), width))
        return tuple(block)

    def border_width(self) -> int | None:
        """If the border only masks its accesses, as `border zero` does, and the processor can."""
        if not self.stage.interior or not self.target.has("avx"):
            return None
        strides, var = Strides(self.stage.body, self.along.var), self.along.var
        for access, _ in buffer_accesses(self.stage.body):
            terms = (term for at in access.place.indices for term in linear(strides.inlined(at)).terms)
            is_affine = all(term is var or not strides.variation.varies(term) for term in terms)
            has_masks = self.target.has_mask_registers or size_of(access.place.memory.element) >= 4
            if not (is_affine and has_masks and strides.of(access.place) in (Stride.ZERO, Stride.UNIT)):
                return None
        return self.widths.masked

    def fetching(self, body: ir.Block) -> ir.Block:
        # AMD's own prefetcher does better with one long row when it is left alone, unless a binned sum holds up loads.
        is_binned = any(isinstance(own, ir.BinnedSum) for own in self.kernel.accumulators)
        if self.widths.masked == 1 or (self.target.is_amd and len(self.stage.axes) == 1 and not is_binned):
            return body
        body = with_gathered_rows(body, self.along.var)
        return with_prefetches(body, self.along.var, self.known, {axis.var for axis in self.stage.axes})

    def inside(self, block: list[ir.Statement], begin: ir.Expr, end: ir.Expr) -> Bounds:
        """The part of a segment that the interior's body may run."""
        if not self.stage.interior:
            return begin, end
        bounds = dict(zip((axis.var for axis in self.stage.axes), self.stage.interior.bounds, strict=True))
        first, last = bounds.pop(self.along.var)
        row_is_inside = build.all_of(
            build.op("and", build.op("le", low, var), build.op("lt", var, high)) for var, (low, high) in bounds.items()
        )
        low = let(block, "low", build.select(row_is_inside, build.clamp(first, begin, end), end))
        return low, let(block, "high", build.clamp(last, low, end))

    def next_ends(self, begin: ir.Expr, end: ir.Expr) -> ir.Block:
        """A row's first and last lines are only partly stored, so they must be read even where the rest streams."""
        outer = [axis.var for axis in self.stage.axes if axis is not self.along]
        if not (self.output and self.output.streamed and outer):
            return ()
        places = (
            map_place(
                self.output.place, partial(substitute, values={self.along.var: at, outer[-1]: build.add(outer[-1], 2)})
            )
            for at in (begin, end)
        )
        return (ir.If(self.output.streams, tuple(Prefetch(index("ahead"), place) for place in places)),)

    def both_sides(self, body: ir.Block, left: Bounds, right: Bounds, width: int) -> ir.For:
        """Runs two ranges in a loop of two turns, so that the body is compiled once."""
        side = index("side")
        begin, end = (build.select(build.op("eq", side, 0), *bounds) for bounds in zip(left, right, strict=True))
        return ir.For(side, build.ZERO, build.const(2), (self.lanes(body, begin, end, width),))

    def lanes(self, body: ir.Block, begin: ir.Expr, end: ir.Expr, width: int, whole: bool = False) -> Lanes:
        body, lane = self.totals.around(body), self.totals.lane
        return Lanes(self.along.var, begin, end, body, lane=lane, width=width, whole=whole, mask_bits=self.widths.bits)
