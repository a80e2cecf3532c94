"""Fits a box around a domain whose bounds use earlier axes. The kernel runs over the box, under a guard.

    j in 0..i + 1                  j in 0..N,  if j < i + 1
    j in max(0, i - 2)..i + 3      d in -2..3,  j = i + d,  if j >= 0

The second is skewed, because both of its bounds move alike: the box around a band would be almost empty.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import TypeAlias

from krn.compiler import build, ir
from krn.compiler.linear import Linear, expression, linear
from krn.compiler.traverse import variables_in

# A coefficient for each axis, and the rest under None. They may use the kernel's scalars.
_Affine: TypeAlias = dict[ir.Var | None, Linear[ir.Expr]]
Bounded: TypeAlias = tuple[ir.Var, ir.Expr, ir.Expr]  # a variable, its begin and its end
_ZERO: Linear[ir.Expr] = Linear({})


@dataclass(frozen=True)
class Fit:
    begin: ir.Expr  # of the box
    end: ir.Expr
    slopes: tuple[ir.Expr, ...]  # the source's variable is the axis plus these multiples of the earlier axes
    shift: ir.Expr  # their sum
    lowers: tuple[ir.Expr, ...]  # the bounds on the source's variable that the box does not imply
    uppers: tuple[ir.Expr, ...]

    def guard(self, value: ir.Expr) -> ir.Expr:
        above = (build.op("ge", value, lower) for lower in self.lowers)
        return build.all_of((*above, *(build.op("lt", value, upper) for upper in self.uppers)))


def fit(earlier: Sequence[ir.Axis], begin: ir.Expr, end: ir.Expr) -> Fit:
    box = _Box((axis.var, axis.begin, axis.end) for axis in earlier)
    if box.is_fixed(begin) and box.is_fixed(end):
        return Fit(begin, end, (build.ZERO,) * len(earlier), build.ZERO, (), ())
    lowers, uppers = list(_operands("max", begin)), list(_operands("min", end))
    shared = (own for own in map(box.slopes, lowers) if own and own in map(box.slopes, uppers))
    slopes = next(shared, {})
    factors = tuple(expression(slopes.get(axis.var, _ZERO)) for axis in earlier)
    shift = build.total(build.mul(axis.var, factor) for axis, factor in zip(earlier, factors, strict=True))

    def tightest(op: str, bounds: list[ir.Expr]) -> ir.Expr:
        extremes = (box.extremes(build.sub(bound, shift))[op == "min"] for bound in bounds)
        return reduce(partial(build.op, op), (expression(linear(own)) for own in extremes))

    def moving(bounds: list[ir.Expr]) -> tuple[ir.Expr, ...]:
        return tuple(bound for bound in bounds if box.slopes(bound) != slopes)

    return Fit(tightest("max", lowers), tightest("min", uppers), factors, shift, moving(lowers), moving(uppers))


def around(earlier: Iterable[Bounded], begin: ir.Expr, end: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """The bounds of a box that is not skewed, from those of its earlier axes."""
    box = _Box(earlier)
    low, high = (own if box.is_fixed(own) else box.extremes(own)[side] for side, own in enumerate((begin, end)))
    return expression(linear(low)), expression(linear(high))


def _operands(op: str, bound: ir.Expr) -> Iterator[ir.Expr]:
    """Values whose `min` or `max` is the bound."""
    match bound:
        case ir.Op(name, args) if name == op:
            yield from (operand for arg in args for operand in _operands(op, arg))
        case ir.Op("add" | "sub" as name, (a, b)) if len(operands := list(_operands(op, a))) > 1:
            yield from (build.op(name, operand, b) for operand in operands)
        case ir.Op("add", (a, b)):
            yield from (build.add(a, operand) for operand in _operands(op, b))
        case _:
            yield bound


class _Box:
    def __init__(self, axes: Iterable[Bounded]) -> None:
        self._ends = {var: (begin, build.sub(end, 1)) for var, begin, end in axes}

    def is_fixed(self, expr: ir.Expr) -> bool:
        return variables_in(expr).isdisjoint(self._ends)

    def slopes(self, expr: ir.Expr) -> _Affine | None:
        form = self._affine(expr)
        return None if form is None else {axis: own for axis, own in form.items() if axis and own != _ZERO}

    def _affine(self, expr: ir.Expr) -> _Affine | None:
        match expr:
            case _ if self.is_fixed(expr):
                return {None: linear(expr)}
            case ir.Var():
                return {expr: _ZERO + 1}
            case ir.Op("neg", (a,)):
                return self._affine(ir.Op("sub", (build.ZERO, a), expr.type))
            case ir.Op("add" | "sub" as op, (a, b)) if (first := self._affine(a)) and (second := self._affine(b)):
                sign = 1 if op == "add" else -1
                return {key: first.get(key, _ZERO) + second.get(key, _ZERO) * sign for key in first | second}
            case ir.Op("mul", (a, b)):
                factor, form = (a, self._affine(b)) if self.is_fixed(a) else (b, self._affine(a))
                return form and {key: linear(build.mul(expression(own), factor)) for key, own in form.items()}
        return None

    def extremes(self, expr: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """No value in the box is below the first, or above the second."""
        if (form := self._affine(expr)) is not None:
            terms = [_scaled(self._ends[axis], expression(own)) for axis, own in form.items() if axis]
            low, high = ((expression(form.get(None, _ZERO)), *(term[side] for term in terms)) for side in (0, 1))
            return build.total(low), build.total(high)
        assert isinstance(expr, ir.Op)
        first, second = self.extremes(expr.args[0]), self.extremes(expr.args[-1])
        match expr.name:
            case "neg":
                return _scaled(first, build.const(-1))
            case "mul":
                return _scaled(second, first[0]) if self.is_fixed(expr.args[0]) else _scaled(first, second[0])
            case "sub":
                second = second[::-1]
        return build.op(expr.name, first[0], second[0]), build.op(expr.name, first[1], second[1])


def _scaled(ends: tuple[ir.Expr, ir.Expr], factor: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    first, last = (build.mul(end, factor) for end in ends)
    if (value := build.integer_value(factor)) is not None:
        return (first, last) if value >= 0 else (last, first)
    return build.op("min", first, last), build.op("max", first, last)
