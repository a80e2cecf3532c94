"""How far from a piece's position its loads lie, along one axis of the grid."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

from krn.compiler import build, ir
from krn.compiler.program.fusion.binding import Bounds
from krn.compiler.program.fusion.stencils.pieces import Form, Piece
from krn.dsl.types import I64, Border

_ABOVE = {"gt": 1, "ge": 1, "eq": 0, "le": -1, "lt": -1}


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

    def wrapped_offset(self, index: ir.Expr, extent: ir.Expr, rule: Border | None) -> int | None:
        """Where the element is that many past the position, modulo the extent, and may lie at the other end.

        So it is with `border wrap`, and for an index that is proved inside and differs by multiples of the extent: as
        in `(i + N - 1) % N`, in `i == 0 ? N - 1 : i - 1`, or in `u[0] = u[N - 2]`.
        """
        form = self.piece.definitions.form
        if rule != "wrap" and (self.offset(index) is not None or (rule and not _operation(form(index), "mod"))):
            return None
        origin = form(self.piece.box[self.axis][0]) if self.piece.is_thin[self.axis] else form(self.var)
        return self._residue(form(index), origin, form(extent))

    def _residue(self, index: Form, origin: Form, extent: Form) -> int | None:
        form = self.piece.definitions.form
        if (operands := _operation(index, "mod")) and form(operands[1]) == extent:
            return self._residue(form(operands[0]), origin, extent)
        if operands := _operation(index, "select"):
            conditions = operands[0], build.negate(operands[0])
            found = set()
            for condition, arm in zip(conditions, map(form, operands[1:]), strict=True):
                only = self._only_position(condition, extent) if self.piece.definitions.is_fixed(*arm.terms) else None
                found.add(self._residue(arm, only or origin, extent))
            return found.pop() if len(found) == 1 else None
        gaps = (index - origin - extent * turns for turns in (0, 1, -1, 2))
        return min((gap.constant for gap in gaps if not gap.terms), key=abs, default=None)

    def _only_position(self, condition: ir.Expr, extent: Form) -> Form | None:
        """For which it holds, of those below the extent."""
        if not isinstance(condition, ir.Op) or condition.name not in _ABOVE or condition.args[0].type != I64:
            return None
        gap = self.piece.definitions.form(condition.args[0]) - self.piece.definitions.form(condition.args[1])
        if (sign := gap.coefficient(self.var)) not in (1, -1):
            return None
        side = _ABOVE[condition.name] * sign
        limit = gap.without(self.var) * -sign + side * (condition.name in ("lt", "gt"))
        return limit if not side or limit == (extent - 1 if side > 0 else Form({})) else None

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


def _operation(form: Form, name: str) -> tuple[ir.Expr, ...]:
    """Its operands, if it is nothing else."""
    match list(form.terms.items()):
        case [(ir.Op(op, operands), 1)] if op == name and not form.constant:
            return operands
    return ()
