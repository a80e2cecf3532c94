"""Tensorization: a staged product goes to instructions that multiply and add many terms at once.

    rows:     x[i, k] = i32(a[i, k])      columns:  y[k, j] = i32(b[k, j])      update:  if k <= i { total += x * y }

    rows:     x[i, k] = k <= i ? a[i, k] : 0      columns:  y[k, j] = b[k, j]      in their own 8 or 16 bits

No bit changes. Integer sums are exact, matrix units add f64 terms in order with fused multiply-adds, and a sum of
halves comes here only if `ir.Order.block` already has it rounded as they round.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from krn.compiler import build, ir
from krn.compiler.interval_arithmetic import Interval, whole, within
from krn.compiler.intervals import interval
from krn.compiler.nest.effects import definition
from krn.compiler.nest.model import Nest, Refused
from krn.compiler.nest.operands import Product, Side
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import variables_in, walk, without_lines
from krn.dsl.types import F32, F64, I8, I16, U8, Scalar

INTEGERS = (I8, U8, I16)  # that some instruction multiplies


@dataclass(frozen=True)
class Factor:
    """A side with one value, in the type that an instruction takes."""

    side: Side
    mask: ir.Expr  # the product's tests that this side answers for

    @property
    def type(self) -> Scalar:
        return self.side.values[0].type


def _operands(product: Product) -> tuple[ir.Expr, ...]:
    """Those that a step multiplies, if all that it does is to add their product."""
    *before, last = without_lines(product.update)
    if isinstance(last, ir.Assign) and product.accumulators == (last.var,):
        match definition(last.value, product.update):
            case ir.Op("fma", (a, b, old)) if old is last.var:
                return a, b
            case ir.Op("add", terms) if last.var.type.is_integer and last.var in terms:
                term = definition(terms[terms[0] is last.var], product.update)
                is_plain = all(isinstance(each, ir.Let) for each in before)
                return term.args if is_plain and isinstance(term, ir.Op) and term.name == "mul" else ()
    return ()


def is_sum_of_products(product: Product) -> bool:
    assigns = sum(isinstance(each, ir.Assign) for each in walk(product.update))
    return assigns == 1 and {*_operands(product)} == {*product.rows.values, *product.columns.values}


def _bounds(side: Side) -> Interval:
    known: dict[ir.Var, Interval] = {}
    for let in side.body:
        if isinstance(let, ir.Let) and let.var.type.is_integer and not let.var.mutable:
            known[let.var] = interval(let.value, known)
    return interval(side.values[0], known)


def _source(side: Side) -> ir.Expr:
    """Its value before it was widened."""
    value = definition(side.values[0], side.body)
    return value.args[0] if isinstance(value, ir.Op) and value.name == "cast" else value


def _type_for(product: Product, side: Side, integers: Sequence[Scalar]) -> Scalar:
    (total,), fold = product.accumulators, product.fold
    if total.type == F64:
        return F64
    if total.type == F32 and fold and fold.factors and fold.order.block:
        return fold.factors
    if total.type.is_float and any(_source(own).type.bits > 16 for own in (product.rows, product.columns)):
        raise Refused("they would round factors that are not halves")
    if total.type.is_float:
        raise Refused(
            "they round in their own way, and so take only a `sum` of one kind of half, "
            "whose every bound and filter is affine in the positions of one side"
        )
    if total.type.bits != 32:
        raise Refused(f"they add integers in 32 bits, and its sum has {total.type.bits}")
    if found := next((type_ for type_ in integers if within(_bounds(side), whole(type_))), None):
        return found
    raise Refused(f"a factor may not fit in {integers[-1].bits} bits")


def _narrowed(side: Side, type_: Scalar) -> Side:
    value = ir.Var("factor", type_)
    body = (*side.body, ir.Let(value, build.cast(definition(side.values[0], side.body), type_)))
    return Side(side.axes, simplify_block(body, [value]), (value,))


def factors_of(product: Product, integers: Sequence[Scalar] = INTEGERS) -> tuple[Factor, Factor]:
    """The rows' and the columns'. Integers take the first of these types that holds them. Raises `Refused`.

    A mask makes a factor zero. That is not the same as no term for a float whose other factor is infinite, or for a sum
    that is -0.0. So factors in f64 have no masks, and the steps that `product.mask` cuts must be taken singly.
    """
    if not is_sum_of_products(product):
        raise Refused("its steps do more than add a product of two factors")
    sides = product.rows, product.columns
    types = [_type_for(product, side, integers) for side in sides]
    if F64 in types:
        return Factor(product.rows, ir.TRUE), Factor(product.columns, ir.TRUE)
    masks: tuple[list[ir.Expr], ...] = [], []
    for test in build.conjuncts(product.mask):
        uses = [any(axis.var in variables_in(test) for axis in side.axes) for side in sides]
        if all(uses):
            raise Refused("a bound or a filter depends on both of its sides")
        for mask, is_others in zip(masks, reversed(uses), strict=True):
            mask += [] if is_others else [test]
    rows, columns = map(Factor, map(_narrowed, sides, types), map(build.all_of, masks))
    return rows, columns


def tensorize(nest: Nest, name: str, units: Literal["matrix", "dot-product"], buffers: int = 2) -> Nest:
    """For a stage with staged operands. A device that lacks such units takes the same steps in another way."""
    stage = nest.stage(name)
    if not stage.staging:
        raise Refused(f"stage {name} has no staged operands")
    factors_of(Product(nest.kernel, stage, stage.staging))
    return nest.replaced(stage, replace(stage, staging=replace(stage.staging, units=units, buffers=buffers)))
