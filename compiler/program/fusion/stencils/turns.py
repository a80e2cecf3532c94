"""A loop's variable in a tiled launch: the kernel computes what depends on it, and the host tests all turns at once."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

from krn.compiler import build, ir
from krn.compiler.formula import Formula, bounds, describe, names_in, operands_of, substituted
from krn.compiler.nest.model import Refused
from krn.compiler.program.facts import Facts, exact, joined, op_of, parts_of
from krn.compiler.program.fusion.binding import Names
from krn.compiler.signature import SMALL
from krn.dsl.arithmetic import COMPARISONS
from krn.dsl.types import BOOL, I64, SCALARS, Scalar

# The host's untyped operations, by the type in which a kernel gets the same wherever the result fits an i64.
_EXACT = dict.fromkeys(("add", "sub", "mul", *COMPARISONS), I64) | {"and": BOOL, "or": BOOL}


@dataclass(frozen=True)
class Counter:
    """The host makes sure that it stays within ±2^30."""

    name: str
    low: Formula  # its least and greatest value
    high: Formula

    def expression(self, formula: Formula, type_: Scalar, value: ir.Expr, names: Names) -> ir.Expr:
        """The formula in a kernel, where the variable has an i64 `value`."""
        if self.name not in names_in(formula):
            return names.scalar(formula, type_)
        if not isinstance(formula, tuple):
            return build.cast(value, type_)
        if formula[0] == "typed":
            op, own = formula[1], SCALARS[formula[2]]
        elif formula[0] in _EXACT:
            op, own = formula[0], _EXACT[formula[0]]
        elif formula[0] == "select":
            pairs = zip(operands_of(formula), (BOOL, type_, type_), strict=True)
            return build.op("select", *(self.expression(part, wanted, value, names) for part, wanted in pairs))
        else:
            raise Refused(f"takes {describe(formula)}, which a kernel cannot compute")
        types = [own, I64] if op in ("shl", "shr") else [own] * len(operands_of(formula))
        first, *rest = (self.expression(*pair, value, names) for pair in zip(operands_of(formula), types, strict=True))
        if op == "cast":
            return build.cast(first, type_)
        if formula[0] == "typed":
            return build.cast(build.op(op, first, *rest), type_)
        for other in rest:
            first = build.op(op, first, other)
        return build.cast(first, type_)

    def where(self, condition: Formula) -> Counter:
        """It has at least the values for which the condition holds."""
        op, parts = op_of(condition), parts_of(condition)
        if op == "and":
            return reduce(Counter.where, parts, self)
        if op not in ("lt", "le", "gt", "ge", "eq") or self.name not in parts:
            return self
        is_first = parts[0] == self.name
        if self.name in names_in(limit := parts[is_first]):
            return self
        is_strict, is_upper = int(op in ("lt", "gt")), (op in ("lt", "le")) == is_first
        low = ("max", self.low, ("add", limit, is_strict)) if op == "eq" or not is_upper else self.low
        high = ("min", self.high, ("sub", limit, is_strict)) if op == "eq" or is_upper else self.high
        return replace(self, low=low, high=high)

    def always(self, condition: Formula) -> Formula:
        """Implies the condition for each of its values. It is 0 if no formula is found."""
        if self.name not in names_in(condition):
            return condition
        op, parts = op_of(condition), parts_of(condition)
        if op in ("and", "or"):
            return joined(op, [self.always(part) for part in parts])
        if op == "ne":
            return self.always(("or", ("lt", *parts), ("gt", *parts)))
        # Small integers do not wrap, so sums of them are monotonic.
        others = sorted(names_in(condition) - {self.name})
        facts = Facts(dict.fromkeys((self.name, *others), (-SMALL, SMALL)))
        small: list[Formula] = [(own, name, limit) for name in others for own, limit in (("ge", -SMALL), ("le", SMALL))]
        if isinstance(decided := facts.simplified(condition), int):
            return joined("and", [*small, decided])
        if op not in ("lt", "le", "gt", "ge"):
            return 0
        gap = (facts.form(parts[0]) - facts.form(parts[1])) * (1 if op in ("gt", "ge") else -1)
        for term, factor in gap.terms.items():
            if self._direction(term, facts) is None:  # as `t % 4`, which then stands for its worst value
                gap = gap.without(term) + min(end * factor for end in bounds(term, facts.ranges))
        if self._direction(exact(gap), facts) is None or abs(gap.constant) > 4 * SMALL:
            return 0
        least = int(op in ("lt", "gt"))
        ends = (("ge", substituted(exact(gap), {self.name: end}), least) for end in (self.low, self.high))
        return joined("and", [*small, *ends])

    def _direction(self, formula: Formula, facts: Facts) -> int | None:
        """1 if it never falls as the variable grows, -1 if it never rises, 0 if both, and None if that is not known."""
        directions = set()
        for term, factor in facts.form(formula).terms.items():
            inner: int | None = int(term == self.name)
            if term != self.name and self.name in names_in(term):
                dividend, divisor = parts_of(term) if op_of(term) in ("div", "typed div i64") else (0, 0)
                inner = self._direction(dividend, facts) if isinstance(divisor, int) and divisor > 0 else None
            directions.add(inner and inner * (1 if factor > 0 else -1))
        directions.discard(0)
        return None if len(directions) > 1 else next(iter(directions), 0)
