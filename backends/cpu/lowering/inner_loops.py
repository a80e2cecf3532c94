"""Lanes inside one point of a stage, for the loops that are bound to them. All other folds become plain loops."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace

from krn.backends.cpu.lowering.functions import expand_functions
from krn.backends.cpu.lowering.plan import Lanes, index
from krn.backends.cpu.lowering.prefetching import with_each_prefetched
from krn.backends.cpu.lowering.reductions import Totals
from krn.backends.cpu.lowering.widths import choose_widths, row_lanes
from krn.backends.cpu.target import Target
from krn.compiler import ir
from krn.compiler.nest.interleaving import Shares, interleaved
from krn.compiler.nest.order import by_runs, fold_of, in_order, in_rotation, is_exact, without_folds
from krn.compiler.traverse import assigned_in, clone, exits_of, map_blocks, size, variables_in

_MAX_PEELED_STATEMENTS = 400
_MAX_ROTATED = 8  # lanes
NewTotals = Callable[[tuple[ir.Accumulator, ...], int], Totals]  # for lanes of some width


class InnerLoops:
    def __init__(self, kernel: ir.Kernel, bound: Container[str], new_totals: NewTotals, target: Target) -> None:
        self._kernel, self._bound, self._new_totals, self._target = kernel, bound, new_totals, target

    def lowered(self, body: ir.Block) -> ir.Block:
        return expand_functions(self._block(body), self._kernel, self._target)

    def _block(self, block: ir.Block) -> ir.Block:
        return tuple(new for old in block for new in self._statement(old))

    def _statement(self, loop: ir.Statement) -> ir.Block:
        if isinstance(loop, ir.For) and loop.var.name in self._bound:
            return self._fold(loop) if loop.fold else (self._independent(loop),)
        if isinstance(loop, ir.For) and loop.fold:
            rotates = 1 < loop.fold.order.lanes <= _MAX_ROTATED and loop.fold.op in ("add", "mul")
            if rotates and not is_exact(loop.fold) and not exits_of(loop.body):
                return self._block(by_runs(loop, in_rotation))
            return self._block(in_order(loop))
        return (map_blocks(loop, self._block),)

    def _fold(self, loop: ir.For) -> ir.Block:
        fold = fold_of(loop)
        width = row_lanes(fold) if is_exact(fold) else fold.order.lanes
        if fold.op in ("argmin", "argmax"):
            width = min(width, 32 * self._target.vector_bytes // max(own.type.bits for own in fold.totals))

        scalars = set(self._kernel.scalars)
        fixed = scalars if variables_in(loop.begin, loop.end) <= scalars else set()

        def in_lanes(run: ir.For, shares: Shares) -> ir.Block:
            shares = replace(shares, merge=expand_functions(shares.merge, self._kernel, self._target))
            body = with_each_prefetched(without_folds(run.body), run.var, fixed)
            lanes = Lanes(run.var, run.begin, run.end, body, lane=index("lane"), width=width, shares=shares)
            peels = not fold.ragged and size(body) <= _MAX_PEELED_STATEMENTS
            return (replace(lanes, is_ragged=fold.ragged, peels=peels, mask_bits=max(32, fold.totals[0].type.bits)),)

        return interleaved(loop, in_lanes)

    def _independent(self, loop: ir.For) -> Lanes:
        body = expand_functions(without_folds(loop.body), self._kernel, self._target)
        widths = choose_widths(body, loop.var, self._target)
        # These lanes get totals of their own, beside those of the code around them.
        updated = [own for own in self._kernel.accumulators if assigned_in(body) & {*own.totals}]
        renamed = {total: replace(total) for own in updated for total in own.totals}
        accumulators = tuple(
            replace(own, totals=tuple(map(renamed.__getitem__, own.totals)), merge=clone(own.merge, renamed))
            for own in updated
        )
        totals = self._new_totals(accumulators, widths.widest)
        body = totals.around(clone(body, renamed) if renamed else body)
        lanes = Lanes(loop.var, loop.begin, loop.end, body, lane=totals.lane, width=widths.widest)
        return replace(lanes, peels=widths.whole is not None, mask_bits=widths.bits)
