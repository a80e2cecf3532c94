"""What a matrix unit does to a sum of products of halves, in one thread's integer arithmetic; see `ir.BlockSum`.

It is slow. It gives a fold its bits wherever a schedule cannot reach the units, as when its checks must come in order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.traverse import clone, rewrite
from krn.compiler.writer import Writer
from krn.dsl.types import F32, I32, I64, U32

_SINGLE = F32.format
_FACTOR_BITS = 10  # of a fraction, which hold either half's
_LEAST_EXPONENT = -133  # that terms are aligned to


class _Number:
    """An f32 as `significand * 2 ** (exponent - fraction_bits)`."""

    def __init__(self, out: Writer, value: ir.Expr, fraction_bits: int) -> None:
        bits = out.let("bits", build.bitcast(value, I32))
        field = out.let("field", build.op("shr", build.op("and", bits, _SINGLE.exponent_mask), _SINGLE.fraction_bits))
        leading = build.op("shl", build.op("min", field, 1), _SINGLE.fraction_bits)
        whole = build.op("or", build.op("and", bits, _SINGLE.fraction_mask), leading)
        size = out.let("size", build.op("shr", whole, _SINGLE.fraction_bits - fraction_bits))
        self.significand = out.let("significand", build.select(build.op("lt", bits, 0), build.op("neg", size), size))
        self.exponent = out.let("exponent", build.sub(build.op("max", field, 1), _SINGLE.bias))
        self.is_special = build.op("eq", field, _SINGLE.exponent_mask >> _SINGLE.fraction_bits)


def _aligned(out: Writer, significand: ir.Expr, shift: ir.Expr) -> ir.Expr:
    """Toward zero."""
    size = out.let("size", build.op("shr", build.op("abs", significand), shift))
    return build.cast(build.select(build.op("lt", significand, 0), build.op("neg", size), size), I64)


def _truncated(out: Writer, total: ir.Expr, scale: ir.Expr) -> ir.Expr:
    """`total * 2 ** scale` as an f32, toward zero. One that is too large becomes infinite."""
    size = out.let("size", build.cast(build.op("abs", total), U32))
    own = build.add(scale, build.cast(build.op("sub", 31, build.op("clz", size)), I32))
    exponent = out.let("exponent", build.op("max", own, _SINGLE.min_exponent))
    shift = out.let("shift", build.sub(build.sub(exponent, _SINGLE.fraction_bits), scale))
    moved = build.op(
        "shl", build.op("shr", size, build.op("max", shift, 0)), build.op("max", build.op("neg", shift), 0)
    )
    field = build.op("shl", build.cast(build.sub(exponent, _SINGLE.min_exponent), U32), _SINGLE.fraction_bits)
    bits = build.select(build.op("gt", exponent, _SINGLE.bias), _SINGLE.exponent_mask, build.add(field, moved))
    sign = build.op("shl", build.cast(build.op("lt", total, 0), U32), 31)
    return build.select(build.op("eq", size, 0), 0.0, build.bitcast(build.op("or", bits, sign), F32))


def in_blocks(loop: ir.For) -> tuple[ir.Block, Sequence[ir.Expr]]:
    """One run of a fold with one range."""
    fold, out = loop.fold, Writer()
    assert fold and fold.factors and fold.order.block
    block, least = fold.order.block, fold.factors.format.min_exponent
    count = build.const(block.terms)
    significands, exponents = (
        ir.Memory(name, ir.Space.PRIVATE, I32, (count,), (build.ONE,)) for name in ("significands", "exponents")
    )
    own = out.let("sum", build.const(0, F32), mutable=True)
    begin, length = out.named("begin", loop.begin), out.named("length", build.length(loop))
    skipped = out.named("skipped", build.op("mod", begin, count) if fold.aligned else build.ZERO)

    def keep(at: ir.Expr, significand: ir.Expr, exponent: ir.Expr) -> None:
        out.emit(ir.Store(ir.Place(significands, (at,)), significand), ir.Store(ir.Place(exponents, (at,)), exponent))

    def term(update: ir.Statement) -> ir.Block:
        if not isinstance(update, ir.Assign) or update.var not in fold.totals:
            return (update,)
        assert isinstance(update.value, ir.Op)
        with out.into() as kept:
            factors = [out.named("factor", factor) for factor in update.value.args[:2]]
            a, b = (_Number(out, factor, _FACTOR_BITS) for factor in factors)
            product = out.let("product", build.mul(a.significand, b.significand))
            keep(at, build.mul(product, 1 << block.fraction_bits - 2 * _FACTOR_BITS), build.add(a.exponent, b.exponent))
            # Neither a product nor a subnormal factor is normalised.
            exponent = build.add(build.op("max", a.exponent, least), build.op("max", b.exponent, least))
            out.emit(ir.Assign(top, build.select(build.op("eq", product, 0), top, build.op("max", top, exponent))))
            with out.when(build.op("or", a.is_special, b.is_special)):
                out.emit(ir.Assign(special, build.add(special, build.mul(*factors))))
        return kept.block

    with out.counting(build.parts(build.add(skipped, length), block.terms)) as number:
        out.emit(ir.Allocate(significands), ir.Allocate(exponents))
        old = _Number(out, own, _SINGLE.fraction_bits)
        top = out.let("top", build.select(build.op("eq", old.significand, 0), _LEAST_EXPONENT, old.exponent), True)
        special = out.let("special", build.select(old.is_special, own, 0.0), mutable=True)
        with out.counting(count) as at:
            keep(at, build.const(0, I32), build.const(0, I32))
            offset = out.let("offset", build.sub(build.add(build.mul(number, count), at), skipped))
            with out.when(build.op("inside", offset, length)):
                out.emit(ir.Let(counter := replace(loop.var), build.add(begin, offset)))
                out.emit(*clone(rewrite(loop.body, term), {loop.var: counter}))
        widened = build.mul(old.significand, 1 << block.fraction_bits - _SINGLE.fraction_bits)
        total = out.let("total", _aligned(out, widened, build.sub(top, old.exponent)), mutable=True)
        with out.counting(count) as at:
            significand, exponent = (out.load("term", I32, ir.Place(each, (at,))) for each in (significands, exponents))
            out.emit(ir.Assign(total, build.add(total, _aligned(out, significand, build.sub(top, exponent)))))
        result = _truncated(out, total, out.let("scale", build.sub(top, block.fraction_bits)))
        out.emit(ir.Assign(own, build.select(build.op("eq", special, 0.0), result, special)))
    return out.draft.block, [own]
