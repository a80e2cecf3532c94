"""Runs a loop's turns from the last to the first, with each turn's state recomputed from checkpoints in private memory.

The schedule is binomial (Griewank's): with `s` slots, `C(s + r, r)` turns need no turn repeated more than `r` times.
With 32 slots that is 2 for 561 turns, and 5 for 435,897. No number of turns is too many.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from math import prod

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.model import FOREVER
from krn.compiler.lowering.values import private_array
from krn.compiler.writer import Writer
from krn.dsl.types import F32, I64, Scalar

_MAX_SLOTS, _MIN_SLOTS, _BYTES = 32, 3, 16384


def shape_of(array: ir.Memory) -> tuple[int, ...]:
    return tuple(build.integer_value(extent) or 0 for extent in array.extents)


def scalar_of(array: ir.Memory) -> Scalar:
    assert isinstance(array.element, Scalar)
    return array.element


@contextmanager
def each_index(out: Writer, array: ir.Memory) -> Iterator[tuple[ir.Expr, ...]]:
    with ExitStack() as loops:
        yield tuple(loops.enter_context(out.counting(extent)) for extent in array.extents)


def copy_array(out: Writer, source: ir.Memory, target: ir.Memory) -> None:
    with each_index(out, source) as at:
        out.emit(ir.Store(ir.Place(target, at), out.load(source.name, scalar_of(source), ir.Place(source, at))))


class Checkpoints:
    """A stack of states, each with the number of the turn that starts from it. What no turn needs is dead code."""

    def __init__(
        self, out: Writer, turns: ir.Expr, variables: Mapping[ir.Var, ir.Expr], arrays: Mapping[ir.Memory, ir.Memory]
    ) -> None:
        """The state will be in those mutable variables and those arrays, and each comes with its first value."""
        self.out, self.variables, self.arrays = out, list(variables), list(arrays)
        size = sum(own.type.bits for own in variables) + sum(
            scalar_of(own).bits * prod(shape_of(own)) for own in arrays
        )
        slots = min(max(_BYTES * 8 // max(size, 1), _MIN_SLOTS), _MAX_SLOTS)
        self.slots = min(slots, max(build.integer_value(turns) or slots, 1))
        self.numbers = private_array("turns", I64, (self.slots,))
        self.stacks: dict[ir.Var | ir.Memory, ir.Memory] = {
            **{own: private_array(own.name, own.type, (self.slots,)) for own in variables},
            **{own: private_array(own.name, scalar_of(own), (self.slots, *shape_of(own))) for own in arrays},
        }
        out.emit(*map(ir.Allocate, (self.numbers, *self.stacks.values())))
        self.top = out.let("top", build.ZERO, mutable=True)
        self._save(build.ZERO, list(variables.values()), list(arrays.values()))

    def _save(self, number: ir.Expr, values: Sequence[ir.Expr], arrays: Sequence[ir.Memory]) -> None:
        out, top = self.out, self.top
        out.emit(ir.Store(ir.Place(self.numbers, (top,)), number))
        out.emit(
            *(
                ir.Store(ir.Place(self.stacks[var], (top,)), own)
                for var, own in zip(self.variables, values, strict=True)
            )
        )
        for array, source in zip(self.arrays, arrays, strict=True):
            with each_index(out, array) as at:
                value = out.load(array.name, scalar_of(array), ir.Place(source, at))
                out.emit(ir.Store(ir.Place(self.stacks[array], (top, *at)), value))

    def restore(self, wanted: ir.Expr, advance: Callable[[ir.Expr], ir.Block]) -> None:
        """Defines the state before a turn. Each call must want the turn before the last. `advance` runs one turn."""
        out, top = self.out, self.top
        for var in self.variables:
            out.emit(ir.Let(var, out.load(var.name, var.type, ir.Place(self.stacks[var], (top,)))))
        for array in self.arrays:
            out.emit(ir.Allocate(array))
            with each_index(out, array) as at:
                value = out.load(array.name, scalar_of(array), ir.Place(self.stacks[array], (top, *at)))
                out.emit(ir.Store(ir.Place(array, at), value))
        saved = out.load("saved", I64, ir.Place(self.numbers, (top,)))
        reached = out.let("reached", saved, mutable=True)
        with out.into() as onward:
            stop, turn = (
                out.let("stop", build.add(reached, self._stride(build.sub(wanted, reached)))),
                ir.Var("turn", I64),
            )
            bounds = (
                build.op("max", reached, 0),
                build.op("min", stop, wanted),
            )  # as they are, but so that proofs see it
            out.emit(ir.For(turn, *bounds, advance(turn)), ir.Assign(reached, stop))
            with out.when(build.op("lt", stop, wanted)):
                out.emit(ir.Assign(top, build.add(top, 1)))
                self._save(stop, self.variables, self.arrays)
        out.emit(_while(build.op("lt", reached, wanted), onward.block))
        out.emit(ir.Assign(top, build.sub(top, build.cast(build.op("eq", saved, wanted), I64))))

    def _stride(self, gap: ir.Expr) -> ir.Expr:
        """How far to go before the next checkpoint. Rounding costs only time."""
        out, free = self.out, self.out.let("free", build.sub(build.const(self.slots - 1), self.top))
        gap = out.named("gap", gap)
        stride = out.let("stride", build.select(build.op("eq", free, 0), gap, 1), mutable=True)
        with out.when(build.op("and", build.op("gt", free, 0), build.op("gt", gap, build.add(free, 1)))):
            slots, length = (out.named("t", build.add(build.cast(own, F32), 1)) for own in (free, gap))
            repeats, reach = (
                out.let(name, build.const(value, F32), mutable=True) for name, value in (("r", 0), ("reach", 1))
            )
            more = build.op("div", build.mul(reach, build.add(slots, repeats)), repeats)
            out.emit(
                _while(
                    build.op("lt", reach, length), (ir.Assign(repeats, build.add(repeats, 1)), ir.Assign(reach, more))
                )
            )
            rest = build.cast(build.op("div", build.mul(reach, slots), build.add(slots, repeats)), I64)
            out.emit(ir.Assign(stride, build.clamp(build.sub(build.add(gap, 1), rest), 1, gap)))
        return stride


def _while(condition: ir.Expr, body: ir.Block) -> ir.For:
    return ir.For(ir.Var("trip", I64), build.ZERO, FOREVER, (ir.If(condition, body),))
