"""Classifies each fold by how its loads move, which fixes the order of its terms; see `ir.Fold`.

It goes by the source alone, and so takes every array as row-major.
"""

from __future__ import annotations

from collections.abc import Iterator, Set
from dataclasses import replace
from itertools import combinations

from krn.compiler import build, ir
from krn.compiler.flat_indices import unflattened
from krn.compiler.linear import Definitions
from krn.compiler.nest.order import fresh, merged, starts, with_accumulators
from krn.compiler.nest.strides import Dependence, Stride, Strides
from krn.compiler.passes.half_products import half_factors
from krn.compiler.traverse import (
    accesses_in,
    blocks_of,
    map_blocks,
    perfect_nest,
    rewrite,
    variables_in,
    walk,
)
from krn.compiler.uniformity import variation
from krn.dsl.types import Scalar, is_half

_MIN_SHARED = 8  # work-items that use one operand
_MIN_PRODUCT_TERMS = 24


def _is_short(begin: ir.Expr, end: ir.Expr) -> bool:
    length = build.integer_value(build.sub(end, begin))
    return length is not None and length < _MIN_SHARED


class _Loads:
    def __init__(self, kernel: ir.Kernel) -> None:
        body, self.axes = kernel.body, list[ir.Var]()
        for axis in kernel.axes:
            var = axis.var
            while found := unflattened(body, var, set(kernel.scalars)):
                body, var = found.body, found.outer
                self.axes += [] if _is_short(build.ZERO, found.length) else [found.inner]
            self.axes += [] if _is_short(axis.begin, axis.end) else [var]
        self._body = body
        self._loops = {loop.var: (loop, outer) for loop, outer in self._with_outer(body, self.axes)}
        self._dependence = Dependence(body, [*self.axes, *self._loops])

    def _with_outer(self, block: ir.Block, outer: list[ir.Var]) -> Iterator[tuple[ir.For, list[ir.Var]]]:
        for statement in block:
            around = outer
            if isinstance(statement, ir.For):
                yield statement, outer
                is_outer_range = statement.fold and any(
                    isinstance(inner, ir.For) and inner.fold == statement.fold for inner in statement.body
                )
                around = (
                    outer if is_outer_range or _is_short(statement.begin, statement.end) else [*outer, statement.var]
                )
            for inner in blocks_of(statement):
                yield from self._with_outer(inner, around)

    def _moving(self, loop: ir.For) -> list[ir.Place]:
        counters = {own.var for own in perfect_nest(loop)}
        loads = (each.place for each in accesses_in(loop.body) if isinstance(each, ir.Load))
        return [
            own for own in loads if own.memory.space == ir.Space.BUFFER and self._dependence.of_place(own) & counters
        ]

    def is_product(self, var: ir.Var) -> bool:
        """Whether two of its operands each depend on something outside it that the other does not."""
        if var not in self._loops:
            return False
        loop = self._loops[var][0]
        ranges = perfect_nest(loop)
        terms = build.integer_value(build.product(map(build.length, ranges)))
        if _has_loop(ranges[-1].body) or (terms is not None and terms < _MIN_PRODUCT_TERMS):
            return False
        direct = self._direct(var)
        uses = {direct.of_place(place) for place in self._moving(loop)}
        return any(a - b and b - a for a, b in combinations(uses, 2))

    def _direct(self, var: ir.Var) -> Dependence:
        """With bounds of their own, counters would seem to depend on the axes."""
        loop, outer = self._loops[var]
        return Dependence((*self._without(loop), *perfect_nest(loop)[-1].body), outer)

    def factors(self, kernel: ir.Kernel, var: ir.Var) -> Scalar | None:
        """Of a product."""
        ranges = perfect_nest(self._loops[var][0])
        return half_factors(replace(kernel, body=self._body), ranges, self._direct(var))

    def _without(self, loop: ir.For) -> ir.Block:
        return rewrite(self._body, lambda each: () if isinstance(each, ir.For) and each.var is loop.var else (each,))

    def is_row(self, var: ir.Var) -> bool:
        """Whether its terms lie side by side, and those of neighbouring work-items do not."""
        if var not in self._loops or _has_loop((loop := self._loops[var][0]).body):
            return False
        places, along = self._moving(loop), Strides(self._body, var)
        own = [place for place in places if not self._dependence.of_place(place).isdisjoint(self.axes)]
        for axis in self.axes:
            if Stride.UNIT in map(Strides(self._body, axis).of, own):
                return False
        if not self.axes or not self._dependence.of(*loop.fold.totals if loop.fold else ()) & {*self.axes}:
            return True
        return any(along.of(place) == Stride.UNIT for place in own)

    def walks_halves(self, var: ir.Var) -> bool:
        halves = [place for place in self._moving(self._loops[var][0]) if is_half(place.memory.element)]
        return bool(halves) and Stride.UNIT in map(Strides(self._body, var).of, halves)


def _has_loop(block: ir.Block) -> bool:
    return any(isinstance(statement, ir.For | ir.Loop) for statement in walk(block))


def product_ranges(kernel: ir.Kernel) -> set[ir.Var]:
    """The counters of products with several ranges, be they folds or not."""
    nests = [nest for loop in walk(kernel.body) if isinstance(loop, ir.For) and len(nest := perfect_nest(loop)) > 1]
    if kernel.group or not nests:
        return set()
    loads = _Loads(kernel)
    return {loop.var for nest in nests if loads.is_product(nest[0].var) for loop in nest}


def classify_folds(kernel: ir.Kernel, only: Set[ir.Var] | None = None) -> ir.Kernel:
    """A fold keeps several ranges only if they form a box, and are not rows. Else the inner are folds of their own.

    `only` has the totals of the folds to classify, if not all.
    """
    if not any(isinstance(loop, ir.For) and loop.fold for loop in walk(kernel.body)):
        return kernel
    loads, definitions = _Loads(kernel), Definitions(kernel.body, kernel.scalars)
    from_data = variation(kernel.body, {each.place.memory for each in accesses_in(kernel.body)})

    def classified(loop: ir.Statement) -> ir.Block:
        if not isinstance(loop, ir.For) or not loop.fold:
            return (map_blocks(loop, lambda block: tuple(new for old in block for new in classified(old))),)
        if only is not None and only.isdisjoint(loop.fold.totals):
            return (loop,)
        fold, ranges = loop.fold, [loop]
        is_left = bool(kernel.group) or fold.kind == "seldom"
        is_product = not is_left and loads.is_product(loop.var)
        for inner in perfect_nest(loop)[1:]:
            is_box = {own.var for own in ranges}.isdisjoint(variables_in(inner.begin, inner.end))
            if not (is_box and inner.fold and inner.fold.totals == fold.totals):
                break
            if is_product or is_left or not loads.is_row(inner.var):
                ranges.append(inner)
        is_row = not is_left and len(ranges) == 1 and loads.is_row(loop.var)
        ragged = from_data.varies(loop.begin) or from_data.varies(loop.end)
        begins_apart = not definitions.is_fixed(*definitions.form(loop.begin).terms)
        fold = replace(
            fold,
            kind="product" if is_product else "row" if is_row else "seldom" if fold.kind == "seldom" else "plain",
            ragged=ragged,
            of_halves=is_row and not (is_product or ragged) and loads.walks_halves(loop.var),
            aligned=is_product and len(ranges) == 1 and begins_apart and not ragged,
            factors=loads.factors(kernel, loop.var) if is_product and ranges == perfect_nest(loop) else None,
        )
        body = _with_own_totals(tuple(new for old in ranges[-1].body for new in classified(old)), fold)
        for own in reversed(ranges):
            body = (replace(own, body=body, fold=fold),)
        return body

    return replace(kernel, body=tuple(new for old in kernel.body for new in classified(old)))


def _with_own_totals(body: ir.Block, outer: ir.Fold) -> ir.Block:
    """The folds in a fold's body give terms to its totals, and no longer update them."""

    def separated(loop: ir.Statement) -> ir.Block:
        if not isinstance(loop, ir.For) or not loop.fold or {*loop.fold.totals}.isdisjoint(outer.totals):
            return (map_blocks(loop, lambda block: _with_own_totals(block, outer)),)
        if loop.fold.op in ("argmin", "argmax"):
            return (replace(loop, fold=None),)
        fold, own = loop.fold, fresh(loop.fold.totals)
        return (*map(ir.Let, own, starts(fold)), with_accumulators(loop, own), *merged(fold, fold.totals, own))

    return tuple(new for old in body for new in separated(old))
