"""Decides comparisons of formulas, from the ranges of their names and the bounds of the enclosing loops."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from krn.compiler.formula import Formula, Ranges, bounds, operands_of
from krn.compiler.interval_arithmetic import Interval
from krn.compiler.linear import Linear
from krn.compiler.signature import SMALL
from krn.dsl.arithmetic import COMPARISONS
from krn.dsl.types import BOOL, I64

Form: TypeAlias = Linear[Formula]
_OPPOSITE = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}


def op_of(formula: Formula) -> str | None:
    """Comparisons and logic are the same whether they are typed or not. Other typed operations start with "typed"."""
    if not isinstance(formula, tuple):
        return None
    if formula[0] != "typed":
        return str(formula[0])
    is_exact = formula[1] in COMPARISONS or (formula[2] == BOOL.name and formula[1] in ("and", "or", "not"))
    return str(formula[1]) if is_exact else f"typed {formula[1]} {formula[2]}"


def parts_of(formula: Formula) -> tuple[Formula, ...]:
    return operands_of(formula) if isinstance(formula, tuple) else ()


def negated(condition: Formula) -> Formula:
    op, parts = op_of(condition), parts_of(condition)
    if isinstance(condition, int):
        return 1 - condition
    return parts[0] if op == "not" else (_OPPOSITE[op], *parts) if op in _OPPOSITE else ("eq", condition, 0)


def joined(op: str, conditions: list[Formula]) -> Formula:
    """With "and" or "or"."""
    flat = (part for own in conditions for part in (parts_of(own) if op_of(own) == op else (own,)))
    neutral = int(op == "and")
    left = [own for own in dict.fromkeys(flat) if own != neutral]
    return 1 - neutral if 1 - neutral in left else (op, *left) if len(left) > 1 else left[0] if left else neutral


def exact(form: Form) -> Formula:
    terms = [term if factor == 1 else ("mul", factor, term) for term, factor in form.terms.items()]
    terms += [form.constant] * bool(form.constant or not terms)
    return terms[0] if len(terms) == 1 else ("add", *terms)


@dataclass(frozen=True)
class Facts:
    ranges: Ranges
    loops: tuple[tuple[str, Formula, Formula], ...] = ()  # each variable with its least and greatest value

    def in_loop(self, name: str, begin: Formula, end: Formula, step: Formula, is_stable: bool = True) -> Facts:
        """`is_stable` says that the bounds keep their values in the loop's body."""
        low, high = self.ends(begin, end, step)
        ranges = {**self.ranges, name: (self.interval(self.form(low))[0], self.interval(self.form(high))[1])}
        return Facts(ranges, (*self.loops, (name, low, high)) if is_stable else self.loops)

    def ends(self, begin: Formula, end: Formula, step: Formula) -> tuple[Formula, Formula]:
        """A loop's variable lies between these, ends included."""
        first, last = self.form(begin), self.form(end)
        if bounds(step, self.ranges)[0] > 0:
            return exact(first), exact(last - 1)
        if bounds(step, self.ranges)[1] < 0:
            return exact(last + 1), exact(first)
        return ("min", begin, exact(last + 1)), ("max", begin, exact(last - 1))

    def small(self) -> Facts:
        """For the launches in which no name passes ±2^30."""
        clipped = {
            name: (min(max(low, -SMALL), high), max(min(high, SMALL), low)) for name, (low, high) in self.ranges.items()
        }
        return Facts(clipped, self.loops)

    def form(self, formula: Formula, may_wrap: bool = False) -> Form:
        """Equal to the formula, or with `may_wrap` equal modulo 2^64."""
        op = op_of(formula)
        is_typed = op in ("typed add i64", "typed sub i64", "typed mul i64", "typed neg i64", "typed cast i64")
        if not is_typed and op not in ("add", "sub", "mul"):
            low, high = bounds(formula, self.ranges)
            return Linear({}, low) if low == high else Linear({formula: 1})
        assert op
        op = op.split()[1] if is_typed else op
        result, *rest = (self.form(own, may_wrap or is_typed) for own in parts_of(formula))
        for other in rest:
            if op == "mul" and result.terms and other.terms:
                return Linear({formula: 1})
            if op == "mul":
                result = other * result.constant if other.terms else result * other.constant
            else:
                result = result + other if op == "add" else result - other
        result = result * -1 if op == "neg" else result
        low, high = self.interval(result)
        return result if may_wrap or not is_typed or I64.lowest <= low <= high <= I64.highest else Linear({formula: 1})

    def interval(self, form: Form) -> Interval:
        ends = [sorted(end * factor for end in bounds(term, self.ranges)) for term, factor in form.terms.items()]
        return form.constant + sum(low for low, _ in ends), form.constant + sum(high for _, high in ends)

    def least(self, form: Form) -> int:
        best = self.interval(form)[0]
        for name, low, high in reversed(self.loops):
            if factor := form.coefficient(name):
                form = form.without(name) + self.form(low if factor > 0 else high) * factor
                best = max(best, self.interval(form)[0])
        return best

    def simplified(self, condition: Formula) -> Formula:
        """Without the parts that are decided. It is 1 or 0 if all are."""
        op, parts = op_of(condition), parts_of(condition)
        if op in ("and", "or"):
            return joined(op, [self.simplified(own) for own in parts])
        if op == "not":
            return negated(self.simplified(parts[0]))
        if op not in COMPARISONS:
            low, high = bounds(condition, self.ranges)
            return low if low == high else condition
        gap = self.form(parts[0]) - self.form(parts[1])
        low, high = self.least(gap), -self.least(gap * -1)
        answers = {int(COMPARISONS[op](own, 0)) for own in (low, high, min(max(0, low), high))}
        return answers.pop() if len(answers) == 1 else condition

    def are_equal(self, first: Formula, second: Formula) -> bool:
        """Of two i64s."""
        return self.form(first, may_wrap=True) == self.form(second, may_wrap=True)
