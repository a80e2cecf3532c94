"""Finds the operands that are just a load, and so can be copied into local memory without passing through registers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from krn.backends.cfamily.entry import AddressOf
from krn.compiler import build, ir
from krn.compiler.linear import Definitions
from krn.compiler.nest.effects import definition
from krn.compiler.nest.model import Temporary
from krn.compiler.nest.operands import Side
from krn.compiler.nest.strides import Strides
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import clone, substitute, used_in
from krn.dsl.layout import size_of
from krn.dsl.types import BOOL, U64


@dataclass(frozen=True)
class Found:
    """Statements that find where some adjacent elements of an operand lie."""

    body: ir.Block
    address: ir.Var
    exists: ir.Var  # else all are zero
    is_whole: ir.Var  # else some may be zero, and they cannot be copied at once


class _Slopes:
    """How a side's load moves with one variable."""

    def __init__(self, kernel: ir.Kernel, side: Side, var: ir.Var) -> None:
        self._var, self._definitions, self.strides = (
            var,
            Definitions(side.body, kernel.scalars),
            Strides(side.body, var),
        )
        self.varies = self.strides.variation.varies
        self.moves_checks = any(map(self.varies, used_in(simplify_block(side.body))))

    def of(self, index: ir.Expr) -> int | None:
        form = self._definitions.form(index)
        return None if any(map(self.varies, form.without(self._var).terms)) else form.coefficient(self._var)

    def elements(self, place: ir.Place) -> ir.Expr | None:
        """If they are always as many, and the rest of the side needs to run just once."""
        slopes = [slope for slope in map(self.of, place.indices) if slope is not None]
        if len(slopes) < len(place.indices) or place.path or self.moves_checks:
            return None
        return build.total(map(build.mul, place.memory.strides, slopes))


@dataclass(frozen=True)
class Copy:
    found: Found
    step_bytes: ir.Expr | None  # from one step to the next, if nothing but the address changes, and always by as much

    @staticmethod
    def of(kernel: ir.Kernel, side: Side, along: ir.Var, count: int, counter: ir.Var | None) -> Copy | None:
        """For `count` elements that are adjacent along a variable. `counter` is that of the only range."""
        value = definition(side.values[0], side.body)
        load = next((each for each in side.body if isinstance(each, ir.Load) and each.var is value), None)
        if not load or load.place.memory.space != ir.Space.BUFFER or isinstance(load.place.memory, Temporary):
            return None
        place, slopes = load.place, _Slopes(kernel, side, along)
        tests = [slopes.strides.inlined(test) for test in build.conjuncts(definition(place.when, side.body))]
        moving = [test for test in tests if count > 1 and slopes.varies(test)]
        are_intervals = all(
            isinstance(test, ir.Op) and test.name == "inside" and slopes.of(test.args[0]) == 1 for test in moving
        )
        if count > 1 and not (are_intervals and slopes.elements(place) == build.ONE):
            return None
        at_ends = [*moving, *(substitute(test, {along: build.add(along, count - 1)}) for test in moving)]
        results = address, exists, is_whole = ir.Var("address", U64), ir.Var("exists", BOOL), ir.Var("is_whole", BOOL)
        body = (
            *side.body,
            AddressOf(address, replace(place, when=ir.TRUE)),
            ir.Let(exists, build.all_of(test for test in tests if test not in moving)),
            ir.Let(is_whole, build.all_of(at_ends)),
        )
        steps = counter and _Slopes(kernel, side, counter)
        elements = steps.elements(place) if steps and not steps.varies(place.when) else None
        step_bytes = elements and build.mul(elements, size_of(place.memory.element))
        return Copy(Found(simplify_block(body, results), *results), step_bytes)

    def at(self, values: Mapping[ir.Var, ir.Expr]) -> Found:
        results = self.found.address, self.found.exists, self.found.is_whole
        block = clone((*self.found.body, *(ir.Let(replace(var), var) for var in results)), values)
        return Found(block, *(each.var for each in block[-len(results) :] if isinstance(each, ir.Let)))
