"""The least and greatest values that affine expressions take over a box of axes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeGuard

from krn.compiler import build, ir
from krn.compiler.interval_arithmetic import within
from krn.compiler.intervals import interval, launch_limits
from krn.compiler.linear import Definitions, Linear, expanded, expression
from krn.compiler.nest.model import Axis, Bounds, Refused, Temporary
from krn.compiler.traverse import rewrite, variables_in, walk
from krn.dsl.types import BOOL, I64

Form = Linear[ir.Expr]
Ranges = Mapping[ir.Var, Bounds]
_NO_WRAP = (-(1 << 61), 1 << 61)
_MAX_FACTOR = 1 << 16
# A comparison of `a` and `b` says that `sign * (a - b) + offset` is not negative, for each of these.
_AT_LEAST_ZERO = {"lt": [(-1, -1)], "le": [(-1, 0)], "gt": [(1, -1)], "ge": [(1, 0)], "eq": [(1, 0), (-1, 0)]}


def compares_positions(test: ir.Expr) -> TypeGuard[ir.Op]:
    """Whether a product can take it as a mask."""
    return isinstance(test, ir.Op) and test.name in ("lt", "le", "gt", "ge", "ne") and test.args[0].type == I64


class Affine:
    def __init__(self, kernel: ir.Kernel, block: ir.Block, fixed: Sequence[Axis] = ()) -> None:
        """`fixed` has the axes that keep one value throughout a box."""
        self.definitions = Definitions(block, (*kernel.scalars, *(axis.var for axis in fixed)))
        self._scalars, self._limits = set(kernel.scalars), launch_limits(kernel)
        for axis in fixed:
            self._limits[axis.var] = interval(axis.begin, self._limits)[0], interval(axis.end, self._limits)[1]
        self._conditions = {
            each.var: each.value
            for each in walk(block)
            if isinstance(each, ir.Let) and each.var.type == BOOL and not each.var.mutable
        }

    def closed(self, expr: ir.Expr) -> ir.Expr | None:
        """In terms of what is fixed, if it follows from that."""
        form = self.definitions.form(expr)
        return expression(form) if expr.type == I64 and self.definitions.is_fixed(*form.terms) else None

    def extremes(self, form: Form, ranges: Ranges) -> tuple[Form, Form] | None:
        """None unless it is affine in the ranges' variables, and cannot wrap. No range may be empty."""
        low = high = Form({}, form.constant)
        for term, factor in form.terms.items():
            if isinstance(term, ir.Var) and term in ranges:
                begin, end = (self.definitions.form(bound) for bound in ranges[term])
                first, last = (begin, end - 1)[:: 1 if factor > 0 else -1]
            elif self.definitions.is_fixed(term):
                first = last = Form({term: 1})
            else:
                return None
            low, high = low + first * factor, high + last * factor
        if any(abs(factor) > _MAX_FACTOR for factor in form.terms.values()):
            return None
        return (
            (low, high) if all(within(interval(expression(f), self._limits), _NO_WRAP) for f in (low, high)) else None
        )

    def over_tiles(
        self, form: Form, axes: Sequence[Axis], tiles: Ranges | None = None
    ) -> tuple[ir.Expr, ir.Expr] | None:
        """As `extremes`, for the current tile. `tiles` stands in for some axes' own."""
        if self.extremes(form, {axis.var: (axis.begin, axis.end) for axis in axes}) is None:
            return None
        low = high = form
        for axis in axes:
            begin, end = (tiles or {}).get(axis.var, axis.tile)
            factor, ends = form.coefficient(axis.var), (Form({begin: 1}), Form({end: 1}, -1))
            first, last = ends[:: 1 if factor > 0 else -1]
            low, high = low.without(axis.var) + first * factor, high.without(axis.var) + last * factor
        return expression(low), expression(high)

    def hull(self, loop: ir.For, axes: Sequence[Axis]) -> tuple[Bounds, bool]:
        """Bounds from the kernel's scalars that hold a loop's range at every point, and whether they are its own."""
        begin, end = self.closed(loop.begin), self.closed(loop.end)
        is_exact = begin is not None and end is not None
        if begin is None or end is None:
            ranges = {axis.var: (axis.begin, axis.end) for axis in axes}
            first, last = (self.extremes(self.definitions.form(bound), ranges) for bound in (loop.begin, loop.end))
            if first is None or last is None:
                raise Refused(f"the bounds of loop {loop.var.name} come from data, or are not affine")
            begin, end = expression(first[0]), expression(last[1])
        is_ordered = interval(begin, self._limits)[1] <= interval(end, self._limits)[0]
        return (begin, end if is_ordered else build.op("max", begin, end)), is_exact

    def common_length(self, loop: ir.For) -> ir.Expr | None:
        """From the kernel's scalars, if the bounds move together. Where one wraps, the loop is shorter."""
        length = expression(expanded(self.definitions.form(loop.end) - self.definitions.form(loop.begin)))
        return build.op("max", length, 0) if variables_in(length) <= self._scalars else None

    def max_trips(self, loop: ir.For) -> int:
        length = self.definitions.form(loop.end) - self.definitions.form(loop.begin)
        return max(0, interval(expression(length), self._limits)[1])

    def conjuncts(self, condition: ir.Expr) -> Iterator[ir.Expr]:
        match condition:
            case ir.Op("and", operands):
                for operand in operands:
                    yield from self.conjuncts(operand)
            case ir.Var() if condition in self._conditions:
                yield from self.conjuncts(self._conditions[condition])
            case _:
                yield condition

    def at_least_zero(self, test: ir.Expr, ranges: Ranges) -> list[Form]:
        """Forms of which none is negative exactly where a comparison holds. Empty unless it is affine."""
        if not isinstance(test, ir.Op) or test.name not in _AT_LEAST_ZERO or test.args[0].type != I64:
            return []
        a, b = map(self.definitions.form, test.args)
        sides_fit = self.extremes(a, ranges) and self.extremes(b, ranges)
        return [(a - b) * sign + offset for sign, offset in _AT_LEAST_ZERO[test.name]] if sides_fit else []

    def may_hold_in_tile(
        self, conditions: Sequence[ir.Expr], axes: Sequence[Axis], tiles: Ranges | None = None
    ) -> ir.Expr:
        """False only if no point of the current tile meets all the conditions."""
        tests, ranges = [], {axis.var: (axis.begin, axis.end) for axis in axes}
        for conjunct in (each for condition in conditions for each in self.conjuncts(condition)):
            for form in self.at_least_zero(conjunct, ranges):
                if extremes := self.over_tiles(form, axes, tiles):
                    tests.append(build.op("ge", extremes[1], 0))
        return build.all_of(tests)

    def is_inside(self, index: ir.Expr, extent: ir.Expr, ranges: Ranges) -> bool:
        if (extremes := self.extremes(self.definitions.form(index), ranges)) is None:
            return False
        room = self.definitions.form(extent) - extremes[1] - 1
        return all(interval(expression(form), self._limits)[0] >= 0 for form in (extremes[0], room))

    def speculated(self, block: ir.Block, ranges: Ranges) -> ir.Block:
        """The block made safe to run anywhere in the ranges: a load outside its memory gives zero."""

        def guarded(load: ir.Statement) -> ir.Block:
            if not isinstance(load, ir.Load) or isinstance(load.place.memory, Temporary):
                return (load,)
            place = load.place
            if not all(isinstance(step, str | ir.Const) for step in place.path):
                raise Refused(f"it indexes an array inside {place.memory.name}")
            pairs = zip(place.indices, place.memory.extents, strict=True)
            tests = (build.op("inside", *pair) for pair in pairs if not self.is_inside(*pair, ranges))
            return (ir.Load(load.var, replace(place, when=build.all_of([place.when, *tests]))),)

        return rewrite(block, guarded)
