"""Proves from the indices alone, for all sizes, that no two work-items share an element.

An index must be a number in a mixed radix, such as `(z * H + y) * W + x` with `y` in `0..H` and `x` in `0..W`: each
digit's weight exceeds all that the lower digits can add. Then the index tells its digits. Products of sizes are
beyond isl, so indices are compared as polynomials here.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import gcd
from typing import TypeAlias

from krn.compiler import build, ir
from krn.compiler.linear import Linear
from krn.compiler.traverse import variables_in, walk
from krn.dsl.types import I64

# A monomial is the numbers of its factors, in order. The empty one is left to `Linear.constant`.
Polynomial: TypeAlias = Linear[tuple[int, ...]]
_MAX_TERMS = 24
_MAX_DEGREE = 8
_ZERO: Polynomial = Linear({})


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    result = a * b.constant + Linear(b.terms) * a.constant
    for left, factor in a.terms.items():
        result += Linear({tuple(sorted(left + right)): factor * other for right, other in b.terms.items()})
    return result


@dataclass(frozen=True)
class _Digit:
    weight: Polynomial
    begin: Polynomial
    end: Polynomial
    position: ir.Var | None = None  # if it tells work-items apart


class Injectivity:
    def __init__(self, kernel: ir.Kernel) -> None:
        self._kernel = kernel
        self._factors: dict[ir.Expr, int] = {}
        self._fixed_factors: set[int] = set()  # those with one value in a launch
        self._fixed = set(kernel.scalars)
        self._definitions: dict[ir.Var, Polynomial] = {}
        self._ranges = {axis.var: (axis.begin, axis.end) for axis in kernel.axes}
        for axis, size in zip(kernel.axes, kernel.group or (), strict=False):
            self._ranges[axis.local_id] = (build.ZERO, build.const(size))
        for statement in walk(kernel.body):
            if isinstance(statement, ir.For):
                self._ranges[statement.var] = (statement.begin, statement.end)
            elif isinstance(statement, ir.Let) and not statement.var.mutable and statement.var.type.is_integer:
                if variables_in(statement.value) <= self._fixed:
                    self._fixed.add(statement.var)
                value = self._expanded(statement.value)
                if len(value.terms) <= _MAX_TERMS and all(len(term) <= _MAX_DEGREE for term in value.terms):
                    self._definitions[statement.var] = value
        self._sizes = set(map(self._factor, kernel.sizes))
        self._counters = {self._factor(var): var for var in self._ranges}

    def holds_for(self, places: Sequence[ir.Place]) -> bool:
        """The places are in one memory. In a local array, only the work-items of one group count."""
        is_local = places[0].memory.space == ir.Space.LOCAL
        positions = {axis.local_id if is_local else axis.var for axis in self._kernel.axes}
        columns = zip(*(place.indices for place in places), strict=True)
        return positions <= {position for column in columns for position in self._told_by(set(column), positions)}

    def _factor(self, expr: ir.Expr) -> int:
        number = self._factors.setdefault(expr, len(self._factors))
        if variables_in(expr) <= self._fixed:
            self._fixed_factors.add(number)
        return number

    def _expanded(self, expr: ir.Expr) -> Polynomial:
        match expr:
            case ir.Const():
                return Linear({}, int(expr.value))
            case ir.Var() if expr in self._definitions:
                return self._definitions[expr]
            case ir.Op("neg", (a,)) if expr.type == I64:
                return self._expanded(a) * -1
            case ir.Op("add" | "sub", (a, b)) if expr.type == I64:
                return self._expanded(a) + self._expanded(b) * (1 if expr.name == "add" else -1)
            case ir.Op("mul", (a, b)) if expr.type == I64:
                if len((product := _product(self._expanded(a), self._expanded(b))).terms) <= _MAX_TERMS:
                    return product
        return Linear({(self._factor(expr),): 1})

    def _digits(self, index: ir.Expr, positions: set[ir.Var]) -> tuple[frozenset[_Digit], Polynomial] | None:
        """The digits of an index, and the fixed offset that is left."""
        polynomial = self._expanded(index)
        weights: dict[ir.Var, Polynomial] = {}
        offset = _ZERO + polynomial.constant
        for term, factor in polynomial.terms.items():
            fixed = tuple(number for number in term if number in self._fixed_factors)
            moving = [self._counters.get(number) for number in term if number not in self._fixed_factors]
            rest = Linear({fixed: factor}) if fixed else _ZERO + factor
            if not moving:
                offset += rest
            elif len(moving) == 1 and moving[0]:
                weights[moving[0]] = weights.get(moving[0], _ZERO) + rest
            else:
                return None
        digits = set()
        for var, weight in weights.items():
            if not variables_in(*self._ranges[var]) <= self._fixed:
                return None
            begin, end = map(self._expanded, self._ranges[var])
            digits.add(_Digit(weight, begin, end, var if var in positions else None))
        return (frozenset(digits), offset) if len(digits) == len(weights) else None

    def _told_by(self, indices: Iterable[ir.Expr], positions: set[ir.Var]) -> list[ir.Var]:
        """The positions in which two work-items agree, if any of these indices of one equals any of the other."""
        match indices := list(indices):
            case [ir.Op("mod", (index, period))] if index.type == I64 and variables_in(period) <= self._fixed:
                return self._told_by_remainder(index, period, positions)
        found = [self._digits(index, positions) for index in indices]
        known = [each for each in found if each]
        if len(known) < len(found) or len({digits for digits, _ in known}) > 1:
            return []
        digits, shifts = set(known[0][0]), [offset - known[0][1] for _, offset in known]
        if any(shift.terms for shift in shifts):
            return []
        # Offsets that differ by constants, as in an unrolled loop, are one more digit.
        if step := gcd(*(shift.constant for shift in shifts)):
            steps = [shift.constant // step for shift in shifts]
            if (extra := _Digit(_ZERO + step, _ZERO + min(steps), _ZERO + max(steps) + 1)) in digits:
                return []
            digits.add(extra)
        told = [digit.position for digit in digits if digit.position]
        return told if len(digits) <= _MAX_DEGREE and self._is_radix(frozenset(digits), _ZERO) else []

    def _told_by_remainder(self, index: ir.Expr, period: ir.Expr, positions: set[ir.Var]) -> list[ir.Var]:
        """As in `(i + 1) % N`: a position that takes no more values than the period, and a small shift.

        Any other shift could make the sum wrap around the ends of an i64.
        """
        digits, shift = self._digits(index, positions) or ((), _ZERO)
        for digit in digits:
            is_near = all(self._is_small(own) for own in (shift, digit.begin, digit.end))
            is_short = self._is_never_negative(self._expanded(period) - (digit.end - digit.begin))
            if len(digits) == 1 and digit.position and digit.weight in (_ZERO + 1, _ZERO - 1) and is_near and is_short:
                return [digit.position]
        return []

    def _is_small(self, value: Polynomial) -> bool:
        """A constant, and the lengths of some axes."""
        terms = value.terms.items()
        is_lengths = all(len(term) == 1 and term[0] in self._sizes and abs(factor) <= 2 for term, factor in terms)
        return is_lengths and abs(value.constant) < 1 << 32

    def _is_radix(self, digits: frozenset[_Digit], reach: Polynomial) -> bool:
        """Whether the digits can be put in order above lower ones, which add at most `reach`."""
        return not digits or any(
            self._is_radix(digits - {digit}, reach + _product(weight, digit.end - digit.begin - 1))
            for digit in digits
            for weight in (digit.weight, digit.weight * -1)
            if self._is_never_negative(weight - reach - 1)
        )

    def _is_never_negative(self, value: Polynomial) -> bool:
        terms = value.terms.items()
        return value.constant >= 0 and all(factor > 0 and self._sizes.issuperset(term) for term, factor in terms)
