"""The counters of several ranges at every `stride`th step of their row-major order, found without division."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy

from krn.backends.cfamily.lowering.tiles import PhaseWriter
from krn.compiler import build, ir
from krn.dsl.types import I32, I64, U32, U64


class Odometer:
    """No range may be empty. Past the last step, the first counter stays at its last value."""

    def __init__(
        self, writer: PhaseWriter, ranges: Sequence[ir.For], longest: Sequence[int], first: ir.Expr, stride: int
    ) -> None:
        """`longest` bounds each range's length."""
        self._tiling, self._ranges, self._longest = writer, ranges, longest
        self._type = type_ = U32 if max(longest) <= I32.highest else U64  # holds twice any length
        self._lengths = [writer.named("length", build.cast(build.length(own), type_)) for own in ranges]
        self._digits = [writer.let("digit", digit, mutable=True) for digit in self._digits_of(first)]
        self._strides = self._digits_of(build.const(stride))

    def _digits_of(self, number: ir.Expr) -> list[ir.Expr]:
        number, digits = build.cast(number, self._type), list[ir.Expr]()
        for length in reversed(self._lengths[1:]):
            digits.insert(0, self._tiling.named("digit", build.op("mod", number, length)))
            number = self._tiling.named("rest", build.op("div", number, length))
        return [self._tiling.named("digit", build.op("min", number, build.sub(self._lengths[0], 1))), *digits]

    def branching(self, distance: ir.Expr, stride: int) -> Callable[[], Odometer]:
        """Makes others, which start this far past wherever this one then stands, and have another stride."""
        distances, strides = self._digits_of(distance), self._digits_of(build.const(stride))

        def branch() -> Odometer:
            other = copy(self)
            other._digits = [self._tiling.let("digit", digit, mutable=True) for digit in self._digits]
            other._strides = strides
            other._move(distances)
            return other

        return branch

    def next(self) -> dict[ir.Var, ir.Expr]:
        """Gives the counters, and moves on."""
        writer, counters = self._tiling, {}
        for own, digit, longest in zip(self._ranges, self._digits, self._longest, strict=True):
            offset = writer.within("offset", build.cast(digit, I64), (0, max(longest - 1, 0)))
            counters[own.var] = writer.named(own.var.name, build.add(own.begin, offset))
        self._move(self._strides)
        return counters

    def _move(self, strides: Sequence[ir.Expr]) -> None:
        writer = self._tiling
        carry: ir.Expr = build.const(0, self._type)
        for digit, stride, length in reversed(list(zip(self._digits, strides, self._lengths, strict=True))):
            moved = writer.let("digit", build.add(build.add(digit, stride), carry))
            if digit is self._digits[0]:
                writer.emit(ir.Assign(digit, build.op("min", moved, build.sub(length, 1))))
            else:
                wraps = writer.let("wraps", build.op("ge", moved, length))
                writer.emit(ir.Assign(digit, build.select(wraps, build.sub(moved, length), moved)))
                carry = build.cast(wraps, self._type)
