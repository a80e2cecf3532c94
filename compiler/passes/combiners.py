"""Decides which folds by a user's function may be reordered.

No later pass sees a fold's `Combiner`, so it must come down to arithmetic and branches. With a function that loops,
reads a table or may fault, the fold is a plain loop.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from krn.compiler import ir
from krn.compiler.passes.trips import expand_trips
from krn.compiler.traverse import map_bodies, rewrite, walk


def prepare_combiners(kernel: ir.Kernel, prepare: Callable[[ir.Kernel], ir.Kernel]) -> ir.Kernel:
    combiners: dict[int, ir.Combiner | None] = {}  # all the ranges of a fold have one

    def prepared(combiner: ir.Combiner) -> ir.Combiner | None:
        body = expand_trips(prepare(replace(kernel, body=combiner.body, accumulators=()))).body
        body = rewrite(body, lambda each: () if isinstance(each, ir.Line) else (each,))
        is_plain = all(isinstance(each, ir.Let | ir.Assign | ir.If) for each in walk(body))
        return replace(combiner, body=body) if is_plain else None

    def marked(loop: ir.Statement) -> ir.Block:
        if not isinstance(loop, ir.For) or not loop.fold or not loop.fold.combiner:
            return (loop,)
        if (key := id(loop.fold.combiner)) not in combiners:
            combiners[key] = prepared(loop.fold.combiner)
        combiner = combiners[key]
        return (replace(loop, fold=replace(loop.fold, combiner=combiner) if combiner else None),)

    return map_bodies(kernel, lambda block: rewrite(block, marked))
