"""A tensorized product of integers, on instructions that add a dot product of each lane's bytes or 16-bit pairs.

Both sides are packed in *words* of 32 bits, which hold a few steps each. The blocking is then that of any product, with
a word for a step. Where an instruction wants other signs than the factors have, the rows' top bit is flipped. That
adds 128 to them or takes it away, which a sum down each column corrects.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from krn.backends.cpu.lowering.packing import Destination, Packer, at_step
from krn.backends.cpu.lowering.plan import View, index, thread_array
from krn.backends.cpu.lowering.prefetching import with_later_step
from krn.backends.cpu.target import Target
from krn.compiler import build, ir
from krn.compiler.nest.model import Bounds, Refused
from krn.compiler.nest.operands import Product, Side
from krn.compiler.nest.tensorizing import Factor, factors_of
from krn.compiler.traverse import clone
from krn.dsl.types import I8, I16, I32, U8, U32, Scalar

# The operations `dot(total, a, b)`, by the types of what `a` and `b` hold.
DOTS = {(U8, I8): "dot_u8_i8", (I8, I8): "dot_i8", (U8, U8): "dot_u8", (I16, I16): "dot_i16"}
_WORDS_AHEAD = 2


def dots_of(target: Target) -> list[tuple[Scalar, Scalar]]:
    """The keys of `DOTS` that it has, from the fastest."""
    if target.is_x86:
        has_vnni = target.has("avx512vnni") if target.has_mask_registers else target.has("avxvnni")
        return [(U8, I8)] * has_vnni + [(I16, I16)]
    return [(I8, I8), (U8, U8)] if target.has("dotprod") or target.triple.startswith("arm64-apple") else []


@dataclass(frozen=True)
class Dots:
    """How a product is done in words."""

    rows: Factor
    columns: Factor
    row_type: Scalar  # as the instruction takes them

    @staticmethod
    def of(product: Product, target: Target) -> Dots:
        """Raises `Refused`."""
        if not (pairs := dots_of(target)):
            raise Refused("this processor has none")
        if not product.accumulators[0].type.is_integer:
            raise Refused("they add integers")
        rows, columns = factors_of(product, list(dict.fromkeys(type_ for pair in pairs for type_ in pair)))
        if rows.type.bits != columns.type.bits:  # which only a processor with both can find
            rows, columns = factors_of(product, [I16])
        others = (pair[pair[0] == columns.type] for pair in pairs if columns.type in pair)
        return Dots(rows, columns, next(others))

    @property
    def steps(self) -> int:
        """In a word."""
        return 32 // self.rows.type.bits

    @property
    def flipped_bits(self) -> int:
        """Of a word of the rows."""
        return 0x80808080 * (self.row_type != self.rows.type)

    def added(self, total: ir.Expr, row: ir.Expr, column: ir.Expr) -> ir.Expr:
        types = self.row_type, self.columns.type
        name, words = (DOTS[types], (row, column)) if types in DOTS else (DOTS[types[::-1]], (column, row))
        return build.cast(ir.Op(name, (build.cast(total, I32), *words), I32), total.type)


def word_bounds(batch: Bounds, steps: int) -> Bounds:
    return build.ZERO, build.parts(build.sub(batch[1], batch[0]), steps)


class WordPacker(Packer):
    """Its steps are words, counted from a batch's first. Past the batch's end they hold zeros, before any flip."""

    def __init__(
        self,
        kernel: ir.Kernel,
        factor: Factor,
        ranges: Sequence[ir.For],
        batch: Bounds,
        width: int,
        lengths: Mapping[str, int],
        *,
        depth: int,
        flipped_bits: int,
    ) -> None:
        """`depth` counts words."""
        (value,), steps, side = factor.side.values, 32 // factor.type.bits, factor.side
        masked = ir.Let(ir.Var("factor", factor.type), build.select(factor.mask, value, 0))
        self._own = Side(side.axes, (*side.body, masked), (masked.var,))
        self._factors = Packer(kernel, self._own, ranges, batch, min(width * steps, 64), lengths)
        self._steps, self._own_ranges, self._own_batch = steps, ranges, batch
        self._flipped_bits, self._line = flipped_bits, thread_array("words", I32, depth + width)
        counter, bounds = index("word"), word_bounds(batch, steps)
        word_side = self._in_words(counter)
        super().__init__(kernel, word_side, [ir.For(counter, *bounds, ())], bounds, width, {})
        self.is_along_steps = self._factors.is_along_steps

    def _word(self, bits: ir.Expr) -> ir.Expr:
        return build.cast(build.op("xor", build.cast(bits, U32), self._flipped_bits), I32)

    def _in_words(self, counter: ir.Var) -> Side:
        """For lanes along its points, where all have the same steps."""
        (first, last), side, ranges = self._own_batch, self._own, self._own_ranges
        (value,), block, word = side.values, list[ir.Statement](), build.const(0, U32)
        body = with_later_step(side.body, side.axes[-1].var, ranges[0].var, _WORDS_AHEAD * self._steps)
        for number in range(self._steps):
            step = build.add(first, build.add(build.mul(counter, self._steps), number))
            bits = build.cast(build.cast(build.select(build.op("lt", step, last), value, 0), value.type.word), U32)
            counters = at_step(ranges, build.op("min", step, build.sub(last, 1)))
            block += clone((*counters, *body, ir.Let(ir.Var("bits", U32), bits)))
            assert isinstance(block[-1], ir.Let)
            word = build.op("or", word, build.op("shl", block[-1].var, number * value.type.bits))  # type: ignore[assignment]
        block.append(packed := ir.Let(ir.Var("word", I32), self._word(word)))
        return Side(side.axes, tuple(block), (packed.var,))

    def along_steps(self, point: ir.Expr, slot: ir.Expr, destination: Destination) -> ir.Block:
        """The factors go side by side into a line, which is then read as words."""
        (value,), (_, words), at, word = self.side.values, self._batch, index("word"), ir.Var("word", I32)
        extents = (build.mul(self._line.extents[0], self._steps),)
        factors = View("factors", ir.Space.LOCAL, self._own.values[0].type, extents, (build.ONE,), base=self._line)
        copy = ir.Load(word, ir.Place(self._line, (at,))), ir.Store(destination(value, slot, at), self._word(word))
        return (
            ir.Store(ir.Place(self._line, (build.sub(words, 1),)), build.const(0, I32)),
            *self._factors.along_steps(point, slot, lambda _, __, step: ir.Place(factors, (step,))),
            replace(
                self.lanes(at, build.ZERO, build.mul(build.parts(words, self._width), self._width), copy), whole=True
            ),
        )
