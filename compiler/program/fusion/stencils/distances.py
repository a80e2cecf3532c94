"""How far from a piece's position its loads lie, along one axis of the grid."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

from krn.compiler import ir
from krn.compiler.program.fusion.binding import Bounds
from krn.compiler.program.fusion.stencils.pieces import Form, Piece


@dataclass(frozen=True)
class Ruler:
    piece: Piece
    axis: int
    var: ir.Var  # the position

    def offset(self, index: ir.Expr) -> int | None:
        """If it is a constant."""
        form = self.piece.definitions.form
        origins = (self.var, self.piece.box[self.axis][0])[: 1 + self.piece.is_thin[self.axis]]
        return next((gap.constant for origin in origins if not (gap := form(index) - form(origin)).terms), None)

    def wrapped_offset(self, index: ir.Expr, extent: ir.Expr, is_wrapped: bool) -> int | None:
        """Of an index that is taken modulo the extent: by its border, or as in `(i + N - 1) % N`."""
        form = self.piece.definitions.form
        match list(form(index).terms.items()):
            case [(ir.Op("mod", (dividend, divisor)), 1)] if not form(index).constant and form(divisor) == form(extent):
                index = dividend
            case _ if not is_wrapped:
                return None
        gaps = (form(index) - form(self.var) - form(extent) * turns for turns in (0, 1, -1, 2))
        return min((gap.constant for gap in gaps if not gap.terms), key=abs, default=None)

    def span(self, index: ir.Expr, domain: Bounds) -> tuple[float, float]:
        """The least and greatest offset, through `min`, `max` and `select`. They are infinite where not known."""
        return self._span(self.piece.definitions.form(index), domain)

    def _span(self, form: Form, domain: Bounds) -> tuple[float, float]:
        definitions = self.piece.definitions
        if form.terms == {self.var: 1}:
            return form.constant, form.constant
        if definitions.is_fixed(*form.terms):
            limits = [[form - definitions.form(end) for end in own] for own in (self.piece.box[self.axis], domain)]
            low = max((gap.constant + 1 for _, gap in limits if not gap.terms), default=-inf)
            return low, min((gap.constant for gap, _ in limits if not gap.terms), default=inf)
        match list(form.terms.items()):
            case [(ir.Op("min" | "max" | "select" as op, operands), 1)]:
                lows, highs = zip(*(self.span(operand, domain) for operand in operands[-2:]), strict=True)
                low, high = (max if op == "max" else min)(lows), (min if op == "min" else max)(highs)
                return low + form.constant, high + form.constant
        return -inf, inf
