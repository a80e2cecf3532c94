"""Copies between two arrays that are contiguous along different axes, by squares that are transposed in registers."""

from __future__ import annotations

from dataclasses import dataclass, field

from krn.backends.cpu.lowering.plan import Lanes, index, let
from krn.backends.cpu.target import Target
from krn.compiler import build, ir
from krn.compiler.nest.model import Stage
from krn.compiler.nest.strides import Strides
from krn.compiler.traverse import defined_in, used_in, without_lines
from krn.dsl.layout import size_of

_MAX_SIDE = 16
Range = tuple[ir.Var, ir.Expr, ir.Expr]


@dataclass(frozen=True)
class Square(ir.For):
    """Two loops of `side` steps around a load that is contiguous in the inner one, and its store, in the outer."""

    side: int = field(kw_only=True)


def moves_of(stage: Stage) -> list[tuple[ir.Load, ir.Place]]:
    """If all that a stage does is to copy: each load, and where it goes. Their indices use nothing of the body."""
    body, own = without_lines(stage.body), defined_in(stage.body)
    loads = {each.var: each for each in body if isinstance(each, ir.Load)}
    stores = [each for each in body if isinstance(each, ir.Store)]
    if not stage.axes or not all(isinstance(each, ir.Let | ir.Load | ir.Store) for each in body):
        return []
    if {store.place.memory for store in stores} & {load.place.memory for load in loads.values()}:
        return []
    strides, known = Strides(body, stage.axes[-1].var), used_in(body) - own
    moves = []
    for store in stores:
        load = loads.get(store.value) if isinstance(store.value, ir.Var) else None
        source, place = load and strides.closed(load.place, known), strides.closed(store.place, known)
        if not (load and source and place):
            return []
        moves.append((ir.Load(load.var, source), place))
    return moves


def transposed(load: ir.Load, place: ir.Place, rows: Range, columns: Range, target: Target) -> ir.Block:
    """The load is contiguous along the columns, and the place along the rows.

    The last square on each axis overlaps the one before. A narrower tile is scattered.
    """
    (row, top, bottom), (column, left, right) = rows, columns
    move, side = (load, ir.Store(place, load.var)), min(_MAX_SIDE, target.vector_bytes // size_of(load.var.type))
    scattered = ir.For(row, top, bottom, (Lanes(column, left, right, move, lane=index("lane"), width=side),))
    numbers, corner = (index("row"), index("column")), list[ir.Statement]()
    first_row, first_column = (
        let(corner, "first", build.op("min", build.add(begin, build.mul(number, side)), build.sub(end, side)))
        for number, (_, begin, end) in zip(numbers, (rows, columns), strict=True)
    )
    inner = ir.For(column, first_column, build.add(first_column, side), move)
    squares: ir.Block = (*corner, Square(row, first_row, build.add(first_row, side), (inner,), side=side))
    for number, (_, begin, end) in zip(reversed(numbers), (columns, rows), strict=True):
        squares = (ir.For(number, build.ZERO, build.pieces(build.sub(end, begin), side), squares),)
    is_wide = build.op("ge", build.op("min", build.sub(bottom, top), build.sub(right, left)), side)
    return (ir.If(is_wide, squares, (scattered,)),)
